"""Optimizers, averages and constraints that are lazy by a record of their own operators."""

import contextlib
import copy
import io
import itertools
import re
import signal
import threading
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.optim import swa_utils

import dualadam
from dualadam.kernels.cpu import replay
from dualadam.torch.features.recording import record
from tests.conftest import run_python
from tests.support import random_optimizers
from tests.support.harness import AtLeast, Run, both_ways
from tests.support.setups import (
    LARGE,
    LARGE_WEIGHTS,
    WITH_A_HEAD,
    large_under,
    layer_of,
    random_ids,
    recurring,
    table_and_head,
)
from tests.support.tensors import all_counts, largest_allocation

RADAM = WITH_A_HEAD.but(optimizer=partial(optim.RAdam, lr=0.05), steps=12, rtol=1e-9, atol=1e-11)
ADAM = RADAM.but(optimizer=WITH_A_HEAD.optimizer, rtol=1e-6, atol=1e-7)
MOSTLY_LAZY = (AtLeast(8),)


class Custom(optim.Optimizer):
    """Its step is `update(param, state)`, for each parameter."""

    def __init__(self, params, update):
        super().__init__(params, {})
        self.update = update

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            self.update(param, self.state[param])


def under(update, **changes):
    return RADAM.but(optimizer=partial(Custom, update=update), **changes)


def momentum(param, state):
    if not state:
        state["velocity"] = torch.zeros_like(param)
    state["velocity"].mul_(0.9).add_(param.grad)
    param.sub_(state["velocity"], alpha=0.05)


def cause(run):
    return run.optimizer.report().splitlines()[1]


def with_habit(habit):
    """A program that calls `habit(model)` once, and what that returns after each step."""

    def program(run):
        after_step, tensors = habit(run.model)
        for _ in range(run.setup.steps):
            run.train(1)
            after_step()
        return [x.detach().clone() for x in tensors]

    return program


def averaged_model(model, **options):
    average = swa_utils.AveragedModel(model, **options)
    return partial(average.update_parameters, model), list(average.parameters())


def average_of_copies(model):
    copies = [x.detach().clone() for x in model.parameters()]

    @torch.no_grad()
    def update():
        for old, new in zip(copies, model.parameters(), strict=True):
            old.sub_((old - new).mul_(0.1))

    return update, copies


def average_in_inference_mode(model):
    average = copy.deepcopy(model)

    @torch.inference_mode()
    def update():
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.mul_(0.9).add_(new.data, alpha=0.1)

    return update, list(average.parameters())


def average_by_assignment(model):
    average = copy.deepcopy(model)

    def update():
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data = old.data * 0.9 + new.data * 0.1

    return update, list(average.parameters())


def constraint(apply):
    return lambda model: (partial(apply, model[0].weight), [])


def normalize_as_pykeen(weight):
    weight.data = functional.normalize(weight.view(60, 2, 2), dim=(1, 2)).view(*weight.data.shape)


def cut_off(weight):
    weight.data[weight.data < -0.5] = -0.5


def masked(model):
    mask = (torch.arange(60 * 4).view(60, 4) % 3).bool().double()
    return lambda: model[0].weight.data.mul_(mask), [mask]


HABITS = {
    "equal average": averaged_model,
    "moving average": partial(averaged_model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)),
    "average of copies": average_of_copies,
    "average in inference mode": average_in_inference_mode,
    "average by assignment": average_by_assignment,
    "clamp_": constraint(lambda weight: weight.data.clamp_(-0.5, 0.5)),
    "renorm_": constraint(lambda weight: weight.data.renorm_(2, 0, 1.5)),
    "unit rows": constraint(normalize_as_pykeen),
    "assignment by a mask": constraint(cut_off),
    "mask": masked,
}


