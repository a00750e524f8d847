"""Tables under torch.compile.

The compiler traces a table as an ordinary parameter: see `_private.dynamo`. In the finished graph,
each known lookup becomes our operator, which is the same whether rows are behind or not, so steps
and flushes compile nothing. A graph that only reads the table in other ways, as an evaluation does,
gets it flushed at each call. Any other use gives the table back to torch for good.
"""

import weakref
from types import CodeType
from typing import NamedTuple

from torch import Tensor, fx

from dualadam import notices, patching, torch_layers
from dualadam.torch._private import dispatch, dynamo, internals, unsafe
from dualadam.torch.core.aliases import plain_class
from dualadam.torch.core.leaving import all_absent, leave_before_compiling
from dualadam.torch.core.request import Lookup
from dualadam.torch.core.table import Table, all_tracked, make_current, table_of
from dualadam.torch.features import graph_lookups, lookup_operator
from dualadam.torch.features.deferred import Deferred, make_ordinary
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.gradients.views import View

_USED_WHOLE = "a function under torch.compile has a use for it that is no plain lookup"
_GRADIENT_USED = "a function under torch.compile uses its gradient"
_STAND_IN_FOR = "_dualadam_table"  # the attribute of a stand-in that holds the id of its table


class _Made(NamedTuple):
    stand_in: Tensor
    token: Tensor


class _Handle:
    """What compiled code needs of one table. Its table or its `EmbeddingBags` keeps it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._anchor = lookup_operator.Anchor(tensor)
        self._form: tuple[object, ...] = ()
        self._made: _Made | None = None  # for a table of that form

    @property
    def tensor(self) -> Tensor:
        return self._anchor.table

    @property
    @internals.never_compiled
    def stand_in(self) -> Tensor | None:
        return self._made_for_table().stand_in if table_of(self.tensor) else None

    @property
    @internals.never_compiled
    def token(self) -> Tensor:
        return self._made_for_table().token

    @property
    @internals.never_compiled
    def flushed(self) -> Tensor:
        make_current(self.tensor, "torch.compile")
        return self.tensor

    def _made_for_table(self) -> _Made:
        table = self.tensor
        with dispatch.no_torch_function():
            layout = table.shape, table.stride(), table.dtype, table.device
            form = *layout, table.requires_grad, internals.identity(table)
            if self._made is None or form != self._form:
                self._made = _Made(_stand_in_for(table), self._anchor.new_token())
                self._form = form
        return self._made


def _stand_in_for(table: Tensor) -> Tensor:
    kind = plain_class(table) if table_of(table) else type(table)
    stand_in: Tensor = dispatch.subclass_of(kind, unsafe.blank_like(table), table.requires_grad)
    setattr(stand_in, _STAND_IN_FOR, id(table))
    return stand_in


class _Compiler:
    """The decisions that `_private.dynamo` asks for."""

    def __init__(self) -> None:
        self._handles: weakref.WeakValueDictionary[int, _Handle] = weakref.WeakValueDictionary()
        self._of_layers: weakref.WeakKeyDictionary[object, _Handle] = weakref.WeakKeyDictionary()
        self.is_hooked = False
        self.failure: str | None = None
        # By `_kind_of` a parameter: the function that has been compiled again on its account.
        self.given_back_again: dict[str, CodeType] = {}

    def handle_of(self, tensor: Tensor) -> _Handle:
        """Guards call this too, so one graph serves all tables of a shape.

        A program may drop guards, and pass an ordinary tensor. That gets a handle for one call.
        """
        handle = self._handles.get(id(tensor)) or _Handle(tensor)
        table = table_of(tensor)
        if table and id(tensor) not in table.aliases.handles:
            self._handles[id(tensor)] = handle
            table.keep_handle(tensor, handle)
        return handle

    def meet(self, tensor: Tensor) -> Tensor | None:
        table = table_of(tensor)
        if isinstance(tensor, Deferred):
            make_ordinary(tensor)
        elif isinstance(tensor, RowGradient | View):
            _give_back_gradient(tensor)
        elif table:
            cause = self.failure or _obstacle()
            if not cause:
                return self.handle_of(tensor).stand_in
            table.give_up(cause)
        return None

    def edit(self, inputs: list[dynamo.Input]) -> None:
        for absent in all_absent():
            if absent.uses.away and any(each.example is absent.param for each in inputs):
                absent.keep_class()
        handles = (self._handle_for_stand_in(each.example) for each in inputs)
        tables = [(each, handle) for each, handle in zip(inputs, handles, strict=True) if handle]
        unfit = [(each, handle) for each, handle in tables if not _can_stay_lazy(each, handle)]
        for each, handle in unfit:
            table = table_of(handle.tensor)
            if table and each.recompiled_code:
                self.given_back_again[_kind_of(table)] = each.recompiled_code
        if self.leave_to_torch([each.example for each, _ in unfit], _USED_WHOLE):
            _give_back_the_like({id(x.tensor) for each, x in tables if _lookups_of(each)})
            dynamo.trace_again()
        have_left = [_leave_if_no_gain(each, handle) for each, handle in tables]
        if any(have_left):
            dynamo.trace_again()
        for each, handle in tables:
            _replace_lookups(each, handle)
            each.take_flushed_table()
        # An `EmbeddingBags` gives row gradients even when its weight is not tracked.
        for each in inputs:
            of_bags = self._of_bags(each.example) if graph_lookups.pools_bags(each.node) else None
            if of_bags:
                _replace_lookups(each, of_bags)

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
        tables = list(filter(None, (table_of(handle.tensor) for handle in handles)))
        for table in tables:
            table.give_up(cause)
        return bool(tables)

    def give_up(self, error: Exception) -> None:
        self.failure = notices.report_failure(error)
        tables = all_tracked()
        if tables:
            for table in tables:
                table.give_up(self.failure)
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
    for table in all_tracked():
        cause = why_it_would_be_given_back(table)
        if cause and id(table.param) not in looked_up:
            table.give_up(cause)


def _give_back_gradient(gradient: RowGradient | View) -> None:
    """Under catch-up, a dense gradient gives the same result, and the compiler can trace it."""
    reference = (gradient.base if isinstance(gradient, View) else gradient).contents.owner
    owner = reference() if reference else None
    if not isinstance(owner, Table):
        return
    tracked = all_tracked()
    is_tracked = owner in tracked
    if not (owner.may_fall_behind if is_tracked else owner.uses.given_up):
        return  # a plain lazy step needs its rows, so the graph breaks here
    # The function is likely to use the other gradients of that optimizer too.
    siblings = [x for x in tracked if x.shared is owner.shared and _has_rows_to_lose(x)]
    with dispatch.no_torch_function():
        if isinstance(gradient, View):
            gradient.made_real("torch.compile")
        else:
            gradient.make_plain("torch.compile")
    if is_tracked:
        for table in {owner, *siblings}:
            table.give_up(_GRADIENT_USED)
        dynamo.trace_again()


def _has_rows_to_lose(table: Table) -> bool:
    return table.may_fall_behind and isinstance(table.param.grad, RowGradient | View)


def _lookups_of(tensor: dynamo.Input) -> dict[fx.Node, fx.Node]:
    """The users of a graph's input that only look it up, each with the node that it looks up in."""
    found = {}
    for user in tensor.node.users:
        inner = tensor.in_checkpoint(user)
        if graph_lookups.read(user, tensor.node):
            found[user] = tensor.node
        elif inner and all(graph_lookups.read(node, inner) for node in inner.users):
            found[user] = inner
    return found


