"""Half precision and per-row state."""

import pytest
import torch

from dualadam.torch import LazyAdam, LazyMomentum
from tests.support.cases import ADAM, TOLERANCE
from tests.support.tensors import assert_same, error, sparse, table, train, twin
from tests.torch.test_protocol import through_a_file

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize("kernel", ["numba", "eager"])
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16], ids=str)
@halves
def test_small_steps_add_up(dtype, state_dtype, kernel):
    """Rounded to nearest, a bfloat16 weight of one would never move, and `v` would stick."""

    def run(dtype, state_dtype):
        param = torch.nn.Parameter(torch.ones(32, 32, dtype=dtype))
        optimizer = LazyAdam([param], 1e-3, state_dtype=state_dtype, kernel=kernel)
        param.grad = sparse(param, range(32), torch.full((32, 32), 2.0**-10))
        for _ in range(1000):
            optimizer.step()
        return 1 - param.float().mean().item(), optimizer.state[param]["exp_avg_sq"].mean().item()

    assert run(dtype, state_dtype) == pytest.approx(run(torch.float32, None), rel=0.02)


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, 1.0, 2**-7),
        (torch.bfloat16, -3.0, -(2**-6)),
        (torch.float16, 1.0, 2**-10),
        (torch.float16, 0.0, 2**-24),
        (torch.float16, -(2**-20), -(2**-24)),
    ],
)
def test_rounding_picks_a_neighbour_without_bias(dtype, start, spacing, executor):
    param = torch.nn.Parameter(torch.full((8, 1024), start, dtype=dtype, device=executor.device))
    param.grad = torch.full_like(param, -1 if spacing > 0 else 1)
    LazyMomentum([param], 0.3 * abs(spacing), kernel=executor.kernel).step()
    moved = (param.detach().double() - start) / spacing
    assert moved.unique().tolist() == [0, 1]
    assert moved.mean().item() == pytest.approx(0.3, abs=0.02)  # four standard errors


@halves
def test_executors_share_their_random_bits_and_sum_in_float32(dtype, executor):
    def run(kernel, device):
        param = table(5, 21, dtype=dtype, device=device)
        optimizer = LazyMomentum([param], 2.0**-14, 0.5, state_dtype=torch.bfloat16, kernel=kernel)
        for ids in ([4] * 300 + [1], [1, 3]):
            param.grad = sparse(param, ids, torch.ones(len(ids), 21))
            optimizer.step()
        velocity = optimizer.state[param]["momentum_buffer"]
        assert (velocity[4] == 300).all()
        param.grad = torch.ones_like(param)
        optimizer.step()
        return param.cpu(), velocity.cpu()

    assert_same(run(*executor), run("eager", "cpu"))


@halves
def test_rounding_keeps_nan_and_inf(dtype, executor):
    param = torch.nn.Parameter(torch.ones(3, 64, dtype=dtype, device=executor.device))
    values = torch.tensor([[torch.nan], [torch.inf]]).expand(2, 64)
    param.grad = sparse(param, [0, 1], values)
    LazyMomentum([param], nesterov=True, kernel=executor.kernel).step()
    assert param[0].isnan().all()
    assert param[1].isneginf().all()


def test_noise_differs_by_seed_and_table_and_repeats_otherwise():
    def run(seed):
        params = [table(20, 16, dtype=torch.bfloat16) for _ in range(2)]
        train(LazyAdam(params, seed=seed), range(3))
        return params

    assert_same(run(0), run(0))
    assert not run(0)[0].equal(run(1)[0])
    assert not torch.equal(*run(0))


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16], ids=str)
def test_state_keeps_its_dtype_and_resumes_exactly(state_dtype):
    options = {"state_dtype": state_dtype, "rowwise": True, "bias_correction": "row", "seed": 3}
    param = table(20, 8, dtype=torch.bfloat16)
    optimizer = LazyAdam([param], **options)
    train(optimizer, range(3))
    optimizer.state[param]["row_step"][0] = 70_001  # bfloat16 does not hold this
    resumed_param = twin(param)
    resumed = LazyAdam([resumed_param], **options | {"seed": 0})
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, range(3, 6)), train(resumed, range(3, 6))
    assert_same(resumed.state[resumed_param], optimizer.state[param])
    assert_same(resumed_param, param)
    assert resumed.state[resumed_param]["exp_avg"].dtype == (state_dtype or torch.float32)


def test_full_state_converts_to_a_smaller_layout():
    param = table(20, 8)
    full = torch.optim.SparseAdam([param])
    train(full, range(3))
    small = LazyAdam([param], rowwise=True, state_dtype=torch.bfloat16)
    small.load_state_dict(full.state_dict())
    assert_same(small.state[param]["exp_avg"], full.state[param]["exp_avg"].bfloat16())
    assert_same(small.state[param]["exp_avg_sq"], full.state[param]["exp_avg_sq"].mean(1))


def test_rowwise_bfloat16_state_is_a_quarter_of_sparse_adams():
    def size(optimizer):
        train(optimizer, [0])
        (state,) = optimizer.state.values()
        return sum(x.untyped_storage().nbytes() for x in state.values() if torch.is_tensor(x))

    small = LazyAdam([table(100, 128)], rowwise=True, state_dtype=torch.bfloat16)
    assert size(small) <= 0.26 * size(torch.optim.SparseAdam([table(100, 128)]))


def test_vectors_keep_the_ordinary_rule():
    param, expected = table(9), table(9)
    train(ADAM.torch([param], rowwise=True), range(4), dense=True)
    train(ADAM.torch([expected]), range(4), dense=True)
    assert error(param, expected, table(9)) <= TOLERANCE


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.float64, torch.bfloat16), (torch.float32, torch.float64)]
)
def test_senseless_dtypes_are_refused_at_construction(dtype, state_dtype):
    with pytest.raises(ValueError, match="`state_dtype`"):
        LazyAdam([table(2, 2, dtype=dtype)], state_dtype=state_dtype)
