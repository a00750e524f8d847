"""After its first steps a table takes the short path. Whatever starts then must still be right."""

import contextlib
import copy
import gc
import sys
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dualadam.torch import lazify
from tests.conftest import run_python
from tests.support.harness import AtLeast, Run, both_ways
from tests.support.setups import SMALL, SMALL_WEIGHTS, WITH_A_HEAD, layer_of, random_ids, recurring

pytestmark = [pytest.mark.usefixtures("always"), recurring]
WARM_UP = 4  # steps
OFFSETS = torch.tensor([0, 1, 1, 4])


def our_calls(action):
    """The calls of Python outside torch. Those within it, ten for each table, vary by release."""
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    action()
    sys.setprofile(None)
    return sum(not file.startswith(torch.__path__[0]) for file in files)


def test_a_step_makes_at_most_twenty_calls_of_ours_for_each_table():
    layers = [nn.Embedding(500, 4) for _ in range(26)]
    optimizer = lazify(torch.optim.AdamW([layer.weight for layer in layers]))
    ids = torch.arange(8)

    def step():
        optimizer.zero_grad()
        torch.cat([layer(ids) for layer in layers], 1).square().sum().backward()
        optimizer.step()

    for _ in range(WARM_UP):
        step()
    assert our_calls(step) <= 20 * len(layers)


def bag(weight, ids, **options):
    return functional.embedding_bag(ids, weight, **options)


LOOKUPS = {
    "int32": lambda weight, ids: functional.embedding(ids.int(), weight),
    "a column": lambda weight, ids: functional.embedding(ids.view(3, 2)[:, 1], weight),
    "three dimensions": lambda weight, ids: functional.embedding(ids.view(1, 3, 2), weight),
    "one id": lambda weight, ids: functional.embedding(ids[0], weight),
    "no ids": lambda weight, ids: functional.embedding(ids[:0], weight),
    "padding": lambda weight, ids: functional.embedding(ids, weight, int(ids[0])),
    "padding from the end": lambda weight, ids: functional.embedding(ids, weight, int(ids[0]) - 50),
    "indexing": lambda weight, ids: weight[ids.view(2, 3), :],
    "transposed ids": lambda weight, ids: weight[ids.view(2, 3).T].transpose(0, 1).view(2, -1),
    "negative ids": lambda weight, ids: weight[ids - 25],
    "index_select": lambda weight, ids: weight.index_select(0, ids),
    "bags of one length": lambda weight, ids: bag(weight, ids.view(2, 3), mode="mean"),
    "bags of one id": lambda weight, ids: bag(weight, ids.view(6, 1), mode="mean"),
    "ragged sums": partial(bag, offsets=OFFSETS, mode="sum"),
    "ragged means": partial(bag, offsets=OFFSETS, mode="mean"),
    "a last offset": partial(bag, offsets=torch.tensor([0, 2, 6]), include_last_offset=True),
    "twice": lambda weight, ids: weight[ids] * weight[ids.flip(0)],
    "changed in place": lambda weight, ids: weight[ids].mul_(2),
    "enough for several threads": lambda weight, ids: weight[ids.repeat(400)] / 20,
}


@pytest.mark.parametrize("look_up", LOOKUPS.values(), ids=LOOKUPS)
def test_each_lookup(look_up):
    setup = SMALL.but(
        batch=random_ids(50, 6),
        loss=lambda model, ids: (look_up(model.weight, ids) - 1).square().sum(),
        steps=12,
    )
    both_ways(setup, counts=(12, 0, 0))


@pytest.mark.parametrize("shape", [(50,), (50, 2, 3)])
def test_rows_of_any_shape(shape):
    setup = SMALL.but(
        model=lambda: nn.ParameterDict({"weight": torch.randn(shape, dtype=torch.float64)}),
        loss=lambda model, ids: (model.weight[ids.view(2, 2)] - 1).square().sum(),
    )
    both_ways(setup, counts=(6, 0, 0))


@pytest.mark.parametrize("padding", [None, 7])
def test_a_sparse_layer_keeps_its_sparse_gradient(padding):
    def program(run):
        for _ in range(8):
            grad = run.backward().table.grad
            assert grad.is_sparse
            run.seen.append(grad.to_dense())
            run.optimizer.step()

    setup = SMALL.but(
        model=layer_of(SMALL_WEIGHTS, sparse=True, padding_idx=padding),
        batch=random_ids(10, 4),
        optimizer=partial(torch.optim.SGD, lr=0.02),
    )
    both_ways(setup, program, counts=(8, 0, 0))


def seeing(run):
    return lambda grad: run.seen.append(grad.to_dense().clone())


