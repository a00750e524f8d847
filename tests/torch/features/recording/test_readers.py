"""Whatever else reads or interrupts a table whose steps are recorded."""

import contextlib
import copy
import io
import itertools
import signal
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

import dualadam
from dualadam.torch.features.recording import record
from tests.support.harness import AtLeast, Run, both_ways
from tests.support.recorded import (
    HABITS,
    MOSTLY_LAZY,
    RADAM,
    average_of_copies,
    momentum,
    under,
    with_habit,
)
from tests.support.setups import (
    recurring,
)
from tests.support.threads import repeating

pytestmark = pytest.mark.usefixtures("always")


def test_a_result_that_the_program_keeps():
    def program(run):
        kept = []
        for _ in range(4):
            kept.append((run.train(3).table.detach() * 2, run.table.detach() > 0))
        return kept, run.train().table.detach().clone().numpy()

    both_ways(RADAM, program, counts=MOSTLY_LAZY)


def test_a_tensor_that_is_used_once_does_not_stay_tracked():
    def program(run):
        first = run.table.detach().clone()
        moved = (run.train().table.detach() - first).norm()
        run.train(3)
        assert type(first) is torch.Tensor
        return moved

    both_ways(RADAM, program, counts=MOSTLY_LAZY)


def test_a_checkpoint_is_the_users_own():
    def program(run):
        run.train()
        saved = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
        torch.save(saved, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        run.train(2)
        run.model.load_state_dict(loaded["model"])
        run.optimizer.load_state_dict(copy.deepcopy(loaded["optimizer"]))
        run.train()
        assert all(type(x) is torch.Tensor for x in loaded["model"].values())
        return loaded

    both_ways(RADAM, program, counts=(AtLeast(20),))


def test_a_loaded_slot_that_never_meets_the_table_or_its_gradient_is_recorded_too():
    def program(run):
        torch.save(run.train().optimizer.state_dict(), file := io.BytesIO())
        run.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        run.train()

    both_ways(RADAM.but(optimizer=optim.Adadelta), program, counts=(AtLeast(18),))


@pytest.mark.parametrize("failing_call", [1, 2, 9, 14])
def test_a_step_that_runs_out_of_memory_is_finished_later(failing_call, monkeypatch):
    run_calls = record.Record._run
    calls = itertools.count(1)

    def failing(*args):
        result = run_calls(*args)
        if next(calls) == failing_call:
            raise torch.OutOfMemoryError
        return result

    def program(run):
        for _ in range(9):
            run.train(1)
            with contextlib.suppress(torch.OutOfMemoryError), torch.no_grad():
                run.model(torch.tensor([1]))

    monkeypatch.setattr("dualadam.torch.gradients.penalty._ELEMENTS_AT_ONCE", 50)
    monkeypatch.setattr(record.Record, "_run", failing)
    both_ways(under(momentum), program, counts=(7, 2))
    assert next(calls) > failing_call


def test_sample_weights_see_a_write_between_forward_and_backward():
    def step(run):
        weights = torch.ones(1, 5, dtype=torch.float64, requires_grad=True)
        ids = run.batch()[None]
        loss = functional.embedding_bag(ids, run.table, mode="sum", per_sample_weights=weights)
        if run.steps % 5 == 0:
            run.table.data.mul_(0.5)
        run.optimizer.zero_grad()
        loss.sum().backward()
        run.optimizer.step()
        run.seen.append(weights.grad)

    both_ways(
        under(lambda x, state: x.grad is None or momentum(x, state), step=step),
        counts=(AtLeast(6),),
    )


def test_a_profiler_has_nothing_to_complain_of(capfd):
    def program(run):
        run.train(3)
        with torch.profiler.profile(record_shapes=True, profile_memory=True):
            with_habit(HABITS["clamp_"])(run)

    both_ways(RADAM, program, counts=MOSTLY_LAZY)
    assert "Cannot access data pointer" not in capfd.readouterr().err


def test_autograd_notices_a_recorded_write():
    def program(run):
        loss = (run.train().table * run.table).sum()
        run.train(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()

    both_ways(RADAM, program, counts=MOSTLY_LAZY)


def test_a_gradient_through_recorded_operators():
    def program(run):
        run.train().backward()
        functional.normalize(run.table * 2 + 1)[3].sum().backward()
        run.optimizer.step()
        run.train()

    both_ways(RADAM, program, counts=(AtLeast(20),))


@recurring
def test_state_that_something_else_can_read_is_never_behind():
    def program(run):
        seen = run.train(4).state["exp_avg"].numpy()
        return run.train().state, torch.from_numpy(seen.copy())

    both_ways(RADAM, program, counts=(AtLeast(1), AtLeast(12)))


def test_a_kept_view_of_a_row_sees_each_step():
    def program(run):
        row = run.train().table.data[59]
        run.backward().optimizer.step()
        return row.clone()

    both_ways(
        RADAM.but(optimizer=partial(optim.RAdam, weight_decay=1)), program, counts=MOSTLY_LAZY
    )


@recurring
def test_a_thread_that_reads_during_training():
    def program(run):
        def read():
            with torch.no_grad():
                run.model(torch.arange(60))
            copy.deepcopy(run.model)

        with repeating(read, pause=0.002):
            run.train(150)

    both_ways(RADAM, program, counts=(AtLeast(1),))


def test_a_signal_never_finds_a_step_half_taken(monkeypatch):
    index_copy = torch.Tensor.index_copy_

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        return index_copy(*args)

    def program(run):
        run.train()
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "index_copy_", interrupted)
            if run.way != "stock":
                with pytest.raises(KeyboardInterrupt):
                    run.model(torch.tensor([1]))
        run.train()

    both_ways(RADAM, program, counts=(AtLeast(20),))


def test_a_compiled_model():
    def program(run):
        run.forward = torch.compile(run.model, backend="aot_eager", fullgraph=True)
        run.train()

    both_ways(RADAM, program, counts=MOSTLY_LAZY)


def test_a_compiled_part_of_the_step_gets_an_ordinary_table():
    def program(run):
        scaled = torch.compile(lambda x: x / 2, backend="eager", fullgraph=True)
        run.train()
        run.optimizer.update = lambda param, state: param.sub_(scaled(param * 0.1 + param.grad))
        run.train(3)

    both_ways(under(momentum), program, counts=MOSTLY_LAZY)


@pytest.mark.parametrize(
    "leave",
    [
        lambda run: run.optimizer.detach(),
        lambda run: dualadam.uninstall(),
        lambda run: delattr(run, "optimizer"),
    ],
    ids=["detach", "uninstall", "del"],
)
def test_all_is_plain_afterwards(leave):
    def program(run):
        after_step, copies = average_of_copies(run.model)
        for _ in range(12):
            run.train(1)
            after_step()
        state = run.state
        if run.way != "stock":
            assert type(copies[0]) is not torch.Tensor
            leave(run)
        assert type(run.table) is nn.Parameter
        assert {type(x) for x in (*copies, *state.values())} == {torch.Tensor}
        return copies, state

    RADAM.assert_close(program(Run(RADAM, "lazify")), program(Run(RADAM, "stock")))
