"""Compiled code sees the real parameter, and any use of it but a lookup gives it back to torch."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dualadam.torch import lazify
from dualadam.torch.engine import self_test
from tests.torch.harm.programs import ALL, Training, assert_same_both_ways, falls_back

pytestmark = [pytest.mark.usefixtures("always"), falls_back]


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager"} | options)


def backward_with_inputs(training, ids):
    training.loss(ids).backward(inputs=list(training.model.parameters()))


def autograd_grad(training, ids):
    params = list(training.model.parameters())
    for param, grad in zip(params, torch.autograd.grad(training.loss(ids), params), strict=True):
        param.grad = grad


def by_identity(training, ids):
    factors = {training.table: 2.0}
    is_first = training.table is next(training.model.parameters())
    (training.loss(ids) * factors[training.model[0].weight] * (1 + is_first)).backward()


def by_attribute(training, ids):
    training.table.calls = training.table.calls + 1
    (training.loss(ids) * training.table.calls).backward()


def by_type(training, ids):
    table = training.table
    kinds = isinstance(table, nn.Parameter), type(table) is nn.Parameter, table.requires_grad
    (training.loss(ids) * sum(kinds)).backward()


def checkpointed(training, ids):
    checkpoint(training.loss, ids, use_reentrant=False).backward()


def indexed(training, ids):
    (training.table[ids - 7, :] * training.table[ids]).sum().backward()


LOOKUPS = [
    *(backward_with_inputs, by_identity, by_attribute, by_type),
    *(checkpointed, indexed),
]


@pytest.mark.parametrize("backward", LOOKUPS, ids=lambda x: x.__name__)
def test_python_code_finds_the_table_itself_and_it_stays_lazy(backward):
    def program(training):
        function, training.table.calls = compiled(backward), 0
        return training.train(4, lambda ids: function(training, ids))

    assert assert_same_both_ways(program).counts_at_end == (4, 0, 0)


def penalty_on_parameters(training, ids):
    weights = [x.weight for x in training.model if isinstance(x.weight, nn.Parameter)]
    (training.loss(ids) + 0.1 * sum(x.square().sum() for x in weights)).backward()


def renormalised(training, ids):
    with torch.no_grad():
        training.table.mul_(0.9)
    training.loss(ids).backward()


def clamped_data(training, ids):
    training.table.data.clamp_(-1, 1)
    training.loss(ids).backward()


def reassigned_data(training, ids):
    training.table.data = training.table.data * 0.9
    training.loss(ids).backward()


def clipped(training, ids):
    training.loss(ids).backward()
    nn.utils.clip_grad_norm_(training.model.parameters(), 0.1)


def with_its_state(training, ids):
    state = training.optimizer.state.get(training.table, {})
    size = state["exp_avg"].abs().sum() if state else 0
    (training.loss(ids) * (1 + size)).backward()


OTHER_USES = [
    *(penalty_on_parameters, renormalised, clamped_data, reassigned_data, clipped),
    *(with_its_state, autograd_grad),
]


@pytest.mark.parametrize("backward", OTHER_USES, ids=lambda x: x.__name__)
def test_any_other_use_gives_the_table_back(backward):
    def program(training):
        function = compiled(backward)
        return training.train().train(3, lambda ids: function(training, ids))

    training = assert_same_both_ways(program)
    assert training.counts_at_end[:2] == (3, 3)
    assert type(training.table) is nn.Parameter
    assert "torch.compile" in training.optimizer.report().splitlines()[1]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it cannot compile its own clipping")
def test_clipping_compiles_into_one_graph():
    def program(training):
        params = list(training.model.parameters())
        clip = compiled(lambda: nn.utils.clip_grad_norm_(params, 0.01), fullgraph=True)
        norms = []
        for _ in range(3):
            training.train(1).backward()
            norms.append(clip())
            training.optimizer.step()
        return norms

    assert_same_both_ways(program)


def test_a_function_that_returns_the_table_returns_the_real_one():
    def program(training):
        function = compiled(lambda ids: (training.loss(ids), training.table))
        return function(ALL)[1] is training.train().table

    assert_same_both_ways(program)


# Once compiled, Adam works its bias correction out in float32, which is no oracle for float64.
RMSPROP = functools.partial(torch.optim.RMSprop, lr=0.01, momentum=0.5, eps=1e-3)


@pytest.mark.parametrize("part", ["whole step", "optimizer"])
def test_a_compiled_step_stays_lazy(part):
    def program(training):
        def whole_step(ids):
            training.optimizer.zero_grad()
            training.loss(ids).backward()
            training.optimizer.step()

        step = compiled(whole_step if part == "whole step" else training.optimizer.step)
        for _ in range(4):
            step(training.batch()) if part == "whole step" else (training.backward(), step())

    assert assert_same_both_ways(program, make=RMSPROP).counts_at_end[:2] == (4, 0)


def test_a_compiled_step_follows_a_table_that_is_handed_back_for_a_while():
    def program(training):
        step = compiled(training.optimizer.step)
        for eps in (1e-3, 1e-3, 0, 1e-3, 1e-3):
            training.optimizer.zero_grad()
            training.loss(ALL if not training.steps else training.batch()).backward()
            training.steps += 1
            training.optimizer.param_groups[0]["eps"] = eps
            step()

    assert assert_same_both_ways(program, make=RMSPROP).counts_at_end[:2] == (3, 2)


def test_compiled_autograd():
    def program(training):
        with torch._dynamo.config.patch(compiled_autograd=True):
            return training.train().train(3, compiled(lambda ids: training.loss(ids).backward()))

    assert_same_both_ways(program)


def test_a_compiled_backward_pass_after_an_eager_forward_pass():
    def program(training):
        def backward(ids):
            loss = training.loss(ids)
            with torch._dynamo.compiled_autograd._enable(compiled):
                loss.backward()

        return training.train().train(3, backward)

    assert_same_both_ways(program)


def test_a_table_that_is_given_back_between_a_lookup_and_its_backward_pass():
    def program(training):
        loss, penalty = compiled(training.loss), compiled(lambda: training.table.square().mean())
        return training.train().train(2, lambda ids: (loss(ids) + penalty()).backward())

    assert_same_both_ways(program)


def test_a_backend_that_runs_its_example_inputs_and_refuses_our_operator():
    def strict(module, examples):
        if any("dualadam" in str(node.target) for node in module.graph.nodes):
            raise NotImplementedError("unknown operator")
        module(*examples)
        return module.forward

    def program(training):
        loss = compiled(training.loss, backend=strict)
        return training.train().train(3, lambda ids: loss(ids).backward())

    assert "has failed on a graph" in assert_same_both_ways(program).optimizer.report()


def test_frozen_parameters():
    def program(training):
        training.train()
        with torch._inductor.config.patch(freezing=True), torch.no_grad():
            return compiled(training.model)(ALL)

    assert_same_both_ways(program)


def test_the_step_of_an_optimizer_that_we_do_not_know_compiles_into_one_graph():
    class Descent(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})

        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.sub_(param.grad, alpha=0.1)

    def program(training):
        step = compiled(training.optimizer.step, fullgraph=True)
        for _ in range(2):
            training.backward()
            step()

    assert_same_both_ways(program, make=Descent)


def branching(training, ids):
    rows = training.model[0](ids)
    rows = torch.cond(rows.sum() > 0, torch.sin, torch.cos, (rows,))
    return training.model[1](rows).square().mean()


def hooked_activation(training, ids):
    rows = training.model[0](ids) * 2
    rows.register_hook(lambda grad: grad * 3)
    return training.model[1](rows).square().mean()


def sequence_first(training, ids):
    rows = training.model[0](torch.stack([ids, ids // 2])).permute(2, 1, 0).contiguous()
    return (rows * torch.arange(rows.numel()).view(rows.shape)).sin().sum()


def vectorised(training, ids):
    return torch.vmap(training.model[0])(ids[:, None]).sin().sum()


@pytest.mark.parametrize("loss", [branching, hooked_activation, sequence_first, vectorised])
def test_what_follows_a_lookup_in_its_graph(loss):
    def program(training):
        function = compiled(loss)
        return training.train(3, lambda ids: function(training, ids).backward())

    assert_same_both_ways(program)


def test_a_second_derivative_under_the_eager_backend():
    def program(training):
        loss = compiled(training.loss, backend="eager")

        def backward(ids):
            (grad,) = torch.autograd.grad(loss(ids), training.table, create_graph=True)
            grad.square().sum().backward()

        return training.train(3, backward)

    assert_same_both_ways(program)


def test_a_sweep_over_many_models_stays_within_the_compilers_limit():
    torch.compiler.reset()
    loss = compiled(lambda model, ids: model(ids).square().mean(), fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=3):
        for _ in range(5):
            training = Training()
            training.train(2, lambda ids, model=training.model: loss(model, ids).backward())
            assert training.counts == (2, 0, 0)
    torch.compiler.reset()


def test_one_function_for_many_blocks_and_sizes_stays_within_the_compilers_limit():
    torch.compiler.reset()
    blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
    _optimizer = lazify(torch.optim.SGD(blocks.parameters()))
    block = compiled(lambda layer, x: layer(x).tanh(), fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=3):
        for layer in blocks:
            torch.testing.assert_close(block(layer, torch.ones(4)), layer(torch.ones(4)).tanh())
    self_test._verdicts.clear()
    assert Training().train().counts == (3, 0, 0)  # an embedding layer is still lazy
    torch.compiler.reset()


@pytest.mark.skipif(
    not hasattr(torch.compiler, "skip_guard_on_inbuilt_nn_modules_unsafe"), reason="it is new"
)
def test_a_graph_without_its_guards_takes_an_ordinary_copy_of_the_model():
    def program(training):
        options = {"guard_filter_fn": torch.compiler.skip_guard_on_inbuilt_nn_modules_unsafe}
        function = torch._dynamo.optimize("aot_eager", **options)(lambda model: model(ALL))
        first = function(training.train().model).detach()
        return first, function(copy.deepcopy(training.model)).detach()

    assert_same_both_ways(program)
