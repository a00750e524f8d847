"""Under catch-up: aliases, readers outside Python, other threads and processes, and leaving."""

import copy
import gc
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional

from dualadam.torch import lazify
from tests.conftest import run_python
from tests.support import torchscript
from tests.support.harness import AtLeast, Run, both_ways, squared_error, trained_pair
from tests.support.setups import SMALL, SMALL_WEIGHTS, recurring
from tests.support.tensors import assigned, error
from tests.torch.core.test_reads import evaluate

ALL = torch.arange(len(SMALL_WEIGHTS))
pytestmark = pytest.mark.usefixtures("any_size")


TRACKED_ALIASES = {
    "detach": lambda run: run.table.detach(),
    "data": lambda run: run.table.data,
    "parameter": lambda run: torch.nn.Parameter(run.table.data, False),
    "state_dict": lambda run: run.model.state_dict()["weight"],
    "optimizer state_dict": lambda run: run.optimizer.state_dict()["state"][0]["exp_avg"],
    "alias of a slot": lambda run: run.state["exp_avg_sq"].detach(),
}


@pytest.mark.parametrize("flushed", [False, True])
@pytest.mark.parametrize("name", TRACKED_ALIASES)
def test_a_kept_alias_reads_and_writes_the_table_and_keeps_it_lazy(name, flushed, way):
    alias = TRACKED_ALIASES[name]
    ours, dense = trained_pair(SMALL, way)
    if flushed:
        ours.optimizer.flush()
    kept = alias(ours), alias(dense)
    ours.train(), dense.train()
    assert ours.counts == (12, 0, flushed or "state_dict" in name)
    SMALL.assert_close(*kept)
    ours.train(), dense.train()
    for each in kept:
        each.mul_(0.5)
    SMALL.assert_close(ours.train().table, dense.train().table)
    ours.train(), dense.train()
    del ours.optimizer
    assert type(kept[0]) is type(kept[1])
    SMALL.assert_close(*kept)


def from_storage(storage):
    return lambda: torch.zeros(0, dtype=torch.float64).set_(storage)


UNTRACKED_ALIASES = {
    "view": lambda run: run.table.detach().T,
    "numpy": lambda run: run.table.detach().numpy(),
    "numpy of a slot": lambda run: run.state["exp_avg"].numpy(),
    "dlpack": lambda run: np.from_dlpack(run.table.detach()),
    "dlpack of a slot": lambda run: torch.from_dlpack(run.state["exp_avg"]),
    "assigned": lambda run: assigned(run.table),
    "set_": lambda run: torch.zeros(1).double().set_(run.table.detach()),
    "storage": lambda run: from_storage(run.table.untyped_storage()),
    "reshaped alias": lambda run: run.table.detach().t_(),
}


@pytest.mark.parametrize("alias", UNTRACKED_ALIASES.values(), ids=UNTRACKED_ALIASES)
def test_a_table_stays_current_while_anything_else_can_reach_its_memory(alias, way):
    ours, dense = trained_pair(SMALL, way)
    kept = alias(ours), alias(dense)
    with pytest.warns(UserWarning, match="shares its memory|its storage is kept"):
        ours.train()
    dense.train()
    SMALL.assert_close(*(x() if callable(x) else torch.as_tensor(x) for x in kept))
    del kept
    assert ours.train().counts[:2] == (12, 6)


def test_memory_from_a_file_or_once_shown_to_numpy_is_torchs_own(way, tmp_path):
    run = Run(SMALL, way)
    torch.save(SMALL_WEIGHTS, tmp_path / "table.pt")
    for load in (
        lambda: torch.load(tmp_path / "table.pt"),
        lambda: torch.load(tmp_path / "table.pt", mmap=True),
    ):
        run.table.data = load()
        run.train(2).table.detach().numpy()
        run.train(2)
    assert run.counts[:2] == (8, 0)


@recurring
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", [torchscript.script, lambda x: torchscript.trace(x, ALL)])
def test_a_torchscript_module_sees_current_rows(convert, way):
    ours, dense = trained_pair(SMALL, way)
    scripted = convert(ours.model)
    SMALL.assert_close(scripted(ALL), dense.table)
    ours.train(), dense.train()
    SMALL.assert_close(scripted(ALL), dense.table)
    ours.forward = scripted
    SMALL.assert_close(ours.train().table, dense.train().table)


@pytest.mark.parametrize("sparse", [False, True])
def test_training_on_rows_that_cpp_code_looks_up(sparse, way):
    def program(run):
        def look_up(ids):
            seen = run.model(ids)
            with torch._C.DisableTorchFunctionSubclass():  # as C++ code would
                return seen * functional.embedding(ALL[-4:], run.table, sparse=sparse)

        run.train()
        run.train(1, lambda ids: squared_error(look_up, ids).backward())
        run.train()

    both_ways(SMALL, program, counts=(AtLeast(12),), way=way)


@recurring
@pytest.mark.parametrize("shared", [False, True])
def test_a_forked_evaluator_sees_current_rows_and_changes_nothing(shared, way):
    ours, dense = trained_pair(SMALL, way)
    if shared:
        ours.optimizer.zero_grad()  # torch cannot share a sparse gradient
        ours.model.share_memory()
    ours.train(), dense.train()
    if not (child := os.fork()):
        os._exit(int((evaluate(ours) - dense.table).abs().max() > 1e-6))
    assert os.waitpid(child, 0)[1] == 0
    SMALL.assert_close(ours.train().table, dense.train().table)


