"""One rank of the tests of `data_parallel` inside Lightning and accelerate."""

import sys

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from dualadam.torch import LazyAdam, data_parallel, lazify
from tests.support.tensors import counts
from tests.torch.distributed.shard_worker import Net, compare

STEPS, CLIP = 3, 0.5
# For each step, two accumulated batches, for each of two ranks.
IDS = torch.randint(40, (STEPS, 2, 2, 4), generator=torch.Generator().manual_seed(0))


class LazyDDP(DDPStrategy):
    def _setup_model(self, model):
        shard = getattr(model, "layers_to_shard", ())
        return data_parallel(model, shard=shard, **self._ddp_kwargs)

    def block_backward_sync(self):  # between the batches of one accumulated step
        return self.model.no_sync()

    # Lightning saves only what rank 0 holds, so the shards are gathered first.
    def lightning_module_state_dict(self):
        return tree_map_only(DTensor, DTensor.full_tensor, super().lightning_module_state_dict())

    def optimizer_state(self, optimizer):
        return tree_map_only(DTensor, DTensor.full_tensor, optimizer.state_dict())


def new_optimizer(model):
    return LazyAdam(model.parameters(), lr=0.1, auto_sparse=True)


def one_process(epochs):
    optimizer = new_optimizer(model := Net())
    for ids in [*IDS] * epochs:
        (model(ids.flatten()) / 4).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return model


class Module(lightning.LightningModule):
    def __init__(self, shard):
        super().__init__()
        self.net = Net()
        self.layers_to_shard = self.net.to_shard() if shard else ()

    def training_step(self, ids):
        return self.net(ids)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(IDS[:, :, self.global_rank].flatten(0, 1), None)

    def configure_optimizers(self):
        return new_optimizer(self)


def with_lightning(folder):
    for shard in (False, True):
        for epochs, checkpoint in ((1, None), (2, f"{folder}/{shard}.ckpt")):
            trainer = lightning.Trainer(
                accelerator="cpu",
                devices=2,
                strategy=LazyDDP(),
                max_epochs=epochs,
                gradient_clip_val=CLIP,
                accumulate_grad_batches=2,
                use_distributed_sampler=False,
                barebones=True,
            )
            trainer.fit(module := Module(shard), ckpt_path=checkpoint)
            trainer.save_checkpoint(f"{folder}/{shard}.ckpt")
            compare(module.net, one_process(epochs))


class Manual(lightning.LightningModule):
    """Its backward pass runs within DDP's forward pass, and Lightning arms the reducer for it."""

    def __init__(self, convert):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization, self.convert = False, convert
        layers = torch.nn.Embedding(100_000, 16), torch.nn.Linear(16, 1)
        self.net = torch.nn.Sequential(*layers).double()

    def training_step(self, ids):
        self.optimizers().zero_grad()
        self.manual_backward(self.net(ids).square().mean())
        self.optimizers().step()

    train_dataloader = Module.train_dataloader

    def configure_optimizers(self):
        return self.convert(torch.optim.Adam(self.parameters(), 0.1))


def with_manual_optimization():
    modules = Manual(lambda optimizer: optimizer), Manual(lazify)
    for module in modules:
        options = {"use_distributed_sampler": False, "barebones": True, "max_epochs": 1}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
        trainer.fit(module)
    assert counts(trainer.optimizers[0])[:2] == (2 * STEPS, 0)
    torch.testing.assert_close(*(x.state_dict() for x in modules), rtol=0, atol=1e-6)


def with_accelerate(folder):
    for epochs in (1, 2):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        loader = torch.utils.data.DataLoader(IDS.flatten(), 4)
        # With `evaluation_mode`, accelerate does not wrap the model in DDP.
        model = data_parallel(accelerator.prepare_model(Net(), evaluation_mode=True))
        optimizer, loader = accelerator.prepare(new_optimizer(model), loader)
        if epochs == 2:
            accelerator.load_state(folder)
        for ids in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(ids))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        compare(model.module, one_process(epochs))


def saving_shards_with_accelerate(folder):
    """`save_state` writes on rank 0 alone."""
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare_model(Net(), evaluation_mode=True)
    model = data_parallel(model, shard=model.to_shard())
    for safetensors in (False, True) if accelerator.is_main_process else ():
        with pytest.raises(RuntimeError, match="only one rank's rows"):
            accelerator.save_state(f"{folder}/shards", safe_serialization=safetensors)


if __name__ == "__main__":
    with_lightning(sys.argv[1])
    with_manual_optimization()
    with_accelerate(sys.argv[1])
    saving_shards_with_accelerate(sys.argv[1])
    dist.destroy_process_group()
