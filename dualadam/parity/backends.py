"""Things that a trace can be replayed on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualadam import spec
from dualadam.parity.records import Run, Step
from dualadam.parity.trace import Trace
from dualadam.reference import Reference

BACKENDS: tuple[str, ...] = (
    "reference",
    "numba",
    "triton",
    "torch-ops",
    "keras-eager",
    "keras-graph",
    "keras-xla",
    "keras-legacy",
)


class Backend(NamedTuple):
    """A named way to start runs."""

    name: str
    start: Callable[[NDArray[np.floating]], Run]


def backend(
    name: str, rule: str | type[spec.Rule] = "adam", lr: float = 1e-2, **options: Any
) -> Backend:
    """One of dualadam's own executors.

    >>> from dualadam import parity
    >>> trace = parity.Trace.generate(steps=5)
    >>> parity.replay(trace, backend("torch-ops", "adagrad", rowwise=True)).shape
    (200, 8)

    Args:
        name: One of `BACKENDS`.
        rule: The rule's name in lower case, such as "adam" or "qhm", or a `Rule` of your own.
        lr: The learning rate.
        **options: The rule's hyperparameters, in PyTorch's spelling and with its defaults, but
            with `beta1` and `beta2` for `betas`, and `state_dtype` as a string.
    """
    spec.checks.choice("name", name, BACKENDS)
    if isinstance(rule, type):
        rule_type = rule
        spec.check_rule_type(rule_type, taken=())
    else:
        rule_type = spec.RULES[spec.checks.choice("rule", rule, tuple(spec.RULES))]
    known = [field.name for field in dataclasses.fields(rule_type)]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"The rule {rule_type.name!r} has no option {unknown}. It has {known}.")
    made = rule_type(**options)
    lr = spec.check_learning_rate(lr)
    if name == "reference":
        return Backend(name, functools.partial(_start_reference, made, lr))
    if name.startswith("keras"):
        from dualadam.parity import keras_glue

        legacy = name == "keras-legacy"
        factory = functools.partial(keras_glue.make_optimizer, made, lr, legacy)
        return keras_optimizer(
            factory, mode="graph" if legacy else name.removeprefix("keras-"), name=name
        )
    from dualadam.parity import torch_glue

    kernel = "eager" if name == "torch-ops" else name
    device = torch_glue.triton_device() if name == "triton" else "cpu"
    make = functools.partial(torch_glue.make_optimizer, made, lr, kernel)
    return torch_optimizer(make, dense=False, device=device, name=name)


def torch_optimizer(
    factory: Callable[[list[Any]], Any],
    *,
    dense: bool | None = None,
    device: str = "cpu",
    name: str | None = None,
) -> Backend:
    """Any torch optimizer.

    >>> import torch
    >>> from dualadam import parity
    >>> trace = parity.Trace.generate(steps=5)
    >>> sparse_adam = torch_optimizer(torch.optim.SparseAdam)
    >>> parity.assert_parity(trace, sparse_adam, backend("torch-ops", lr=1e-3))

    Args:
        factory: Makes the optimizer from a list of parameters: `torch.optim.Adam`, for one.
        dense: Whether to make gradients dense first. By default, only if it refuses sparse ones.
        device: Where the table lives.
        name: What reports call it.
    """
    from dualadam.parity import torch_glue

    if dense is None:
        dense = not torch_glue.takes_sparse(factory, device)
    start = functools.partial(torch_glue.start, factory, dense, device)
    return Backend(name or torch_glue.describe(factory, device), start)


def keras_optimizer(
    factory: Callable[[], object],
    *,
    dense: bool = False,
    mode: str = "eager",
    name: str | None = None,
) -> Backend:
    """Any optimizer of either version of Keras, Addons' included.

    >>> import keras
    >>> from dualadam import parity
    >>> trace = parity.Trace.generate(steps=5)
    >>> sgd = keras_optimizer(keras.optimizers.SGD)
    >>> parity.assert_parity(trace, sgd, backend("reference", "sgd"))

    Args:
        factory: Makes a fresh optimizer: `keras.optimizers.Adam`, for one.
        dense: Whether to make gradients dense first.
        mode: "eager", "graph" or "xla".
        name: What reports call it.
    """
    from dualadam.parity import keras_glue

    spec.checks.choice("mode", mode, ("eager", "graph", "xla"))
    if not callable(factory):
        raise TypeError("Each run needs a fresh optimizer, so pass a function that makes one.")
    start = functools.partial(keras_glue.start, factory, dense, mode)
    trial = factory()
    return Backend(name or f"Keras {type(trial).__name__}", start)


def start_run(backend: Backend, trace: Trace) -> Run:
    if not isinstance(backend, Backend):
        raise TypeError(
            f"Expected a backend, not {backend!r}. Make one with `parity.backend`, "
            "`parity.torch_optimizer` or `parity.keras_optimizer`."
        )
    return backend.start(trace.table)


def replay(trace: Trace, backend: Backend) -> NDArray[np.floating]:
    """The table after every step of `trace`.

    >>> from dualadam import parity
    >>> trace = parity.Trace.generate(steps=5)
    >>> replay(trace, backend("reference")).shape
    (200, 8)

    Args:
        trace: The table to start from, and the gradients.
        backend: The optimizer to run.
    """
    run = start_run(backend, trace)
    for step in trace.steps:
        run.step(step)
    return run.table()


def _start_reference(rule: spec.Rule, lr: float, table: NDArray[np.floating]) -> Run:
    """Catch-up stands for dense steps, so the reference takes those."""
    reference = Reference(dataclasses.replace(rule, catch_up=False), table)

    def step(step: Step) -> float:
        ids = step.ids
        values = step.values
        if rule.catch_up and ids is not None:
            ids = np.r_[: len(table), ids]
            values = np.concatenate([np.zeros_like(table), values])
        rate = lr * step.lr_scale
        reference.step(ids, values, rate)
        return rate

    return Run(step, reference.table.copy, dataclasses.asdict(rule) | {"rule_type": type(rule)})
