"""One table's part in a step: reading its gradient, gathering the facts, and acting on `decide`."""

import dataclasses
import math
import operator

import torch
from torch import Tensor

from dualadam import spec
from dualadam.decisions import Dense, Lazy, Stock
from dualadam.kernels import sums
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.executor import Update
from dualadam.kernels.contract.gradient import Gradient
from dualadam.ledger import Batch
from dualadam.torch._private import dispatch, internals, memory
from dualadam.torch.core import worth
from dualadam.torch.core.aliases import LINK, State, is_tracked, why_untrackable
from dualadam.torch.core.binding import Binding, Form, ParamState, Subject, bind, signature
from dualadam.torch.core.complaints import bad_index, id_error, warn_if_it_recurs
from dualadam.torch.core.decide import UNSEEN, Facts, StockFacts, Uses, decide, why_ruled_out
from dualadam.torch.core.groups import Settings
from dualadam.torch.core.table import Table, make_current, table_of
from dualadam.torch.gradients import guard, sparse
from dualadam.torch.gradients.contents import Contents
from dualadam.torch.gradients.penalty import Penalty
from dualadam.torch.gradients.row_gradient import RowGradient, is_rows, wrap
from dualadam.torch.gradients.views import View

_PENALIZED = "its penalty in the loss takes one pass over it at each step"
# What an update holds between steps, so that it keeps no gradient alive.
NO_GRADIENT = Gradient(None, torch.empty(0, device="meta"))
_NO_COEFFICIENTS = spec.Coefficients((), ())


@dataclasses.dataclass(slots=True, eq=False)
class TableUpdate(Update):
    """An executor's `Update`, with what the optimizer needs to know of it."""

    table: Table
    decision: Lazy | Dense
    binding: Binding
    most_entries: float  # up to this many, a lazy step is sure to be the faster one
    penalty: Penalty | None = None  # which the kernel adds to the gradient
    # The size of the batch, as the ledger's `Batch` has it.
    entries: int = 0
    rows: int = 0

    def refill(self, state: ParamState) -> bool:
        """Take the next gradient of a steady table. False if it needs a new decision.

        This looks at all that can change without the table's hearing of it. With few ids, a step
        is mostly this method, so it calls little.
        """
        table = self.table
        param = table.param
        binding = self.binding
        grad = internals.get_grad(param)
        gradient: Gradient | None
        if type(grad) is RowGradient and grad.contents.form is binding.form:
            contents = grad.contents
            if contents.penalty or contents.dense is not None:
                return False
            gradient = contents.parts[0] if len(contents.parts) == 1 else grad.entries()
        else:
            gradient = _if_of_form(grad, binding.form, is_on_stream=table.stream is not None)
        if gradient is None:
            return False
        ids = gradient.ids
        self.entries = self.rows = 0 if ids is None else ids.numel()
        if ids is not None and self.entries > self.most_entries:
            batch = worth.batch_of(table, [ids], is_sparse=type(grad) is Tensor)
            self.rows = int(batch.rows)
            if worth.why_too_dear(table, batch):
                return False

        if param.__dict__.get(LINK) is not table.steady_link:
            return False
        last = table.last_step
        if last:  # it is behind, so any change within a tensor would have flushed it
            if not all(map(operator.is_, map(state.get, binding.slot_names), last.tensors[1:])):
                return False
        elif signature(param, state, binding.slot_names) != binding.signature:
            return False
        if table.watcher:
            table.before_write()
        self.gradient = gradient
        return table.is_steady

    def finish(self) -> None:
        """After a step that was decided anew."""
        table = self.table
        decision = self.decision
        uses = table.uses
        if isinstance(decision, Lazy) and (uses.flushed_by or self.penalty):
            table.tally.explain(_PENALIZED if self.penalty else uses.flushed_by)
        if isinstance(decision, Dense) and is_passing(decision.cause, uses):
            let_gradient_shrink(table)
        table.after_step(decision, self.binding)
        if table.shared.is_stock:
            warn_if_it_recurs(table, decision, uses)


def _if_of_form(grad: Tensor | None, form: Form, is_on_stream: bool) -> Gradient | None:
    index_dims: int | None = 1
    if type(grad) is RowGradient:
        if not is_rows(grad) or grad.contents.penalty or grad.contents.captured:
            return None
        gradient = grad.entries()
    elif type(grad) is not Tensor:
        return None
    elif grad.is_sparse:
        if is_on_stream and guard.was_captured(grad):
            return None
        index_dims = grad.sparse_dim()
        gradient = sparse.read(grad, index_dims)
    elif grad.layout is torch.strided:
        index_dims = None
        gradient = Gradient(None, grad)
    else:
        return None
    # These are the fields of a `Form`, which takes longer to make. The last is `is_penalized`.
    found = index_dims, gradient.vectors.dtype, grad.shape, grad.device, False
    return gradient if found == form else None


