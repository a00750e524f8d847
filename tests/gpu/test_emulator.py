"""The kernels on shapes that stress their barriers and masks, and the emulated GPU's checks."""

import pytest
import torch

from dualadam import spec
from dualadam.kernels.contract.executor import Launch, Update
from dualadam.kernels.contract.gradient import Gradient
from dualadam.torch import LazyAdagrad, LazyAdam
from tests.conftest import run_python
from tests.kernels.helpers import table_of
from tests.support.cases import TOLERANCE
from tests.support.ptx import gpu as emulated
from tests.support.tensors import error, sparse, table

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ROW_STEPS, CATCH_UP = {"bias_correction": "row"}, {"catch_up": True}
PER_ROW = {"bias_correction": "row", "rowwise": True}
# In these, several warps hold the same value.
SHARED_BY_WARPS = [
    (LazyAdam, 512, F32, 0, ROW_STEPS),
    (LazyAdam, 1, F32, 0, {}),
    (LazyAdam, 2, F32, 0, PER_ROW),
    (LazyAdagrad, 256, F32, 0, {"rowwise": True}),
]
OTHERS = [
    (LazyAdam, 1024, F32, 0, CATCH_UP),
    (LazyAdam, 128, F32, 0, CATCH_UP),
    (LazyAdam, 1, F32, 0, CATCH_UP),
    (LazyAdam, 1500, F32, 0, CATCH_UP),
    (LazyAdam, 128, F32, 1, {}),
    (LazyAdam, 37, F32, 0, {}),
    (LazyAdam, 64, BF16, 0, PER_ROW | {"state_dtype": BF16}),
    (LazyAdam, 768, F16, 0, {}),
    (LazyAdam, 6, BF16, 3, {}),
    (LazyAdam, 4096, F32, 0, PER_ROW),
]


def trained(kernel, device, make, width, dtype, offset, options):
    """`offset` moves the table off its alignment. The gradients are integers, so sums are exact."""
    generator = torch.Generator().manual_seed(1)
    memory = torch.randn(40 * width + offset, generator=generator).mul(0.02).to(device, dtype)
    param = torch.nn.Parameter(memory[offset:].view(40, width))
    initial, optimizer = param.detach().clone(), make([param], 0.01, kernel=kernel, **options)
    del memory  # under catch-up, an alias would make the steps dense
    for count in (400, 5, 40):
        ids = (torch.rand(count, generator=generator) ** 8 * 40).long()
        param.grad = sparse(param, ids, torch.randint(1, 4, (count, width), generator=generator))
        optimizer.step()
    return param.detach(), initial


def name(case):
    make, width, dtype, offset, options = case
    return "-".join(map(str, (make.__name__, width, dtype, offset, *options)))


@pytest.mark.parametrize("case", SHARED_BY_WARPS + OTHERS, ids=name)
def test_odd_shapes(case, gpu):
    actual, (expected, initial) = trained("triton", gpu, *case)[0], trained("eager", gpu, *case)
    if case[2] is F32:
        assert error(actual, expected, initial) <= TOLERANCE
    else:  # both round with the same noise, so only a value near a threshold can differ
        assert (actual != expected).float().mean() < 0.01


def with_fault(file, old, new, case, folder):
    """Train in a process whose kernel has been edited, and return what it printed."""
    return run_python(
        f"""
        import importlib.util, pathlib, sys, tests.conftest
        source = pathlib.Path(tests.conftest.ROOT, "kernels/gpu/{file}.py").read_text()
        assert source.count({old!r}) == 1
        edited = pathlib.Path({str(folder)!r}, "edited.py")
        edited.write_text(source.replace({old!r}, {new!r}))

        class Finder:
            def find_spec(self, name, *_):
                if name == "dualadam.kernels.gpu.{file}":
                    return importlib.util.spec_from_file_location(name, edited)

        sys.meta_path.insert(0, Finder())
        from tests.gpu.test_emulator import *
        for case in {case}:
            try:
                trained("triton", "cpu", *case)
            except RuntimeError as error:
                print(error)
        """
    ).stdout


