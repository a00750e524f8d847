"""A table's *companions*: the other tensors of its height that its record may read and write.

They are an optimizer's state, an average of the weights, a mask and the like. A call that meets one
which is not tracked yet cannot be recorded, since other tensors may share its memory unseen. That
can be ruled out only between calls, so it is tracked from the next training lookup on.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from dualadam import torch_layers
from dualadam.patches import for_torch
from dualadam.torch._private import dispatch, internals, memory
from dualadam.torch.core.aliases import IN_AN_OPERATION, plain, why_exposed
from dualadam.torch.core.registry import Registry
from dualadam.torch.core.table import Table
from dualadam.torch.gradients.row_gradient import RowGradient


class Companions:
    def __init__(self, table: Table) -> None:
        self._table = table
        # What the table has met since the last training lookup: tensors, and their `storage_id`s.
        self._met: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._storages: set[int] = set()
        self._used_before: set[int] = set()  # the storages of the record before the latest
        self._written: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        _all.add(self)
        for_torch.SWAP_TENSORS.apply(_letting_go_first)

    def meet(self, tensors: Sequence[Tensor]) -> None:
        """These were the arguments and the results of a call on the table."""
        self._make_plain_if_outgrown(tensors)
        for tensor in filter(self._could_be_one, tensors):
            self._met[id(tensor)] = tensor
            self._storages.add(memory.storage_id(tensor))

    def note_write(self, gradient: RowGradient) -> None:
        """A recorded operator has written to it, so the program may be keeping it as state."""
        self._written[id(gradient)] = gradient

    def release(self) -> None:
        """The table is no longer recorded, and its stock steps must not go through Python."""
        self._make_plain_if_outgrown(list(self._written.values()))

    def _make_plain_if_outgrown(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if isinstance(tensor, RowGradient) and self._has_outgrown_its_rows(tensor):
                tensor.make_plain("an optimizer")

    def track(self, may_collect: bool) -> str | None:
        """Track those that nothing else can reach. Returns how the table is exposed, if it is.

        `may_collect` allows a run of the garbage collector, which may free a reader.
        """
        table = self._table
        if table.aliases.is_in_an_earlier_call():  # It may make a view once those are counted.
            return IN_AN_OPERATION
        candidates = [*self._met.values(), *self._holders_in_modules()]
        self._met.clear()
        self._storages.clear()
        groups = grouped_by_storage([*table.aliases.tracked(), *self._fit_to_track(candidates)])
        own = groups.pop(memory.storage_id(table.param))
        exposure = _exposure_of(own, may_collect)
        if exposure:
            return exposure
        unexposed = [x for group in groups.values() if not _exposure_of(group) for x in group]
        table.keep_only([*own, *unexposed])
        return IN_AN_OPERATION if table.aliases.is_in_an_earlier_call() else None

    def let_go_of_unused(self, buffers: Sequence[Tensor], is_a_step: bool) -> None:
        """After a record with these buffers. A lookup may cut a step in two, so two count."""
        table = self._table
        used = set(map(memory.storage_id, buffers))
        if is_a_step:
            kept = used | self._used_before | {memory.storage_id(plain(table.param))}
            groups = grouped_by_storage(table.aliases.tracked())
            table.keep_only([x for key, group in groups.items() if key in kept for x in group])
        self._used_before = used

    def forget(self, tensor: Tensor) -> None:
        """Leave this tensor plain, and with no weak reference of ours."""
        table = self._table
        self._met.pop(id(tensor), None)
        self._written.pop(id(tensor), None)
        if tensor is table.param or table.aliases.remembers(tensor):
            table.step_aside("swap_tensors")
            table.aliases.forget(tensor)

    def _has_outgrown_its_rows(self, gradient: RowGradient) -> bool:
        """A momentum that began as a copy of a gradient must not keep that class for good."""
        own = internals.get_grad(self._table.param)
        is_own = isinstance(own, RowGradient) and own.contents is gradient.contents
        dense = gradient.contents.dense
        return dense is not None and not (is_own or dispatch.is_on_dispatcher(dense))

    def _could_be_one(self, tensor: Tensor) -> bool:
        param = self._table.param
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            return False
        if tensor.is_nested or not internals.has_storage(tensor) or tensor.is_inference():
            return False
        is_alike = (tensor.dtype, tensor.device) == (param.dtype, param.device)
        has_its_rows = tensor.shape[:1] == param.shape[:1]
        return is_alike and has_its_rows and tensor.numel() in (len(param), param.numel())

    def _fit_to_track(self, candidates: list[Tensor]) -> list[Tensor]:
        """A dense gradient is replaced at every step, and a graph may keep its own tensors."""
        grad = internals.get_grad(self._table.param)
        return [x for x in candidates if self._could_be_one(x) and x is not grad and x.is_leaf]

    def _holders_in_modules(self) -> list[Tensor]:
        """An average is often a model's parameter, of which a call sees only a passing alias."""
        if not self._storages:
            return []
        alike = filter(self._could_be_one, torch_layers.all_tensors())
        return [x for x in alike if memory.storage_id(x) in self._storages]


_all: Registry[Companions] = Registry()


def grouped_by_storage(tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    groups = collections.defaultdict(list)
    for tensor in {id(x): x for x in tensors}.values():
        groups[memory.storage_id(plain(tensor))].append(tensor)
    return dict(groups)


def _exposure_of(aliases: list[Tensor], may_collect: bool = False) -> str | None:
    """For all the tensors that are known to have some memory."""
    causes = (why_exposed(x, len(aliases), may_collect) for x in aliases)
    return next(filter(None, causes), None)


def _letting_go_first(swap: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(swap)
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        for companions in _all.all():
            companions.forget(t1)
            companions.forget(t2)
        swap(t1, t2)

    return swap_tensors
