"""Matrix factorisation on several processes, which split the users and copy the items.

torchrun --nproc-per-node 2 examples/distributed_torch.py
"""

import os

import torch
import torch.distributed as dist

from dualadam.torch import LazyAdam, clip_grad_norm_, data_parallel

USERS, ITEMS, WIDTH = 100_000, 1000, 16


class Recommender(torch.nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.users = torch.nn.Embedding(USERS, WIDTH, device="meta")  # never whole on one rank
        self.items = torch.nn.Embedding(ITEMS, WIDTH, sparse=True, device=device)
        self.head = torch.nn.Linear(2 * WIDTH, 1, device=device)

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        user, item = self.users(users), self.items(items)
        return self.head(torch.cat([user * item, item], dim=1)).squeeze(1)


def main() -> None:
    gpus = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
    dist.init_process_group("nccl" if gpus else "gloo", device_id=device if gpus else None)
    model = Recommender(device)
    model = data_parallel(model, shard=[model.users])  # in place of DistributedDataParallel
    optimizer = LazyAdam(model.parameters(), lr=0.02)

    torch.manual_seed(dist.get_rank())  # each rank has its own data
    for step in range(201):
        users, items = (torch.randint(size, (512,), device=device) for size in (USERS, ITEMS))
        loss = (model(users, items) - items % 5).square().mean()
        optimizer.zero_grad()
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if dist.get_rank() == 0 and step % 50 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