FAULTS = {
    "no barrier": ("rows", "tl.debug_barrier()", "pass", "SHARED_BY_WARPS", "race within a block"),
    "two owners of a run": (
        "update",
        "span - 1, entries) != key",
        "span - 1, entries) != tl.where(span == tl.min(span), -2, key)",
        "OTHERS[4:6]",
        "race between blocks",
    ),
    "two owners of a stale row": (
        "catch_up",
        'now - tl.atomic_xchg(last, now, mask=live, sem="relaxed")',
        "now - tl.load(last, mask=live, volatile=True)",
        "OTHERS[1:2]",
        "race between blocks",
    ),
    "no mask": (
        "tables",
        "mask=touched, other=NO_ROW",
        "mask=own >= 0",
        "OTHERS[5:6]",
        "outside every",
    ),
    "false alignment": ("tables", "if ALIGNED:", "if True:", "OTHERS[4:5]", "misaligned"),
}


@pytest.mark.ptx
@pytest.mark.parametrize("fault", FAULTS)
def test_the_emulated_gpu_finds_a_planted_fault(fault, tmp_path):
    *edit, report = FAULTS[fault]
    assert report in with_fault(*edit, tmp_path)


@pytest.mark.ptx
def test_programs_that_take_several_spans_give_the_same_bits(monkeypatch):
    def run():
        param, generator = table(300, 40), torch.Generator().manual_seed(0)
        param.grad = sparse(param, (300 * torch.rand(1500, generator=generator) ** 9).long())
        before = emulated.counts().blocks
        LazyAdam([param], kernel="triton").step()
        return param, emulated.counts().blocks - before

    expected, programs = run()
    for name in ("_FEWEST_FOR_SPANS", "_FEWEST_FOR_BLOCKS"):
        monkeypatch.setattr(f"dualadam.kernels.gpu.executor.{name}", 1)
    param, fewer = run()
    assert param.equal(expected)
    assert fewer < programs / 2


@pytest.mark.ptx
@pytest.mark.parametrize(
    ("options", "launches"), [({}, 3), (CATCH_UP, 5), ({"capturable": True}, 5)], ids=str
)
def test_launches_do_not_grow_with_the_tables(options, launches):
    for tables in (1, 6):
        params = [table(20, 3) for _ in range(tables)]
        optimizer = LazyAdam(params, **options)
        for param in params:
            param.grad = sparse(param, [1, 2])
        optimizer.step()
        before = emulated.counts().launches
        optimizer.step()
        assert emulated.counts().launches - before == launches


@pytest.mark.ptx
def test_keys_pass_32_bits():
    """Tables that claim to be tall, of which only the first rows exist."""
    from dualadam.kernels.gpu.executor import TritonExecutor

    rule = spec.Momentum()
    tables = [table_of(rule, torch.zeros(3, 1)) for _ in range(3)]
    for each in tables:
        each.rows = 2**30
    gradient = Gradient(torch.tensor([2, 0, 2]), torch.ones(3, 1))
    updates = [Update(x, gradient, rule.coefficients(x.plan, 1.0, 1), 0) for x in tables]
    TritonExecutor(tables[0].plan, tables[0].layout).prepare(Launch(updates))()
    assert [x.buffers[0].view(-1).tolist() for x in tables] == [[-1, 0, -2]] * 3


def test_the_first_launch_draws_no_warning(gpu):
    code = f"""
import tests.conftest, torch, warnings
from dualadam.torch import LazyAdam
param = torch.zeros(4, 4, device={gpu!r})
param.grad, optimizer = torch.ones_like(param), LazyAdam([param])
warnings.simplefilter("error")
optimizer.step()
assert optimizer.kernel_used(param) == "triton"
"""
    run_python(code, TRITON_ALWAYS_COMPILE=1)