def test_lookups_on_another_thread_change_no_bit(way):
    ours, dense = trained_pair(SMALL, way)
    alone = Run(SMALL, way).train()
    with ThreadPoolExecutor(1) as pool:
        SMALL.assert_close(pool.submit(evaluate, ours).result(), evaluate(dense))
        done = threading.Event()

        def keep_reading():
            while not done.wait(1e-4):
                evaluate(ours)

        reader = pool.submit(keep_reading)
        try:
            ours.train(100)
        finally:
            done.set()
        reader.result()
    assert ours.table.equal(alone.train(100).table)


@recurring
def test_a_thread_that_uses_the_table_whole_changes_only_the_rounding(way):
    ours, done = Run(SMALL, way), threading.Event()

    def keep_reading():
        while not done.wait(1e-3):
            ours.table.sum()

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(keep_reading)
        try:
            ours.train(100)
        finally:
            done.set()
        reader.result()
    assert error(ours.table, Run(SMALL, "stock").train(100).table, SMALL_WEIGHTS) <= 1e-5


@pytest.mark.parametrize("dropped", [False, True], ids=["detached", "dropped"])
def test_the_model_is_left_plain_and_current(dropped, way):
    run, dense = trained_pair(SMALL, way)
    slot = weakref.ref(run.state["exp_avg"])
    gc.disable()  # so that a reference cycle would show
    try:
        if dropped:
            del run.optimizer
            assert slot() is None
        else:
            run.optimizer.detach()
            assert type(slot()) is torch.Tensor
    finally:
        gc.enable()
    assert type(run.table) is torch.nn.Parameter
    assert pickle.dumps(vars(run.table)) == pickle.dumps({})
    assert not run.table._backward_hooks
    assert not run.table._post_accumulate_grad_hooks
    SMALL.assert_close(run.table, dense.table)
    if not dropped:
        SMALL.assert_close(run.train().table, dense.train().table)


def test_a_stock_optimizer_can_take_over_a_lazy_table():
    def program(run):
        first = run.train().optimizer
        run.optimizer = torch.optim.RMSprop([run.table])
        run.train()
        run.optimizer = first
        run.train()

    both_ways(SMALL, program, counts=(AtLeast(6),))


def test_a_second_optimizer_that_is_dropped_leaves_the_first_its_table():
    ours, dense = trained_pair(SMALL)
    second = lazify(torch.optim.SGD([ours.table]))
    del second
    assert ours.train().counts[:2] == (12, 0)
    SMALL.assert_close(ours.table, dense.train().table)


def test_a_subclass_of_parameter_keeps_its_class_and_attributes():
    class Marked(torch.nn.Parameter):
        def mark(self):
            return self.label

    ours, dense = Run(SMALL, "stock"), Run(SMALL, "stock").train()
    ours.model.weight = Marked(SMALL_WEIGHTS.clone())
    ours.table.label = "mine"
    ours.optimizer = lazify(torch.optim.AdamW([ours.table], 0.02))
    assert ours.train().counts == (6, 0, 0)
    assert (ours.table.mark(), type(copy.deepcopy(ours.table))) == ("mine", Marked)
    ours.optimizer.detach()
    assert (type(ours.table), vars(ours.table)) == (Marked, {"label": "mine"})
    SMALL.assert_close(ours.table, dense.table)


def test_lookups_wait_for_no_other_optimizer_and_touch_no_signal_handler(way, monkeypatch):
    run = Run(SMALL, way).train()
    other = Run(SMALL, way).train()
    inside = threading.Event()
    leave = threading.Event()

    def hold():
        with torch.no_grad():
            other.table.data.apply_(lambda x: (inside.set(), leave.wait(), x)[2])

    def refuse(*_):
        raise AssertionError("A signal handler was touched.")

    monkeypatch.setattr("_signal.signal", refuse)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(hold)
        try:
            assert inside.wait(60)
            SMALL.assert_close(
                pool.submit(evaluate, run).result(60), Run(SMALL, "stock").train().table
            )
        finally:
            leave.set()
    assert run.train().counts[:2] == (12, 0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_current_and_loads_without_us(strict, way, tmp_path):
    program = torch.export.export(Run(SMALL, way).train().model, (ALL,), strict=strict)
    SMALL.assert_close(program.module()(ALL), Run(SMALL, "stock").train().table)
    run = Run(SMALL, way).train()
    program = torch.export.export(run.model, (ALL,), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    assert b"dualadam.torch" not in (tmp_path / "model.pt2").read_bytes()
    loaded = torch.export.load(tmp_path / "model.pt2")
    assert type(loaded.state_dict["weight"]) is torch.nn.Parameter
    SMALL.assert_close(loaded.module()(ALL), Run(SMALL, "stock").train().table)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it needs a device written in Python")
def test_constructing_an_optimizer_leaves_forked_children_able_to_train():
    run_python("""
        import os, torch
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
        _setup_privateuseone_for_python_backend()  # autograd now counts a device, as with a GPU
        from dualadam.torch import LazyAdam
        model = torch.nn.Embedding(10, 4, sparse=True)
        optimizer = LazyAdam(model.parameters(), kernel="eager")
        if not os.fork():
            model(torch.tensor([1])).sum().backward()
            os._exit(0)
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