@pytest.mark.usefixtures("always")
class TestSmallTables:
    @pytest.mark.parametrize("foreach", [False, True])
    @pytest.mark.parametrize("name", ["RAdam", "NAdam", "Adadelta", "ASGD", "Rprop"])
    def test_torchs_other_optimizers_under_a_schedule(self, name, foreach):
        def program(run):
            run.scheduler = optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 30)
            return run.train().state

        make = partial(getattr(optim, name), lr=0.05, foreach=foreach)
        both_ways(RADAM.but(optimizer=make), program, counts=MOSTLY_LAZY)

    @pytest.mark.parametrize("setup", [ADAM, RADAM], ids=["Adam", "RAdam"])
    @pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
    def test_a_habit_needs_no_flush_at_each_step(self, habit, setup):
        ours = both_ways(setup.but(steps=24), with_habit(habit), counts=(AtLeast(18),))
        assert ours.counts[2] <= 4

    @pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "Adagrad"])
    def test_a_habit_beside_a_fused_step(self, name):
        options = {"momentum": 0.9} if name == "SGD" else {}
        setup = ADAM.but(optimizer=partial(getattr(optim, name), lr=0.05, fused=True, **options))
        ours = both_ways(setup, with_habit(average_of_copies), counts=MOSTLY_LAZY)
        assert ours.counts[2] <= 3

    @pytest.mark.parametrize("width", [1, 5, 37])
    @pytest.mark.parametrize("number", range(len(random_optimizers.ROW_BY_ROW)))
    def test_each_operator(self, number, width):
        def update(param, state):
            momentum(param, state)
            param.copy_(random_optimizers.ROW_BY_ROW[number](param, state["velocity"], 0.7))

        model = layer_of(LARGE_WEIGHTS.view(-1)[: 60 * width].view(60, width))
        setup = under(update, model=model, table=lambda x: x.weight, steps=6)
        both_ways(setup, counts=(AtLeast(4),))

    def test_state_with_one_number_for_each_row(self):
        def update(param, state):
            if param.dim() == 2:
                squares = param.grad.square().mean(1)
                state["sum"] = state.get("sum", param.new_ones(len(param))).mul_(0.9).add_(squares)
                param.mul_(0.99).addcdiv_(param.grad, state["sum"].sqrt()[:, None], value=-0.1)

        both_ways(under(update), lambda run: run.train().state, counts=MOSTLY_LAZY)

    @pytest.mark.parametrize("start", [torch.zeros_like, lambda x: x.grad.clone()])
    @pytest.mark.parametrize("write", random_optimizers.WRITES)
    def test_each_way_to_keep_state(self, write, start):
        def update(param, state):
            state.setdefault("velocity", start(param))
            write(state, "velocity", 0.9 * state["velocity"] + param.grad)
            param.data = param.data - 0.05 * state["velocity"]

        def program(run):
            state = run.train().optimizer.state_dict()["state"][0]
            assert type(state["velocity"]) is torch.Tensor
            return state

        ours = both_ways(under(update), program, counts=MOSTLY_LAZY)
        assert ours.counts[2] <= 3

    @pytest.mark.parametrize("set_to_none", [True, False])
    def test_a_step_that_writes_to_the_gradient(self, set_to_none):
        def update(param, state):
            param.grad.add_(param, alpha=0.1)
            momentum(param, state)

        def step(run):
            loss = run.loss(run.batch())  # The last gradient is still there.
            run.optimizer.zero_grad(set_to_none)
            loss.backward()
            run.optimizer.step()

        def program(run):
            return run.train().table.grad.clone(), run.train(2).table.grad.numpy().copy()

        ours = both_ways(under(update, step=step), program, counts=MOSTLY_LAZY)
        assert ours.counts[2] <= 3

    def test_a_result_that_the_program_keeps(self):
        def program(run):
            kept = []
            for _ in range(4):
                kept.append((run.train(3).table.detach() * 2, run.table.detach() > 0))
            return kept, run.train().table.detach().clone().numpy()

        both_ways(RADAM, program, counts=MOSTLY_LAZY)

    def test_a_tensor_that_is_used_once_does_not_stay_tracked(self):
        def program(run):
            first = run.table.detach().clone()
            moved = (run.train().table.detach() - first).norm()
            run.train(3)
            assert type(first) is torch.Tensor
            return moved

        both_ways(RADAM, program, counts=MOSTLY_LAZY)

    def test_a_checkpoint_is_the_users_own(self):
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

    @pytest.mark.parametrize("foreach", [False, True])
    def test_accumulation_clipping_and_a_scaler(self, foreach):
        scaler = partial(torch.amp.GradScaler, "cpu", growth_interval=5)

        def program(run):
            scale = scaler()
            for _ in range(12):
                run.optimizer.zero_grad()
                for _ in range(2):
                    scale.scale(run.loss(run.batch())).backward()
                scale.unscale_(run.optimizer)
                run.seen.append(
                    nn.utils.clip_grad_norm_(run.model.parameters(), 0.3, 2, False, foreach)
                )
                scale.step(run.optimizer)
                scale.update()
                with torch.no_grad():
                    run.seen.append(run.model(torch.tensor([run.steps])))  # `.grad` is still there.
                run.seen.append(run.table.grad.norm())

        both_ways(RADAM, program, counts=(9, 3, 1))

    def test_rows_that_wait_longer_than_the_history(self):
        setup = RADAM.but(optimizer=partial(optim.NAdam, lr=0.01, weight_decay=0.01), steps=600)
        rarely = random_ids(60, 5)
        setup = setup.but(batch=lambda x: rarely(x) % (60 if x % 290 == 0 else 3))
        both_ways(setup, counts=(598, 2, 0))

    def test_a_sign_sees_a_momentum_that_has_become_denormal(self):
        def update(param, state):
            state.setdefault("momentum", torch.zeros_like(param)).mul_(0.6).add_(param.grad)
            param.sub_(state["momentum"].sign(), alpha=2**-10)

        model = layer_of(torch.zeros(60, 4))
        setup = under(update, model=model, table=lambda x: x.weight, steps=250)
        first_only = setup.but(batch=lambda number: torch.tensor([1 if number < 5 else 0]))
        both_ways(first_only, counts=(AtLeast(247),))

    def test_a_step_that_raises_leaves_the_operators_so_far(self):
        def update(param, state):
            momentum(param, state)
            if state.get("fails"):
                param.add_(torch.ones(7))

        def program(run):
            run.train().state["fails"] = True
            with pytest.raises(RuntimeError, match="must match the size"):
                run.train(1)
            del run.state["fails"]
            run.train()

        both_ways(under(update), program, counts=(AtLeast(20),))

    @pytest.mark.parametrize("has_failed", [False, True])
    def test_the_elements_of_a_foreach_call_keep_their_order(self, has_failed):
        def update(param, state):
            momentum(param, state)
            factor = torch.tensor(2.0, dtype=param.dtype)
            first = torch.ones(2) if has_failed else torch.tensor(0.45)
            with contextlib.suppress(RuntimeError):
                torch._foreach_mul_([factor, param], [first, factor])

        both_ways(under(update), counts=MOSTLY_LAZY)

    @pytest.mark.parametrize("failing_call", [1, 2, 9, 14])
    def test_a_step_that_runs_out_of_memory_is_finished_later(self, failing_call, monkeypatch):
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

    def test_sample_weights_see_a_write_between_forward_and_backward(self):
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

    @pytest.mark.parametrize("setup", [ADAM, RADAM], ids=["Adam", "RAdam"])
    @pytest.mark.parametrize("by_conversion", [False, True])
    def test_an_average_can_be_swapped(self, by_conversion, setup, monkeypatch):
        def program(run):
            average = swa_utils.AveragedModel(run.model)
            for number in range(24):
                average.update_parameters(run.train(1).model)
                run.optimizer.zero_grad()
                if number == 12 and by_conversion:
                    average.double()
                elif number == 12:
                    torch.utils.swap_tensors(run.table, average.module[0].weight)
            return list(average.parameters())

        monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", by_conversion)
        both_ways(setup, program, counts=(AtLeast(14),))

    @recurring
    @pytest.mark.parametrize("make", [optim.SGD, partial(Custom, update=momentum)])
    def test_a_sparse_layer_takes_stock_steps(self, make):
        setup = RADAM.but(model=partial(table_and_head, sparse=True), optimizer=make)
        both_ways(setup, with_habit(HABITS["clamp_"]), counts=(AtLeast(0), AtLeast(4)))

    def test_a_later_optimizer_takes_the_table_from_an_earlier_one(self):
        def program(run):
            earlier = run.train(3).optimizer
            run.optimizer = optim.NAdam(run.model.parameters())
            run.lazify()
            for _ in range(12):
                run.optimizer.zero_grad(set_to_none=False)
                run.loss(run.batch()).backward()
                run.optimizer.step()
            del earlier

        both_ways(ADAM, program, counts=MOSTLY_LAZY)

    @recurring
    def test_the_report_counts_each_step_once(self):
        def step(run):
            run.optimizer.zero_grad()
            for _ in range(3):
                run.loss(run.batch()).backward()
                run.table.grad.add_(run.table.data, alpha=0.01)
            run.optimizer.step()

        lazy, others, _ = both_ways(RADAM.but(step=step), counts=(AtLeast(0),)).counts
        assert lazy + others == 12

    def test_a_profiler_has_nothing_to_complain_of(self, capfd):
        def program(run):
            run.train(3)
            with torch.profiler.profile(record_shapes=True, profile_memory=True):
                with_habit(HABITS["clamp_"])(run)

        both_ways(RADAM, program, counts=MOSTLY_LAZY)
        assert "Cannot access data pointer" not in capfd.readouterr().err

    def test_autograd_notices_a_recorded_write(self):
        def program(run):
            loss = (run.train().table * run.table).sum()
            run.train(1)
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                loss.backward()

        both_ways(RADAM, program, counts=MOSTLY_LAZY)

    def test_a_gradient_through_recorded_operators(self):
        def program(run):
            run.train().backward()
            functional.normalize(run.table * 2 + 1)[3].sum().backward()
            run.optimizer.step()
            run.train()

        both_ways(RADAM, program, counts=(AtLeast(20),))

    @recurring
    def test_state_that_something_else_can_read_is_never_behind(self):
        def program(run):
            seen = run.train(4).state["exp_avg"].numpy()
            return run.train().state, torch.from_numpy(seen.copy())

        both_ways(RADAM, program, counts=(AtLeast(1), AtLeast(12)))

    def test_a_kept_view_of_a_row_sees_each_step(self):
        def program(run):
            row = run.train().table.data[59]
            run.backward().optimizer.step()
            return row.clone()

        both_ways(
            RADAM.but(optimizer=partial(optim.RAdam, weight_decay=1)), program, counts=MOSTLY_LAZY
        )

    def test_an_average_can_be_looked_up_while_it_is_behind(self):
        def program(run):
            average = swa_utils.AveragedModel(run.model)
            for number in range(24):
                average.update_parameters(run.train(1).model)
                with torch.no_grad():
                    run.seen.append(average(torch.tensor([number, 59])))

        assert both_ways(RADAM, program, counts=(AtLeast(18),)).counts[2] <= 4

    @recurring
    def test_a_thread_that_reads_during_training(self):
        def program(run):
            done = threading.Event()

            def read():
                while not done.wait(0.002):
                    with torch.no_grad():
                        run.model(torch.arange(60))
                    copy.deepcopy(run.model)

            thread = threading.Thread(target=read)
            thread.start()
            try:
                run.train(150)
            finally:
                done.set()
                thread.join()

        both_ways(RADAM, program, counts=(AtLeast(1),))

    def test_a_signal_never_finds_a_step_half_taken(self, monkeypatch):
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

    def test_a_compiled_model(self):
        def program(run):
            run.forward = torch.compile(run.model, backend="aot_eager", fullgraph=True)
            run.train()

        both_ways(RADAM, program, counts=MOSTLY_LAZY)

    def test_a_compiled_part_of_the_step_gets_an_ordinary_table(self):
        def program(run):
            scaled = torch.compile(lambda x: x / 2, backend="eager", fullgraph=True)
            run.train()
            run.optimizer.update = lambda param, state: param.sub_(scaled(param * 0.1 + param.grad))
            run.train(3)

        both_ways(under(momentum), program, counts=MOSTLY_LAZY)

    def test_an_operator_across_rows_is_named(self):
        def update(param, state):
            momentum(param, state)
            param.div_(param.norm())

        with pytest.warns(UserWarning, match=r"visits all .*`norm` at .*test_recording.py") as seen:
            ours = both_ways(under(update, rtol=0, atol=0), counts=(0, 12))
        assert len(seen) == 1
        assert "`norm` at" in cause(ours)

    @recurring
    def test_a_step_with_too_many_tensors_is_dense(self):
        def update(param, state):
            for number in range(6):
                momentum(param, state.setdefault(number, {}))

        assert "over 6 tensors" in cause(both_ways(under(update), counts=(1, 11)))

    @pytest.mark.parametrize(
        "leave",
        [
            lambda run: run.optimizer.detach(),
            lambda run: dualadam.uninstall(),
            lambda run: delattr(run, "optimizer"),
        ],
        ids=["detach", "uninstall", "del"],
    )
    def test_all_is_plain_afterwards(self, leave):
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

    def test_the_rule_takes_over_again_once_a_habit_has_gone(self):
        def program(run):
            with_habit(HABITS["clamp_"])(run)
            run.train(1030).backward()
            with torch.profiler.profile() as profile:
                run.optimizer.step()
            stock_updates = sum(x.name == "aten::addcdiv_" for x in profile.events())
            assert stock_updates == (3 if run.way == "stock" else 2)

        both_ways(
            ADAM.but(optimizer=partial(optim.Adam, lr=1e-3)), program, counts=(AtLeast(1035),)
        )