def reuse_decision(table: Table, settings: Settings, state: ParamState) -> TableUpdate | None:
    """The table's update, if it is steady and its last decision still holds."""
    if table.stream is not None:
        table.take_turn()
    binding = table.binding
    if not (table.is_steady and table.decision and binding and binding.serves(settings)):
        return None
    if cuda.is_capturing() or ("step" not in state and settings.rule.needs_step_count):
        return None
    operand = table.last_step.operand if table.last_step else binding.operand
    update = TableUpdate(
        operand,
        NO_GRADIENT,
        _NO_COEFFICIENTS,
        noise_key=0,
        table=table,
        decision=table.decision,
        binding=binding,
        most_entries=_most_entries(table),
    )
    return update if update.refill(state) else None


def decide_anew(table: Table, settings: Settings, state: ParamState) -> TableUpdate:
    """Decide the table's step, and get it ready for that. No value or state changes."""
    table.unsettle()
    catch_up = settings.rule.catch_up
    penalty = _penalty_of(table, catch_up)
    gradient, index_dims = _read(table, penalty)
    if catch_up or settings.auto_sparse or is_tracked(table.param):
        _notice_unheard_changes(table, settings, state, has_rows=index_dims is not None)
    batch = worth.note_batch(table, table.gradient)
    decision = decide(facts_of(table, settings, state, batch))
    assert not isinstance(decision, Stock)
    # A program may make a warning an error, which must not leave a step half taken. The stock step
    # of the other parameters has been taken by now, so beside that one the warning comes last.
    if not table.shared.is_stock:
        warn_if_it_recurs(table, decision, table.uses)
    if isinstance(decision, Dense) and catch_up and index_dims is not None:
        gradient = Gradient(None, _dense(table, gradient))
        index_dims = penalty = None

    grad = table.gradient
    form = Form(index_dims, gradient.vectors.dtype, grad.shape, grad.device, penalty is not None)
    binding = _binding(table, settings, state, form)
    is_behind = table.state is State.BEHIND
    operand = (
        table.last_step.operand if is_behind and table.last_step else binding.with_slots(state)
    )
    if operand.lag and not is_behind:
        table.track_with(operand.buffers)
        if table.aliases.is_in_an_earlier_call():  # The decision knew nothing of the plain slots.
            return decide_anew(table, settings, state)
    if not penalty:  # a penalty's snapshot may be able to undo the step, and then needs no copy
        table.before_write()
    if operand.lag:
        table.fall_behind(operand, binding.executor)
    return TableUpdate(
        operand,
        gradient,
        _NO_COEFFICIENTS,
        noise_key=0,
        table=table,
        decision=decision,
        binding=binding,
        most_entries=_most_entries(table),
        penalty=penalty,
        entries=int(batch.entries),
        rows=int(batch.rows),
    )


# The facts.


def facts_of(
    table: Table,
    settings: Settings | None,
    state: ParamState,
    batch: Batch,
    stock: StockFacts | None = None,
) -> Facts:
    """`settings` is None for a stock group that no rule of ours matches.

    With `stock`, the only question is whether the stock step is to take the table. So the search
    for other readers of its memory is left out where it only chooses between our two steps. That
    search also brings the table's list of aliases up to date.
    """
    grad = table.gradient
    catch_up = bool(settings and settings.rule.catch_up)
    filled_in_by = None
    index_dims: int | None = None
    if isinstance(grad, RowGradient):
        index_dims = 1
        if not is_rows(grad):
            filled_in_by = grad.contents.cause or UNSEEN
    elif grad.is_sparse:
        index_dims = grad.sparse_dim()
    auto_sparse = bool(settings and settings.auto_sparse)
    is_ruled_out = why_ruled_out(table.uses, is_small=auto_sparse and table.place.is_small)
    too_dear = worth.why_too_dear(table, batch) if index_dims else None
    is_moot = is_ruled_out or (stock and (stock.objection or not stock.is_cheaper))
    may_fall_behind = catch_up and index_dims == 1 and not is_moot
    return Facts(
        uses=table.uses,
        catch_up=catch_up,
        auto_sparse=auto_sparse,
        is_small=table.place.is_small,
        is_tracked=table.state is not State.PLAIN,
        exposure=_exposure(table, state) if may_fall_behind else None,
        lacks_warm_up=catch_up and _lacks_warm_up(table, grad),
        index_dims=index_dims,
        filled_in_by=filled_in_by,
        is_penalized=_penalty_of(table, catch_up) is not None,
        too_dear=too_dear,
        stock=stock,
    )


def _most_entries(table: Table) -> float:
    prices = table.ledger.prices
    return prices.most_entries(table.ledger.batch.is_sparse) if prices else math.inf


def _penalty_of(table: Table, catch_up: bool) -> Penalty | None:
    """The penalty in the table's gradient, if a lazy step can apply it."""
    grad = internals.get_grad(table.param)
    penalty = grad.contents.penalty if type(grad) is RowGradient else None
    return penalty if penalty and catch_up and penalty.weights.are_those_of(table) else None


