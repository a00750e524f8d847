"""torch's dispatcher, as a tensor subclass needs it: passing it by, and reading its operators."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils._pytree import tree_leaves

from dualadam import collector
from dualadam.patches import for_torch
from dualadam.patching import Undo

Subclass = TypeVar("Subclass", bound=Tensor)

_Key = torch._C.DispatchKey
_KeySet = cast(Any, torch._C.DispatchKeySet)
_PYTHON = _KeySet(_Key.Python) | _KeySet(_Key.PythonTLSSnapshot)
PYTHON_KEYS = _PYTHON.raw_repr()
_is_profiling = torch._C._autograd._profiler_enabled
_enable_profiled_calls = torch._C._autograd._enable_record_function
_NO_CONTEXT = contextlib.nullcontext()
GET_DATA = cast(Any, Tensor).data.__get__
assign_data = cast(Any, Tensor).data.__set__

# One overload of one of torch's operators. `types.OpOverload` is the same class.
Operator = torch._ops.OpOverload

# torch's own recipes for tensor subclasses use these two. The first is a context in which no
# subclass's `__torch_function__` runs, and the second makes a single call in that context.
no_torch_function = torch._C.DisableTorchFunctionSubclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

# These functions are called at every step, and dispatch nothing.
_PROPERTIES = "shape dtype device layout ndim grad grad_fn requires_grad is_leaf is_cpu is_cuda"
METADATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES.split(), "is_sparse")),
    cast(Any, Tensor).grad.__set__,
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.stride,
    Tensor.__len__,
    *(Tensor.is_complex, torch.is_complex, Tensor.is_floating_point, torch.is_floating_point),
}


def unheard(*calls: Callable[[], object]) -> Any:
    """Make calls that run no Python, past all subclasses and modes. Returns the last one's result.

    Python runs signal handlers between bytecodes, so none can find the dispatcher switched off.
    """
    guard = torch._C._ExcludeDispatchKeyGuard(_PYTHON | _KeySet(_Key.PreDispatch))
    guarded: Any = guard.__enter__, *calls, partial(guard.__exit__, None, None, None)
    with torch._C.DisableTorchFunction(), _past_profiler():
        results = list(map(operator.call, guarded))
        return results[-2]  # The last one is that of leaving the guard.


def _past_profiler() -> contextlib.AbstractContextManager[object]:
    """It would read the address of a tensor that has none."""
    if not _is_profiling():
        return _NO_CONTEXT
    stack = contextlib.ExitStack()
    _enable_profiled_calls(False)
    stack.callback(_enable_profiled_calls, True)
    return stack


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor. One that `vmap` has batched has no storage."""
    return type(tensor) is Tensor and not tensor.is_sparse and torch._C._has_storage(tensor)


def has_plain_memory(tensor: Tensor) -> bool:
    """Whether its memory holds its values. torch may keep a zero or a negation as a mere flag."""
    return type(tensor) is Tensor and not (tensor._is_zerotensor() or tensor.is_neg())


def has_hooks(kind: type[Tensor]) -> bool:
    """Whether a subclass has a `__torch_function__` or a `__torch_dispatch__` of its own."""
    has_function = kind.__torch_function__ is not NO_TORCH_FUNCTION
    return has_function or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_on_dispatcher(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def set_data(tensor: Tensor, data: Tensor) -> None:
    unheard(partial(assign_data, tensor, data))


def gradient_edge(leaf: Tensor) -> GradientEdge | Tensor:
    """`get_gradient_edge`, which takes a view that must not count as a use."""
    with torch.inference_mode(False):
        view = unheard(partial(Tensor.view_as, leaf, leaf))
    return GradientEdge(*view.grad_fn.next_functions[0]) if view.grad_fn else leaf


def subclass_of(cls: type[Subclass], tensor: Tensor, requires_grad: bool) -> Subclass:
    return Tensor._make_subclass(cls, tensor, requires_grad)


def named_arguments(
    operation: Operator, args: Sequence[object], kwargs: dict[str, object]
) -> dict[str, Any]:
    names = (argument.name for argument in operation._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def is_in_place(operation: Operator) -> bool:
    return bool(operation._schema.is_mutable)


def gives_one_tensor(operation: Operator) -> bool:
    return [str(result.type) for result in operation._schema.returns] == ["Tensor"]


def written_arguments(
    operation: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[Any]:
    """The tensors that an ATen operation writes to."""
    for number, argument in enumerate(operation._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            given = args[number] if number < len(args) else kwargs.get(argument.name)
            yield from tree_leaves(given)


# `target.data = source` consults no hook of `source`, and dispatches only the operator below. A
# kernel at the key `PythonTLSSnapshot` runs for tensors on the dispatcher, and calls these
# listeners. Plain tensors never reach it.
before_data_assignment: list[Callable[[Tensor, Tensor], None]] = []


def _has_compatible_shallow_copy_type(target: Tensor, source: Tensor) -> object:
    if target is not source:
        for listener in before_data_assignment:
            listener(target, source)
    original = torch.ops.aten._has_compatible_shallow_copy_type.default
    with no_torch_function():
        return original._op_dk(_Key.CompositeImplicitAutograd, target, source)


def _register_kernel(_: object) -> Undo:
    kernel = _has_compatible_shallow_copy_type
    return register_kernel(kernel.__name__, kernel, ["PythonTLSSnapshot"])


def register_kernel(operator_name: str, kernel: Callable[..., object], keys: Sequence[str]) -> Undo:
    """Give one of torch's operators a kernel at these keys. Returns what removes it again."""
    library = torch.library.Library("aten", "IMPL")
    for key in keys:
        library.impl(operator_name, kernel, key)
    return library._destroy


# Subclasses that the `foreach` forms of clipping are to take. DTensor puts itself on that list too.
foreach_classes: list[type] = []


def register_classes(classes: Sequence[type], supported: list[type]) -> Undo:
    supported.extend(classes)

    def undo() -> None:
        supported[:] = [kind for kind in supported if kind not in classes]

    return undo


class _Probe(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> Tensor:
        return torch.empty(0, device="cpu")


@functools.cache
def import_what_dispatch_needs() -> None:
    """Newer releases of torch import DTensor at the first call of any `__torch_dispatch__`.

    Making that call here lets the import run with the garbage collector paused.
    """
    with collector.for_imports():
        subclass_of(_Probe, torch.empty(0, device="cpu"), requires_grad=False).neg()


def prepare_for_subclasses() -> None:
    """Call this before one of our tensors goes on the dispatcher."""
    if not for_torch.FOREACH_TYPES.is_applied:
        for_torch.DATA_ASSIGNMENT.apply(_register_kernel)
        for_torch.FOREACH_TYPES.apply(partial(register_classes, foreach_classes))
