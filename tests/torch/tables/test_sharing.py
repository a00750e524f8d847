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
from tests.support.runs import ALL, INITIAL, Run, assert_close, recurring
from tests.support.tensors import counts, error
from tests.torch.tables.test_reads import evaluate

pytestmark = pytest.mark.usefixtures("any_size")


TRACKED_ALIASES = {
    "detach": lambda run: run.weight.detach(),
    "data": lambda run: run.weight.data,
    "parameter": lambda run: torch.nn.Parameter(run.weight.data, False),
    "state_dict": lambda run: run.model.state_dict()["weight"],
    "optimizer state_dict": lambda run: run.optimizer.state_dict()["state"][0]["exp_avg"],
    "alias of a slot": lambda run: run.state["exp_avg_sq"].detach(),
}


@pytest.mark.parametrize("flushed", [False, True])
@pytest.mark.parametrize("name", TRACKED_ALIASES)
def test_a_kept_alias_reads_and_writes_the_table_and_keeps_it_lazy(name, flushed, way):
    alias = TRACKED_ALIASES[name]
    ours, dense = Run(way).train(), Run().train()
    if flushed:
        ours.optimizer.flush()
    kept = alias(ours), alias(dense)
    ours.train(), dense.train()
    assert counts(ours.optimizer) == (12, 0, flushed or "state_dict" in name)
    assert_close(*kept)
    ours.train(), dense.train()
    for each in kept:
        each.mul_(0.5)
    assert_close(ours.train().weight, dense.train().weight)
    ours.train(), dense.train()
    del ours.optimizer
    assert type(kept[0]) is type(kept[1])
    assert_close(*kept)


def assigned(tensor):
    other = torch.zeros(1, dtype=tensor.dtype)
    other.data = tensor
    return other


def from_storage(storage):
    return lambda: torch.zeros(0, dtype=torch.float64).set_(storage)


UNTRACKED_ALIASES = {
    "view": lambda run: run.weight.detach().T,
    "numpy": lambda run: run.weight.detach().numpy(),
    "numpy of a slot": lambda run: run.state["exp_avg"].numpy(),
    "dlpack": lambda run: np.from_dlpack(run.weight.detach()),
    "dlpack of a slot": lambda run: torch.from_dlpack(run.state["exp_avg"]),
    "assigned": lambda run: assigned(run.weight),
    "set_": lambda run: torch.zeros(1).double().set_(run.weight.detach()),
    "storage": lambda run: from_storage(run.weight.untyped_storage()),
    "reshaped alias": lambda run: run.weight.detach().t_(),
}


@pytest.mark.parametrize("alias", UNTRACKED_ALIASES.values(), ids=UNTRACKED_ALIASES)
def test_a_table_stays_current_while_anything_else_can_reach_its_memory(alias, way):
    ours, dense = Run(way).train(), Run().train()
    kept = alias(ours), alias(dense)
    with pytest.warns(UserWarning, match="shares its memory|its storage is kept"):
        ours.train()
    dense.train()
    assert_close(*(x() if callable(x) else torch.as_tensor(x) for x in kept))
    del kept
    assert counts(ours.train().optimizer)[:2] == (12, 6)


def test_memory_from_a_file_or_once_shown_to_numpy_is_torchs_own(way, tmp_path):
    run = Run(way)
    torch.save(INITIAL, tmp_path / "table.pt")
    for load in (
        lambda: torch.load(tmp_path / "table.pt"),
        lambda: torch.load(tmp_path / "table.pt", mmap=True),
    ):
        run.weight.data = load()
        run.train(2).weight.detach().numpy()
        run.train(2)
    assert counts(run.optimizer)[:2] == (8, 0)


@recurring
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda x: torch.jit.trace(x, ALL)])
def test_a_torchscript_module_sees_current_rows(convert, way):
    ours, dense = Run(way).train(), Run().train()
    scripted = convert(ours.model)
    assert_close(scripted(ALL), dense.weight)
    ours.train(), dense.train()
    assert_close(scripted(ALL), dense.weight)
    assert_close(ours.train(6, scripted).weight, dense.train().weight)


@pytest.mark.parametrize("sparse", [False, True])
def test_training_on_rows_that_cpp_code_looks_up(sparse, way):
    def run(way):
        made = Run(way)

        def look_up(ids):
            seen = made.model(ids)
            with torch._C.DisableTorchFunctionSubclass():  # as C++ code would
                return seen * functional.embedding(ALL[-4:], made.weight, sparse=sparse)

        return made.train().train(1, look_up).train().weight

    assert_close(run(way), run("dense"))


