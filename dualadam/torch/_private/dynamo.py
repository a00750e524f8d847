"""Showing tables to Dynamo, the front end of torch.compile, and editing the graph that it traces.

Dynamo cannot trace a tensor whose class and memory change as a table's do. So it takes the type and
the guards of a table from a *stand-in*: an ordinary parameter of the same shape, with no memory.
All else that Python code does with the table reaches the table itself, be it reading `.grad`,
comparing it, or passing it on past a graph break. What the graph does with it is judged once the
graph is complete.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor, fx
from torch._dynamo import compiled_autograd, exc
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import VariableBuilder
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses import FakeTensor

from dualadam.patches import for_torch
from dualadam.patching import MismatchError
from dualadam.torch._private.internals import NOT_TO_BE_TRACED

if TYPE_CHECKING:
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables.base import VariableTracker
    from torch._guards import Source

Result = TypeVar("Result")

(_HANDLE,) = for_torch.COMPILER_HANDLE.names
_VERSION = "dualadam_version"  # noted on a stand-in's node: its count of writes before the trace


class Handle(Protocol):
    """What compiled code reads from a table at every call, in its guards too."""

    @property
    def stand_in(self) -> Tensor | None: ...

    @property
    def token(self) -> Tensor:
        """What a graph takes in the place of a table that it looks up: see `tables.operators`."""

    @property
    def flushed(self) -> Tensor:
        """The table itself, with every row current."""


class Input:
    """One tensor that a graph takes."""

    def __init__(self, output: OutputGraph, node: fx.Node) -> None:
        self.node = node
        self._output = output
        self._argument = node.meta["grapharg"]
        self.example: Tensor = self._argument.example  # for a table, that is its stand-in
        self._source = self._argument.source  # where the real tensor is
        if getattr(self._source, "member", None) == "stand_in":
            self._source = self._source.base.base

    @property
    def is_written(self) -> bool:
        return bool(self.node.meta["example_value"]._version != self.node.meta.get(_VERSION))

    @property
    def recompiled_code(self) -> CodeType | None:
        """The function that takes this input, unless this is the first time that it is compiled."""
        compile_id = self._output.dynamo_compile_id
        assert compile_id is not None
        is_first = not compile_id.frame_compile_id
        return None if is_first else self._output.root_tx.f_code

    def add_token(self, handle: Handle) -> fx.Node:
        source = _through_handle(self._source, "token")
        node: fx.Node = VariableBuilder(self._output.root_tx, source)(handle.token).as_proxy().node
        return node

    def take_flushed_table(self) -> None:
        """If the graph has any use for this input, pass it the table and not the stand-in."""
        self._argument.source = _through_handle(self._source, "flushed")

    def in_checkpoint(self, user: fx.Node) -> fx.Node | None:
        """If `user` is a region of activation checkpointing: this input's node within it."""
        if user.target is not tag_activation_checkpoint or user.args.count(self.node) != 1:
            return None
        body: Any = user.args[0]
        inputs = self._output.nn_modules[body.target].graph.find_nodes(op="placeholder")
        inner: fx.Node = inputs[user.args.index(self.node) - 1]
        return inner


def _through_handle(source: Source, name: str) -> Source:
    return AttrSource(AttrSource(source, _HANDLE), name)


def value_of(argument: object) -> Tensor | None:
    """A node's result as a fake tensor, or None if that result is no ordinary tensor."""
    value = argument.meta.get("example_value") if isinstance(argument, fx.Node) else None
    return value if isinstance(value, FakeTensor) else None


def likely_size(node: fx.Node) -> int:
    """The elements of a tensor in the call that is being traced. Zero if that depends on data."""
    size = node.meta["example_value"].numel()
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def is_differentiated(node: fx.Node) -> bool:
    results = torch.utils._pytree.tree_leaves(node.meta.get("example_value"))
    return any(isinstance(result, Tensor) and result.grad_fn for result in results)


def compiles_backward() -> bool:
    """Whether autograd's own work is compiled too, so that no Python of ours would run in it."""
    return bool(
        torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled
    )


def has_graphs(code: CodeType) -> bool:
    """False once the program has reset the compiler."""
    return bool(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code))