@pytest.mark.usefixtures("any_size")
def test_a_kernel_that_is_wrong_gives_stock_steps_and_one_warning(monkeypatch):
    def update(param, state):
        momentum(param, state)
        param.mul_(0.99).mul_(0.98).mul_(0.97)  # No other test has compiled this formula.

    step_of_age = replay._step_of_age
    monkeypatch.setattr(replay, "_step_of_age", lambda *args: step_of_age(*args)[::-1])
    with pytest.warns(RuntimeWarning, match="self-test .* a recorded step is") as seen:
        ours = both_ways(under(update, rtol=0, atol=0), counts=(0, 12))
    assert len(seen) == 1
    assert type(ours.table) is nn.Parameter


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [5, 32])
def test_on_a_gpu(gpu, width, dtype):
    def program(run):
        average = run.table.detach().clone()
        for _ in range(12):
            run.train(1)
            with torch.no_grad():
                run.table.data = functional.normalize(run.table + 1)
                average.lerp_(run.table, 0.1)
        if run.way != "stock":
            assert run.optimizer.kernel_used(run.table) == "triton"
        return average

    weights = LARGE_WEIGHTS.view(-1)[: 60 * width].view(60, width).to(gpu, dtype)
    setup = large_under(optim.NAdam).but(
        model=layer_of(weights), batch=lambda x: random_ids(60, 5)(x).to(gpu)
    )
    both_ways(setup, program, counts=MOSTLY_LAZY)


