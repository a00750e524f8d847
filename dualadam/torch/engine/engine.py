"""What stands behind an optimizer: a `Table` for each parameter, and the step that they take."""

import collections
import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from dualadam import locks, patching, switch, torch_layers
from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch
from dualadam.torch.core import groups, leaving, prices
from dualadam.torch.core.cohort import NewCount, States
from dualadam.torch.core.complaints import warn_if_avoidable
from dualadam.torch.core.groups import Group
from dualadam.torch.core.labels import labels
from dualadam.torch.core.prices import Effort
from dualadam.torch.core.report import Tally
from dualadam.torch.core.shared import Place, Shared
from dualadam.torch.core.step import Stepper, Work
from dualadam.torch.core.table import Table, make_current
from dualadam.torch.core.tensor import class_for
from dualadam.torch.core.update import let_gradient_shrink
from dualadam.torch.engine import local_step, reviews
from dualadam.torch.features import borders, capture
from dualadam.torch.features.wiring import CLOCKS, FEATURES
from dualadam.torch.gradients import guard
from dualadam.torch.gradients.restricting import Rows
from dualadam.torch.state import files
from dualadam.torch.state.resizing import Resizing
from dualadam.torch.state.slots import step_tensor

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
# These hold a table only for as long as no optimizer does.
_makeshifts: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def is_held(param: Tensor) -> bool:
    return any(id(param) in engine.tables for engine in list(_engines))


def make_way_for_optimizers(engine: "Engine") -> None:
    _makeshifts.add(engine)


def _leave_all() -> None:
    for engine in list(_engines):
        engine.leave()


def _new_count(steps: int, group: Group, param: Tensor) -> int | Tensor:
    return step_tensor(steps) if group["auto_sparse"] else steps  # as docs/formats.md promises


def _listed_twice(by_group: list[list[Table]]) -> set[Table]:
    listings = collections.Counter(itertools.chain.from_iterable(by_group))
    return {table for table, count in listings.items() if count > 1}


