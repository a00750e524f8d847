"""Every operator that torch has samples for gives a plain tensor's result on one of ours."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

pytest.importorskip("expecttest")  # the GPU check collects this folder with few packages

from dualadam.torch import LazyMomentum
from tests.support.tensors import counts, sparse

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PARTS = 4  # so that several processes can share the work


def table_with_rows_behind(values):
    """Every row gets a velocity, and then misses a step."""

    def trained():
        param = torch.nn.Parameter(values.clone())
        optimizer = LazyMomentum([param], 1e-3, 0.5, catch_up=True, kernel="eager")
        for ids in (range(len(param)), []):
            param.grad = sparse(param, ids)
            optimizer.step()
        optimizer.zero_grad()
        assert counts(optimizer) == (2, 0, 0)
        return param.requires_grad_(False), optimizer

    (ours, optimizer), (plain, other) = trained(), trained()
    other.detach()
    moved = 1.5e-3 * sparse(values, range(len(values))).to_dense()
    torch.testing.assert_close(plain[values.isfinite()], (values - moved)[values.isfinite()])
    return ours, plain, optimizer


def row_gradient(values):
    """It lists all rows but the last, and the first one twice."""
    params = [torch.nn.Parameter(torch.zeros_like(values)) for _ in range(2)]
    optimizer = LazyMomentum(params[:1], auto_sparse=True)
    ids = torch.tensor([*range(len(values) - 1), 0])
    for param in params:
        param[ids].backward(values[ids])
    assert type(params[0].grad) is not torch.Tensor
    return params[0].grad, params[1].grad, optimizer


def is_matrix(value):
    is_dense = torch.is_tensor(value) and value.layout is torch.strided
    return is_dense and value.dim() == 2 and value.dtype is torch.float64 and value.numel() > 0


def outcome(function, leaves, structure, place, tensor, from_python):
    """The results, and the tensor afterwards. Or else the kind of error."""
    given = [x.clone() if torch.is_tensor(x) else x for x in leaves]
    given[place] = tensor
    first, args, kwargs = tree_unflatten(given, structure)
    torch.manual_seed(0)
    try:
        if from_python:
            result = function(first, *args, **kwargs)
        else:
            with torch._C.DisableTorchFunctionSubclass():  # as TorchScript and C++ call it
                result = function(first, *args, **kwargs)
    except Exception as error:
        return type(error).__name__
    results = [x.clone() if torch.is_tensor(x) else x for x in tree_leaves((result, tensor))]
    return [x.to_dense() if torch.is_tensor(x) else x for x in results]


def cases(part):
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db[part::PARTS]:
        # These two kinds return memory that nothing has written.
        if "empty" in op.name or "resize" in op.name or not op.supports_dtype(torch.float64, "cpu"):
            continue
        torch.manual_seed(0)
        for sample in op.sample_inputs_func(op, "cpu", torch.float64, False):
            leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
            for place in (number for number, x in enumerate(leaves) if is_matrix(x)):
                for function in filter(None, (op, op.inplace_variant if place == 0 else None)):
                    yield op.full_name, function, leaves, structure, place


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(
    ("make", "from_python"),
    [(table_with_rows_behind, True), (table_with_rows_behind, False), (row_gradient, True)],
)
def test_each_sample_that_takes_a_matrix(make, from_python, part):
    different, computed = set(), 0
    for name, *call in cases(part):
        ours, plain, _optimizer = make(call[1][call[3]].detach().contiguous())
        actual, expected = (outcome(*call, x, from_python) for x in (ours, plain))
        computed += not isinstance(expected, str)
        try:
            torch.testing.assert_close(actual, expected, rtol=1e-13, atol=1e-13, equal_nan=True)
        except TypeError:  # strings, or other values that are not numbers
            different |= {name} if actual != expected else set()
        except (AssertionError, ValueError):
            different.add(name)
    assert sorted(different) == []
    assert computed > 300
