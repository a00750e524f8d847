"""Compiled code sees the real parameter, and any use of it but a lookup gives it back to torch."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dualadam.torch import lazify
from dualadam.torch.engine import self_test
from tests.support.harness import AtLeast, Run, both_ways
from tests.support.setups import WITH_A_HEAD, falls_back

ALL = torch.arange(60)
pytestmark = [pytest.mark.usefixtures("always"), falls_back]


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager"} | options)


def backward_with_inputs(run, ids):
    run.loss(ids).backward(inputs=list(run.model.parameters()))


def autograd_grad(run, ids):
    params = list(run.model.parameters())
    for param, grad in zip(params, torch.autograd.grad(run.loss(ids), params), strict=True):
        param.grad = grad


def by_identity(run, ids):
    factors = {run.table: 2.0}
    is_first = run.table is next(run.model.parameters())
    (run.loss(ids) * factors[run.model[0].weight] * (1 + is_first)).backward()


def by_attribute(run, ids):
    run.table.calls = run.table.calls + 1
    (run.loss(ids) * run.table.calls).backward()


def by_type(run, ids):
    table = run.table
    kinds = isinstance(table, nn.Parameter), type(table) is nn.Parameter, table.requires_grad
    (run.loss(ids) * sum(kinds)).backward()


def checkpointed(run, ids):
    checkpoint(run.loss, ids, use_reentrant=False).backward()


def indexed(run, ids):
    (run.table[ids - 7, :] * run.table[ids]).sum().backward()


LOOKUPS = [
    *(backward_with_inputs, by_identity, by_attribute, by_type),
    *(checkpointed, indexed),
]


@pytest.mark.parametrize("backward", LOOKUPS, ids=lambda x: x.__name__)
def test_python_code_finds_the_table_itself_and_it_stays_lazy(backward):
    def program(run):
        function, run.table.calls = compiled(backward), 0
        return run.train(4, lambda ids: function(run, ids))

    both_ways(WITH_A_HEAD, program, counts=(4, 0, 0))


def penalty_on_parameters(run, ids):
    weights = [x.weight for x in run.model if isinstance(x.weight, nn.Parameter)]
    (run.loss(ids) + 0.1 * sum(x.square().sum() for x in weights)).backward()


def renormalised(run, ids):
    with torch.no_grad():
        run.table.mul_(0.9)
    run.loss(ids).backward()


def clamped_data(run, ids):
    run.table.data.clamp_(-1, 1)
    run.loss(ids).backward()


def reassigned_data(run, ids):
    run.table.data = run.table.data * 0.9
    run.loss(ids).backward()


def clipped(run, ids):
    run.loss(ids).backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)


def with_its_state(run, ids):
    state = run.optimizer.state.get(run.table, {})
    size = state["exp_avg"].abs().sum() if state else 0
    (run.loss(ids) * (1 + size)).backward()


OTHER_USES = [
    *(penalty_on_parameters, renormalised, clamped_data, reassigned_data, clipped),
    *(with_its_state, autograd_grad),
]


@pytest.mark.parametrize("backward", OTHER_USES, ids=lambda x: x.__name__)
def test_any_other_use_gives_the_table_back(backward):
    def program(run):
        function = compiled(backward)
        return run.train().train(3, lambda ids: function(run, ids))

    run = both_ways(WITH_A_HEAD, program, counts=(3, 3))
    assert type(run.table) is nn.Parameter
    assert "torch.compile" in run.optimizer.report().splitlines()[1]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it cannot compile its own clipping")
def test_clipping_compiles_into_one_graph():
    def program(run):
        params = list(run.model.parameters())
        clip = compiled(lambda: nn.utils.clip_grad_norm_(params, 0.01), fullgraph=True)
        norms = []
        for _ in range(3):
            run.train(1).backward()
            norms.append(clip())
            run.optimizer.step()
        return norms

    both_ways(WITH_A_HEAD, program, counts=(AtLeast(1),))


def test_a_function_that_returns_the_table_returns_the_real_one():
    def program(run):
        function = compiled(lambda ids: (run.loss(ids), run.table))
        return function(ALL)[1] is run.train().table

    both_ways(WITH_A_HEAD, program, counts=(3, 0))


# Once compiled, Adam works its bias correction out in float32, which is no oracle for float64.
RMSPROP = functools.partial(torch.optim.RMSprop, lr=0.01, momentum=0.5, eps=1e-3)


@pytest.mark.parametrize("part", ["whole step", "optimizer"])
def test_a_compiled_step_stays_lazy(part):
    def program(run):
        def whole_step(ids):
            run.optimizer.zero_grad()
            run.loss(ids).backward()
            run.optimizer.step()

        step = compiled(whole_step if part == "whole step" else run.optimizer.step)
        for _ in range(4):
            step(run.batch()) if part == "whole step" else (run.backward(), step())

    both_ways(WITH_A_HEAD.but(optimizer=RMSPROP), program, counts=(4, 0))


def test_a_compiled_step_follows_a_table_that_is_handed_back_for_a_while():
    def program(run):
        step = compiled(run.optimizer.step)
        for eps in (1e-3, 1e-3, 0, 1e-3, 1e-3):
            run.optimizer.zero_grad()
            run.loss(ALL if not run.steps else run.batch()).backward()
            run.steps += 1
            run.optimizer.param_groups[0]["eps"] = eps
            step()

    both_ways(WITH_A_HEAD.but(optimizer=RMSPROP), program, counts=(3, 2))


def test_compiled_autograd():
    def program(run):
        with torch._dynamo.config.patch(compiled_autograd=True):
            return run.train().train(3, compiled(lambda ids: run.loss(ids).backward()))

    both_ways(WITH_A_HEAD, program, counts=(AtLeast(3),))


def test_a_compiled_backward_pass_after_an_eager_forward_pass():
    def program(run):
        def backward(ids):
            loss = run.loss(ids)
            with torch._dynamo.compiled_autograd._enable(compiled):
                loss.backward()

        return run.train().train(3, backward)

    both_ways(WITH_A_HEAD, program, counts=(AtLeast(3),))


def test_a_table_that_is_given_back_between_a_lookup_and_its_backward_pass():
    def program(run):
        loss, penalty = compiled(run.loss), compiled(lambda: run.table.square().mean())
        return run.train().train(2, lambda ids: (loss(ids) + penalty()).backward())

    both_ways(WITH_A_HEAD, program, counts=(AtLeast(3),))


def test_a_backend_that_runs_its_example_inputs_and_refuses_our_operator():
    def strict(module, examples):
        if any("dualadam" in str(node.target) for node in module.graph.nodes):
            raise NotImplementedError("unknown operator")
        module(*examples)
        return module.forward

    def program(run):
        loss = compiled(run.loss, backend=strict)
        return run.train().train(3, lambda ids: loss(ids).backward())

    run = both_ways(WITH_A_HEAD, program, counts=(3, 3))
    assert "has failed on a graph" in run.optimizer.report()


def test_frozen_parameters():
    def program(run):
        run.train()
        with torch._inductor.config.patch(freezing=True), torch.no_grad():
            return compiled(run.model)(ALL)

    both_ways(WITH_A_HEAD, program, counts=(3, 0))


def test_the_step_of_an_optimizer_that_we_do_not_know_compiles_into_one_graph():
    class Descent(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})

        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.sub_(param.grad, alpha=0.1)

    def program(run):
        step = compiled(run.optimizer.step, fullgraph=True)
        for _ in range(2):
            run.backward()
            step()

    both_ways(WITH_A_HEAD.but(optimizer=Descent), program, counts=(0,))


def branching(run, ids):
    rows = run.model[0](ids)
    rows = torch.cond(rows.sum() > 0, torch.sin, torch.cos, (rows,))
    return run.model[1](rows).square().mean()


def hooked_activation(run, ids):
    rows = run.model[0](ids) * 2
    rows.register_hook(lambda grad: grad * 3)
    return run.model[1](rows).square().mean()


def sequence_first(run, ids):
    rows = run.model[0](torch.stack([ids, ids // 2])).permute(2, 1, 0).contiguous()
    return (rows * torch.arange(rows.numel()).view(rows.shape)).sin().sum()


def vectorised(run, ids):
    return torch.vmap(run.model[0])(ids[:, None]).sin().sum()


@pytest.mark.parametrize("loss", [branching, hooked_activation, sequence_first, vectorised])
def test_what_follows_a_lookup_in_its_graph(loss):
    def program(run):
        function = compiled(loss)
        return run.train(3, lambda ids: function(run, ids).backward())

    # A lookup within a transform gives the table back.
    both_ways(WITH_A_HEAD, program, counts=(0, 3) if loss is vectorised else (3, 0))


def test_a_second_derivative_under_the_eager_backend():
    def program(run):
        loss = compiled(run.loss, backend="eager")

        def backward(ids):
            (grad,) = torch.autograd.grad(loss(ids), run.table, create_graph=True)
            grad.square().sum().backward()

        return run.train(3, backward)

    both_ways(WITH_A_HEAD, program, counts=(3, 0))


def test_a_sweep_over_many_models_stays_within_the_compilers_limit():
    torch.compiler.reset()
    loss = compiled(lambda model, ids: model(ids).square().mean(), fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=3):
        for _ in range(5):
            run = Run(WITH_A_HEAD, "lazify")
            run.train(2, lambda ids, model=run.model: loss(model, ids).backward())
            assert run.counts == (2, 0, 0)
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
    assert Run(WITH_A_HEAD, "lazify").train().counts == (
        3,
        0,
        0,
    )  # an embedding layer is still lazy
    torch.compiler.reset()


@pytest.mark.skipif(
    not hasattr(torch.compiler, "skip_guard_on_inbuilt_nn_modules_unsafe"), reason="it is new"
)
def test_a_graph_without_its_guards_takes_an_ordinary_copy_of_the_model():
    def program(run):
        options = {"guard_filter_fn": torch.compiler.skip_guard_on_inbuilt_nn_modules_unsafe}
        function = torch._dynamo.optimize("aot_eager", **options)(lambda model: model(ALL))
        first = function(run.train().model).detach()
        return first, function(copy.deepcopy(run.model)).detach()

    both_ways(WITH_A_HEAD, program, counts=(3, 0))
