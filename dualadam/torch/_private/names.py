"""The private names of torch that dualadam uses, and the check that this release has them all.

The check comes before any table is tracked. So a release that has renamed one gives stock steps,
and not an error in the middle of a backward pass. A test takes each name away in turn.
"""

import functools
import operator

import torch

from dualadam.patching import MismatchError, resolve

# Those that are used as soon as a module is imported need no entry, since that import fails.
_USED_LATER = {
    "torch:_C": (
        "_DisableFuncTorch",
        "_ExcludeDispatchKeyGuard",
        "_are_functorch_transforms_active",
        "_construct_storage_from_data_pointer",
        "_current_autograd_node",
        "_current_graph_task_id",
        "_dispatch_keys",
        "_dispatch_tls_is_dispatch_key_included",
        "_get_tracing_state",
        "_has_storage",
        "_len_torch_dispatch_stack",
        "_set_throw_on_mutable_data_ptr",
        "_storage_Use_Count",
        "_will_engine_execute_node",
    ),
    "torch:_C._dynamo.eval_frame": ("_debug_get_cache_entry_list",),
    "torch:Tensor": (
        "_backward_hooks",
        "_base",
        "_cdata",
        "_is_zerotensor",
        "_make_subclass",
        "_post_accumulate_grad_hooks",
        "_use_count",
        "_version",
    ),
    "torch:ops.aten.add.Tensor": ("_op_dk", "_schema"),
    "torch.autograd:Variable": ("_execution_engine",),
    "torch.library:Library": ("_destroy",),
    "torch.optim.optimizer": ("_get_scalar_dtype",),
    "torch.utils._python_dispatch": ("_disable_current_modes", "_get_current_dispatch_mode_stack"),
}

# Of a `DistributedDataParallel`. Without one of these, its tables stay in its buckets.
_OF_DDP = (
    "_comm_hooks",
    "_ddp_init_helper",
    "_delay_all_reduce_params",
    "_get_ddp_logging_data",
    "_has_rebuilt_buckets",
    "_join_config",
    "_module_parameters",
    "_remove_autograd_hooks",
    "_use_python_reducer",
    "logger._set_comm_hook_name",
    "logger._set_static_graph",
    "reducer._get_zeros_like_grad_buckets",
    "reducer._set_static_graph",
)


@functools.cache
def check() -> None:
    for owner, names in _USED_LATER.items():
        _require(resolve(owner), owner.replace(":", "."), names)


def check_ddp(wrapper: torch.nn.Module) -> None:
    resolve("torch.distributed:_register_comm_hook")
    _require(wrapper, "DistributedDataParallel", _OF_DDP)
    if wrapper.static_graph:
        _require(wrapper, "DistributedDataParallel", ("_static_graph_delay_allreduce_enqueued",))


def _require(owner: object, label: str, names: tuple[str, ...]) -> None:
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise MismatchError(f"`{label}.{name}` does not exist") from None