def _lacks_warm_up(table: Table, grad: Tensor) -> bool:
    if not (cuda.is_capturing() or (guard.was_captured(grad) and not table.is_capturable)):
        return False
    lag = table.binding.operand.lag if table.binding else None
    return not (lag and lag.on_device and table.last_step and table.last_step.operand.lag is lag)


def _exposure(table: Table, state: ParamState) -> str | None:
    if table.state is State.BEHIND:
        return None
    tensors = [table.param, *(x for x in state.values() if torch.is_tensor(x) and x.dim())]
    return why_untrackable(tensors) or table.find_exposure([x for x in tensors if not x.is_sparse])


# Before and after the decision.


def _read(table: Table, penalty: Penalty | None) -> tuple[Gradient, int | None]:
    """The gradient without that penalty, and the number of dimensions that its ids stand for."""
    grad = table.gradient
    if grad.is_sparse:
        return sparse.read(grad, grad.sparse_dim()), grad.sparse_dim()
    if type(grad) is RowGradient:
        return grad.entries() if penalty else grad.rows(), 1
    if grad.layout is not torch.strided:
        raise TypeError(
            f"The gradient of the {table.label} has layout {grad.layout}. Convert it with "
            "`.to_sparse_coo()` or `.to_dense()`."
        )
    return Gradient(None, grad.made_real("step") if isinstance(grad, View) else grad), None


def _notice_unheard_changes(
    table: Table, settings: Settings, state: ParamState, has_rows: bool
) -> None:
    """Let the table act on all that it could not hear of."""
    catch_up = settings.rule.catch_up
    if table_of(table.param) is not table:
        make_current(table.param, "another optimizer's step")
        table.stop_tracking()  # `torch.utils.swap_tensors` may have taken the link away
    if catch_up and (has_rows or table.stream is not None):
        table.take_turn()
    table.flush_if_viewed()
    if table.state is State.BEHIND and _has_new_slots(table, state):
        table.forget_last_step()
    table.judge(has_rows)
    uses = table.uses
    if uses.read_by and not _penalty_of(table, catch_up):
        table.note(flushed_by=uses.flushed_by or uses.read_by)
    table.follow(settings)


def _has_new_slots(table: Table, state: ParamState) -> bool:
    """Whether the user has replaced a slot since the last step."""
    if not (table.binding and table.last_step):
        return True
    slots = map(state.get, table.binding.slot_names)
    return not all(map(operator.is_, slots, table.last_step.tensors[1:]))


def _binding(table: Table, settings: Settings, state: ParamState, form: Form) -> Binding:
    subject = Subject(table.whole, table.param, table.label)
    binding = table.binding
    if binding and binding.form == form and _still_fits(table, binding, state, settings.rule):
        if binding.settings is not settings:
            binding = binding.with_settings(settings, subject)
        if binding:
            return binding
    guard.reattach(table.param)
    table.forget_last_step()
    for tensor in filter(torch.is_tensor, state.values()):
        if table_of(tensor) is not table:
            make_current(tensor, "another optimizer's step")
    return bind(subject, settings, state, form, table.shared.executors)


def _still_fits(table: Table, binding: Binding, state: ParamState, rule: spec.Rule) -> bool:
    if "step" not in state and rule.needs_step_count:
        return False
    if table.state is State.BEHIND:  # then any change to a tensor would have flushed it
        return bool(table.last_step and table.last_step.operand.layout is binding.operand.layout)
    return binding.signature == signature(table.param, state, binding.slot_names)


def _dense(table: Table, gradient: Gradient) -> Tensor:
    grad = table.gradient
    if type(grad) is RowGradient and grad.contents.penalty:
        return grad.filled_in("a penalty")  # or it would have to copy the weights too
    if grad.is_sparse and cuda.is_gpu(grad.device) and grad.sparse_dim() == 1:
        dense = torch.zeros(grad.shape, dtype=gradient.sum_dtype, device=grad.device)
        return sums.add_to(gradient, dense).to(grad.dtype)  # which never waits
    if grad.is_sparse and bad_index(grad) is not None:
        raise id_error(table)
    if grad.is_sparse and grad.dtype != gradient.sum_dtype:
        grad = sparse.summed(grad)
    return grad.to_dense()


def is_passing(cause: str, uses: Uses) -> bool:
    """Whether a dense gradient with this cause is likely to be followed by row gradients."""
    return cause in (UNSEEN, uses.left_to_torch_by)


def let_gradient_shrink(table: Table) -> None:
    """Under `zero_grad(set_to_none=False)`, a plain gradient would stay dense for good."""
    grad = table.param.grad
    is_lazy = table.may_fall_behind and table.wants_row_gradients
    if not is_lazy or grad is None or not dispatch.is_plain(grad):
        return
    if not memory.has_other_users(grad):
        contents = Contents([], dense=grad.detach(), cause=UNSEEN, owner=table.reference)
        table.param.grad = wrap(grad, contents)
