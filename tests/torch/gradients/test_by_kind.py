"""Operations on a row gradient give what they give on the dense tensor."""

import pickle  # noqa: F401 (an expression uses it)

import pytest
import torch

from dualadam.torch import LazySGD
from dualadam.torch.gradients.row_gradient import is_rows

ROWS = 3000  # so that a view can have too many rows to be copied
GENERATOR = torch.Generator().manual_seed(0)
MASK = torch.rand(ROWS, 1, generator=GENERATOR)
# `g` and `h` are gradients with different ids, `w` is a plain tensor and `m` a factor for each row.
AT_THE_BATCHS_COST = """
    g.abs(); -g; g * g; g - h; g * h; g.maximum(h); g.sign_(); g.tanh().double(); g.pow_(2); g * 2
    g + 1; g.exp() * h; g == 0; g.isfinite(); ~g.isnan() & (h > 0); 1 / g; g * w[0]
    g * m; g.div_(m + 1); g.masked_fill(m > 0.5, 0); torch.where(g > 0, g, h); g.clamp(0.5, 1)
    g.max(); g.amin(); (g + 9).min(); g.aminmax(); g.sum(); (g + 1).sum(0); g.mean()
    g.add(h, alpha=2); g.exp().mean(0)
    g.var(); g.exp().std(correction=0); g.count_nonzero(); g.abs().amax(0); g.norm(p=1, dim=0)
    g.sum(1); g.norm(dim=-1, keepdim=True); (g + 1).mean(1).sum(); g.isnan().any(1); (g == 0).all()
    g[3].clone(); g[-1].add_(1); g[2:9].sum(0); g[:2500].zero_(); g[4:].abs().max(); g[4:].neg_()
    g[ids]; g[ids, ids % 3]; g.index_select(0, ids); g.index_fill_(0, ids, 2); g[ids - ROWS]
    g.index_add_(0, ids, w[:4]); g.index_copy_(0, ids[1:], w[:3]); g.index_put_((ids,), w[0], True)
    w.add_(g); w.sub_(g, alpha=3)
"""
BY_FILLING_IN = """
    g.T.abs().T; g.t().norm(); g.T.mul_(m.T); g.T + h.T; g.T.T[5] + 0
    g * (m / 0); g / (m - m[7]); g + m; g * m[:2, None]; g.max(1); g.cumsum(0); g.sum([])
    g[4:].add_(1); g[::2].mul_(2); g[3][1].add_(1); g[2:5].numpy().copy(); g[:, 1]; g.T[1].zero_()
    g[m[:, 0] > 0.1]; g.T @ w; g.T.sum(0); (g == 0).zero_(); g.exp().mul_(2); g.exp().norm()
    pickle.loads(pickle.dumps(g[3])); g.index_fill_(1, ids[:1] * 0, 1); (g + 1)[3]; g.frexp()
    g.mul_(torch.nan); g * torch.inf; g / 0; g.div_(w[0, 0] - 1); g.mul_(w[0, :1] * torch.nan)
    torch._foreach_mul_([g, h], w[0, 0] / 0); torch._foreach_div_([h, g], [2, 0])
    g.add(h, alpha=torch.nan); w.add_(g, alpha=torch.inf)
"""


def split(text):
    return [x.strip() for line in text.strip().splitlines() for x in line.split(";")]


def evaluate(expression, dense, device, dtype=torch.float32):
    weight = torch.nn.Parameter(torch.ones(ROWS, 3, device=device, dtype=dtype))
    optimizer, names = LazySGD([weight], auto_sparse=not dense), {}
    for name, ids in {"h": [5, 0, 2999], "g": [3, 5, 3, 2600]}.items():
        optimizer.zero_grad()
        vectors = torch.randn(len(ids), 3, generator=torch.Generator().manual_seed(len(ids)))
        weight[torch.tensor(ids, device=device)].backward(vectors.to(weight))
        names[name] = weight.grad
    ids = torch.tensor([5, 5, 9, 2999], device=device)
    names |= {"w": torch.ones_like(weight), "m": MASK.to(weight), "ids": ids}
    result = eval(expression, globals() | names)
    return result, names["g"], names["w"]


def check(expression, device="cpu", dtype=torch.float32):
    ours, expected = (evaluate(expression, x, device, dtype) for x in (False, True))
    torch.testing.assert_close(ours, expected, equal_nan=True)


@pytest.mark.parametrize("expression", split(AT_THE_BATCHS_COST) + split(BY_FILLING_IN))
def test_the_result_is_the_dense_one(expression):
    check(expression)


def test_no_operation_of_the_three_kinds_fills_the_gradient_in():
    expressions = split(AT_THE_BATCHS_COST)
    assert [x for x in expressions if not is_rows(evaluate(x, False, "cpu")[1])] == []


def test_on_a_gpu_where_sums_are_padded(gpu):
    for expression in split(AT_THE_BATCHS_COST):
        check(expression, gpu)


@pytest.mark.parametrize(
    "expression", ["g.abs().max()", "g.isinf().any()", "g[3].mul_(2)", "g * m"]
)
def test_in_half_precision(expression):
    check(expression, dtype=torch.bfloat16)


@pytest.mark.parametrize("expression", ["g[ids + 1]", "g[ROWS]", "g.index_select(0, ids - 6)"])
def test_an_id_out_of_range_gets_torchs_error(expression):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        evaluate(expression, False, "cpu")


def test_a_view_that_is_kept_sees_later_backward_passes():
    weight = torch.nn.Parameter(torch.ones(9, 2))
    optimizer = LazySGD([weight], auto_sparse=True)
    weight[[3]].sum().backward()
    row = weight.grad[3]
    weight[[3, 3]].sum().backward()
    assert row.tolist() == [3, 3]
    weight.square().sum().backward()
    assert row.tolist() == [5, 5]
    optimizer.zero_grad(set_to_none=False)
    assert row.tolist() == [0, 0]