def _can_stay_lazy(tensor: dynamo.Input, handle: _Handle) -> bool:
    table = table_of(handle.tensor)
    users = tensor.node.users
    if not (table and users):
        return True
    if table.param is not handle.tensor:
        return False  # it is a slot or an alias, and the graph could not tell what it overlaps
    if table.shared.is_stock and not table.gives_row_gradients:
        return False
    if len(_lookups_of(tensor)) == len(users):
        return True
    is_only_read = not (tensor.is_written or any(map(dynamo.is_differentiated, users)))
    return is_only_read and bool(table.uses.looked_up)


def _leave_if_no_gain(tensor: dynamo.Input, handle: _Handle) -> bool:
    """Returns whether the table has left.

    Only a function's first graph decides this. It may serve many tables, and if each one left, each
    would cost a compilation, up to Dynamo's limit.
    """
    table = table_of(handle.tensor)
    if not table or tensor.recompiled_code:
        return False
    lookups: list[Lookup[fx.Node]] = []
    for user, looked_up in _lookups_of(tensor).items():
        if dynamo.is_differentiated(user):
            nodes = [user] if looked_up is tensor.node else list(looked_up.users)
            lookups += filter(None, (graph_lookups.read(node, looked_up) for node in nodes))
    sizes = [dynamo.likely_size(lookup.ids) for lookup in lookups]
    with table.lock, dispatch.no_torch_function():
        return leave_before_compiling(table, sizes, all(lookup.sparse for lookup in lookups))


def _replace_lookups(tensor: dynamo.Input, handle: _Handle) -> None:
    lookups = _lookups_of(tensor)
    if not lookups:
        return
    token = tensor.add_token(handle)
    for user, looked_up in lookups.items():
        if looked_up is tensor.node:
            graph_lookups.replace(user, tensor.node, token)
            continue
        # The token takes the table's place among the inputs of a checkpointed region.
        for node in list(looked_up.users):
            graph_lookups.replace(node, looked_up, looked_up)
        looked_up.meta["example_value"] = token.meta["example_value"]
        looked_up.graph.owning_module.recompile()  # type: ignore[union-attr]
        user.replace_input_with(tensor.node, token)


_compiler = _Compiler()


def hook_compiler() -> None:
    if not _compiler.is_hooked:
        dynamo.hook(_compiler)
        patching.before_undoing(_forget_hooks)
        _compiler.is_hooked = True


def _forget_hooks() -> None:
    _compiler.is_hooked = False
    _compiler.failure = None


def why_it_would_be_given_back(table: Table) -> str | None:
    """Whether the compiler has already had to compile again for a parameter of this kind.

    One function may serve many models, or many blocks of one. If each one's parameter were tracked
    and then given back, each would miss the graph that the last one left, up to Dynamo's limit.
    """
    code = None if table.uses.looked_up else _compiler.given_back_again.get(_kind_of(table))
    return _USED_WHOLE if code and dynamo.has_graphs(code) else None


def _kind_of(table: Table) -> str:
    """Embedding layers go by their name and shape. All other parameters are of one kind."""
    return table.place.name if table.place.in_embedding_layer else ""


def is_hooked() -> bool:
    """Whether lookups in a graph will be replaced."""
    return _compiler.is_hooked and _compiler.failure is None
