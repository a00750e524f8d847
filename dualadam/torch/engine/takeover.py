"""Under `lazify`: stepping the tables of a stock optimizer, and leaving it all else.

Just before the stock step reads the gradients, the tables are chosen, and the stock step passes
them over. They take our step once it has ended, so if it raises, they have not moved. A table whose
step we cannot match is *handed back*: it is flushed and made plain, and the stock step finds its
gradient as usual. After any failure of ours, all are handed back for good.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from itertools import filterfalse
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from dualadam.decisions import Dense, Stock
from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch, internals
from dualadam.torch.core import decide, worth
from dualadam.torch.core.cohort import NewCount
from dualadam.torch.core.complaints import warn_if_it_recurs
from dualadam.torch.core.decide import StockFacts, Uses
from dualadam.torch.core.groups import Group, Settings
from dualadam.torch.core.prices import Effort, bytes_of
from dualadam.torch.core.step import Work
from dualadam.torch.core.table import Table
from dualadam.torch.core.update import facts_of, is_passing, let_gradient_shrink
from dualadam.torch.engine import stock, stock_code, stock_step
from dualadam.torch.engine.matching import Matcher, objection_to
from dualadam.torch.engine.stock_engine import Arguments, StockEngine, closure_of, why_ruled_out
from dualadam.torch.engine.verdicts import SelfTest, Verdicts
from dualadam.torch.gradients.contents import check_same_side
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.state.slots import UnfitStateError

Closure = Callable[[], object] | None
_LISTED_TWICE = "it is listed twice in the param groups, and so takes two steps at a time"


class _HandedBack(NamedTuple):
    table: Table
    group: Group
    decision: Stock
    uses: Uses  # those that have led to it


class Takeover(StockEngine):
    """The engine behind an optimizer that steps with the code of the stock class `kind`."""

    def __init__(self, optimizer: Optimizer, kind: type, self_test: SelfTest) -> None:
        self._matcher = Matcher(optimizer, kind)
        self.kind = kind
        match = stock.MATCHES[kind]
        new_count: NewCount = internals.new_stock_count if match.counts_steps else None
        if self._matcher.is_sparse_adam:
            new_count = _plain_count
        super().__init__(optimizer, match.rule_type, new_count)
        # Whether `after_step` has more to do than to count the step. One that raises leaves it set.
        self._is_stepping = False
        self._verdicts = Verdicts(self_test)
        self._candidates: list[list[Table]] = []  # of each group, those that may be looked up
        # These describe the step that is under way.
        self._work: list[Work] = []
        self._handed_back: list[_HandedBack] = []
        self._replaced: list[tuple[Tensor, Tensor | None]] = []  # parameters and their gradients
        self._had_state: set[int] = set()  # the ids of the parameters that had state before it

    @property
    def _stock(self) -> Optimizer:
        """Within a step, the optimizer is alive."""
        optimizer = self._optimizer()
        assert isinstance(optimizer, Optimizer)
        return optimizer

    @property
    def may_take_tables(self) -> bool:
        return any(not x.uses.given_up for tables in self._candidates for x in tables)

    def options(self, group: Group) -> Mapping[str, object]:
        return self._matcher.options(group)

    def effort(self, group: Group) -> Effort | None:
        return self._matcher.effort(group)

    # Between steps.

    def regroup(self) -> None:
        super().regroup()
        self._matcher.cache.forget()
        for table in self._listed_twice:
            table.unsettle()  # Its next step then gives it up.
        self._candidates = [list(filter(_is_candidate, tables)) for tables in self.by_group]
        if self.stopped or not any(self._candidates):
            self._candidates = []

    def follow(self, table: Table, group: Group) -> None:
        self._note_if_given_up(table)
        if table.recorder and not why_ruled_out(table):
            return
        if not _is_candidate(table) or self.stopped:
            table.make_ordinary()
            table.tally.explain(why_ruled_out(table))
            return
        if self._matcher.is_sparse_adam:
            return
        match = self._matcher.match(group)
        if isinstance(match, Settings) and not (table.uses.given_up or objection_to(table, group)):
            table.follow(match)
        elif table.uses.looked_up is None:
            table.track()  # only to learn whether it is looked up, and so deserves a warning

    def stop(self, cause: str) -> None:
        self._candidates = []
        self._work = []
        self._handed_back = []
        super().stop(cause)

    def leave(self) -> None:
        super().leave()
        if self._optimizer() is not None:
            stock_step.lift_restriction(self._stock)  # which a step that has raised leaves behind

    # Before the stock step.

    def before_step(
        self, args: tuple[object, ...], kwargs: dict[str, object], is_compiled: bool
    ) -> Arguments | None:
        """Choose the tables within the closure, so that this follows all hooks and any backward."""
        optimizer = self._stock
        if self._is_stepping:  # The last step has raised.
            self._work = []
            self._replaced = []  # The program may have cleared those gradients since, unheard.
            self._finish_step(optimizer)
        self._begin_step()
        # `_choose_tables` follows the groups too, which is enough while the last `Step` is kept.
        if not (self.shared.step and self._candidates):
            self.start()
        closure = cast(Closure, closure_of(args, kwargs))
        self._is_stepping = bool(self._candidates or closure)
        if not self._is_stepping:
            self._ready_for_stock_step(optimizer, self.tables.values())
            return None
        ours = functools.partial(self._closure_and_choice, optimizer, closure, is_compiled)
        return args[:1] + args[2:], kwargs | {"closure": ours}

    @internals.never_traced
    def _closure_and_choice(
        self, optimizer: Optimizer, closure: Closure, is_compiled: bool
    ) -> object:
        loss = None
        if closure is not None:
            loss = closure()
            self.stopwatch.start()  # It starts again, since the closure's time is the program's.
        with self.lock, dispatch.no_torch_function():
            self._without_harm(self._choose_tables)
            taken = _tables_in(self._work)
            is_taken = set(taken).__contains__
            self._ready_for_stock_step(optimizer, filterfalse(is_taken, self.tables.values()))
            self._had_state = set(map(id, optimizer.state))
            if is_compiled:
                for table in taken:
                    table.keep_class()
            self._pass_over(optimizer, taken, is_compiled)
        return loss

    def _pass_over(self, optimizer: Optimizer, tables: list[Table], is_compiled: bool) -> None:
        """Keep the stock step off these tables."""
        # Compiled code gathers the parameters once, and then checks which have a gradient.
        # SparseAdam has no method for that, but we know that its step will not refuse the others.
        if is_compiled or self._matcher.is_sparse_adam:
            for table in tables:
                self._replace_gradient(table.whole, None)
        elif tables:
            stock_step.restrict(optimizer, passed_over={id(table.whole) for table in tables})

    def _choose_tables(self) -> None:
        self._update()
        if not self._candidates:
            return
        optimizer = self._stock
        obstacle = self._matcher.obstacle(optimizer)
        is_capturing = cuda.is_capturing()
        for group, candidates in zip(optimizer.param_groups, self._candidates, strict=False):
            if not candidates:
                continue
            match = obstacle or self._matcher.match(group)  # its settings, or why it has none
            # A table can go on as before only if its last step had options of this kind.
            kind = match.kind if isinstance(match, Settings) and not is_capturing else None
            tables = []
            for table in candidates:
                grad = internals.get_grad(table.param)
                if grad is None and table.whole.grad is None:
                    table.stop_tracking_if_frozen()
                    continue
                binding = table.binding
                is_steady = table.is_steady and binding and binding.settings.kind == kind
                is_as_before = is_steady and (type(grad) is RowGradient or _is_alike(table, grad))
                if is_as_before or self._take_or_hand_back(optimizer, table, group, match):
                    tables.append(table)
            if tables and isinstance(match, Settings):
                self._work.append((group, match, tables))

    @torch.no_grad()
    def _take_or_hand_back(
        self, optimizer: Optimizer, table: Table, group: Group, match: Settings | str
    ) -> bool:
        """Returns whether the table is to take our step."""
        grad = table.whole.grad
        assert grad is not None
        table.judge(has_rows=isinstance(grad, RowGradient) or grad.is_sparse)
        if cuda.is_capturing():
            table.take_turn()  # which gives the table up, unless it is capturable
        objection = objection_to(table, group) or (match if isinstance(match, str) else None)
        if table in self._listed_twice:
            table.give_up(_LISTED_TWICE)
        settings = match if isinstance(match, Settings) else None
        state = optimizer.state.get(table.whole) or {}
        batch = worth.note_batch(table, grad)
        stock_facts = StockFacts(
            objection,
            in_embedding_layer=table.place.in_embedding_layer,
            is_in_a_job=dist.is_available() and dist.is_initialized(),
            is_first_step_skipped=not state and bool(getattr(optimizer, "found_inf", None)),
            is_cheaper=worth.is_stock_cheaper(table, batch),
        )
        decision = decide.decide(facts_of(table, settings, state, batch, stock_facts))
        if settings and not isinstance(decision, Stock):
            # The self-test compiles the kernels, so it waits until they are known to be needed.
            objection = self._verdicts.of(optimizer, group, settings, table).objection
            decision = Stock(objection) if objection else decision
        if isinstance(decision, Stock):
            self._hand_back(table, group, decision)
        return not isinstance(decision, Stock)

    def _hand_back(self, table: Table, group: Group, decision: Stock) -> None:
        grad = table.whole.grad
        if isinstance(grad, RowGradient):
            check_same_side(grad.contents.captured)
        self._handed_back.append(_HandedBack(table, group, decision, table.uses))
        table.pause(decision)  # torch turns `foreach` off for a list with any subclass in it
        table.tally.explain(decision.cause)
        if decision.is_fallback:
            self._note_fallback(table, decision.cause)

    def _ready_for_stock_step(self, optimizer: Optimizer, tables: Iterable[Table]) -> None:
        """Count the stock step of each, and check its gradient."""
        with_sparse_gradients = []
        for table in tables:
            grad = table.whole.grad
            if grad is not None:
                if not table.recorder:
                    table.tally.count_stock_step()
                if grad.is_sparse:
                    with_sparse_gradients.append((table.whole, grad))
        if with_sparse_gradients:
            # Whether a layer may have `sparse=True` must not depend on its size.
            refusing = stock.refusing_sparse(self.kind, optimizer.param_groups)
            for param, grad in with_sparse_gradients:
                if id(param) in refusing:
                    self._replace_gradient(param, grad.detach().to_dense())

    def _replace_gradient(self, param: Tensor, grad: Tensor | None) -> None:
        """Until the stock step has ended."""
        self._replaced.append((param, param.grad))
        param.grad = grad
        self._is_stepping = True

    # After the stock step.

    def after_step(self) -> None:
        optimizer = self._stock
        # If a subclass's step calls that of its parent, torch runs the hooks twice.
        self.awaits_after_step = False
        if self._is_stepping:
            self._finish_step(optimizer)
        if self._recorded:
            self._without_harm(self._after_recorded_step)
        if self._recorded or not self.shared.step:  # A flush would have dropped that step.
            self._without_harm(self._follow_habits)
        self._review_if_due()
        if not (self._candidates or self._recorded):
            refusing = stock.refusing_sparse(self.kind, optimizer.param_groups)
            self._start_idling(self.tables.values(), refusing)
        self.stopwatch.stop()

    def _follow_habits(self) -> None:
        """Record the steps of a table that the program flushes after each, or stop doing so."""
        by_group = zip(self._stock.param_groups, self._candidates, strict=False)
        flushed = [(x, group) for group, tables in by_group for x in tables if x.uses.streak]
        if not (flushed or self._recorded):
            return
        # Most programs never need this, and importing it would add to their start-up.
        from dualadam.torch.features.recording import habits

        all_bytes = sum(bytes_of(table.param) for table in self.tables.values())
        with self.lock, dispatch.no_torch_function():
            ended = [x for x in self._recorded if not x.recorder or habits.end_if_due(x)]
            started = [
                x for x, group in flushed if habits.start_if_due(x, self.effort(group), all_bytes)
            ]
        if ended or started:
            self.follow_anew()
            self._update()

    def _finish_step(self, optimizer: Optimizer) -> None:
        with self.lock, dispatch.no_torch_function():
            stock_step.lift_restriction(optimizer)
            self._restore_gradients()
            work = self._work
            # GradScaler leaves the skipping of a step to a fused optimizer.
            if work and not getattr(optimizer, "found_inf", None):
                self._step_tables(optimizer)
            self._work = []
            if work and not self.shared.step:  # a step that can be repeated has made no state
                names = self._verdicts.state_names(_tables_in(work))
                stock_step.order_state(optimizer, self._had_state, names)
            if self._handed_back:
                self._without_harm(self._follow_again)
        self._is_stepping = False

    def _restore_gradients(self) -> None:
        while self._replaced:
            param, grad = self._replaced.pop()
            param.grad = grad

    def _step_tables(self, optimizer: Optimizer) -> None:
        work = self._work
        steps = self._stepper.steps
        self._without_harm(self._try_our_step)
        if self._stepper.steps == steps:
            self._take_stock_step(optimizer, _tables_in(work))

    def _try_our_step(self) -> None:
        optimizer = self._stock
        work = self._work
        # GradScaler leaves the unscaling to a fused optimizer too.
        scale: Tensor | None = getattr(optimizer, "grad_scale", None)
        scaled = []
        if scale is not None:
            grads = (table.whole.grad for table in _tables_in(work))
            scaled = [(grad.detach(), scale.to(grad.device)) for grad in grads if grad is not None]
        for grad, factor in scaled:
            grad.div_(factor)
        try:
            self.step(work, optimizer.state)
        except Exception as error:
            for grad, factor in scaled:
                grad.mul_(factor)
            if not isinstance(error, UnfitStateError):
                raise
            for group, _, tables in work:
                for table in tables:
                    self._hand_back(table, group, Stock(str(error).rstrip(".")))

    @torch.no_grad()
    def _take_stock_step(self, optimizer: Optimizer, tables: list[Table]) -> None:
        """For tables that the stock step has passed over, and whose own step has failed."""
        self._ready_for_stock_step(optimizer, tables)
        others = [table for table in self.tables.values() if table not in tables]
        self._pass_over(optimizer, others, is_compiled=False)
        try:
            stock_code.bare_step(self.kind)(optimizer)
        finally:
            stock_step.lift_restriction(optimizer)
            self._restore_gradients()

    def _follow_again(self) -> None:
        while self._handed_back:
            table, group, decision, uses = self._handed_back.pop()
            self.follow(table, group)
            table.unpause()
            if is_passing(decision.cause, uses):
                let_gradient_shrink(table)
            warn_if_it_recurs(table, decision, uses)
        self.regroup()


def _plain_count(steps: int, group: Group, param: Tensor) -> int:
    return steps


def _is_alike(table: Table, grad: Tensor | None) -> bool:
    """Whether torch's own gradient has the form of the last step's.

    A table that is not tracked hears of no conversion, and this is how that shows.
    """
    if type(grad) is not Tensor or not table.binding:
        return False
    form = table.binding.form
    # A dense gradient is usual only for a table that is away.
    is_usual = form.index_dims is not None if grad.is_sparse else table.uses.away
    return bool(is_usual) and grad.dtype is form.dtype and grad.device == form.device


def _tables_in(work: list[Work]) -> list[Table]:
    return [table for _, _, tables in work for table in tables]


def _is_candidate(table: Table) -> bool:
    """Whether it may take our step."""
    # The stock step cannot take the gradient of a sharded table as it is, however small.
    is_sharded = table.param is not table.whole
    takes_dense_steps = isinstance(table.uses.away, Dense) and not table.uses.given_up
    return not table.recorder and (is_sharded or takes_dense_steps or not why_ruled_out(table))
