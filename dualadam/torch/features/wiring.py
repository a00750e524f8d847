"""Where each feature plugs into the plain step, which imports none of them."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from dualadam.torch.core.cohort import Clocks
from dualadam.torch.core.shared import Features
from dualadam.torch.features import borders, capture, cuda_graphs, penalties, totals


def _defer(func: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor | None:
    result = penalties.recognize(func, args, kwargs)
    return totals.recognize(func, args, kwargs) if result is None else result


FEATURES = Features(
    guard_borders=borders.guard_all,
    defer=_defer,
    watch_graphs=cuda_graphs.watch,
    note_captured_use=cuda_graphs.note_use,
)
CLOCKS: Clocks = capture