def test_a_step_allocates_nothing_of_the_tables_size():
    run = Run(large_under(optim.RAdam), "lazify").train(10)
    assert largest_allocation(run.train) < LARGE_WEIGHTS.nbytes / 100
    assert run.counts == (13, 3, 1)


def test_a_step_that_changes_only_the_batch_leaves_no_row_behind():
    def descend(param, state):
        param.add_(param.grad, alpha=-0.1)

    setup = LARGE.but(optimizer=partial(Custom, update=descend), max_error=1e-12)
    ours = both_ways(setup, lambda run: run.train().table.norm(), counts=(6, 0, 0))
    assert ours.counts == (6, 0, 0)


@recurring
def test_a_table_whose_step_cannot_be_recorded_leaves():
    setup = large_under(optim.Adafactor).but(steps=60, max_error=0)
    ours = both_ways(setup, counts=(0, 60))
    assert type(ours.table) is nn.Parameter
    assert "uses it whole" in cause(ours)


@recurring
def test_state_that_began_as_a_gradient_is_ordinary_once_the_table_has_left():
    def update(param, state):
        velocity = state.setdefault("velocity", param.grad.clone())
        param.sub_(velocity.div_(velocity.flatten().cumsum(0).max().abs() + 1), alpha=0.01)

    ours = both_ways(LARGE.but(optimizer=partial(Custom, update=update), steps=60), counts=(0, 60))
    assert type(ours.state["velocity"]) is torch.Tensor


