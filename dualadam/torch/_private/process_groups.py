"""What torch knows of a process group and of DDP's reducer, and does not make public."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    from dualadam.torch._private.types import Store


def new_like(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Another group with the same ranks, backend and timeout. Only those ranks need call this."""
    timeout = getattr(getattr(_backends(group)[0], "options", None), "_timeout", None)
    ranks = dist.get_process_group_ranks(group)
    is_part = group is not dist.group.WORLD
    new: dist.ProcessGroup = dist.new_group(
        ranks, timeout, dist.get_backend(group), use_local_synchronization=is_part
    )

    return new


def store_of(group: dist.ProcessGroup) -> Store:
    return dist.distributed_c10d._get_process_group_store(group)


def _backends(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def is_alive(group: dist.ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def collectives_started(group: dist.ProcessGroup) -> int:
    """A number that rises with each, and is the same on ranks that are in step."""
    try:
        return sum(backend._get_sequence_number_for_group() for backend in _backends(group))
    except RuntimeError:
        return 0  # MPI does not count


def abandon(group: dist.ProcessGroup) -> None:
    """Never free the group, which would wait for its open collective and so stall the exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def hide_from_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """DDP has no public way to skip a parameter: https://github.com/pytorch/pytorch/issues/43690."""
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", [])
    model._ddp_params_and_buffers_to_ignore = [*names, *ignored]  # type: ignore[assignment]


def reduced_parameters(model: torch.nn.Module) -> list[torch.Tensor]:
    """Those whose gradients DDP would average."""
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", []))
    return [x for name, x in model.named_parameters() if x.requires_grad and name not in ignored]


@contextlib.contextmanager
def with_a_parameter_for_ddp(model: torch.nn.Module) -> Iterator[None]:
    """DDP refuses a model that leaves it none. The placeholder never gets a gradient."""
    if reduced_parameters(model):
        yield
        return
    device = next(model.parameters()).device
    model._parameters["_placeholder"] = torch.nn.Parameter(torch.zeros(1, device=device))
    try:
        yield
    finally:
        del model._parameters["_placeholder"]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, param: torch.Tensor) -> torch.Tensor:
        return param.new_zeros(())

    @staticmethod
    def backward(ctx: object, grad: torch.Tensor) -> None:
        return None


def reduce_as_unused(ddp: DistributedDataParallel, param: torch.Tensor) -> None:
    """Start the all-reduces of a backward pass that has reached none of DDP's parameters.

    DDP starts them from its parameters' hooks, so this runs the hook of one, with no gradient.
    """
    trains = param.requires_grad  # it may have been frozen since it was wrapped
    with torch.enable_grad():
        nothing = _NoGradient.apply(param.requires_grad_(True))
    if not ddp.static_graph:
        ddp.reducer.prepare_for_backward([nothing])
    nothing.backward()
    param.requires_grad_(trains)


def parameters_in_buckets(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    """In the model's order. They are those that needed a gradient when it was wrapped."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    held = {id(param) for bucket in buckets for param in bucket.parameters()}
    return [param for param in ddp.module.parameters() if id(param) in held]


def why_buckets_must_stay(ddp: DistributedDataParallel) -> str | None:
    """What else DDP does with the gradients in its buckets, besides averaging them."""
    if ddp._use_python_reducer or ddp._delay_all_reduce_params:
        return "it does not average in buckets"
    if _has_sparse_layer(ddp):
        return "the model has a layer with `sparse=True`, whose gradient DDP itself exchanges"
    if any(hasattr(x, "_in_backward_optimizers") for x in ddp._module_parameters):
        return "it runs an optimizer in the backward pass"
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    hook = ddp._get_ddp_logging_data().get("comm_hook", "")
    averaging = [[(default_hooks.allreduce_hook, x)] for x in (None, ddp.process_group)]
    if hook not in ("", "BuiltinCommHookType.ALLREDUCE") and ddp._comm_hooks not in averaging:
        return f"its communication hook, {hook}, may change the gradient"
    return "it is in a `join` context" if ddp._join_config.enable else None


def _has_sparse_layer(ddp: DistributedDataParallel) -> bool:
    layers = (x for x in ddp.modules() if isinstance(x, torch.nn.Embedding | torch.nn.EmbeddingBag))
    return any(layer.sparse for layer in layers)


def hook_count(ddp: DistributedDataParallel) -> int:
    return len(ddp._comm_hooks)


def rebuild_buckets(ddp: DistributedDataParallel, params: list[torch.Tensor]) -> None:
    """Make DDP average these parameters alone, by the steps of its own `__setstate__`."""
    names = {id(param): name for name, param in ddp.module.named_parameters()}
    if not params:  # DDP refuses an empty list.
        params = [torch.nn.Parameter(torch.zeros(1, device=ddp.device))]
    frozen = [x for x in params if not x.requires_grad]
    for param in frozen:
        param.requires_grad_(True)
    ddp._remove_autograd_hooks()
    by_index = {index: names.get(id(x), "") for index, x in enumerate(params)}
    ddp._ddp_init_helper(params, [False] * len(params), by_index, ddp.static_graph)
    for param in frozen:
        param.requires_grad_(False)
    assert ddp.logger is not None
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)  # type: ignore[attr-defined]
        ddp.logger._set_comm_hook_name(hook.__qualname__)
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    ddp._has_rebuilt_buckets = False
    # Attributes are freed in order, and the group must outlive the reducer: see `WithoutTables`.
    vars(ddp)["process_group"] = vars(ddp).pop("process_group")
