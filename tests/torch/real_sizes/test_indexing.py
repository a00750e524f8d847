"""Ways of reading rows by id: which are lookups, and what the report says of the others."""

import numpy as np
import pytest
import torch

from tests.support.harness import Run, both_ways
from tests.support.setups import LARGE, LARGE_WEIGHTS, layer_of
from tests.support.tensors import largest_allocation


def mask_of(ids):
    return torch.zeros(len(LARGE_WEIGHTS), dtype=torch.bool).index_fill_(0, ids, True)


LOOKUPS = {
    "mask": lambda w, ids: w[mask_of(ids)],
    "empty mask": lambda w, ids: torch.cat([w[mask_of(ids[:0])], w[ids]]),
    "NumPy mask": lambda w, ids: w[np.asarray(mask_of(ids))],
    "mask and columns": lambda w, ids: w[mask_of(ids), 2:5],
    "first columns": lambda w, ids: w[ids, :8],
    "NumPy's numbers": lambda w, ids: w[ids, np.int64(1) : np.int32(8)] + w[ids, np.int8(0), None],
    "every other column": lambda w, ids: w[ids.view(2, 4), 1::2],
    "one column": lambda w, ids: w[-1 - ids, -1],
    "ellipsis": lambda w, ids: w[ids.tolist(), ..., 3],
    "new dimension": lambda w, ids: w[ids.view(2, 4).T, None, :4],
}


@pytest.mark.parametrize("read", LOOKUPS.values(), ids=LOOKUPS)
def test_a_lookup_is_lazy_and_gives_torchs_tensor(read):
    def program(run):
        run.train()
        result = read(run.table, run.batch())
        with torch.no_grad():
            unrecorded = read(run.table, run.batch())
        return result.mul_(2), unrecorded, result.squeeze().stride(), result._is_view()

    setup = LARGE.but(loss=lambda model, ids: (read(model.weight, ids) - 1).square().sum())
    both_ways(setup.but(rtol=1e-6, atol=1e-6), program, counts=(6, 0, 0))


def test_an_evaluation_reads_only_the_columns_that_it_asks_for():
    run = Run(LARGE, "lazify").train()
    ids = torch.arange(20_000)
    with torch.no_grad():
        largest = largest_allocation(lambda: run.table[ids, :2])
    assert largest < LARGE_WEIGHTS[ids].nbytes / 4
    assert run.counts == (6, 0, 0)


@pytest.mark.parametrize(
    "index", [(torch.ones(3, dtype=torch.bool),), (torch.arange(3), 16), (torch.arange(3), 1, 1)]
)
def test_a_bad_index_gets_torchs_error(index):
    def program(run):
        with pytest.raises(IndexError) as raised:
            run.train().table[index]
        run.seen.append(list(str(raised.value).encode()))

    both_ways(LARGE, program, counts=(6, 0))


OTHERS = {
    "gather": lambda w, ids: w.gather(0, ids[:, None].expand(-1, 16)),
    "view": lambda w, ids: w.view(-1, 2, 8)[ids],
    "__getitem__": lambda w, ids: w[1000:][ids],
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_read_is_named_with_its_line(name):
    setup = LARGE.but(
        model=layer_of(LARGE_WEIGHTS),
        loss=lambda model, ids: OTHERS[name](model.weight, ids).square().sum(),
    )
    report = both_ways(setup, counts=(0, 6)).optimizer.report()
    assert f"`{name}` at {__file__}:" in report