class Engine:
    """Only its optimizer refers to it, so it leaves the model plain when that is dropped."""

    def __init__(
        self, rule_type: groups.RuleType, new_count: NewCount = _new_count, is_stock: bool = False
    ) -> None:
        self.rule_type = rule_type
        self.lock = locks.new_lock()
        self.shared = Shared(self.lock, FEATURES, class_for, is_stock, switch.is_always())
        self.tables: dict[int, Table] = {}  # by the parameter's id; each holds its parameter
        self.by_group: list[list[Table]] = []
        self.on_departure: Callable[[Tally], None] = lambda tally: None  # of each table
        self.folders: set[files.Folder | None] = set()  # each `state_dir` is locked while held
        self._stepper = Stepper(self.shared, new_count, CLOCKS)
        self._settings: groups.SettingsCache | None = None
        self._listed_twice: set[Table] = set()
        self._sharded: set[Table] = set()
        # As of the last `update`: the ids of each group's parameters, and their `_sizes_now`.
        self._ids: list[list[int]] | None = None
        self._sizes: list[tuple[bool, int]] = []

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.release()

    def options(self, group: Group) -> Mapping[str, object]:
        """`group` in the words of our own optimizers."""
        return group

    def effort(self, group: Group) -> Effort | None:
        """What its step has to do. None if its tables have no choice, and so need no prices."""
        try:
            settings = groups.read(self.rule_type, group)
        except (ValueError, KeyError):
            return None  # the step reports a bad group
        has_choice = settings.rule.catch_up and settings.auto_sparse
        return prices.effort_of(settings, None) if has_choice else None

    def follow(self, table: Table, group: Group) -> None:
        """Get a parameter ready for its next forward pass."""
        table.guard()
        if group.get("auto_sparse") or group.get("catch_up"):
            with contextlib.suppress(ValueError, KeyError):  # the step reports a bad group
                table.follow(groups.read(self.rule_type, group))

    def update(self, param_groups: list[Group], at_step: bool = False) -> None:
        """Follow the user's edits to the lists of parameters, and their moves or new sizes."""
        ids = [list(map(id, group["params"])) for group in param_groups]
        # A move gives a parameter other memory. The next step finds that and is not kept, so this
        # need not look at the devices while a step is kept.
        if ids == self._ids and (self.shared.step or self._sizes == self._sizes_now()):
            return
        self.join_process()
        with self.lock, dispatch.no_torch_function():
            listed = itertools.chain.from_iterable(group["params"] for group in param_groups)
            # An uninitialised parameter joins once it has a shape.
            params = {id(x): x for x in listed if not torch.nn.parameter.is_lazy(x)}
            for other in list(_makeshifts):
                if other is not self and other.tables.keys() & params.keys():
                    other.detach()
            if at_step and self.tables:
                guard.check_newcomers(params.values())
            self.shared.drop_step()
            for gone in self.tables.keys() - params.keys():
                self._drop(gone)
            self.tables = {
                key: self.tables.get(key) or Table(x, self.shared) for key, x in params.items()
            }
            self._sizes = self._sizes_now()
            self.by_group = [[self.tables[key] for key in keys if key in params] for keys in ids]
            self._place_tables(param_groups)
            for group, tables in zip(param_groups, self.by_group, strict=True):
                for table in tables:
                    self.follow(table, group)
                    table.follow_device()
            are_all_there = sum(map(len, self.by_group)) == sum(map(len, ids))
            self._ids = ids if are_all_there else None
            self.regroup()
            self._set_prices(param_groups)
            self.shared.ask_for_review()

    def follow_anew(self) -> None:
        """Have the next `update` go through all tables, as if the groups had changed."""
        self._ids = None

    def _place_tables(self, param_groups: list[Group]) -> None:
        grouped = zip(param_groups, self.by_group, strict=True)
        small = reviews.small_tables(grouped, self.effort, self.shared.ignores_costs)
        in_layers = {id(torch_layers.weight_of(x)) for x in torch_layers.embedding_layers()}
        for position, (param, name) in enumerate(labels(param_groups)):
            key = id(param)
            if key in self.tables:
                table = self.tables[key]
                table.put_at(Place(name, position, key in in_layers, table in small))

    def _set_prices(self, param_groups: list[Group]) -> list[reviews.Priced]:
        grouped = zip(param_groups, self.by_group, strict=True)
        priced = [] if self.shared.ignores_costs else reviews.with_a_ledger(grouped, self.effort)
        reviews.set_prices(priced, self.tables.values())
        return priced

    def count_step(self) -> bool:
        """Returns whether a `review` is due."""
        shared = self.shared
        shared.steps += 1
        return shared.steps >= shared.next_review and not cuda.is_capturing()

    def review(self, param_groups: list[Group]) -> None:
        """After a step: settle the ledgers, and let the tables leave or come back."""
        with self.lock, dispatch.no_torch_function():
            self.update(param_groups)
            priced = self._set_prices(param_groups)
            moved = [each for each in priced if leaving.review(each.table)]
            for table, group, _ in moved:
                self.follow(table, group)
                let_gradient_shrink(table)  # if it has come back
            if moved:
                self.shared.drop_step()
                self.regroup()
            self.shared.next_review = reviews.next_review(self.shared.steps, priced)
        for table, _, _ in moved:
            if table.uses.away and table.uses.streak > 1:  # One setback makes no habit.
                warn_if_avoidable(table, table.uses.away)

    def _sizes_now(self) -> list[tuple[bool, int]]:
        """Whether each parameter is on a GPU, and its number of elements."""
        with dispatch.no_torch_function():
            return [(cuda.is_gpu(x.whole.device), x.whole.numel()) for x in self.tables.values()]

    def join_process(self) -> None:
        """Let `uninstall()` find this engine, and start to note the modules that give names."""
        _engines.add(self)
        patching.before_undoing(_leave_all)
        if not switch.is_off():
            torch_layers.start()
            torch_layers.note_copies()

    def tally_of(self, param: Tensor) -> Tally | None:
        table = self.tables.get(id(param))
        return table.tally if table else None

    def regroup(self) -> None:
        """Work out what depends on the tables and their groups."""
        self._settings = None
        self._listed_twice = _listed_twice(self.by_group)
        self._sharded = {x for x in self.tables.values() if x.param is not x.whole}

    def work_of(self, param_groups: list[Group], states: States) -> list[Work]:
        """What one of our own classes is to step."""
        self.update(param_groups, at_step=True)
        cache = self._settings
        if cache is None:
            cache = self._settings = groups.cache_for(self.rule_type)
        work = []
        for number, group in enumerate(param_groups):
            settings = cache.read(group)
            tables = self.by_group[number]
            if settings.lean is None:
                work.append((group, settings, tables))
            else:
                work += ((group, *x) for x in groups.by_state(settings, tables, states).items())
        return work

    def step(self, work: list[Work], states: States) -> None:
        if self._listed_twice and not self.shared.is_stock:
            raise ValueError("A parameter is listed twice in the param groups. List it once.")
        with self.lock, dispatch.no_torch_function():
            if not self._sharded:
                self._stepper.take(work, states)
                return
            sharded = [x for _, _, tables in work for x in tables if x in self._sharded]
            with local_step.view(sharded, states) as local_states:
                self._stepper.take(work, local_states)

    def flush(self) -> None:
        with self.lock, dispatch.no_torch_function():
            for table in self.tables.values():
                table.flush("optimizer.flush()", may_write=False)

    def hand_out(self, states: Mapping[Tensor, object]) -> None:
        """Before a state dict is made of these: let all slots be current and ordinary."""
        for state in list(states.values()):
            if isinstance(state, dict):
                borders.hand_out(list(state.values()))

    def forget_state(self, tables: Iterable[Table] | None = None) -> None:
        """Flush, and let go of the slots, which are about to be replaced."""
        with self.lock, dispatch.no_torch_function():
            for table in self.tables.values() if tables is None else tables:
                table.forget_state()

    def release(self) -> None:
        self._ids = None
        self.by_group = []
        self._sharded = set()
        self._listed_twice = set()
        self.shared.drop_step()
        for key in list(self.tables):
            self._drop(key)
        self.shared.executors.clear()

    def _drop(self, key: int) -> None:
        table = self.tables.pop(key)
        table.release()
        self.on_departure(table.tally)
        if table.place.in_embedding_layer:
            torch_layers.announce_free_table()

    def detach(self) -> None:
        """Release the parameters, and give each an ordinary gradient."""
        for table in self.tables.values():
            table.make_ordinary()
        self.release()

    def leave(self) -> None:
        """For `uninstall()`. A plain lazy step needs the row gradients that it has been given."""
        with self.lock, dispatch.no_torch_function():
            for table in self.tables.values():
                if table.may_fall_behind:
                    table.stop_tracking()
        self.follow_anew()

    def resize(
        self,
        optimizer: Optimizer,
        group: Group,
        param: Tensor,
        keep: Rows | None,
        append: Tensor | None,
    ) -> None:
        table = self.tables.get(id(param))
        label = table.label if table else "parameter"
        if table and table.param is not param:
            raise TypeError(
                f"The {label} is sharded, and its rows cannot move between ranks. Gather a "
                "checkpoint, resize the unsharded model, and shard that."
            )
        settings = groups.read(self.rule_type, {**self.options(group), "catch_up": False})
        with self.lock, dispatch.no_torch_function():
            resizing = Resizing(param, keep, append, label)
            make_current(param, "optimizer.resize()")
            folder = files.folder_at(settings.state_dir)
            commit = resizing.prepare(settings.rule, optimizer.state.get(param, {}), folder)
            if getattr(group, "captured", None):
                capture.warn_of_stale_graph("A parameter was resized", stacklevel=4)
            self.forget_state([table] if table else [])
            commit()
        self.follow_anew()  # Its label and its size have changed.
        self.update(optimizer.param_groups)
