"""From one of torch's optimizers to the lazy one that gives its result."""

import gc
import warnings
from typing import Any

import torch

from dualadam.torch import groups, internals, laziness, loading, optimizers
from dualadam.torch.base import LazyOptimizer

_COUNTERPARTS: dict[type, type[LazyOptimizer]] = {
    torch.optim.Adam: optimizers.LazyAdam,
    torch.optim.AdamW: optimizers.LazyAdamW,
    torch.optim.Adamax: optimizers.LazyAdamax,
    torch.optim.SGD: optimizers.LazyMomentum,
    torch.optim.Adagrad: optimizers.LazyAdagrad,
    torch.optim.RMSprop: optimizers.LazyRMSprop,
}
_HOW_TORCH_RUNS = ("fused", "foreach")  # these choose torch's kernels, and not its result
_CANNOT_MATCH = {
    "capturable": "Pass capturable=False: a CUDA graph cannot replay catch-up. Or use a plain lazy "
    "optimizer, such as LazyAdam(params, auto_sparse=True, capturable=True)",
    "differentiable": "Keep torch's optimizer where you differentiate through the step",
    "dampening": "Pass dampening=0",
    "lr_decay": "Pass lr_decay=0, and use LambdaLR(optimizer, lambda t: 1 / (1 + t * lr_decay))",
}


def lazify(optimizer: torch.optim.Optimizer) -> LazyOptimizer:
    """The optimizer that gives the result of `optimizer`, at a cost that follows the batch.

    The model stays as it is. The result has the same groups and options, and a copy of any state,
    with `catch_up=True`, `auto_sparse=True` and torch's epsilon. Use it in place of `optimizer`.

    >>> model = torch.nn.Embedding(100_000, 32)
    >>> optimizer = lazify(torch.optim.AdamW(model.parameters(), lr=1e-3))
    >>> model(torch.tensor([3, 14, 15])).sum().backward()
    >>> optimizer.step()
    >>> print(optimizer.report())
    parameter                          kernel  lazy steps  dense steps  flushes  cause
    0 of group 0 (shape (100000, 32))  numba            1            0        0

    Args:
        optimizer: An `Adam`, `AdamW`, `Adamax`, `SGD`, `Adagrad` or `RMSprop` from `torch.optim`,
            which no scheduler holds yet. A group with L2 weight decay stays dense, with a warning.
    """
    kind = _counterpart(optimizer)
    defaults = _translated(kind, optimizer.defaults)
    param_groups = [_translated(kind, group) for group in optimizer.param_groups]
    own = {*groups.option_names(kind.rule_type), "lr", "auto_sparse"}
    lazy: LazyOptimizer = kind(
        param_groups, **{name: defaults[name] for name in own & defaults.keys()}
    )
    try:
        lazy.state.update(loading.convert(lazy, kind.rule_type, optimizer.state_dict())[1])
        if dense := [
            str(i) for i, group in enumerate(param_groups) if laziness.has_l2_decay(group)
        ]:
            warnings.warn(
                f"dualadam keeps param group {', '.join(dense)} dense: its weight decay is L2, "
                "which gives every row a gradient at every step. For lazy tables, put them in a "
                "group with weight_decay=0, or use AdamW, whose decay is decoupled.",
                stacklevel=2,
            )
    except Exception:
        lazy.detach()
        raise
    return lazy


def _counterpart(optimizer: Any) -> Any:
    name = type(optimizer).__name__
    if isinstance(optimizer, LazyOptimizer | torch.optim.SparseAdam):
        raise TypeError(
            f"{name} is lazy already. Use it as it is, or lazify the dense optimizer whose result "
            "you want. (`LazyAdam` is the faster replacement for SparseAdam.)"
        )
    if type(optimizer) not in _COUNTERPARTS:
        known = ", ".join(kind.__name__ for kind in _COUNTERPARTS)
        raise TypeError(
            f"lazify takes an instance of {known} from torch.optim, and cannot match {name}, nor "
            "a subclass or a wrapper. Lazify the optimizer before it is wrapped, or give the "
            "tables one of those and keep this one for the other parameters."
        )
    if scheduler := _scheduler_of(optimizer):
        raise ValueError(
            f"A {scheduler} already holds this optimizer, and would not reach the lazy one. Call "
            "`lazify` first, and give the scheduler its result."
        )
    if internals.has_hooks(optimizer):
        raise ValueError(
            "This optimizer has hooks, which the lazy one would not run. Call `lazify` first, and "
            "register them on its result."
        )
    return _COUNTERPARTS[type(optimizer)]


def _scheduler_of(optimizer: torch.optim.Optimizer) -> str | None:
    """Some schedulers leave no mark on their optimizer, and other libraries have their own."""
    objects = gc.get_objects()
    kinds = {
        x for x in set(map(type, objects)) if any("Scheduler" in y.__name__ for y in type.mro(x))
    }
    for candidate in (x for x in objects if type(x) in kinds):
        if getattr(candidate, "__dict__", {}).get("optimizer") is optimizer:
            return type(candidate).__name__
    return None


def _translated(kind: Any, group: dict[str, Any]) -> dict[str, Any]:
    """A stock group, or the stock defaults, in our options. The user's own keys stay."""
    for name, cure in _CANNOT_MATCH.items():
        if group.get(name):
            raise ValueError(f"lazify cannot match {name}={group[name]!r}. {cure}.")
    options = {k: x for k, x in group.items() if k not in (*_HOW_TORCH_RUNS, *_CANNOT_MATCH)}
    if "eps_mode" in groups.option_names(kind.rule_type):
        options["eps_mode"] = "torch"
    return options | {"catch_up": True, "auto_sparse": True}
