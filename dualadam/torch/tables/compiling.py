"""Tables under torch.compile.

The compiler traces a table as an ordinary parameter: see `_private.dynamo`. In the finished graph,
each known lookup becomes our operator, which is the same whether rows are behind or not, so steps
and flushes compile nothing. A graph that only reads the table in other ways, as an evaluation does,
gets it flushed at each call. Any other use gives the table back to torch for good.
"""

import weakref
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, fx

from dualadam import notices, patching, torch_layers
from dualadam.torch._private import dispatch, dynamo, internals, unsafe
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.gradients.views import View
from dualadam.torch.tables import graph_lookups, operators
from dualadam.torch.tables.deferred import Deferred, make_ordinary
from dualadam.torch.tables.tracker import (
    Tracker,
    all_tracked,
    make_current,
    plain_class,
    tracker_of,
)
from dualadam.torch.tables.usage import Usage

_USED_WHOLE = "a function under torch.compile has a use for it that is no plain lookup"
_GRADIENT_USED = "a function under torch.compile uses its gradient"
_STAND_IN_FOR = "_dualadam_table"  # the attribute of a stand-in that holds the id of its table


class _Made(NamedTuple):
    stand_in: Tensor
    token: Tensor


class _Handle:
    """What compiled code needs of one table. Its tracker or its `EmbeddingBags` keeps it alive."""

    def __init__(self, table: Tensor) -> None:
        self._anchor = operators.Anchor(table)
        self._form: tuple[object, ...] = ()
        self._made: _Made | None = None  # for a table of that form

    @property
    def table(self) -> Tensor:
        return self._anchor.table

    @property
    @internals.never_compiled
    def stand_in(self) -> Tensor | None:
        return self._made_for_table().stand_in if tracker_of(self.table) else None

    @property
    @internals.never_compiled
    def token(self) -> Tensor:
        return self._made_for_table().token

    @property
    @internals.never_compiled
    def flushed(self) -> Tensor:
        make_current(self.table, "torch.compile")
        return self.table

    def _made_for_table(self) -> _Made:
        table = self.table
        with dispatch.no_torch_function():
            layout = table.shape, table.stride(), table.dtype, table.device
            form = *layout, table.requires_grad, internals.identity(table)
            if self._made is None or form != self._form:
                self._made = _Made(_stand_in_for(table), self._anchor.new_token())
                self._form = form
        return self._made


def _stand_in_for(table: Tensor) -> Tensor:
    kind = plain_class(table) if tracker_of(table) else type(table)
    stand_in: Tensor = dispatch.subclass_of(kind, unsafe.blank_like(table), table.requires_grad)
    setattr(stand_in, _STAND_IN_FOR, id(table))
    return stand_in


class _Compiler:
    """The decisions that `_private.dynamo` asks for."""

    def __init__(self) -> None:
        self._handles: weakref.WeakValueDictionary[int, _Handle] = weakref.WeakValueDictionary()
        self._of_layers: weakref.WeakKeyDictionary[Any, _Handle] = weakref.WeakKeyDictionary()
        self.is_hooked = False
        self.failure: str | None = None
        # By `_kind_of` a parameter: the function that has been compiled again on its account.
        self.given_back_again: dict[str, CodeType] = {}

    def handle_of(self, tensor: Tensor) -> _Handle:
        """Guards call this too, so one graph serves all tables of a shape.

        A program may drop guards, and pass an ordinary tensor. That gets a handle for one call.
        """
        handle = self._handles.get(id(tensor)) or _Handle(tensor)
        if (tracker := tracker_of(tensor)) and id(tensor) not in tracker.handles:
            self._handles[id(tensor)] = tracker.handles[id(tensor)] = handle
        return handle

    def meet(self, tensor: Tensor) -> Tensor | None:
        if isinstance(tensor, Deferred):
            make_ordinary(tensor)
        elif isinstance(tensor, RowGradient | View):
            _give_back_gradient(tensor)
        elif tracker := tracker_of(tensor):
            if cause := self.failure or _obstacle():
                tracker.give_up(cause)
            else:
                return self.handle_of(tensor).stand_in
        return None

    def edit(self, inputs: list[dynamo.Input]) -> None:
        tables = [
            (each, handle) for each in inputs if (handle := self._handle_for_stand_in(each.example))
        ]
        unfit = [(each, handle) for each, handle in tables if not _can_stay_lazy(each, handle)]
        for each, handle in unfit:
            if (code := each.recompiled_code) and (tracker := tracker_of(handle.table)):
                self.given_back_again[_kind_of(tracker.usage)] = code
        if self.leave_to_torch([each.example for each, _ in unfit], _USED_WHOLE):
            _give_back_the_like({id(x.table) for each, x in tables if _lookups_of(each)})
            dynamo.trace_again()
        for each, handle in tables:
            _replace_lookups(each, handle)
            each.take_flushed_table()
        for each in inputs:
            # An `EmbeddingBags` gives row gradients even when its weight is not tracked.
            if graph_lookups.pools_bags(each.node) and (handle := self._of_bags(each.example)):
                _replace_lookups(each, handle)

    def _handle_for_stand_in(self, example: Tensor) -> _Handle | None:
        return self._handles.get(vars(example).get(_STAND_IN_FOR, 0))

    def _of_bags(self, weight: Tensor) -> _Handle | None:
        for layer in torch_layers.embedding_layers():
            if torch_layers.weight_of(layer) is weight:
                handle = self._handles.get(id(weight)) or _Handle(weight)
                self._handles[id(weight)] = self._of_layers[layer] = handle
                return handle
        return None

    def leave_to_torch(self, examples: list[Tensor], cause: str) -> bool:
        handles = filter(None, map(self._handle_for_stand_in, examples))
        trackers = [tracker for handle in handles if (tracker := tracker_of(handle.table))]
        for tracker in trackers:
            tracker.give_up(cause)
        return bool(trackers)

    def give_up(self, error: Exception) -> None:
        self.failure = notices.report_failure(error)
        if trackers := all_tracked():
            for tracker in trackers:
                tracker.give_up(self.failure)
            dynamo.trace_again()


