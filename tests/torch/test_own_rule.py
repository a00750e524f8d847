"""A rule that the package has never heard of runs on every executor."""

import copy
import dataclasses
import itertools
import math
import operator
import pickle

import numpy as np
import pytest
import torch

from dualadam import Moment, Rule, parity, xp
from dualadam.reference import Reference
from dualadam.torch import optimizer_for
from tests.conftest import run_python
from tests.support import own_formulas
from tests.support.own_rule import BETA, DECAY, IDS, INITIAL, LR, RowAdam, dense_result
from tests.support.tensors import counts


def new_pair(kernel="numba", device="cpu"):
    model = torch.nn.Embedding(*INITIAL.shape, sparse=True)
    model.weight = torch.nn.Parameter(torch.tensor(INITIAL, device=device))
    options = {"beta1": BETA, "weight_decay": DECAY, "catch_up": True, "kernel": kernel}
    return model, optimizer_for(RowAdam)(model.parameters(), LR, **options)


def train(model, optimizer, steps):
    for ids in steps:
        optimizer.zero_grad()
        model(torch.tensor(ids, device=model.weight.device)).square().sum().backward()
        optimizer.step()
    return model, optimizer


def assert_right(model):
    np.testing.assert_allclose(model.weight.detach().cpu(), dense_result(), atol=1e-12)


def test_it_is_caught_up_on_every_executor(executor):
    model, optimizer = train(*new_pair(*executor), IDS)
    assert counts(optimizer) == (len(IDS), 0, 0)
    assert optimizer.kernel_used(model.weight) == executor.kernel
    assert optimizer.state[model.weight]["v"].shape == (12,)
    assert_right(model)


def test_it_resumes_from_a_pickle_and_from_a_neutral_file(tmp_path):
    model, optimizer = train(*new_pair(), IDS[:3])
    assert_right(train(*pickle.loads(pickle.dumps((model, optimizer))), IDS[3:])[0])
    parity.export_state(optimizer, model.named_parameters(), tmp_path / "state")
    fresh = optimizer_for(RowAdam)(model.parameters(), catch_up=True)
    parity.import_state(fresh, model.named_parameters(), tmp_path / "state")
    assert_right(train(model, fresh, IDS[3:])[0])


def pair_for(rule, kernel, device, **options):
    weight = torch.tensor(INITIAL, device=device)
    model = torch.nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
    return model, optimizer_for(rule)(model.parameters(), LR, kernel=kernel, **options)