@recurring
@pytest.mark.parametrize("shared", [False, True])
def test_a_forked_evaluator_sees_current_rows_and_changes_nothing(shared, way):
    ours, dense = Run(way).train(), Run().train()
    if shared:
        ours.optimizer.zero_grad()  # torch cannot share a sparse gradient
        ours.model.share_memory()
    ours.train(), dense.train()
    if not (child := os.fork()):
        os._exit(int((evaluate(ours) - dense.weight).abs().max() > 1e-6))
    assert os.waitpid(child, 0)[1] == 0
    assert_close(ours.train().weight, dense.train().weight)


def test_lookups_on_another_thread_change_no_bit(way):
    ours, alone, dense = Run(way).train(), Run(way).train(), Run().train()
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(evaluate, ours).result(), evaluate(dense))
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
    assert ours.weight.equal(alone.train(100).weight)


@recurring
def test_a_thread_that_uses_the_table_whole_changes_only_the_rounding(way):
    ours, done = Run(way), threading.Event()

    def keep_reading():
        while not done.wait(1e-3):
            ours.weight.sum()

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(keep_reading)
        try:
            ours.train(100)
        finally:
            done.set()
        reader.result()
    assert error(ours.weight, Run().train(100).weight, INITIAL) <= 1e-5


@pytest.mark.parametrize("dropped", [False, True], ids=["detached", "dropped"])
def test_the_model_is_left_plain_and_current(dropped, way):
    run, dense = Run(way).train(), Run().train()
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
    assert type(run.weight) is torch.nn.Parameter
    assert pickle.dumps(vars(run.weight)) == pickle.dumps({})
    assert not run.weight._backward_hooks
    assert not run.weight._post_accumulate_grad_hooks
    assert_close(run.weight, dense.weight)
    if not dropped:
        assert_close(run.train().weight, dense.train().weight)


def test_a_stock_optimizer_can_take_over_a_lazy_table():
    runs = Run("lazify").train(), Run().train()
    kept = [run.optimizer for run in runs]
    for run in runs:
        run.optimizer = torch.optim.RMSprop([run.weight])
        run.train()
    for run, optimizer in zip(runs, kept, strict=True):
        run.optimizer = optimizer
    assert_close(runs[0].train().weight, runs[1].train().weight)


def test_a_second_optimizer_that_is_dropped_leaves_the_first_its_table():
    ours, dense = Run("lazify").train(), Run().train()
    second = lazify(torch.optim.SGD([ours.weight]))
    del second
    assert counts(ours.train().optimizer)[:2] == (12, 0)
    assert_close(ours.weight, dense.train().weight)


def test_a_subclass_of_parameter_keeps_its_class_and_attributes():
    class Marked(torch.nn.Parameter):
        def mark(self):
            return self.label

    ours, dense = Run(), Run().train()
    ours.model.weight = Marked(INITIAL.clone())
    ours.weight.label = "mine"
    ours.optimizer = lazify(torch.optim.AdamW([ours.weight], 0.02))
    assert counts(ours.train().optimizer) == (6, 0, 0)
    assert (ours.weight.mark(), type(copy.deepcopy(ours.weight))) == ("mine", Marked)
    ours.optimizer.detach()
    assert (type(ours.weight), vars(ours.weight)) == (Marked, {"label": "mine"})
    assert_close(ours.weight, dense.weight)


def test_lookups_wait_for_no_other_optimizer_and_touch_no_signal_handler(way, monkeypatch):
    run, other, inside, leave = (
        Run(way).train(),
        Run(way).train(),
        *[threading.Event() for _ in "ab"],
    )

    def hold():
        with torch.no_grad():
            other.weight.data.apply_(lambda x: (inside.set(), leave.wait(), x)[2])

    def refuse(*_):
        raise AssertionError("A signal handler was touched.")

    monkeypatch.setattr("_signal.signal", refuse)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(hold)
        try:
            assert inside.wait(60)
            assert_close(pool.submit(evaluate, run).result(60), Run().train().weight)
        finally:
            leave.set()
    assert counts(run.train().optimizer)[:2] == (12, 0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_current_and_loads_without_us(strict, way, tmp_path):
    program = torch.export.export(Run(way).train().model, (ALL,), strict=strict)
    assert_close(program.module()(ALL), Run().train().weight)
    run = Run(way).train()
    program = torch.export.export(run.model, (ALL,), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    assert b"dualadam.torch" not in (tmp_path / "model.pt2").read_bytes()
    loaded = torch.export.load(tmp_path / "model.pt2")
    assert type(loaded.state_dict["weight"]) is torch.nn.Parameter
    assert_close(loaded.module()(ALL), Run().train().weight)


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
