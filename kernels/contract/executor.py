"""The interface of an executor, which runs a plan of the spec on tables."""

import abc
import dataclasses
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

import torch

from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.gradient import Gradient
from dualadam.kernels.contract.history import History
from dualadam.kernels.contract.layout import Layout
from dualadam.spec import Coefficients, Plan
from dualadam.spec.catch_up import IdleSteps
from dualadam.spec.namespace import Formula
from dualadam.spec.replay import Replay


class OnDevice(NamedTuple):
    """Under `capturable`: the parts of a `Lag` that a step changes in place, so a graph can too."""

    now: torch.Tensor  # an int64 scalar, which takes the place of the host's
    history: History


@dataclasses.dataclass(eq=False)  # without slots, so that a step can update it in one native call
class Lag:
    """How far behind the rows of a table are, under catch-up. Row `r` has age `now - last[r]`."""

    last: torch.Tensor  # int32, on the table's device
    now: int = 0  # counts the steps that left rows behind
    history: History | None = None  # None while every row is up to date
    noise_key: int = 0  # of the latest step
    next_step: object = None  # the number and options that the next step needs, to keep the history
    on_device: OnDevice | None = None  # for the Triton executor alone
    fresh_ids: torch.Tensor | None = None  # those of the latest lookup, if it came after that step
    compiled: set[object] = dataclasses.field(default_factory=set)  # see `Executor.compile_flush`


class Clock(NamedTuple):
    """Under `capturable`: what the device needs to work out a table's coefficients by itself.

    Its update then has those for a learning rate of one, before any bias correction.
    """

    steps: torch.Tensor  # taken so far: a float32 or float64 scalar on the table's device
    rate: torch.Tensor  # a float64 scalar there
    seed: int
    position: int  # with the seed and the step, it keys the rounding noise
    proportional: int  # bit `i` is set if coefficient `i` is to be multiplied by the rate
    debias: Formula
    inputs: int  # the number of coefficients that `debias` takes


@dataclasses.dataclass(slots=True, eq=False)
class Operand:
    """What an executor works on: one table and its state, seen as rows."""

    buffers: Sequence[torch.Tensor]  # those of `plan.buffers`: the weight, then the slots
    plan: Plan
    layout: Layout
    rows: int
    lag: Lag | None = None
    clock: Clock | None = None  # for the Triton executor alone
    record: bytes | None = None  # `records.pack_table`, if the caller has kept it


@dataclasses.dataclass(slots=True, eq=False)
class Update:
    """What a step does to one table."""

    operand: Operand
    gradient: Gradient
    coefficients: Coefficients
    noise_key: int  # for stochastic rounding


class Launch:
    """The updates that one executor takes together.

    A caller keeps it from step to step, and gives each update its new gradient and coefficients.
    What the executor has worked out for the tables themselves then serves again.
    """

    __slots__ = ("records", "updates")

    def __init__(self, updates: Sequence[Update]) -> None:
        self.updates = updates
        self.records: array[int] | None = None  # `records.of_launch` makes and refills them


class Pooling(NamedTuple):
    """How the ids of a lookup make bags."""

    bags: int
    length: int  # of each bag, unless there are offsets
    offsets: torch.Tensor | None  # contiguous int64: where each bag starts
    mean: bool


# A lookup's result, and then the `ids` and the `source` of its gradient, all in new memory.
Gathered = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


class Gather(Protocol):
    """A lookup in one table that catches its rows up, with all else worked out beforehand."""

    def __call__(
        self, weight: torch.Tensor, ids: torch.Tensor, pooling: Pooling | None, /
    ) -> Gathered | None:
        """`ids` are contiguous int64. None if an id is bad, or if the weight has been replaced."""


# Rows of one table to bring up to date: a range, or contiguous int64 ids that are read flat. Ids
# may repeat, and rows that the table does not have are skipped.
Refresh = tuple[Operand, torch.Tensor | range]
Commit = Callable[[], object]


class Call(functools.partial[object]):
    """A call that is ready to be made."""

    inputs: object = None  # it keeps alive what the arguments point to


class NativeCommit(Call):
    """A commit that runs no Python code, so that no signal handler can run within it."""


