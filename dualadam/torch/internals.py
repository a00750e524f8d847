"""Every use of torch's private interfaces, each with what it buys.

ruff refuses private attributes elsewhere in this package. Each one here has a test of behaviour in
`tests/torch_backend`, which fails if torch moves it.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.optim import optimizer as torch_optimizer
from torch.utils import _pytree

Step = TypeVar("Step", bound=Callable[..., Any])

# The entries of a sparse tensor as they are. The public methods need it coalesced, which is slow
# and sums half precision in half precision.
indices, values, entry_count = torch.Tensor._indices, torch.Tensor._values, torch.Tensor._nnz
mark_coalesced = torch.Tensor._coalesced_

# What torch's own recipes for tensor subclasses are made of.
unwatched = torch._C.DisableTorchFunctionSubclass  # within it, a watched tensor acts as a plain one
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl  # makes one call in that way
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
in_function_transform = torch._C._are_functorch_transforms_active

outside_transforms = torch._C._DisableFuncTorch  # or our own tensors would be wrapped by them
TRANSFORM_MODULES = "torch._functorch.eager_transforms", "torch._functorch.vmap"
PYTREE_MODULE = _pytree.__name__
_make_wrapper = cast(Any, torch.Tensor)._make_wrapper_subclass
_profiling = torch._C._autograd._profiler_enabled
add_to_each = torch._foreach_add_  # one call for all the step counts

_GUARDS_MISS_CLASSES = torch.__version__ < "2.13"
SCRIPTING_MODULE = "torch.jit._recursive"  # where `torch.jit.script` takes a module's parameters
# Where a module detaches its parameters for `state_dict()`.
STATE_DICT_CODE = torch.nn.Module._save_to_state_dict.__code__

# The foreach forms that clipping calls, and GradScaler's one operation.
_aten = torch.ops.aten
FOREACH_NORM, FOREACH_ZERO = _aten._foreach_norm, _aten._foreach_zero_
FOREACH_MUL, FOREACH_DIV = _aten._foreach_mul_, _aten._foreach_div_
FOREACH_CLAMP_MIN, FOREACH_CLAMP_MAX = _aten._foreach_clamp_min_, _aten._foreach_clamp_max_
UNSCALE = _aten._amp_foreach_non_finite_check_and_unscale_
# Two of them as Python calls them.
foreach_norm, unscale = torch._foreach_norm, torch._amp_foreach_non_finite_check_and_unscale_


def without_memory(
    cls: type, shape: Sequence[int], strides: Sequence[int], like: torch.Tensor
) -> Any:
    """An instance of the tensor subclass `cls`, with the dtype and device of `like`."""
    result = _make_wrapper(cls, shape, strides, dtype=like.dtype, device=like.device)
    torch._C._set_throw_on_mutable_data_ptr(result)  # or DLPack would hand out a null pointer
    return result


def written_arguments(operation: Any, args: Sequence[Any], kwargs: Any) -> Iterator[Any]:
    """The tensors that an ATen operation writes to."""
    for number, argument in enumerate(operation._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield from tree_leaves(args[number] if number < len(args) else kwargs[argument.name])


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes, through any view. It reveals those that nobody watched."""
    return 0 if tensor.is_inference() else tensor._version


def memory_holders(tensor: torch.Tensor) -> int:
    """How many tensors use the memory of `tensor`, itself among them.

    This tells which gradients must be copied, and whether a table can be read unseen.
    """
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def held_outside_python(param: Any) -> bool:
    """Whether C++ code holds this very tensor, as a TorchScript module does."""
    if not param.requires_grad:
        return int(param._use_count()) > 1
    with torch.inference_mode(False):  # autograd may hold it too, so make sure that it does
        accumulator = torch.autograd.graph.get_gradient_edge(param).node
    return accumulator is not None and int(param._use_count()) > 2


def replace_data(param: torch.Tensor, value: torch.Tensor) -> None:
    """`param.data = value`, for another shape.

    While the last loss is alive, so is the node that autograd keeps for `param`, which expects the
    old shape. Only a change of dtype makes torch drop it.
    """
    other = torch.float64 if value.dtype is torch.float32 else torch.float32
    param.data = value.new_empty(0, dtype=other)
    param.data = value


def add_first_hook(param: Any, hook: Callable[[torch.Tensor], None]) -> Any:
    """Register a gradient hook that runs before the user's, which may change the gradient."""
    handle = param.register_hook(hook)
    for earlier in [key for key in param._backward_hooks if key != handle.id]:
        param._backward_hooks[earlier] = param._backward_hooks.pop(earlier)
    return handle


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the backward pass that is under way, as DDP does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hide_from_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """DDP has no public way to leave some parameters alone."""
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", [])
    model._ddp_params_and_buffers_to_ignore = [*names, *ignored]  # type: ignore[assignment]


def local_tensor(dtensor: Any) -> Any:
    """The tensor within a DTensor. `to_local()` makes a new view of it each time."""
    return dtensor._local_tensor


def set_local_tensor(dtensor: Any, part: torch.Tensor) -> None:
    dtensor._local_tensor = part


def local_offsets(dtensor: Any) -> Sequence[int]:
    """Where this rank's part starts, as a DTensor tells `torch.distributed.checkpoint`."""
    return tuple(dtensor.__create_chunk_list__()[0].offsets)


def has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(
        x for name, x in vars(optimizer).items() if name.endswith(("pre_hooks", "post_hooks"))
    )


def is_exporting() -> bool:
    """In torch 2.8, the public function says yes under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def forget_compiled_code() -> None:
    """After a parameter's class has changed, which older releases of torch.compile do not notice.

    Their code would go on reading its memory unseen.
    """
    if _GUARDS_MISS_CLASSES:
        torch._dynamo.reset_code_caches()


def is_observed() -> bool:
    """Whether a profiler or the compiler is looking on."""
    return torch.compiler.is_compiling() or _profiling()


def clear_gradients(params: Iterable[torch.Tensor]) -> None:
    """Set each `.grad` to None, without the label for profilers that torch's `zero_grad` has.

    No Python runs while tensors are unwatched, so no signal handler can read one then.
    """
    clearing = map(setattr, list(params), itertools.repeat("grad"), itertools.repeat(None))
    NO_TORCH_FUNCTION(collections.deque, (), (clearing, 0), {})


def observed_on_demand(step: Step) -> Step:
    """Stand in for the wrapper that torch puts around `step`, which labels it for profilers.

    That label is a large part of a small step: see the benchmark `wrapper`. torch's own wrapper
    still runs whenever there is a hook or a profiler.
    """
    observed = torch.optim.Optimizer.profile_hook_step(step)
    before = torch_optimizer._global_optimizer_pre_hooks
    after = torch_optimizer._global_optimizer_post_hooks

    @functools.wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = before or after or self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        # A subclass's own `step` has been wrapped already.
        if (hooks or _profiling()) and type(self).step is wrapper:
            return observed(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return cast(Step, wrapper)
