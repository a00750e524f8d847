"""For `python -m dualadam check`: the self-test that `run` makes, for each stock optimizer."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypedDict

import torch

from dualadam.torch.engine import self_test

OPTIMIZERS: dict[str, dict[str, float]] = {
    "Adam": {},
    "AdamW": {},
    "Adamax": {},
    "Adagrad": {},
    "RMSprop": {},
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "SparseAdam": {},
}


class Result(TypedDict):
    optimizer: str
    device: str
    dtype: str
    ok: bool
    report: str  # what went wrong


def devices() -> list[str]:
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def results(
    on_devices: Sequence[str], dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64)
) -> Iterator[Result]:
    for device, dtype, name in itertools.product(on_devices, dtypes, OPTIMIZERS):
        try:
            table = torch.zeros((1, 32), dtype=dtype, device=device, requires_grad=True)
            optimizer = getattr(torch.optim, name)([table], **OPTIMIZERS[name])
            problem = self_test.verdict_for(optimizer, optimizer.param_groups[0], table).objection
        except Exception as error:  # one failure must not hide the others
            problem = f"{type(error).__name__}: {error}"
        dtype_name = str(dtype).removeprefix("torch.")
        yield Result(
            optimizer=name, device=device, dtype=dtype_name, ok=not problem, report=problem or ""
        )