def hook_through_the_graph(run):
    rows = run.model(torch.tensor([0]))
    node = rows.grad_fn.next_functions[0][0]
    node.register_prehook(lambda grads: (2 * grads[0],))
    return node


def hook_through_the_edge(run):
    node = get_gradient_edge(run.table).node
    node.register_prehook(lambda grads: (2 * grads[0],))
    return node


OBSERVERS = {
    "a hook": lambda run: run.table.register_hook(lambda grad: 2 * grad),
    "a hook after accumulation": lambda run: run.table.register_post_accumulate_grad_hook(
        lambda param: seeing(run)(param.grad)
    ),
    "a hook on several": lambda run: register_multi_grad_hook(
        [run.table], lambda grads: seeing(run)(grads[0])
    ),
    "a hook on its node, found in a graph": hook_through_the_graph,
    "a hook on its node, found by its edge": hook_through_the_edge,
}


@pytest.mark.parametrize("steps_before", [0, WARM_UP])
@pytest.mark.parametrize("observe", OBSERVERS.values(), ids=OBSERVERS)
def test_an_observer_gets_the_gradient(observe, steps_before):
    def program(run):
        kept = observe(run.train(steps_before))
        run.train(WARM_UP)
        del kept

    # Unlike Adam's step, that of SGD shows whether a gradient has been doubled.
    setup = SMALL.but(optimizer=partial(torch.optim.SGD, lr=0.02, momentum=0.9))
    both_ways(setup, program, counts=(AtLeast(steps_before + 1),))


def with_grad(run, loss):
    (grad,) = torch.autograd.grad(loss, run.table)
    assert run.table.grad is None
    run.table.grad = grad


def twice(run, loss):
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def for_another_input(run, loss):
    scale = torch.ones((), dtype=loss.dtype, requires_grad=True)
    (scale * loss).backward(inputs=[scale], retain_graph=True)
    assert run.table.grad is None
    loss.backward(inputs=[run.table])


def frozen_in_between(run, loss):
    run.table.requires_grad_(False)
    loss.backward(retain_graph=True)
    assert run.table.grad is None
    run.table.requires_grad_(True)
    loss.backward()


@pytest.mark.parametrize("backward", [with_grad, twice, for_another_input, frozen_in_between])
def test_other_kinds_of_backward_pass(backward):
    def program(run):
        run.train(WARM_UP).train(3, lambda ids: backward(run, run.loss(ids)))
        return run.table.grad.to_dense()

    both_ways(SMALL, program, counts=(WARM_UP + 3, 0, 0))


def test_a_hook_on_the_node_of_a_lookup_may_change_the_gradient():
    def backward(run, ids):
        first, second = run.model(ids), run.model(ids.flip(0))
        first.grad_fn.register_hook(lambda grads, _: (3 * grads[0], *grads[1:]))
        (first * second).sum().backward()

    setup = SMALL.but(optimizer=partial(torch.optim.SGD, lr=0.02, momentum=0.9))
    both_ways(setup, lambda run: run.train(8, partial(backward, run)), counts=(8, 0, 0))


class GivesNoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return rows.sum()

    @staticmethod
    def backward(ctx, grad):
        return None


@pytest.mark.parametrize("steps_before", [1, WARM_UP])
@pytest.mark.parametrize("sparse", [False, True])
def test_no_gradient_is_not_a_gradient_of_zeros(sparse, steps_before):
    def program(run):
        run.train(steps_before)
        run.train(2, lambda ids: GivesNoGradient.apply(run.model(ids)).backward())
        assert run.table.grad is None

    setup = SMALL.but(
        model=layer_of(SMALL_WEIGHTS, sparse=sparse), optimizer=partial(torch.optim.SGD, lr=0.02)
    )
    both_ways(setup, program, counts=(steps_before, 0))


def test_the_caller_may_reuse_its_ids_and_its_gradient():
    def program(run):
        ids = torch.zeros(4, dtype=torch.int64)
        grad = torch.zeros(4, 4, dtype=torch.float64)

        def backward(batch):
            for shift in range(3):
                run.model(ids.copy_((batch + shift) % 50)).backward(grad.fill_(shift - 0.5))
            ids.zero_(), grad.zero_()

        run.train(8, backward)

    both_ways(SMALL, program, counts=(8, 0, 0))


def test_long_accumulation_stays_small():
    run = Run(SMALL, "lazify").train(WARM_UP).backward()
    for _ in range(300):
        run.loss(run.batch()).backward()
    reached = gc.get_referents(*gc.get_referents(*vars(run.table.grad).values()))
    assert 0 < sum(len(x.ids) for x in reached if hasattr(x, "ids")) <= 2 * 50 + 8


