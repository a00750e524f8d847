"""Under stock `DistributedDataParallel`: taking lazified tables out of its buckets.

DDP would all-reduce each table's whole gradient. So before its first forward pass, its buckets are
rebuilt without the tables, whose rows are exchanged as `data_parallel` does.

All ranks must take out the same ones, though each sees only its own batches. They start with the
large embedding layers, which needs no message. After backward passes 1, 2, 4, 8 and so on, they
tell each other which parameters were looked up, and which were used whole.

A table that its ledger has sent away goes back into the buckets. From pass 64 on, it is tried again
at each of those passes, and the ranks speak once more when that trial is over.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from dualadam import notices, patching, switch, torch_layers
from dualadam.patches import for_torch
from dualadam.torch._private import dispatch, dtensors, internals, names, process_groups
from dualadam.torch.core import prices
from dualadam.torch.core.decide import Uses
from dualadam.torch.core.leaving import all_absent
from dualadam.torch.core.table import Table, table_of
from dualadam.torch.distributed import following
from dualadam.torch.distributed.exchange import served_devices
from dualadam.torch.distributed.wrapper import WithoutTables

Result = TypeVar("Result")

_TRIAL = 48  # passes after which a table that was tried again and has left goes back to DDP


class _Engine(Protocol):
    @property
    def tables(self) -> Mapping[int, Table]:
        """By the id of the parameter."""

    def recall(self, table: Table) -> None:
        """Track a table that its ledger has sent away."""


_engines: "weakref.WeakSet[_Engine]" = weakref.WeakSet()
_followed: "weakref.WeakKeyDictionary[DistributedDataParallel, _StockExchange]" = (
    weakref.WeakKeyDictionary()
)
# These wrappers hold no parameter of any engine, or could not be followed.
_unfollowed: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def follow(engine: _Engine) -> None:
    """Called whenever the parameters of a lazified optimizer change."""
    _engines.add(engine)
    _unfollowed.clear()


def hook_if_distributed() -> None:
    """The patches are on the class, so that a pickle of a wrapper holds nothing of ours."""
    if not for_torch.DDP_FORWARD.is_applied and dist.is_available() and dist.is_initialized():
        patching.before_undoing(_give_all_back)
        following.hook_reducers()
        for_torch.DDP_JOIN_HOOK.apply(_giving_back_first)
        for_torch.DDP_FORWARD.apply(_taking_tables_out)


def _taking_tables_out(stock: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(stock)
    def forward(ddp: DistributedDataParallel, *args: object, **kwargs: object) -> Result:
        # With this reducer, torch.compile traces DDP itself, and no bucket holds a table.
        tables = None if getattr(ddp, "_use_python_reducer", False) else _before_forward(ddp)
        output = stock(ddp, *args, **kwargs)
        if tables:
            internals.call_uncompiled(tables.precede_static_graph, ddp, output)
        return output

    return forward


def _giving_back_first(stock: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(stock)
    def join_hook(ddp: DistributedDataParallel, **options: object) -> Result:
        tables = _followed.get(ddp)
        if tables:
            tables.stop(ddp, "it is in a `join` context")
        return stock(ddp, **options)

    return join_hook


def _give_all_back() -> None:
    while _followed:
        ddp, tables = _followed.popitem()
        tables.stop(ddp, "dualadam was uninstalled")


@internals.never_traced
def _before_forward(ddp: DistributedDataParallel) -> "_StockExchange | None":
    if not torch.is_grad_enabled() or isinstance(ddp, WithoutTables) or ddp in _unfollowed:
        return None
    with dispatch.no_torch_function():
        tables = _followed.get(ddp)
        if tables and tables.candidates and not tables.follows(ddp):
            tables.unhook()  # Someone has given it a new reducer, which has every parameter.
            tables = None
        if not tables:
            tables = _start_following(ddp)
        if tables:
            tables.before_next_pass()
            tables.update_buckets(ddp)
    return tables


def _start_following(ddp: DistributedDataParallel) -> "_StockExchange | None":
    params = list(ddp.parameters())
    if any(id(param) in engine.tables for engine in _engines for param in params):
        try:
            names.check_ddp(ddp)
            # The constructor leaves the wrapper as it is, so a failure needs no undoing.
            _followed[ddp] = _StockExchange(ddp)
            return _followed[ddp]
        except Exception as error:
            cause = notices.report_failure(error)
        for param in params:
            _explain(param, cause)
    _followed.pop(ddp, None)
    _unfollowed.add(ddp)
    return None


class _StockExchange(following.Exchange):
    """For one stock wrapper. `tables` are out of its buckets, and `candidates` could be."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        super().__init__([], [], ddp.process_group)
        self._passes = 0
        self._hook_count = process_groups.hook_count(ddp)
        params = list(ddp.parameters())
        served = served_devices(self.group)
        # Each rank may hold other optimizers, so this cannot go by theirs.
        efforts = [prices.USUAL_EFFORT] * len(params)
        are_small = prices.are_small(params, efforts, ignores_costs=switch.is_always())
        self.candidates: list[Tensor] = [
            param
            for param, is_small in zip(params, are_small, strict=True)
            if not (is_small or dtensors.is_dtensor(param)) and param.device.type in served
        ]
        layers = filter(torch_layers.is_embedding, ddp.modules())
        self._in_layers = {id(torch_layers.weight_of(layer)) for layer in layers}
        self._averaged: list[Tensor] = []  # every parameter that was in DDP's buckets at first
        self._chosen: list[Tensor] = []  # the tables for the next forward pass
        if not self.candidates:
            return
        reason = process_groups.why_buckets_must_stay(ddp)
        if reason:
            self.stop(ddp, reason)
        else:
            self._averaged = process_groups.parameters_in_buckets(ddp)
            self.candidates = _among(self.candidates, self._averaged)
            self._chosen = [x for x in self.candidates if id(x) in self._in_layers]

    def update_buckets(self, ddp: DistributedDataParallel) -> None:
        count = process_groups.hook_count(ddp)
        if count != self._hook_count:
            self._hook_count = count
            reason = process_groups.why_buckets_must_stay(ddp)
            if reason:
                self.stop(ddp, reason)
        outputs: Sequence[Any] | None = None
        if list(map(id, self._chosen)) != list(map(id, self.tables)):
            outputs = self.awaiting_outputs
            self.tables = self._chosen
            process_groups.rebuild_buckets(ddp, self.dense_parameters(ddp))
        if not self.candidates:
            self.unhook()
        elif not self.follows(ddp):
            self.follow(ddp)
        if outputs is not None:  # The new reducer must be armed as the old one was.
            ddp.reducer.prepare_for_backward(list(outputs))

    def stop(self, ddp: DistributedDataParallel, reason: str) -> None:
        for param in self.candidates:
            _explain(param, f"stock DDP all-reduces its whole gradient, since {reason}")
        self.candidates = []
        self._chosen = []
        with dispatch.no_torch_function():
            self.update_buckets(ddp)

    def dense_parameters(self, wrapper: DistributedDataParallel) -> list[Tensor]:
        taken = set(map(id, self.tables))
        return [param for param in self._averaged if id(param) not in taken]

    def before_next_pass(self) -> None:
        super().before_next_pass()
        if not _starts_trial(self._passes + 1):
            return
        for param in self.candidates:
            for engine in list(_engines):
                owner = engine.tables.get(id(param))
                if owner:
                    engine.recall(owner)

    def on_pass_of_tables_alone(self) -> None:
        """DDP lets a later backward pass reach the other parameters."""

    def exchange(self, awaits_more: bool) -> bool:
        with dispatch.no_torch_function():
            if not self.has_exchanged:
                self._passes += 1
                if self._passes.bit_count() == 1 or _starts_trial(self._passes - _TRIAL):
                    self._agree()
            return self.group.size() > 1 and super().exchange(awaits_more)

    def _agree(self) -> None:
        """Choose the tables for the next forward pass, from what all ranks have seen."""
        owners = list(map(_owner_of, self.candidates))
        looked_up = [bool(owner and owner.uses.looked_up) for owner in owners]
        used_whole = [
            not owner or not owner.wants_row_gradients or owner.uses.is_used_whole
            for owner in owners
        ]
        device = self.candidates[0].device
        on_any_rank = torch.tensor([looked_up, used_whole], dtype=torch.int32, device=device)
        dist.all_reduce(on_any_rank, dist.ReduceOp.MAX, group=self.group)
        found = zip(self.candidates, owners, *on_any_rank.tolist(), strict=True)
        self.candidates = []
        self._chosen = []
        for param, owner, is_looked_up, is_used_whole in found:
            if not (is_looked_up or id(param) in self._in_layers):
                continue
            self.candidates.append(param)
            if is_used_whole:
                own_use = _own_cause(owner.uses) if owner else None
                _explain(param, own_use or "another rank uses it whole")
            else:
                self._chosen.append(param)
                _explain(param, None)


def _starts_trial(number: int) -> bool:
    """Whether the pass with this number does: 64, 128, 256 and so on."""
    return number > _TRIAL and number.bit_count() == 1


def _owner_of(param: Tensor) -> Table | None:
    """Its table, even if that is plain for now."""
    absent = (table for table in all_absent() if table.param is param)
    return table_of(param) or next(absent, None)


def _own_cause(uses: Uses) -> str | None:
    return uses.away.cause if uses.away else uses.differentiated_by


def _among(params: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    ids = set(map(id, others))
    return [param for param in params if id(param) in ids]


def _explain(param: Tensor, cause: str | None) -> None:
    for engine in _engines:
        owner = engine.tables.get(id(param))
        if owner:
            owner.note(kept_by_ddp=cause)