def _obstacle() -> str | None:
    """Why no table can stay lazy in the function that is being traced, if none can."""
    if dynamo.compiles_backward():
        return "torch.compile compiles its backward pass too, by `compiled_autograd`"
    if internals.is_tracing():
        return "a function under torch.compile uses it within a transform, such as `vmap`"
    return None


def _give_back_the_like(looked_up: set[int]) -> None:
    """Give back what would cost another compilation, but no table that this graph looks up."""
    for tracker in all_tracked():
        cause = why_it_would_be_given_back(tracker.usage)
        if cause and id(tracker.param) not in looked_up:
            tracker.give_up(cause)


def _give_back_gradient(gradient: RowGradient | View) -> None:
    """Under catch-up, a dense gradient gives the same result, and the compiler can trace it."""
    usage = (gradient.base if isinstance(gradient, View) else gradient).contents.usage
    trackers = all_tracked()
    owner = next((x for x in trackers if x.usage is usage), None)
    if not (owner.may_fall_behind if owner else usage and usage.given_up):
        return  # a plain lazy step needs its rows, so the graph breaks here
    # The function is likely to use the other gradients of that optimizer too.
    siblings = [x for x in trackers if owner and x.lock is owner.lock and _has_rows_to_lose(x)]
    with dispatch.no_torch_function():
        if isinstance(gradient, View):
            gradient.made_real("torch.compile")
        else:
            gradient.make_plain("torch.compile")
    for tracker in {owner, *siblings} if owner else ():
        tracker.give_up(_GRADIENT_USED)
    if owner:
        dynamo.trace_again()


def _has_rows_to_lose(tracker: Tracker) -> bool:
    return tracker.may_fall_behind and isinstance(tracker.param.grad, RowGradient | View)


def _lookups_of(table: dynamo.Input) -> dict[fx.Node, fx.Node]:
    """The users of a graph's input that only look it up, each with the node that it looks up in."""
    found = {}
    for user in table.node.users:
        inner = table.in_checkpoint(user)
        if graph_lookups.read(user, table.node):
            found[user] = table.node
        elif inner and all(graph_lookups.read(node, inner) for node in inner.users):
            found[user] = inner
    return found


def _can_stay_lazy(table: dynamo.Input, handle: _Handle) -> bool:
    tracker, users = tracker_of(handle.table), table.node.users
    if not (tracker and users):
        return True
    if tracker.param is not handle.table:
        return False  # it is a slot or an alias, and the graph could not tell what it overlaps
    if tracker.is_stock and not tracker.gives_row_gradients:
        return False
    if len(_lookups_of(table)) == len(users):
        return True
    is_only_read = not (table.is_written or any(map(dynamo.is_differentiated, users)))
    return is_only_read and bool(tracker.usage.looked_up)


def _replace_lookups(table: dynamo.Input, handle: _Handle) -> None:
    lookups = _lookups_of(table)
    if not lookups:
        return
    token = table.add_token(handle)
    for user, looked_up in lookups.items():
        if looked_up is table.node:
            graph_lookups.replace(user, table.node, token)
            continue
        # The token takes the table's place among the inputs of a checkpointed region.
        for node in list(looked_up.users):
            graph_lookups.replace(node, looked_up, looked_up)
        looked_up.meta["example_value"] = token.meta["example_value"]
        looked_up.graph.owning_module.recompile()  # type: ignore[union-attr]
        user.replace_input_with(table.node, token)


_compiler = _Compiler()


def hook_compiler() -> None:
    if not _compiler.is_hooked:
        dynamo.hook(_compiler)
        patching.before_undoing(_forget_hooks)
        _compiler.is_hooked = True


def _forget_hooks() -> None:
    _compiler.is_hooked = False
    _compiler.failure = None


def why_it_would_be_given_back(usage: Usage) -> str | None:
    """Whether the compiler has already had to compile again for a parameter of this kind.

    One function may serve many models, or many blocks of one. If each one's parameter were tracked
    and then given back, each would miss the graph that the last one left, up to Dynamo's limit.
    """
    code = None if usage.looked_up else _compiler.given_back_again.get(_kind_of(usage))
    return _USED_WHOLE if code and dynamo.has_graphs(code) else None


def _kind_of(usage: Usage) -> str:
    """Embedding layers go by their name and shape. All other parameters are of one kind."""
    return usage.name if usage.in_embedding_layer else ""


def is_hooked() -> bool:
    """Whether lookups in a graph will be replaced."""
    return _compiler.is_hooked and _compiler.failure is None
