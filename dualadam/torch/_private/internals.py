"""Small private interfaces of torch. A test of behaviour fails if torch moves any of them."""

import contextlib
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, TypeVarTuple, cast

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.autograd.graph import Node
from torch.optim import optimizer as torch_optimizer
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., object])
Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
Context = TypeVar("Context")  # the node of an `autograd.Function`, with what that keeps on it

# The entries of a sparse tensor as they are. The public methods need it coalesced, which is slow
# and sums half precision in half precision.
indices = Tensor._indices
values = Tensor._values
entry_count = Tensor._nnz
mark_coalesced = Tensor._coalesced_

tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
outside_transforms = torch._C._DisableFuncTorch  # or our own tensors would be wrapped by them
has_storage = torch._C._has_storage  # a tensor that either kind of `vmap` has batched has none
assert_on_device = torch._assert_async
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # modes that come before autograd have this key
COMPILER = "torch._dynamo"  # the module that `torch.compile` imports
NOT_TO_BE_TRACED = "_torchdynamo_disable"  # how `torch.compiler.disable` marks a function
_GUARDS_MISS_CLASSES = torch.__version__ < "2.13"
_set_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]
is_profiling = torch._C._autograd._profiler_enabled

# The foreach forms that clipping calls, and GradScaler's one operation.
_aten = torch.ops.aten
FOREACH_NORM = _aten._foreach_norm
FOREACH_ZERO = _aten._foreach_zero_
FOREACH_MUL = _aten._foreach_mul_
FOREACH_DIV = _aten._foreach_div_
FOREACH_CLAMP_MIN = _aten._foreach_clamp_min_
FOREACH_CLAMP_MAX = _aten._foreach_clamp_max_
FOREACH_OF_CLIPPING = (
    FOREACH_NORM,
    FOREACH_ZERO,
    FOREACH_MUL,
    FOREACH_DIV,
    FOREACH_CLAMP_MIN,
    FOREACH_CLAMP_MAX,
)
FOREACH_PREFIX = "_foreach_"
UNSCALE = _aten._amp_foreach_non_finite_check_and_unscale_
ANY_TRUE = _aten._is_any_true
ALL_TRUE = _aten._is_all_true
TO_COPY = _aten._to_copy
# Two of them as Python calls them.
foreach_norm = torch._foreach_norm
unscale = torch._amp_foreach_non_finite_check_and_unscale_
# What `embedding_bag` dispatches.
BAGS = _aten._embedding_bag.default, _aten._embedding_bag_forward_only.default
SAMPLE_WEIGHTS_BACKWARD = _aten._embedding_bag_per_sample_weights_backward.default

# `.grad` as C++ has it, past the property of a tracked tensor.
_GRAD = vars(torch._C.TensorBase)["grad"]
get_grad: Callable[[Tensor], Tensor | None] = _GRAD.__get__
set_grad: Callable[[Tensor, Tensor | None], None] = _GRAD.__set__
is_on_cpu = operator.attrgetter("is_cpu")

# Whether the backward pass that is under way has `retain_graph`.
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# False within `autograd.grad`, and within `backward(inputs=...)`.
_runs_whole_graph = torch.autograd.Variable._execution_engine.is_checkpoint_valid
_next_functions = vars(torch._C._FunctionBase)["next_functions"].__get__
# The hooks that take the tensors which autograd saves, as those of a checkpoint do, or None.
checkpoint_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
_is_jit_tracing = torch._C._is_tracing
# In torch 2.8, the public function says yes under `torch.compile` too. Until 2.16 a flag lies
# behind it, which is also quicker to read.
_is_exporting: Callable[[], bool] = torch.compiler.is_exporting
if hasattr(torch.compiler, "_is_exporting_flag"):
    _is_exporting = functools.partial(getattr, torch.compiler, "_is_exporting_flag")
_add_to_each = torch._foreach_add_
_dtype_and_device = operator.attrgetter("dtype", "is_cpu")
with torch.inference_mode(False):
    _ONES = {
        (x, True): torch.ones((), dtype=x, device="cpu") for x in (torch.float32, torch.float64)
    }


