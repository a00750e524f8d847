"""Under `lazify`: stepping the tables of a stock optimizer, and leaving it all else.

Just before the stock step reads the gradients, the tables are chosen, and the stock step passes
them over. They take our step once it has ended, so if it raises, they have not moved. A table whose
step we cannot match is *handed back*: it is flushed and made plain, and the stock step finds its
gradient as usual. After any failure of ours, all are handed back for good.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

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
from dualadam.torch.features import compiling
from dualadam.torch.gradients.row_gradient import RowGradient, check_same_side
from dualadam.torch.state.slots import UnfitStateError


class Verdict(NamedTuple):
    """What the self-test has learnt of the stock step, for one table and its group's options."""

    objection: str | None  # why our step cannot take its place, if it cannot
    state_names: tuple[str, ...]  # in the order in which the stock step makes them


# Takes the optimizer, a group and one of its tables. It raises if our step gives another result.
# An engine is given it, since the self-test itself needs an engine that has none.
SelfTest = Callable[[Optimizer, Group, Tensor], Verdict]
Closure = Callable[[], object] | None


class _Tested(NamedTuple):
    """A table's latest self-test."""

    case: tuple[object, ...]  # the options, dtype and device that it was for
    verdict: Verdict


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
        self._self_test = self_test
        self._tested: weakref.WeakKeyDictionary[Table, _Tested] = weakref.WeakKeyDictionary()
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
        self._matcher.reader.forget()
        stock_ddp.follow(self)
        self._candidates = [list(filter(_is_candidate, tables)) for tables in self.by_group]
        if self.kind is None or self.stopped or not any(self._candidates):
            self._candidates = []

    def follow(self, table: Table, group: Group) -> None:
        given_up = table.uses.given_up or self.stopped
        is_ruled_out = given_up or table.place.is_small or table.uses.looked_up is False
        if self.shared.may_be_compiled and not is_ruled_out:
            given_up = compiling.why_it_would_be_given_back(table)
        table.note(given_up=given_up)
        if not _is_candidate(table) or self.stopped:
            table.make_ordinary()
            dense = decide.SMALL if table.place.is_small else decide.NOT_LOOKED_UP
            table.tally.cause = given_up or dense.cause
            return
        if self.kind is None:
            table.tally.cause = self._matcher.unknown_step
            if table.place.in_embedding_layer:  # nothing else tells that it is looked up
                self._note_fallback(table, self._matcher.unknown_step)
            return
        settings = given_up or objection_to(table, group) or self._matcher.match(group)
        if isinstance(settings, Settings):
            table.follow(settings)
        elif table.uses.looked_up is None:
            table.track()  # only to learn whether the user should hear of it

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
            self._replaced = []
            self.after_step(optimizer)
        if not (self.shared.step and self._candidates):  # or the closure will do this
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
            settings = obstacle or self._matcher.match(group)
            tables = []
            for table in candidates:
                binding = table.binding
                is_steady = table.is_steady and binding and binding.settings is settings
                has_rows = type(internals.get_grad(table.param)) is RowGradient
                is_as_before = is_steady and has_rows and not is_capturing
                if is_as_before or self._takes(optimizer, table, group, settings):
                    tables.append(table)
            if tables and isinstance(settings, Settings):
                self._work.append((group, settings, tables))

    @torch.no_grad()
    def _takes(
        self, optimizer: Optimizer, table: Table, group: Group, settings: Settings | str
    ) -> bool:
        """Whether the table is to take our step. If it takes the stock one, it is handed back."""
        grad = table.whole.grad
        if grad is None:
            table.stop_tracking_if_frozen()
            return False
        table.judge(has_rows=isinstance(grad, RowGradient) or grad.is_sparse)
        if cuda.is_capturing():
            table.take_turn()  # which gives the table up, unless it is capturable
        objection = objection_to(table, group) or (settings if isinstance(settings, str) else None)
        if table.uses.looked_up and not (objection or table.uses.given_up):
            objection = self._verdict(optimizer, table, group, settings).objection
        state = optimizer.state.get(table.whole) or {}
        stock_facts = StockFacts(
            objection,
            in_embedding_layer=table.place.in_embedding_layer,
            has_other_ranks=dist.is_available() and dist.is_initialized(),
            is_first_step_skipped=not state and bool(getattr(optimizer, "found_inf", None)),
        )
        matched = settings if isinstance(settings, Settings) else None
        decision = decide.decide(facts_of(table, matched, state, stock_facts))
        if isinstance(decision, Stock):
            self._hand_back(table, group, decision.cause)
        return not isinstance(decision, Stock)

    def _verdict(
        self, optimizer: Optimizer, table: Table, group: Group, settings: object
    ) -> Verdict:
        param = table.param
        case = settings, group.get("fused"), group.get("foreach"), param.dtype, param.device
        tested = self._tested.get(table)
        if tested is None or tested.case != case:
            tested = self._tested[table] = _Tested(case, self._self_test(optimizer, group, param))
        return tested.verdict

    def _hand_back(self, table: Table, group: Group, cause: str | None) -> None:
        grad = table.whole.grad
        if isinstance(grad, RowGradient):
            check_same_side(grad.contents.captured)
        table.pause()  # torch turns `foreach` off for a list with any subclass in it
        self._handed_back.append((table, group))
        table.tally.cause = table.uses.given_up or decide.DENSE_GRADIENT.cause
        if cause:
            self._note_fallback(table, cause)

    def _note_fallback(self, table: Table, cause: str) -> None:
        table.tally.cause = cause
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
        table.tally.dense_steps += 1
        table.tally.kernel = "torch"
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
                stock_step.order_state(optimizer, self._had_state, self._state_names(work))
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
            self._take_stock_step(optimizer, [table for _, _, tables in work for table in tables])

    def _try_our_step(self, optimizer: Optimizer) -> None:
        work = self._work
        # GradScaler leaves the unscaling to a fused optimizer too.
        scale: Tensor | None = getattr(optimizer, "grad_scale", None)
        scaled = []
        if scale is not None:
            grads = (table.whole.grad for _, _, tables in work for table in tables)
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

    def _state_names(self, work: list[Work]) -> dict[Tensor, tuple[str, ...]]:
        tested = (table for _, _, tables in work for table in tables if table in self._tested)
        return {table.whole: self._tested[table].verdict.state_names for table in tested}

    def _follow_again(self, optimizer: Optimizer) -> None:
        while self._handed_back:
            table, group = self._handed_back.pop()
            self.follow(table, group)
            table.unpause()
        self.regroup()


def _is_candidate(table: Table) -> bool:
    """The stock step cannot take the gradient of a sharded table as it is, however small."""
    uses = table.uses
    may_gain = not table.place.is_small and table.whole.dim() > 0 and uses.looked_up is not False
    return (may_gain and not uses.given_up) or table.param is not table.whole