def test_a_small_table_is_never_recorded():
    ours = both_ways(RADAM.but(rtol=0, atol=0), counts=(0, 12))
    assert all_counts(ours.optimizer) == (0, 0, 12, 0)
    assert "too small" in cause(ours)


def test_a_habit_that_cannot_be_recorded_gives_the_table_back_to_the_rule():
    def log(model):
        return lambda: float(model.weight.detach().abs().max()), []

    setup = LARGE.but(model=layer_of(LARGE_WEIGHTS.repeat(4, 1)), steps=40)
    with pytest.warns(UserWarning, match="visits all"):
        both_ways(setup, with_habit(log), counts=(AtLeast(32),))


def test_a_model_without_an_optimizer_is_freed_and_makes_way_for_one():
    run_python("""
        import gc, weakref, torch, dualadam
        dualadam.install()

        def descended():
            layer = torch.nn.Embedding(400_000, 16)
            for ids in torch.arange(40).split(2):
                layer.zero_grad()
                layer(ids).sum().backward()
                layer.weight.data.mul_(0.99).sub_(layer.weight.grad)
            assert type(layer.weight) is not torch.nn.Parameter
            return layer

        freed = weakref.ref(descended().weight)
        gc.collect()
        assert freed() is None

        layer = descended()
        optimizer = torch.optim.NAdam(layer.parameters())
        for _ in range(8):
            optimizer.zero_grad()
            layer(torch.arange(3)).sum().backward()
            optimizer.step()
        assert optimizer.report().split("))")[1].split()[:3] == ["6", "2", "0"], optimizer.report()
    """)