def trace_again() -> NoReturn:
    """Start on the function afresh, since a tensor in it has become an ordinary one."""
    raise exc.UnspecializeRestartAnalysis(restart_reason="dualadam has given a table back")


class Compiler(Protocol):
    """The decisions about tables, which `tables.compiling` makes."""

    def handle_of(self, tensor: Tensor) -> Handle: ...

    def meet(self, tensor: Tensor) -> Tensor | None:
        """Called for each tensor that is traced. Returns its stand-in, if it needs one."""

    def edit(self, inputs: list[Input]) -> None:
        """Called for each complete graph."""

    def give_up(self, error: Exception) -> None:
        """After a failure of ours. It leaves every table to torch."""

    def leave_to_torch(self, examples: list[Tensor], cause: str) -> bool:
        """Give back the tables behind these tensors. False if there are none."""


def hook(compiler: Compiler) -> None:
    handle_of = torch.compiler.disable(compiler.handle_of)
    if not hasattr(handle_of, NOT_TO_BE_TRACED):  # `never_traced` relies on this mark.
        raise MismatchError(f"`torch.compiler.disable` does not set `{NOT_TO_BE_TRACED}`")
    for_torch.COMPILER_HANDLE.apply({_HANDLE: property(handle_of)})
    for_torch.COMPILER_GRAPH.apply(functools.partial(_editing, compiler))
    for_torch.COMPILER_INPUT.apply(functools.partial(_with_stand_ins, compiler))


def _with_stand_ins(
    compiler: Compiler, stock: Callable[..., VariableTracker]
) -> Callable[..., VariableTracker]:
    @functools.wraps(stock)
    def build_variable(builder: VariableBuilder, value: Any) -> VariableTracker:
        if issubclass(type(value), Tensor):
            variable = _or_give_up(compiler, lambda: _variable_for(compiler, builder, value))
            if variable is not None:
                return variable
        return stock(builder, value)

    return build_variable


def _variable_for(
    compiler: Compiler, builder: VariableBuilder, tensor: Tensor
) -> VariableTracker | None:
    """Dynamo's record of a table, or None for any other tensor and for one that it knows."""
    output = builder.tx.output
    if output.export or tensor in output.side_effects:
        return None
    stand_in = compiler.meet(tensor)
    if stand_in is None:
        return None
    variable = VariableBuilder(builder.tx, _through_handle(builder.source, "stand_in"))(stand_in)
    node = variable.as_proxy().node
    if node.op != "placeholder":
        compiler.leave_to_torch([stand_in], "torch.compile has frozen it into a graph")
        trace_again()
    # From here on, Dynamo takes the variable for the table itself.
    node.meta.setdefault(_VERSION, node.meta["example_value"]._version)
    variable.source = builder.source
    known = output.side_effects
    known.id_to_variable.pop(id(stand_in), None)
    known.keepalive[:] = [value for value in known.keepalive if value is not stand_in]
    return known.track_object_existing(tensor, variable)


def _editing(compiler: Compiler, stock: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(stock)
    def compile_graph(output: OutputGraph, *args: object, **kwargs: object) -> Result:
        examples = _or_give_up(compiler, lambda: _edit(compiler, output)) or []
        try:
            return stock(output, *args, **kwargs)
        except exc.TorchDynamoException as error:
            if isinstance(error, exc.RestartAnalysis):
                raise
            # A backend may not know our operator, or may want the values of its example inputs.
            cause = "the backend of torch.compile has failed on a graph that uses it"
            if not compiler.leave_to_torch(examples, cause):
                raise
        trace_again()

    return compile_graph


def _edit(compiler: Compiler, output: OutputGraph) -> list[Tensor]:
    """Returns an example of each input."""
    if output.export:
        return []
    nodes = output.graph.find_nodes(op="placeholder")
    inputs = [Input(output, node) for node in nodes if _is_tensor_argument(node)]
    compiler.edit(inputs)
    return [each.example for each in inputs]


def _is_tensor_argument(node: fx.Node) -> bool:
    return value_of(node) is not None and isinstance(node.meta["grapharg"].example, Tensor)


def _or_give_up(compiler: Compiler, action: Callable[[], Result]) -> Result | None:
    try:
        return action()
    except exc.TorchDynamoException:
        raise  # these steer Dynamo
    except Exception as error:
        compiler.give_up(error)
    return None