class Executor(abc.ABC):
    """Runs one plan on any number of tables of one layout.

    A table's result does not depend on the tables beside it. A step takes each table at most once.
    """

    name: ClassVar[str]

    def __init__(self, plan: Plan, layout: Layout) -> None:
        """Raises `UnsupportedError` if this executor cannot serve such tables."""
        self.plan = plan
        self.layout = layout
        self.history_device = layout.device

    @abc.abstractmethod
    def prepare(self, launch: Launch) -> Commit:
        """Check, compile, allocate and sort. This may fail, and it writes to no table.

        The function that it returns takes the step, and does nothing that can fail. For a table
        with a lag, the touched rows must be up to date already, and they get a `last` of `now + 1`.
        """

    @abc.abstractmethod
    def catch_up(self, idle_steps: IdleSteps, refreshes: Sequence[Refresh]) -> None:
        """Bring rows up to their table's `now`. If this fails, no row is left half done.

        Each table has a history, of the kind `idle_steps`. A table may come more than once.
        """

    def prepare_gather(self, operand: Operand) -> Gather | None:
        """None if this executor has no lookup of its own for the table."""
        return None

    def compile_flush(self, idle_steps: IdleSteps, operand: Operand) -> None:
        """Compile all that catching up needs. Once a row is behind, a flush must not fail."""
        assert operand.lag
        # A closed form's kernel depends on its class and its number of scalars alone.
        is_replay = isinstance(idle_steps, Replay)
        kind = idle_steps if is_replay else (type(idle_steps), idle_steps.scalar_count)
        if kind not in operand.lag.compiled:
            current = Lag(operand.lag.last, now=0, history=self.blank_history(idle_steps))
            self._rehearse_flush(dataclasses.replace(operand, lag=current, clock=None), idle_steps)
            operand.lag.compiled.add(kind)

    def _rehearse_flush(self, operand: Operand, idle_steps: IdleSteps) -> None:
        """No row of the table is behind, so this writes nothing."""
        self.catch_up(idle_steps, [(operand, range(min(operand.rows, 1)))])

    def period(self, idle_steps: IdleSteps) -> int:
        """The number of steps in which the sweep is to pass over a table."""
        return idle_steps.period

    def measure(self, operand: Operand) -> dict[float, float]:
        """Catch up all rows. Returns those norms of the weight, by order, that came for free."""
        if operand.lag and operand.lag.history:
            self.catch_up(operand.lag.history.idle_steps, [(operand, range(operand.rows))])
        return {}

    def blank_history(self, idle_steps: IdleSteps, grows: bool = True) -> History:
        """One in which every age changes nothing."""
        ages = max(idle_steps.young, 1) + 1 if grows else idle_steps.period + 1
        scalars = torch.from_numpy(idle_steps.new_history(ages))
        device = self.history_device
        return History(
            idle_steps, scalars if device.type == "cpu" else cuda.upload(scalars, device)
        )

    def advance(self, history: History, coefficients: Coefficients) -> History:
        """The history after one more step."""
        idle_steps = history.idle_steps
        aged = self.age(idle_steps, history.with_room(), idle_steps.step_scalars(coefficients))
        return History(idle_steps, aged, history.steps + 1)

    @abc.abstractmethod
    def age(
        self, idle_steps: IdleSteps, scalars: torch.Tensor, step: Sequence[float]
    ) -> torch.Tensor:
        """What `idle_steps.advance` gives, in new memory."""


class UnsupportedError(RuntimeError):
    """A fused kernel cannot serve here. The message says why."""


class IdError(IndexError):
    """The gradient of `operand` has an id that the table does not have."""

    def __init__(self, operand: Operand) -> None:
        super().__init__("An id is out of range.")
        self.operand = operand


def check_ids(updates: Sequence[Update]) -> None:
    """Raise `IdError` if need be. On a GPU, this waits for the device."""
    for update in updates:
        ids = update.gradient.touched().ids
        if ids is not None and ids.numel():
            low, high = ids.aminmax()
            if low < 0 or high >= update.operand.rows:
                raise IdError(update.operand)


def require_strides(layout: Layout) -> tuple[tuple[int, int], ...]:
    """The strides of `layout`, for an executor that reaches rows through pointers."""
    if layout.strides is None:
        raise UnsupportedError("the parameter cannot be viewed as rows; make it contiguous")
    return layout.strides