def assert_ends_at(expected, model, optimizer, steps=IDS):
    train(model, optimizer, steps)
    np.testing.assert_allclose(model.weight.detach().cpu(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("options", own_formulas.SCHEDULED_OPTIONS, ids=str)
def test_augmented_assignments_and_all_functions_of_debias(executor, options):
    pair = pair_for(own_formulas.Scheduled, *executor, **options)
    assert_ends_at(own_formulas.scheduled_result(**options), *pair)


@pytest.mark.parametrize("options", own_formulas.SCHEDULED_OPTIONS, ids=str)
def test_all_functions_of_debias_under_capturable(gpu, options):
    pair = pair_for(own_formulas.Scheduled, "triton", gpu, capturable=True, **options)
    assert_ends_at(own_formulas.scheduled_result(**options), *pair)


@pytest.mark.parametrize("counting", ["global", "row"])
def test_all_functions_of_debias_in_the_reference(counting):
    run = Reference(own_formulas.Scheduled(bias_correction=counting), INITIAL)
    for ids in IDS:
        run.step(ids, 2 * run.table[ids], LR)
    expected = own_formulas.scheduled_result(counting)
    np.testing.assert_allclose(run.table, expected, rtol=0, atol=1e-12)


def test_an_optimizer_keeps_the_constants_that_it_was_made_with(executor):
    rule, change = own_formulas.rule_with_constants()
    running, unused = (pair_for(rule, *executor, catch_up=True) for _ in range(2))
    train(*running, IDS[:2])
    change(0.8)
    newer = pair_for(rule, *executor, catch_up=True)
    change(0.7)
    assert_ends_at(own_formulas.result_with_constants(0.8), *newer)
    assert_ends_at(own_formulas.result_with_constants(0.9), *unused)

    # Each of these makes the optimizer plan anew.
    model, optimizer = running
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, IDS[2:4])
    optimizer.param_groups[0].update(kernel="eager", keep=0.25)
    expected = own_formulas.result_with_constants(0.9, [0.5] * 4 + [0.25] * 3)
    assert_ends_at(expected, model, optimizer, IDS[4:])


def test_a_copy_and_the_reference_read_the_constants_when_they_are_made():
    rule, change = own_formulas.rule_with_constants()
    pair, run = (
        copy.deepcopy(pair_for(rule, "eager", "cpu", catch_up=True)),
        Reference(rule(), INITIAL),
    )
    change(0.8)
    assert_ends_at(expected := own_formulas.result_with_constants(0.9), *pair)
    for ids in IDS:
        run.step(None, own_formulas.gradient(run.table, ids), LR)
    np.testing.assert_allclose(run.table, expected, rtol=0, atol=1e-12)


def test_a_closure_follows_its_option_unless_a_constant_has_changed(executor):
    factors = [2.0]

    @dataclasses.dataclass(frozen=True)
    class Closure(rule_of(None)):
        size: float = 1.0

        def formula(self):
            return lambda weight, grad, *_: (weight - factors[0] * self.size * grad, ())

    param = torch.zeros(2, device=executor.device, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = optimizer_for(Closure)([param], kernel=executor.kernel)
    optimizer.step()
    optimizer.param_groups[0]["size"] = 4.0
    optimizer.step()
    factors[0] = 3.0
    optimizer.step()
    optimizer.param_groups[0]["size"] = 5.0
    with pytest.raises(TypeError, match=r"factors\[0\].*has changed.*Make a new optimizer"):
        optimizer.step()
    assert param.tolist() == [-18, -18]


def test_its_options_are_checked():
    with pytest.raises(ValueError, match="`beta1` must be a number"):
        optimizer_for(RowAdam)([torch.ones(1)], beta1="high")
    with pytest.raises(TypeError, match="'gamma'"):
        optimizer_for(RowAdam)([torch.ones(1)], gamma=1)


def rule_of(update, moments=(), scalars=lambda lr: (lr,)):
    methods = {"formula": lambda _: update, "moments": lambda _: moments}
    return type("Trial", (Rule,), methods | {"scalars": lambda _, lr: scalars(lr)})


def branching(weight, grad, square, moments, coefficients):
    if grad > 0:
        return weight - grad, ()
    return weight, ()


def root(x):
    return x**0.5


def with_a_power(weight, grad, square, moments, coefficients):
    return weight - root(square), ()


def with_math(weight, grad, square, moments, coefficients):
    return weight - math.tanh(grad), ()


def with_torch(weight, grad, square, moments, coefficients):
    return weight - torch.sign(grad), ()


def with_an_unknown_function(weight, grad, square, moments, coefficients):
    return weight - xp.exp(grad), ()


def without_its_moments(weight, grad, square, moments, coefficients):
    return weight - grad


def changing_an_alias(weight, grad, square, moments, coefficients):
    velocity = grad
    velocity += 0.9 * weight
    return weight - grad - velocity, ()


CALLS = itertools.count()


def counting_its_calls(weight, grad, square, moments, coefficients):
    return weight - next(CALLS) * grad, ()


def with_an_array(weight, grad, square, moments, coefficients):
    return weight - np.ones(5) * grad, ()


def with_the_root_of_a_coefficient(weight, grad, square, moments, coefficients):
    return weight - xp.sqrt(coefficients[0]) * grad, ()


@pytest.mark.parametrize(
    ("update", "line"),
    [
        (branching, "if grad > 0"),
        (with_a_power, "return x**0.5"),
        (with_math, "return weight - math.tanh"),
        (with_torch, "return weight - torch.sign"),
        (with_an_unknown_function, "return weight - xp.exp"),
        (without_its_moments, "def without_its_moments"),
        (changing_an_alias, "velocity += 0.9"),
        (counting_its_calls, "return weight - next"),
        (with_an_array, "return weight - np.ones"),
        (with_the_root_of_a_coefficient, "return weight - xp.sqrt"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_formula_that_cannot_be_compiled_is_named_by_its_line(update, line):
    with open(__file__) as file:
        number = next(i for i, text in enumerate(file, 1) if text.strip().startswith(line))
    with pytest.raises(TypeError, match=f"test_own_rule.py:{number} "):
        optimizer_for(rule_of(update))


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "pow", "floordiv", "mod", "matmul", "xor", "lshift"]
)
def test_a_moment_cannot_be_changed_in_place(name):
    def update(weight, grad, square, moments, coefficients):
        return weight - getattr(operator, f"i{name}")(moments[0], grad), moments

    with pytest.raises(TypeError, match=r"getattr\(operator.*(Write `x = x|A formula may use)"):
        optimizer_for(rule_of(update, (Moment("m"),)))


@pytest.mark.parametrize(
    ("debias", "cure"),
    [
        (lambda step, scalars: (scalars[0] / (1 - 0.9**step),), "write `-xp.expm1"),
        (lambda step, scalars: (scalars[0] * min(step, 3),), "write xp.where"),
        (lambda step, scalars: (scalars[0] * math.cos(step),), "A formula may use"),
        (lambda step, scalars: (step > 3,), "the condition of xp.where"),
        (lambda step, scalars: scalars[0] / step, "must return a tuple"),
    ],
)
def test_a_debias_that_only_the_host_could_run_is_refused(debias, cure):
    with pytest.raises(TypeError, match=f"py:{debias.__code__.co_firstlineno} .*`\\): .*{cure}"):
        optimizer_for(type("Trial", (rule_of(descend),), {"debias": debias}))


def descend(weight, grad, square, moments, coefficients):
    return weight - coefficients[0] * grad, moments


class Undecorated(rule_of(descend)):
    beta: float = 0.9


@dataclasses.dataclass(frozen=True)
class Clashing(rule_of(descend)):
    kernel: int = 3


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (RowAdam(), "subclass of `dualadam.Rule`"),
        (Undecorated, "is no dataclass"),
        (Clashing, "option `kernel`"),
        (type("Empty", (Rule,), {}), "no method `formula`"),
        (rule_of(descend, (Moment("step"),)), "a name of its own"),
        (rule_of(descend, scalars=lambda lr: (lr,) * 13), "13 coefficients"),
    ],
)
def test_a_malformed_rule_is_refused(rule, message):
    with pytest.raises(TypeError, match=message):
        optimizer_for(rule)


def test_a_graph_cannot_follow_a_coefficient_that_is_not_proportional_to_the_rate(gpu):
    param = torch.ones(2, device=gpu, requires_grad=True)
    rule = rule_of(descend, scalars=lambda lr: (lr * lr,))
    param.grad, optimizer = torch.ones_like(param), optimizer_for(rule)([param], capturable=True)
    with pytest.raises(ValueError, match="proportional to `lr`"):
        optimizer.step()


EDITED = """
import torch
from dualadam import Rule
from dualadam.reference import Reference
from dualadam.torch import optimizer_for

def update(weight, grad, square, moments, coefficients):
    return weight - helper(grad), ()

class Edited(Rule):
    formula, moments, scalars = lambda _: update, lambda _: (), lambda _, lr: (lr,)

def result():
    param = torch.zeros(1, requires_grad=True)
    param.grad = torch.ones(1)
    optimizer_for(Edited)([param], kernel="numba").step()
    print(param.item())

def helper(grad):
    return {} * grad

result()

def helper(grad):  # as when a notebook's cell is run again
    return {} * grad

result()
"""


@pytest.mark.slow
def test_an_edit_to_a_helper_reaches_the_kernel(tmp_path):
    for factors in ((2, 3), (3, 2)):
        (script := tmp_path / "edited.py").write_text(EDITED.format(*factors))
        assert run_python(script, "").stdout.split() == [f"-{x}.0" for x in factors]
