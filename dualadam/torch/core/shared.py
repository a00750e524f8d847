"""What an optimizer gives its tables: what they share, each one's place, and the features."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from dualadam.locks import Lock
from dualadam.torch._private.dispatch import Operator
from dualadam.torch.core.aliases import ClassFor
from dualadam.torch.core.binding import Executors
from dualadam.torch.core.prices import Effort

TableType = TypeVar("TableType")  # always `Table`, whose module imports this one


@dataclasses.dataclass(frozen=True)
class Features(Generic[TableType]):
    """Where the features plug into a table. `features.wiring` has the functions."""

    # Called before a table is tracked. It raises if this release of torch does not fit.
    guard_borders: Callable[[], None]
    # Given a function of torch and its arguments: a result that needs no flush, or None.
    defer: Callable[[object, Sequence[object], Mapping[str, object]], Tensor | None]
    watch_graphs: Callable[[TableType], None]  # called for each tracked table on a GPU
    note_captured_use: Callable[[TableType], None]  # and for each use that a CUDA graph records


class Watcher(Protocol):
    """Something that relies on a table's present values."""

    def before_write(self) -> None: ...

    def after_flush(self) -> None:
        """From now on, the table does not hear of every write."""


class Recorder(Protocol):
    """Takes a table's steps from the program's own operators: see `features.recording`."""

    effort: Effort  # of its latest lazy step

    @property
    def failure(self) -> Exception | None:
        """One of ours, after which it takes only dense steps."""

    def before_lookup(self, trains: bool) -> None: ...

    def release(self) -> None:
        """The table has been flushed, and is about to drop this recorder."""

    def add(
        self, func: Operator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Tensor | None:
        """Record a call on this one table, and return its result. None if that cannot be done."""

    def meet(self, tensors: Sequence[Tensor]) -> None:
        """These have been in a call together with this one table, or are its slots."""

    def operate(
        self, func: Operator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """The result of a call on the dispatcher, or NotImplemented if it is not recorded."""

    def assign(self, target: Tensor, source: Tensor) -> bool:
        """Whether `target.data = source` has been recorded."""

    def note_call(self, values: Iterable[object]) -> None:
        """These are the arguments and the result of a call that was not recorded."""

    def close(self, is_flush: bool) -> None:
        """Some rows are about to be read, or all of them."""

    def after_step(self) -> None: ...


@dataclasses.dataclass(slots=True, eq=False)
class Shared(Generic[TableType]):
    """What the tables of one optimizer have in common."""

    lock: Lock
    features: Features[TableType]
    class_for: ClassFor
    is_stock: bool  # whether the optimizer is torch's, so that `sparse=True` holds
    ignores_costs: bool  # whether tables are to be lazy even where that is slower
    may_be_compiled: bool = True  # whether the program's compiled code can meet the tables
    executors: Executors = dataclasses.field(default_factory=dict)
    # The `Step` that is kept for next time. While there is one, all of its tables are steady.
    step: object = None
    steps: int = 0  # how often the optimizer has stepped, whoever took the tables
    next_review: float = 0  # the step after which the tables' ledgers are next looked at

    def ask_for_review(self) -> None:
        self.next_review = 0

    def drop_step(self) -> None:
        self.step = None


class Place(NamedTuple):
    """Where a parameter stands in its optimizer and in its model."""

    name: str = ""  # with its shape
    position: int = 0  # among the optimizer's parameters. It keys the rounding noise
    in_embedding_layer: bool = False
    is_small: bool = False  # whether no batch could make tracking it pay
