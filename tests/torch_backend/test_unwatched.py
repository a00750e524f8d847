"""Under catch-up: uses that cannot be watched, other threads and processes, and leaving."""

import copy
import gc
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from tests.conftest import run_python
from tests.torch_backend.helpers import counts, error
from tests.torch_backend.runs import ALL, INITIAL, Run, assert_close, recurring
from tests.torch_backend.test_reads import READS, evaluate

pytestmark = pytest.mark.usefixtures("any_size")


@pytest.mark.parametrize(
    "alias",
    [
        lambda run: run.weight.detach(),
        lambda run: run.weight.data,
        lambda run: run.model.state_dict()["weight"],
        lambda run: run.weight.detach().numpy(),
        lambda run: run.optimizer.state_dict()["state"][0]["exp_avg"],
    ],
    ids=["detach", "data", "state_dict", "numpy", "optimizer state_dict"],
)
def test_a_table_stays_current_while_an_alias_lives(alias, way):
    ours, dense = Run(way).train(), Run().train()
    kept = alias(ours), alias(dense)
    with pytest.warns(UserWarning, match="another tensor shares its memory"):
        ours.train(), dense.train()
    assert_close(*map(torch.as_tensor, kept))
    del kept
    assert counts(ours.train().optimizer)[:2] == (12, 6)


def test_after_attach_aliases_are_trusted_but_a_write_through_one_is_refused():
    run, dense = Run("sparse"), Run().train()
    alias = run.weight.detach()
    run.optimizer.detach()  # which `attach` ends, unless it is refused
    with pytest.raises(ValueError, match="none of the model's"):
        run.optimizer.attach(torch.nn.Linear(1, 1))
    assert type(run.weight) is torch.nn.Parameter
    run.optimizer.attach(run.model)
    assert counts(run.train().optimizer) == (6, 0, 0)
    assert error(alias, dense.weight, INITIAL) > 1e-2
    run.optimizer.flush()
    assert_close(alias, dense.weight)
    run.train()
    alias.mul_(2)
    with pytest.raises(RuntimeError, match="earlier alias"):
        run.train()
    # From there on, catch-up follows a dense run again.
    dense.model.load_state_dict(run.model.state_dict())
    dense.optimizer.load_state_dict(
        copy.deepcopy(run.optimizer.state_dict())
        | {"param_groups": dense.optimizer.state_dict()["param_groups"]}
    )
    dense.steps = run.steps
    assert_close(run.train().weight, dense.train().weight)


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
def test_training_on_rows_that_were_read_unseen_is_refused(sparse, way):
    run, expected = Run(way).train(), Run().train().weight

    def unseen(ids):
        seen = run.model(ids)
        with torch._C.DisableTorchFunctionSubclass():  # as C++ code would
            return seen * functional.embedding(ALL[-4:], run.weight, sparse=sparse)

    with pytest.raises(ValueError, match="rows that were out of date"):
        run.train(1, unseen)
    assert_close(run.weight, expected)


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


@pytest.mark.parametrize("read", ["lookup", "state_dict", "optimizer state_dict"])
def test_a_reader_on_another_thread_changes_no_bit(read, way):
    ours, alone, dense = Run(way).train(), Run(way).train(), Run().train()
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(READS[read], ours).result(), READS[read](dense))
        done = threading.Event()

        def keep_reading():
            while not done.wait(1e-4):
                READS[read](ours)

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


def test_a_stock_optimizer_can_take_over_a_watched_table():
    runs = Run("lazify").train(), Run().train()
    kept = [run.optimizer for run in runs]
    for run in runs:
        run.optimizer = torch.optim.RMSprop([run.weight])
        run.train()
    for run, optimizer in zip(runs, kept, strict=True):
        run.optimizer = optimizer
    assert_close(runs[0].train().weight, runs[1].train().weight)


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
        _setup_privateuseone_for_python_backend()  # autograd now counts a device, as with a card
        from dualadam.torch import LazyAdam
        model = torch.nn.Embedding(10, 4, sparse=True)
        optimizer = LazyAdam(model.parameters(), kernel="eager")
        if not os.fork():
            model(torch.tensor([1])).sum().backward()
            os._exit(0)
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