@pytest.mark.slow
def test_tables_without_an_optimizer_are_found_among_several_passes_and_leave_if_never_stepped():
    result = run_python("""
        import torch, dualadam
        dualadam.install()
        model = torch.nn.ModuleDict({x: torch.nn.Embedding(600_000, 16) for x in ("on", "off")})
        other = torch.ones(1, requires_grad=True)
        for ids in torch.randint(1000, (200, 8)):
            other.sum().backward()
            model["on"].zero_grad()
            (model["on"](ids) + model["off"](ids)).sum().backward()
            model["on"].weight.data.sub_(model["on"].weight.grad, alpha=0.1)
        print(type(model["off"].weight).__name__)
    """)
    assert result.stdout.split() == ["Parameter"]
    assert "it gets gradients, but nothing steps it" in result.stderr
    assert "1 of 2 tables" in result.stderr


@pytest.mark.slow
def test_the_passes_of_a_later_model_are_not_steps_of_an_earlier_one():
    result = run_python("""
        import torch, dualadam
        dualadam.install()
        layer = torch.nn.Embedding(600_000, 16)
        for ids in torch.randint(1000, (40, 8)):
            layer.zero_grad()
            layer(ids).sum().backward()
            layer.weight.data.sub_(layer.weight.grad, alpha=0.1)
        other = torch.ones(1, requires_grad=True)
        for _ in range(300):
            other.sum().backward()
    """)
    steps = re.search(r"16\)\) +(\d+) +(\d+) +(\d+)", result.stderr).groups()
    assert sum(map(int, steps)) == 40
    assert "nothing steps it" not in result.stderr


@pytest.mark.slow
def test_small_tables_without_an_optimizer_load_no_compiler():
    result = run_python("""
        import sys, torch, dualadam
        dualadam.install()
        layer = torch.nn.Embedding(1000, 50)
        layer(torch.arange(8)).sum().backward()
        print("torch._dynamo" in sys.modules)
    """)
    assert result.stdout.split() == ["False"]
    assert "too small to gain" in result.stderr


@pytest.mark.slow
def test_the_passes_of_the_self_test_are_not_those_of_a_table_without_an_optimizer():
    result = run_python("""
        import faulthandler, torch, dualadam
        faulthandler.dump_traceback_later(60, exit=True)
        dualadam.install()
        model = torch.nn.ModuleDict({x: torch.nn.Embedding(600_000, 16) for x in ("adam", "hand")})
        optimizer = torch.optim.Adam(model["adam"].parameters())
        for ids in torch.randint(1000, (20, 8)):
            model.zero_grad()
            (model["adam"](ids) + model["hand"](ids)).sum().backward()
            optimizer.step()
            model["hand"].weight.data.sub_(model["hand"].weight.grad, alpha=0.1)
    """)
    counts = re.findall(r"16\)\) +(\d+) +(\d+) +(\d+)", result.stderr)
    assert [sum(map(int, steps)) for steps in counts] == [20, 20]
