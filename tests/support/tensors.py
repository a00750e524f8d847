import re

import torch

from tests.support.oracles import relative_error


def table(*shape, device="cpu", dtype=torch.float32, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02
    return torch.nn.Parameter(values.to(device, dtype))


def twin(param):
    return torch.nn.Parameter(param.detach().clone())


def assigned(tensor):
    """Another tensor, which was given this one's memory through `.data`."""
    other = torch.zeros(1, dtype=tensor.dtype)
    other.data = tensor
    return other


def sparse(param, ids, values=None, seed=0):
    """An uncoalesced gradient for `param`, with random values unless they are given."""
    ids = torch.as_tensor(ids, dtype=torch.int64)
    ids = ids[None] if ids.dim() == 1 else ids
    if values is None:
        shape = (ids.size(1), *param.shape[len(ids) :])
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + 0.3
    values = torch.as_tensor(values).to(param.device, param.dtype)
    return torch.sparse_coo_tensor(
        ids.to(param.device), values, param.shape, check_invariants=False
    )


def random_gradient(param, seed):
    generator = torch.Generator().manual_seed(seed)
    return sparse(param, torch.randint(len(param), (12,), generator=generator), seed=seed)


def train(optimizer, steps, dense=False):
    for seed in steps:
        for group in optimizer.param_groups:
            for param in group["params"]:
                grad = random_gradient(param, seed)
                param.grad = grad.to_dense() if dense else grad
        optimizer.step()


def error(actual, expected, initial):
    arrays = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected, initial))
    return relative_error(*(x.numpy() for x in arrays))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def counts(optimizer, line=0):
    """The lazy steps, all other steps, and the flushes in one line of `report()`."""
    lazy, dense, stock, flushes = all_counts(optimizer, line)
    return lazy, dense + stock, flushes


def all_counts(optimizer, line=0):
    """The lazy, dense and stock steps, and the flushes."""
    text = optimizer.report().splitlines()[1 + line].split(")", 1)[1]
    return tuple(map(int, re.search(r" (\d+) +(\d+) +(\d+) +(\d+)", text).groups()))


def largest_allocation(action):
    """In bytes, on the CPU."""
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    return max(event.self_cpu_memory_usage for event in profile.events())


def saved_weights(file):
    """The final and the initial weights that an example's `--save` wrote, each as one vector."""
    return [torch.cat([x.flatten() for x in part]) for part in torch.load(file)]
