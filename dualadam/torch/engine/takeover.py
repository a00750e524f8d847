"""Under `lazify`: stepping the tables of a stock optimizer, and leaving it all else.

Just before the stock step reads the gradients, the tables are chosen, and the stock step passes
them over. They take our step once it has ended, so if it raises, they have not moved. A table whose
step we cannot match is *handed back*: it is flushed and made plain, and the stock step finds its
gradient as usual. After any failure of ours, all are handed back for good.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from dualadam import notices
from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch, internals
from dualadam.torch.core import decide
from dualadam.torch.core.decide import Stock, StockFacts
from dualadam.torch.core.groups import Group, Settings
from dualadam.torch.core.step import Work
from dualadam.torch.core.table import Table, table_of
from dualadam.torch.core.update import BadIdError, facts_of
from dualadam.torch.distributed import stock_ddp
from dualadam.torch.engine import stock, stock_code, stock_step
from dualadam.torch.engine.engine import Engine
from dualadam.torch.engine.matching import Matcher, objection_to
from dualadam.torch.engine.verdicts import SelfTest, Verdicts
from dualadam.torch.features import compiling
from dualadam.torch.gradients.row_gradient import RowGradient, check_same_side
from dualadam.torch.state.slots import UnfitStateError

Closure = Callable[[], object] | None


class Takeover(Engine):
    """The engine behind a stock optimizer. `kind` is None if its step is not one that we know."""

    def __init__(self, optimizer: Optimizer, warns: bool, self_test: SelfTest) -> None:
        self._matcher = Matcher(optimizer)
        self.kind = self._matcher.kind
        match = stock.MATCHES[self.kind] if self.kind else None
        new_count = internals.new_stock_count if match and match.counts_steps else None
        super().__init__(match.rule_type if match else None, new_count, is_stock=True)
        self.stopped: str | None = None  # why every parameter is left to the stock step for good
        self.has_left = False  # whether `uninstall()` has been called
        self.is_stepping = False  # whether `after_step` is due. A step that raises leaves it set
        self._optimizer = weakref.ref(optimizer)
        self._verdicts = Verdicts(self_test)
        self._may_warn = warns
        self._candidates: list[list[Table]] = []  # of each group, those that may be looked up
        # These describe the step that is under way.
        self._work: list[Work] = []
        self._handed_back: list[tuple[Table, Group]] = []
        self._replaced: list[tuple[Tensor, Tensor | None]] = []  # parameters and their gradients
        self._had_state: set[int] = set()  # the ids of the parameters that had state before it

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return bool, ()  # some subclasses of `Optimizer` pickle all their attributes

    @property
    def may_take_tables(self) -> bool:
        return any(not x.uses.given_up for tables in self._candidates for x in tables)

    def options(self, group: Group) -> Mapping[str, Any]:
        return self._matcher.options(group)

    # Between steps.

    def start(self, optimizer: Optimizer) -> None:
        self._without_harm(self._update, optimizer)

    def _update(self, optimizer: Optimizer) -> None:
        self.update(optimizer.param_groups)
        if not self.stopped:
            stock_ddp.hook_if_distributed()

    def regroup(self) -> None:
        super().regroup()
        self._matcher.cache.forget()
        stock_ddp.follow(self)
        self._candidates = [list(filter(_is_candidate, tables)) for tables in self.by_group]
        if self.kind is None or self.stopped or not any(self._candidates):
            self._candidates = []

    def follow(self, table: Table, group: Group) -> None:
        table.note(given_up=table.uses.given_up or self.stopped)
        if self.shared.may_be_compiled and not _why_ruled_out(table):
            table.note(given_up=compiling.why_it_would_be_given_back(table))
        if not _is_candidate(table) or self.stopped:
            table.make_ordinary()
            table.tally.explain(_why_ruled_out(table))
            return
        if self.kind is None:
            table.tally.explain(self._matcher.unknown_step)
            if table.place.in_embedding_layer:  # nothing else tells that it is looked up
                self._note_fallback(table, self._matcher.unknown_step)
            return
        match = self._matcher.match(group)
        if isinstance(match, Settings) and not (table.uses.given_up or objection_to(table, group)):
            table.follow(match)
        elif table.uses.looked_up is None:
            table.track()  # only to learn whether it is looked up, and so deserves a warning

    def stop(self, cause: str) -> None:
        """Leave every parameter to the stock step, for good."""
        self.stopped = cause
        self._candidates = []
        self._work = []
        self._handed_back = []
        with self.lock, dispatch.no_torch_function():
            for table in self.tables.values():
                table.give_up(cause)
                table.make_ordinary()

    def leave(self) -> None:
        self.stop("dualadam was uninstalled")
        self.has_left = True
        optimizer = self._optimizer()
        if optimizer:
            stock_step.lift_restriction(optimizer)  # which a step that has raised leaves behind

    def _without_harm(self, action: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        """Do something that, if it fails, has written to no table."""
        try:
            action(optimizer)
        except (Warning, BadIdError):
            raise  # the program has made warnings errors, or has built a gradient with bad ids
        except Exception as error:
            if cuda.is_capturing():
                raise  # the graph would record the flush
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.stop(notices.report_failure(error))

    # Before the stock step.

    def before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Choose the tables within the closure, so that this follows all hooks and any backward."""
        if self.is_stepping and self.kind:  # the last step has raised
            self._work = []
            self._replaced = []  # the program may have cleared those gradients since, unheard
            self.after_step(optimizer)
        # The closure looks at the groups too, so while a step is kept, once is enough.
        if not (self.shared.step and self._candidates):
            self.start(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self.is_stepping = bool(self._candidates or closure or not self.kind)
        if not self.is_stepping:
            self._ready_for_stock_step(optimizer, taken=set())
        elif self.kind:
            ours = functools.partial(self._closure_and_choice, optimizer, closure, is_compiled)
            return args[:1] + args[2:], kwargs | {"closure": ours}
        return None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _closure_and_choice(self, optimizer: Optimizer, closure: Closure, is_compiled: bool) -> Any:
        loss = None if closure is None else closure()
        with self.lock, dispatch.no_torch_function():
            self._without_harm(self._choose_tables, optimizer)
            params = [table.whole for _, _, tables in self._work for table in tables]
            taken = set(map(id, params))
            self._ready_for_stock_step(optimizer, taken)
            self._had_state = set(map(id, optimizer.state))
            if is_compiled:
                # Compiled code gathers the parameters once, and then checks which have a gradient.
                for param in params:
                    self._replace_gradient(param, None)
            elif params:
                stock_step.restrict(optimizer, passed_over=taken)
        return loss

    def _choose_tables(self, optimizer: Optimizer) -> None:
        self._update(optimizer)
        if not self._candidates:
            return
        obstacle = self._matcher.obstacle(optimizer)
        is_capturing = cuda.is_capturing()
        for group, candidates in zip(optimizer.param_groups, self._candidates, strict=False):
            if not candidates:
                continue
            match = obstacle or self._matcher.match(group)  # its settings, or why it has none
            tables = []
            for table in candidates:
                binding = table.binding
                is_steady = table.is_steady and binding and binding.settings is match
                has_rows = type(internals.get_grad(table.param)) is RowGradient
                is_as_before = is_steady and has_rows and not is_capturing
                if is_as_before or self._takes(optimizer, table, group, match):
                    tables.append(table)
            if tables and isinstance(match, Settings):
                self._work.append((group, match, tables))

    @torch.no_grad()
    def _takes(
        self, optimizer: Optimizer, table: Table, group: Group, match: Settings | str
    ) -> bool:
        """Whether the table is to take our step. If it takes the stock one, it is handed back."""
        grad = table.whole.grad
        if grad is None:
            table.stop_tracking_if_frozen()
            return False
        table.judge(has_rows=isinstance(grad, RowGradient) or grad.is_sparse)
        if cuda.is_capturing():
            table.take_turn()  # which gives the table up, unless it is capturable
        objection = objection_to(table, group) or (match if isinstance(match, str) else None)
        settings = match if isinstance(match, Settings) else None
        if settings and table.uses.looked_up and not (objection or table.uses.given_up):
            objection = self._verdicts.of(optimizer, group, settings, table).objection
        state = optimizer.state.get(table.whole) or {}
        stock_facts = StockFacts(
            objection,
            in_embedding_layer=table.place.in_embedding_layer,
            has_other_ranks=dist.is_available() and dist.is_initialized(),
            is_first_step_skipped=not state and bool(getattr(optimizer, "found_inf", None)),
        )
        decision = decide.decide(facts_of(table, settings, state, stock_facts))
        if isinstance(decision, Stock):
            self._hand_back(table, group, decision.cause)
        return not isinstance(decision, Stock)

    def _hand_back(self, table: Table, group: Group, cause: str | None) -> None:
        grad = table.whole.grad
        if isinstance(grad, RowGradient):
            check_same_side(grad.contents.captured)
        table.pause()  # torch turns `foreach` off for a list with any subclass in it
        self._handed_back.append((table, group))
        table.tally.explain(table.uses.given_up or decide.DENSE_GRADIENT.cause)
        if cause:
            self._note_fallback(table, cause)

    def _note_fallback(self, table: Table, cause: str) -> None:
        table.tally.explain(cause)
        if self._may_warn and not cause.startswith(notices.FAILED):  # that has had its warning
            self._may_warn = False
            notices.warn(
                f"dualadam leaves the {table.label} to the stock step: {cause}. The result is "
                "right, but no faster. See `optimizer.report()`."
            )

    def _ready_for_stock_step(self, optimizer: Optimizer, taken: set[int]) -> None:
        """For each parameter that is not `taken`: count its stock step, and check its gradient."""
        for key, table in self.tables.items():
            # A wrapper may hold another optimizer, which has taken the table.
            if key not in taken and (self.kind or not table_of(table.whole)):
                self._count_stock_step(optimizer, table)

    def _count_stock_step(self, optimizer: Optimizer, table: Table) -> None:
        param = table.whole
        grad = param.grad
        if grad is None:
            return
        table.tally.count_stock_step()
        # Whether a layer may have `sparse=True` must not depend on its size.
        if grad.is_sparse and stock.refuses_sparse(self.kind, optimizer.param_groups, param):
            self._replace_gradient(param, grad.detach().to_dense())

    def _replace_gradient(self, param: Tensor, grad: Tensor | None) -> None:
        """Until the stock step has ended."""
        self._replaced.append((param, param.grad))
        param.grad = grad
        self.is_stepping = True

    # After the stock step.

    def after_step(self, optimizer: Optimizer) -> None:
        with self.lock, dispatch.no_torch_function():
            if not self.kind:
                self._ready_for_stock_step(optimizer, taken=set())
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
                self._without_harm(self._follow_again, optimizer)
        # If a subclass's step calls that of its parent, torch runs the hooks twice.
        self.is_stepping = False

    def _restore_gradients(self) -> None:
        while self._replaced:
            param, grad = self._replaced.pop()
            param.grad = grad

    def _step_tables(self, optimizer: Optimizer) -> None:
        work = self._work
        steps = self._stepper.steps
        self._without_harm(self._try_our_step, optimizer)
        if self._stepper.steps == steps:
            self._take_stock_step(optimizer, _tables_in(work))

    def _try_our_step(self, optimizer: Optimizer) -> None:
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
                    self._hand_back(table, group, str(error).rstrip("."))

    @torch.no_grad()
    def _take_stock_step(self, optimizer: Optimizer, tables: list[Table]) -> None:
        """For tables that the stock step has passed over, and whose own step has failed."""
        assert self.kind
        for table in tables:
            self._count_stock_step(optimizer, table)
        everything = {id(x) for group in optimizer.param_groups for x in group["params"]}
        stock_step.restrict(optimizer, passed_over=everything - {id(x.whole) for x in tables})
        try:
            stock_code.bare_step(self.kind)(optimizer)
        finally:
            stock_step.lift_restriction(optimizer)
            self._restore_gradients()

    def _follow_again(self, optimizer: Optimizer) -> None:
        while self._handed_back:
            table, group = self._handed_back.pop()
            self.follow(table, group)
            table.unpause()
        self.regroup()


def _tables_in(work: list[Work]) -> list[Table]:
    return [table for _, _, tables in work for table in tables]


def _why_ruled_out(table: Table) -> str | None:
    cause = decide.why_ruled_out(table.uses, table.place.is_small)
    return cause or (None if table.whole.dim() else decide.NOT_LOOKED_UP.cause)


def _is_candidate(table: Table) -> bool:
    """Whether it may take our step."""
    # The stock step cannot take the gradient of a sharded table as it is, however small.
    is_sharded = table.param is not table.whole
    return is_sharded or not _why_ruled_out(table)
