"""Traces, reports and the `check` command."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import dualadam.torch
from dualadam import parity
from tests.conftest import run_python
from tests.support.cases import LR, TOLERANCE, cases
from tests.support.oracles import relative_error, textbook_result

TRACE = parity.Trace.generate(steps=20)


@cases()
def test_the_reference_matches_the_textbook(case):
    trace = parity.Trace.generate()
    result = parity.replay(trace, parity.backend("reference", **case.spec_options()))
    expected = textbook_result(trace, case.rule, LR, **case.options)
    assert relative_error(result, expected, trace.table) <= TOLERANCE


def test_every_executor_agrees_with_sparse_adam_and_with_each_other():
    trace = parity.Trace.generate(steps=120)
    ours = [parity.backend(name, lr=1e-3) for name in parity.BACKENDS if name != "triton"]
    parity.assert_parity(trace, parity.torch_optimizer(torch.optim.SparseAdam), *ours)
    parity.assert_parity(trace, ours[1], *ours[2:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_rounds_alike_everywhere(dtype):
    trace = parity.Trace.generate(steps=10, dtype=dtype)
    tables = [
        parity.replay(trace, parity.backend(name, state_dtype="bfloat16", seed=7))
        for name in parity.BACKENDS
        if name != "triton"
    ]
    assert (tables[0] != trace.table).mean() > 0.2
    assert all((table == tables[0]).mean() > 0.99 for table in tables[1:])


def causes(first, second):
    return [cause.partition(":")[0] for cause in parity.compare(TRACE, first, second).causes]


def test_names_why_torch_adam_and_keras_adam_differ():
    torch_adam = parity.torch_optimizer(torch.optim.Adam)
    keras_adam = parity.keras_optimizer(keras.optimizers.Adam)
    assert causes(torch_adam, keras_adam) == [
        "duplicates not summed",
        "epsilon's value",
        "epsilon's placement",
    ]
    with pytest.raises(AssertionError, match=r"(?s)diverge at step 1, row \d+.*Keras Adam treats"):
        parity.assert_parity(TRACE, torch_adam, keras_adam)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"eps": 1e-6}, ["epsilon's value"]),
        ({"eps_mode": "torch"}, ["epsilon's placement"]),
        ({"lr": 0.02}, ["learning rate"]),
        (
            {"weight_decay": 0.1, "decoupled_weight_decay": True},
            ["weight decay"],
        ),
        ({"beta1": 0.8}, ["beta1"]),
        ({"beta2": 0.98, "seed": 3}, ["beta2"]),
        (
            {"catch_up": True, "amsgrad": True, "beta2": 0.5},
            ["untouched rows move", "beta2", "amsgrad"],
        ),
    ],
)
def test_names_only_the_cause_that_is_there(options, expected):
    other = parity.backend("reference", **options)
    assert not parity.compare(TRACE, parity.backend("reference"), other)
    assert causes(parity.backend("reference"), other) == expected


@pytest.mark.parametrize(
    ("in_torch", "in_keras", "expected"),
    [
        ({"momentum": 0.9}, {"momentum": 0.9}, "momentum under a changing rate"),
        ({"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}, "nesterov"),
        ({}, {"clipnorm": 1.0}, "clipnorm"),
        ({}, {"clipvalue": 0.5}, "clipvalue"),
    ],
)
def test_slips_in_a_port(in_torch, in_keras, expected):
    first = parity.torch_optimizer(lambda x: torch.optim.SGD(x, 0.01, **in_torch), dense=True)
    second = parity.keras_optimizer(lambda: keras.optimizers.SGD(0.01, **in_keras), dense=True)
    trace = parity.Trace.generate(steps=20, vary_lr="rate" in expected)
    assert [x.partition(":")[0] for x in parity.compare(trace, first, second).causes] == [expected]


def test_a_difference_that_does_not_close_the_gap_is_not_named():
    class Hasty(torch.optim.Adam):
        def step(self):
            super().step(), super().step()

    stock, hasty = (
        parity.torch_optimizer(x) for x in (torch.optim.Adam, lambda x: Hasty(x, eps=1))
    )
    assert "None of the usual causes closes the gap" in repr(parity.compare(TRACE, stock, hasty))


@pytest.mark.usefixtures("any_size", "any_keras_size")
def test_catch_up_is_compared_while_rows_are_behind(monkeypatch):
    options = {"lr": 1e-3, "eps_mode": "torch", "catch_up": True}
    ours = [parity.backend(name, **options) for name in parity.BACKENDS if name != "triton"]
    ours.append(parity.torch_optimizer(lambda x: dualadam.torch.lazify(torch.optim.Adam(x))))
    stock = parity.torch_optimizer(torch.optim.Adam)
    parity.assert_parity(TRACE, stock, *ours)
    # With this fault, a row is never taken to be more than one step behind.
    monkeypatch.setattr(tf, "clip_by_value", lambda ages, *_: tf.minimum(tf.maximum(ages, 0), 1))
    faulty = parity.backend("keras-eager", **options, amsgrad=True, state_dtype="float32")
    report = parity.compare(TRACE, parity.backend("reference", **options, amsgrad=True), faulty)
    assert report.first_step == len(TRACE.steps)


def test_another_rule_is_not_blamed_on_epsilon():
    adam, rmsprop = map(parity.torch_optimizer, (torch.optim.Adam, torch.optim.RMSprop))
    assert causes(adam, rmsprop) == ["learning rate", "rule"]
    with pytest.raises(TypeError, match="torch_optimizer"):
        parity.compare(TRACE, torch.optim.Adam, rmsprop)


def test_finds_the_step_and_row_where_dense_adam_parts_from_lazy(tmp_path):
    steps = [parity.Step(ids, np.ones((len(ids), 1))) for ids in ([2, 1], [2, 1], [1], [1])]
    report = parity.compare(
        parity.Trace(np.zeros((4, 1), "float32"), steps),
        parity.backend("numba", lr=1e-3, eps_mode="torch"),
        parity.torch_optimizer(torch.optim.Adam),
    )
    assert (report.first_step, report.first_row) == (3, 2)
    assert (report.errors > TOLERANCE).tolist() == [False, False, True, True]
    assert report.causes == (
        "untouched rows move: torch Adam changes rows that a step does not touch",
    )
    figure = report.plot(tmp_path / "error.png")
    assert figure.axes[0].lines[0].get_ydata().tolist() == report.errors.tolist()
    assert (tmp_path / "error.png").read_bytes().startswith(b"\x89PNG")


def test_a_nan_on_one_side_is_a_mismatch():
    def poisoned(params):
        optimizer = torch.optim.SparseAdam(params)
        optimizer.register_step_post_hook(lambda *_: params[0].data[-1].fill_(np.nan))
        return optimizer

    sides = map(parity.torch_optimizer, (torch.optim.SparseAdam, poisoned))
    report = parity.compare(TRACE, *sides)
    assert (report.first_step, report.first_row, report.max_error) == (1, 199, np.inf)


def test_records_from_both_frameworks_and_survives_a_file(tmp_path):
    lookup = torch.nn.Embedding(5, 2, sparse=True)
    trace = parity.Trace(lookup.weight)
    lookup(torch.tensor([3, 3])).sum().backward()
    trace.record(lookup.weight.grad, lr_scale=0.5)
    lookup.weight.grad._values().zero_()
    trace.record(tf.IndexedSlices(tf.ones((1, 2)), tf.constant([4])))
    trace.record(tf.ones((5, 2)))
    trace.save(tmp_path / "trace.safetensors")
    loaded = parity.Trace.load(tmp_path / "trace.safetensors")
    assert loaded.table.tolist() == lookup.weight.tolist()
    assert [
        (x.ids is None or x.ids.tolist(), x.values.sum(), x.lr_scale) for x in loaded.steps
    ] == [
        ([3, 3], 4, 0.5),
        ([4], 2, 1),
        (True, 10, 1),
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parity.Trace(np.zeros((2, 1)), [parity.Step([2], [[1]])]), "out of range"),
        (lambda: parity.Trace(np.zeros((2, 1)), [parity.Step([0], [[1, 2]])]), "shape"),
        (lambda: parity.Trace(np.zeros((2, 1))).record(None), "is None"),
        (lambda: parity.backend("cuda"), "must be one of"),
        (lambda: parity.backend("numba", betas=(0.9, 0.9)), "no option"),
        (lambda: parity.backend("keras-xla", maximize=True), "Negate the loss"),
        (lambda: parity.keras_optimizer(keras.optimizers.Adam()), "pass a function"),
        (lambda: parity.assert_parity(TRACE, parity.backend("numba")), "two backends"),
        (
            lambda: parity.compare(parity.Trace(np.ones(2)), *[parity.backend("numba")] * 2),
            "no steps",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()


def check(setup, *flags):
    code = f"import sys, runpy; {setup}; runpy.run_module('dualadam', run_name='__main__')"
    return run_python("-c", code, "check", *flags, check=False)


@pytest.mark.slow
def test_check_with_only_keras():
    # Keras comes first because it imports SciPy if there is one, which trips over that None.
    result = check("import keras; sys.modules['torch'] = None", "--json")
    found = json.loads(result.stdout)
    assert (result.returncode, found["ok"]) == (0, True)
    assert "needs `torch`" in found["executors"]["numba"]["reason"]
    modes = "eager", "graph", "xla", "legacy"
    assert {x["executor"] for x in found["parity"]} == {f"keras-{mode}" for mode in modes}


@pytest.mark.slow
def test_check_with_only_torch_reports_a_broken_executor():
    result = check(
        "sys.modules['tensorflow'] = None; import dualadam.kernels.eager.namespace as e, torch; "
        "e.Namespace.sqrt = torch.abs"
    )
    assert result.returncode == 1
    (adam,) = (line.split() for line in result.stdout.splitlines() if line.startswith("AdamW "))
    assert float(adam[1]) <= TOLERANCE
    assert adam[-1] == "MISMATCH"
    assert "needs `tensorflow`" in result.stdout
    assert "14 of 14 pass" in result.stdout


@pytest.mark.slow
def test_check_fails_where_the_self_test_does():
    """The kernels agree with the reference, and torch's own step is the one that differs."""
    setup = "sys.modules['tensorflow'] = None; import torch; torch.Tensor.lerp_ = torch.Tensor.add"
    result = check(f"{setup}; import dualadam.parity.check as c; c.CASES.clear()", "--json")
    failed = {x["optimizer"] for x in json.loads(result.stdout)["self_tests"] if not x["ok"]}
    assert (result.returncode, failed) == (1, {"Adam", "AdamW", "Adamax"})
