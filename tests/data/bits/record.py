"""Short runs on the fused kernels, and digests of their results.

    python -m tests.data.bits.record numba
    TRITON_INTERPRET=1 python -m tests.data.bits.record triton

A digest is written once, so these commands only add those of new runs. Inputs come from integers,
since random floats can differ between processors.
"""

import hashlib
import json
import pathlib
import sys
from typing import NamedTuple

import numpy as np
import torch

from tests.support.cases import ADAM, ADAMAX, CASES, DECOUPLED, LR, MOMENTUM, QHM, Case
from tests.support.tensors import sparse

HEIGHTS, WIDTH = (9, 40, 3), 20
COUNTS = 30, 7, 300  # ids in a batch. The last table gets long runs of one id.


class Run(NamedTuple):
    case: Case
    dtype: torch.dtype = torch.float32


CAUGHT_UP = {
    "adam": ADAM,
    "adamw": CASES["adamw"],
    "amsgrad": ADAM.but(amsgrad=True),
    "adamax": ADAMAX.but(betas=(0.9, 0.999)),
    "adamax-torch-eps": ADAMAX.but(betas=(0.9, 0.999), eps_mode="torch", **DECOUPLED),
    "nesterov": MOMENTUM.but(nesterov=True, **DECOUPLED),
    "qhm": QHM,
}
RUNS = {
    **{name: Run(case) for name, case in CASES.items()},
    "maximize": Run(CASES["nesterov-l2"].but(maximize=True)),
    "float64": Run(ADAM, torch.float64),
    "float16": Run(ADAM.but(seed=5), torch.float16),
    "bfloat16": Run(CASES["amsgrad-all-per-row"].but(state_dtype=torch.bfloat16), torch.bfloat16),
    **{f"catch-up-{name}": Run(case.but(catch_up=True)) for name, case in CAUGHT_UP.items()},
    "catch-up-float64": Run(CASES["adamw"].but(catch_up=True), torch.float64),
}


def digest(name, kernel, together):
    """Train three tables, in one `step()` or in one each, and hash the weights and the state."""
    case, dtype = RUNS[name]
    random, catch_up = np.random.default_rng(0), case.options.get("catch_up")

    def numbers(*shape):
        return torch.tensor(random.integers(-999, 999, shape) / 997).to(dtype)

    layers = torch.nn.ModuleList(
        torch.nn.Embedding.from_pretrained(numbers(rows, WIDTH), freeze=False, sparse=True)
        for rows in HEIGHTS
    )
    optimizer = case.torch(layers.parameters(), kernel=kernel)
    for step in range(5 if catch_up else 3):
        optimizer.param_groups[0]["lr"] = LR * (1 + step / 3)
        for number, (layer, count) in enumerate(zip(layers, COUNTS, strict=True)):
            ids = torch.tensor(random.integers(len(layer.weight), size=(4, count)).min(0))
            if catch_up and (step, number) == (2, 1):
                continue  # from here on, this table's step count differs from the others'
            if catch_up:
                layer(ids[: 1 + count // 4]).backward(numbers(1 + count // 4, WIDTH))
            elif step == 1:
                layer.weight.grad = numbers(*layer.weight.shape)
            else:
                layer.weight.grad = sparse(layer.weight, ids, numbers(count, WIDTH))
            if not together:
                optimizer.step()
                optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()

    states = optimizer.state_dict()["state"]
    slots = [x for _, state in sorted(states.items()) for x in state.values() if torch.is_tensor(x)]
    tensors = [*layers.state_dict().values(), *slots]
    return hashlib.sha256(b"".join(x.view(torch.uint8).numpy() for x in tensors)).hexdigest()[:16]


def file_of(kernel):
    return pathlib.Path(__file__).with_name(f"{kernel}.json")


if __name__ == "__main__":
    file = file_of(sys.argv[1])
    known = json.loads(file.read_text()) if file.exists() else {}
    known |= {name: digest(name, sys.argv[1], True) for name in RUNS if name not in known}
    file.write_text(json.dumps(known, indent=1) + "\n")
