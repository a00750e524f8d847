"""Seeded random combinations of rule, options, executor, layout and ids, against the textbook."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dualadam import parity
from tests.support.cases import CASES, DECOUPLED, L2, LR, TOLERANCE
from tests.support.oracles import textbook_result
from tests.support.tensors import sparse
from tests.torch.test_protocol import through_a_file

cases = st.builds(
    lambda case, decay: case.but(**decay),
    st.sampled_from(list(CASES.values())),
    st.sampled_from([{}, L2, DECOUPLED]),
)


@st.composite
def traces(draw):
    shape = draw(st.integers(1, 9)), *draw(st.lists(st.integers(1, 19), min_size=1, max_size=2))
    random = np.random.default_rng(draw(st.integers(0, 999)))
    dtype = draw(st.sampled_from(["float32", "float64"]))
    row = st.integers(0, shape[0] - 1)
    hot = st.builds(
        lambda one, count, rest: [one] * count + rest, row, st.integers(30, 300), st.lists(row)
    )
    steps = []
    for ids in draw(st.lists(st.none() | st.lists(row) | hot, min_size=1, max_size=4)):
        ids = None if ids is None else random.permutation(np.array(ids, np.int64))
        # Multiples of 1/64 sum exactly. Adam would magnify the rounding of a sum near zero.
        values = random.integers(-64, 96, (shape[0] if ids is None else len(ids), *shape[1:])) / 64
        steps.append(parity.Step(ids, values, draw(st.sampled_from([0, 0.5, 1]))))
    if (bad := draw(st.sampled_from([None, None, np.nan, np.inf]))) and len(steps[0].values):
        steps[0].values[0] = bad
    return parity.Trace(random.normal(0, 0.002, shape).astype(dtype), steps)


def check(result, case, trace):
    with np.errstate(all="ignore"):
        expected = textbook_result(trace, case.rule, LR, **case.options)
    finite = np.isfinite(expected)
    assert (np.isfinite(result) == finite).all()
    # A trace may move nothing, or less than its weights can show, so measure against one step.
    distance = np.abs(expected - trace.table)[finite].max(initial=LR)
    limit = TOLERANCE if trace.table.dtype == np.float32 else 1e-11
    assert np.abs(result[finite] - expected[finite]).max(initial=0) <= limit * distance


def run_in_torch(case, trace, stride, resume_at, kernel, device):
    memory = torch.zeros(*trace.table.shape, stride, dtype=getattr(torch, trace.table.dtype.name))
    param = torch.nn.Parameter(memory.to(device)[..., 0].copy_(torch.tensor(trace.table)))
    optimizer = case.torch([param], kernel=kernel)
    for number, (ids, values, scale) in enumerate(trace.steps):
        if number == resume_at:
            saved, optimizer = (
                through_a_file(optimizer.state_dict()),
                case.torch([param], kernel=kernel),
            )
            optimizer.load_state_dict(saved)
        param.grad = (
            torch.tensor(values, device=device) if ids is None else sparse(param, ids, values)
        )
        optimizer.param_groups[0]["lr"] = LR * scale
        optimizer.step()
    return param.detach().cpu().numpy()


@pytest.mark.slow
def test_pytorch(executor):
    @settings(
        max_examples=150 if executor.kernel == "eager" else 30, derandomize=True, deadline=None
    )
    @given(cases, traces(), st.integers(1, 2), st.integers(0, 3))
    def holds(case, trace, stride, resume_at):
        check(run_in_torch(case, trace, stride, resume_at, *executor), case, trace)

    holds()


@pytest.mark.parametrize(("mode", "examples"), [("eager", 60), ("graph", 12), ("xla", 12)])
@pytest.mark.slow
def test_keras(mode, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None)
    @given(cases, traces())
    def holds(case, trace):
        check(parity.replay(trace, parity.keras_optimizer(case.keras, mode=mode)), case, trace)

    holds()