def adding_one(counts: list[Tensor]) -> Callable[[], object]:
    """One native call that adds one to each step count."""
    kinds = set(map(_dtype_and_device, counts))
    one = _ONES.get(kinds.pop()) if len(kinds) == 1 else None
    if one is None:
        return functools.partial(_add_to_each, counts, 1)
    # On the CPU, torch would make a tensor of a number for each count, which takes thrice as long.
    return functools.partial(_add_to_each, counts, one, alpha=1)


def fused_steps(optimizer: str) -> list[torch._ops.OpOverload]:
    """The operators with which a stock optimizer, such as "adam", steps under `fused=True`."""
    packet = getattr(_aten, f"_fused_{optimizer}_")
    return [getattr(packet, overload) for overload in packet.overloads()]


def version(tensor: Tensor) -> int:
    """Counts in-place writes, through any view."""
    return 0 if tensor.is_inference() else tensor._version


def identity(tensor: Tensor) -> int:
    """Changes when `torch.utils.swap_tensors` puts another tensor behind the Python object."""
    return tensor._cdata


def accumulation_hooks(tensor: Tensor) -> Iterable[object]:
    return (tensor._post_accumulate_grad_hooks or {}).values()


def reattach_accumulation_hooks(tensor: Tensor) -> None:
    """After a swap they are still on the Python object, where autograd no longer finds them."""
    tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def drop_empty_accumulation_hooks(tensor: Tensor) -> None:
    """A swap would cut their dictionary off, and a hook that joined it later would never run."""
    if tensor._post_accumulate_grad_hooks is not None and not tensor._post_accumulate_grad_hooks:
        tensor._post_accumulate_grad_hooks = None  # type: ignore[assignment]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass, or one of its hooks."""
    return torch._C._current_graph_task_id() != -1


def backward_pass() -> int | None:
    """A number for the one that is under way, or None."""
    return torch._C._current_graph_task_id() if is_in_backward() else None


def only_accumulates(param: Tensor, grad: Tensor) -> bool:
    """Within backward: whether autograd would do nothing with a gradient but add it to `.grad`.

    One hook after accumulation is allowed for, which is the guard.
    """
    return bool(
        _runs_whole_graph()
        and torch._C._current_graph_task_id() != -1
        and not torch.is_grad_enabled()
        and not torch._C._len_torch_dispatch_stack()
        and type(grad) is Tensor
        and has_storage(grad)
        and param.requires_grad
        and not param._backward_hooks
        and len(param._post_accumulate_grad_hooks or ()) <= 1
    )