def test_a_kept_gradient_stays_and_a_dropped_one_is_freed():
    def program(run):
        kept = run.train(WARM_UP).table.grad
        dropped = weakref.ref(run.train(1).table.grad)
        run.optimizer.zero_grad()
        assert dropped() is None
        return kept.to_dense()

    both_ways(SMALL, program, counts=(WARM_UP + 1, 0, 0))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_checkpoint_may_repeat_a_short_lookup_in_the_general_way(sparse):
    def program(run):
        def backward(ids):
            loss = checkpoint(run.loss, ids, use_reentrant=False)
            run.seen.append(run.table.detach().sum())
            loss.backward()

        run.train(WARM_UP).train(1, backward)

    setup = SMALL.but(
        model=layer_of(SMALL_WEIGHTS, sparse=sparse), optimizer=partial(torch.optim.SGD, lr=0.02)
    )
    both_ways(setup, program, counts=(WARM_UP + 1, 0))


def test_a_bad_id_gives_torchs_error_and_training_goes_on():
    def program(run):
        run.train(WARM_UP)
        for bad in (50, -1, 2**40):
            with pytest.raises(IndexError):
                run.model(torch.tensor([3, bad]))
        run.train(3)

    both_ways(SMALL, program, counts=(WARM_UP + 3, 0))


def set_count(run):
    run.state["step"].fill_(40)


def replace_slot(run):
    run.state["exp_avg"] = torch.ones_like(run.state["exp_avg"])


def replace_entry(run):
    run.optimizer.state[run.table] = copy.deepcopy(run.state)


def set_betas(run):
    run.optimizer.param_groups[0]["betas"] = 0.5, 0.99


def skip_a_step(run):
    run.optimizer.zero_grad()
    run.optimizer.step()


def clear_state(run):
    run.optimizer.state.clear()


@pytest.mark.parametrize(
    "change", [set_count, replace_slot, replace_entry, set_betas, skip_a_step, clear_state]
)
def test_a_change_that_no_table_hears_of(change):
    def program(run):
        change(run.train(WARM_UP))
        return {name: x.clone() for name, x in run.train(WARM_UP).state.items()}

    both_ways(SMALL.but(atol=1e-6), program, counts=(2 * WARM_UP, 0))


@pytest.mark.parametrize("norm_type", [1, 2, torch.inf, -1])
def test_clipping_takes_tables_of_several_widths_together(norm_type):
    def model():
        return nn.ModuleList(nn.Embedding(50, width) for width in (4, 3, 4, 300)).double()

    def loss(layers, ids):
        batches = ids.repeat(100), ids[:0], ids.view(2, 2), ids
        return sum((layer(x) - 1).square().sum() for layer, x in zip(layers, batches, strict=True))

    def program(run):
        for _ in range(6):
            params = list(run.backward().model.parameters())
            run.seen.append(nn.utils.clip_grad_norm_(params, 0.5, norm_type))
            run.seen.append([param.grad.to_dense() for param in params])
            run.optimizer.step()

    both_ways(SMALL.but(model=model, loss=loss), program, counts=(6, 0, 0), lines=range(4))


def test_a_warning_that_is_an_error_leaves_no_step_half_taken():
    def program(run):
        view = run.table.detach()[:40]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "dualadam visits all")
            for _ in range(7):
                with contextlib.suppress(UserWarning):
                    run.train(1)
        return view

    both_ways(WITH_A_HEAD, program, counts=(0, 7))


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


CONVERSIONS = {
    "nothing to do": lambda model: model.to("cpu"),
    "there and back": lambda model: model.float().double(),
    "loading": lambda model: model.load_state_dict({"weight": SMALL_WEIGHTS}),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_module_may_swap_the_table_and_then_get_a_hook(convert, swapping):
    def program(run):
        run.train(WARM_UP).optimizer.zero_grad()
        convert(run.model)
        run.table.register_post_accumulate_grad_hook(lambda param: seeing(run)(param.grad))
        return len(run.train(WARM_UP).seen)

    both_ways(SMALL, program, counts=(AtLeast(WARM_UP + 2),))


def test_a_profiler_records_the_shapes_of_a_table_that_is_behind():
    result = run_python("""
        import torch
        from dualadam.torch import lazify
        layer = torch.nn.Embedding(50, 4)
        optimizer = lazify(torch.optim.Adam(layer.parameters()))
        def step():
            optimizer.zero_grad()
            layer(torch.arange(3)).sum().backward()
            optimizer.step()
        step(), step(), step()
        with torch.profiler.profile(record_shapes=True) as profile:
            step()
        shapes = [x.input_shapes[:2] for x in profile.events() if x.name == "aten::embedding"]
        assert shapes == [[[50, 4], [3]]], shapes
        assert type(layer.weight) is not torch.nn.Parameter
    """)
    assert "Exception" not in result.stderr
