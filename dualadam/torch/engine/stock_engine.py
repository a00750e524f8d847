"""What the engines behind stock optimizers share: following their tables, and doing no harm.

`takeover` has the engine for a step that is one of our rules, and `recording` that for any other.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from torch import Tensor

from dualadam import notices
from dualadam.decisions import NOT_LOOKED_UP
from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch
from dualadam.torch.core import decide, groups, leaving
from dualadam.torch.core.aliases import State
from dualadam.torch.core.cohort import NewCount
from dualadam.torch.core.complaints import BadIdError
from dualadam.torch.core.groups import Group
from dualadam.torch.core.report import Stopwatch
from dualadam.torch.core.table import Table
from dualadam.torch.core.tensor import tensors_among
from dualadam.torch.core.update import let_gradient_shrink
from dualadam.torch.distributed import stock_ddp
from dualadam.torch.engine.engine import Engine
from dualadam.torch.engine.idling import Idling
from dualadam.torch.features import compiler_watch

Arguments = tuple[tuple[object, ...], dict[str, object]]  # of a step, with the optimizer first


class HasGroups(Protocol):
    param_groups: list[Group]


class StockEngine(Engine):
    """The optimizer's hooks call `before_step` and `after_step`, unless it is idling."""

    def __init__(
        self, optimizer: HasGroups, rule_type: groups.RuleType = None, new_count: NewCount = None
    ) -> None:
        super().__init__(rule_type, new_count, is_stock=True)
        self.stopped: str | None = None  # why every parameter is left to the stock step for good
        self.has_left = False  # whether `uninstall()` has been called
        self.awaits_after_step = False  # A step that raises leaves this set.
        self.stopwatch = Stopwatch()
        self.idling: Idling | None = None  # while it has no table that could take our step
        self._optimizer = weakref.ref(optimizer)
        self._recorded: list[Table] = []  # those that had a recorder at the last `regroup`
        self._has_warned = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return bool, ()  # Some subclasses of `Optimizer` pickle all their attributes.

    @property
    def may_take_tables(self) -> bool:
        """Whether a compiled step needs our hooks. It gives a recorded table back by itself."""
        return False

    # Between steps.

    def start(self) -> None:
        self._without_harm(self._update)

    @property
    def _param_groups(self) -> list[Group]:
        optimizer = self._optimizer()
        return optimizer.param_groups if optimizer is not None else []

    def _update(self) -> None:
        self.update(self._param_groups)
        if not self.stopped:
            stock_ddp.hook_if_distributed()

    def regroup(self) -> None:
        super().regroup()
        self._stop_idling()
        stock_ddp.follow(self)
        self._recorded = [table for table in self.tables.values() if table.recorder]

    def _note_if_given_up(self, table: Table) -> None:
        table.note(given_up=table.uses.given_up or self.stopped)
        if self.shared.may_be_compiled and not why_ruled_out(table):
            table.note(given_up=compiler_watch.why_it_would_be_given_back(table))

    def recall(self, table: Table) -> None:
        """Track a table that is away, without waiting for its turn."""
        if self._optimizer() is not None and leaving.come_back(table):
            self.follow_anew()
            self.start()

    def stop(self, cause: str) -> None:
        """Leave every parameter to the stock step, for good."""
        self._stop_idling()
        self.stopped = cause
        self._recorded = []
        with self.lock, dispatch.no_torch_function():
            for table in self.tables.values():
                table.give_up(cause)
                table.make_ordinary()

    def leave(self) -> None:
        self.stop("dualadam was uninstalled")
        self.has_left = True

    def release(self) -> None:
        self._stop_idling()
        self._recorded = []
        super().release()

    def _without_harm(self, action: Callable[[], None]) -> None:
        """Do something that, if it fails, has written to no table."""
        try:
            action()
        except (Warning, BadIdError):
            raise  # The program has made warnings errors, or has built a gradient with bad ids.
        except Exception as error:
            if cuda.is_capturing():
                raise  # The graph would record the flush.
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.stop(notices.report_failure(error))

    def _note_fallback(self, table: Table, cause: str) -> None:
        table.tally.explain(cause)
        if not (self._has_warned or cause.startswith(notices.FAILED)):
            self._has_warned = True
            notices.warn(
                f"dualadam leaves the {table.label} to the stock step: {cause}. The result is "
                "right, but no faster. See `optimizer.report()`."
            )

    # Around the stock step.

    def before_step(
        self, args: tuple[object, ...], kwargs: dict[str, object], is_compiled: bool
    ) -> Arguments | None:
        """Returns other arguments for the step, if it needs them."""
        raise NotImplementedError

    def after_step(self) -> None:
        raise NotImplementedError

    def _begin_step(self) -> None:
        self.awaits_after_step = True
        self.stopwatch.start()
        if self.idling:
            self._stop_idling()

    def _after_recorded_step(self) -> None:
        with self.lock, dispatch.no_torch_function():
            for table in self._recorded:
                recorder = table.recorder
                if not recorder:
                    continue
                recorder.after_step()
                if recorder.failure:
                    raise recorder.failure
                if table.state is not State.BEHIND:
                    recorder.meet(self._slots_of(table))
                table.track()  # It may have rested, or another optimizer may have had it.
                let_gradient_shrink(table)

    def _slots_of(self, table: Table) -> list[Tensor]:
        """A loaded slot may never be in one call with its table, as Adadelta's `acc_delta`."""
        states = getattr(self._optimizer(), "state", None)
        state = states.get(table.whole) if isinstance(states, dict) else None
        return tensors_among(state.values()) if isinstance(state, dict) else []

    def _review_if_due(self) -> None:
        if self.count_step():
            self._without_harm(self._review)

    def _review(self) -> None:
        self.review(self._param_groups)

    def _start_idling(self, tables: Iterable[Table], refusing_sparse: set[int]) -> None:
        steps_left = int(self.shared.next_review) - self.shared.steps - 1
        self.idling = Idling(
            self._param_groups, tables, steps_left, refusing_sparse, self.stopwatch
        )

    def _stop_idling(self) -> None:
        if self.idling:
            self.shared.steps += self.idling.steps
            self.idling = None


def closure_of(args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
    return args[1] if len(args) > 1 else kwargs.get("closure")


def why_ruled_out(table: Table) -> str | None:
    cause = decide.why_ruled_out(table.uses, table.place.is_small)
    return cause or (None if table.whole.dim() else NOT_LOOKED_UP.cause)