def has_hooks_after(node: Node) -> bool:
    """Whether Python code has put a hook on the node of this one's first input."""
    following = _next_functions(node)[0][0]
    if following is None:
        return False
    # All of a node's hooks of one kind share a dictionary, to which only a handle leads.
    for register in (following.register_prehook, following.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def shape_node(
    function: type[torch.autograd.Function],
    backward: Callable[[Context, Tensor], object],
    listener: Callable[[Context], None],
) -> None:
    """Have the nodes of `function` call `backward` directly, and announce each graph walk.

    Each also gets `has_hook`, which says whether a hook expects the gradients that it returns.
    """

    def next_functions(node: Context) -> object:
        listener(node)
        return _next_functions(node)

    def register_hook(node: Any, hook: Callable[..., object]) -> object:
        node.has_hook = True
        return torch._C._FunctionBase.register_hook(node, hook)

    nodes: Any = function._backward_cls
    nodes.next_functions = property(next_functions)
    nodes.has_hook = False
    nodes.register_hook = register_hook
    nodes.apply = backward


def will_accumulate(node: Node) -> bool:
    """Whether the gradient of the node's first input goes on, and not to `autograd.grad`."""
    try:
        return torch._C._will_engine_execute_node(_next_functions(node)[0][0])
    except RuntimeError:  # torch refuses the question for an input of `autograd.grad`
        return False


def after_backward(callback: Callable[[], Any]) -> None:
    """Run `callback` at the end of the backward pass that is under way, as DDP does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def enclosing_node() -> Node | None:
    """At the end of a backward pass: the node of an outer pass that has started it, if any."""
    return torch._C._current_autograd_node()


def is_tracing() -> bool:
    """Whether a call is being traced or transformed, so that it must stay torch's own."""
    return _is_making_a_program() or torch._C._are_functorch_transforms_active()


def is_plain_call() -> bool:
    """Whether no tracer, transform, dispatch mode or profiler is looking on."""
    return not (
        _is_exporting()
        or _is_jit_tracing()
        or is_profiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def _is_making_a_program() -> bool:
    return bool(_is_jit_tracing() or _is_exporting())


# The modules whose dispatch modes are known to keep no operator's arguments: selective activation
# checkpointing, and the check that torch.compile makes when it first runs a graph.
harmless_modes = {"torch.utils.checkpoint", "torch._functorch._aot_autograd.runtime_wrappers"}


def is_intercepted() -> bool:
    """Whether something sees each operator, and may keep its tensors or repeat it without us."""
    if _is_making_a_program() or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ not in harmless_modes for mode in modes)


@contextlib.contextmanager
def past_interceptors() -> Iterator[None]:
    """For our own work on a table: outside inference mode, transforms and any recording."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(outside_transforms())
        if is_intercepted():
            stack.enter_context(_python_dispatch._disable_current_modes())
            stack.callback(_set_tracing_state, torch._C._get_tracing_state())
            _set_tracing_state(None)
        yield


def is_alone() -> bool:
    """Whether there is no other rank, with which only rows or dense gradients can be exchanged."""
    dist = torch.distributed
    return not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def forget_compiled_code() -> None:
    """Older releases of torch.compile do not notice that a parameter's class has changed."""
    if _GUARDS_MISS_CLASSES and COMPILER in sys.modules:
        torch._dynamo.reset_code_caches()


def is_observed() -> bool:
    """Whether a profiler or the compiler is looking on."""
    return torch.compiler.is_compiling() or is_profiling()


def call_uncompiled(function: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
    """Unlike `torch.compiler.disable` alone, this costs nothing outside compilation."""
    if torch.compiler.is_dynamo_compiling():
        function = torch.compiler.disable(function)
    return function(*args)


def is_under_compiler() -> bool:
    """Whether torch.compile is tracing this call, or will try to compile the next one."""
    return torch.compiler.is_dynamo_compiling() or bool(eval_frame.get_eval_frame_callback())


def never_compiled(function: Function) -> Function:
    """For a function that torch calls back, such as a hook, perhaps from within compiled code.

    torch.compile then leaves it and its callees alone. That costs nothing at each call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def never_traced(function: Function) -> Function:
    """The same, and traced code breaks its graph to call it.

    `torch.compiler.disable` does that too, but it imports the compiler, which takes a second.
    """
    vars(function)[NOT_TO_BE_TRACED] = True
    return never_compiled(function)


def call_plainly(function: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
    """Outside inference mode and functorch's transforms, whose tensors must not become ours."""
    if not (torch.is_inference_mode_enabled() or torch._C._are_functorch_transforms_active()):
        return function(*args)
    with torch.inference_mode(False), outside_transforms():
        return function(*args)


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` of an `autograd.Function`, without its wrapper for functorch."""
    apply: Callable[..., Tensor] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def new_stock_count(steps: int, group: dict[str, Any], param: Tensor) -> Tensor:
    """`state["step"]`, with the dtype and device that torch's optimizers give it."""
    fused = group.get("fused")
    dtype = torch_optimizer._get_scalar_dtype(is_fused=fused)
    on_device = fused or group.get("capturable")
    return torch.full((), steps, dtype=dtype, device=param.device if on_device else "cpu")


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Some subclasses never call `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def register_first_post_hook(optimizer: torch.optim.Optimizer, hook: Callable[..., None]) -> None:
    hooks = cast(OrderedDict[int, object], optimizer._optimizer_step_post_hooks)
    hooks.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)


def observed_on_demand(step: Function) -> Function:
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
        if (hooks or is_profiling()) and type(self).step is wrapper:
            return observed(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return cast(Function, wrapper)
