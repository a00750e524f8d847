"""What a script meets on a GPU under `run`: the self-test, a move, DDP, Inductor and saving."""

import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import optim

from dualadam.kernels.contract import cuda
from dualadam.parity import self_tests
from dualadam.torch import lazify
from tests.conftest import run_python
from tests.gpu.helpers import Model, batch, captured, setup_on, whole_error
from tests.support import torchscript
from tests.support.harness import Run

pytestmark = pytest.mark.usefixtures("always")


def test_the_self_test_passes(gpu):
    results = list(self_tests.results([gpu], [torch.float32]))
    assert [x for x in results if not x["ok"]] == []
    assert len(results) == len(self_tests.OPTIMIZERS)


SCRIPT = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(500_000, 32), torch.nn.Linear(32, 1)).double()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
model.cuda()
for ids in torch.randint(500, (8, 64), device="cuda"):
    optimizer.zero_grad()
    model(ids).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
torch.save(model.state_dict()["0.weight"][:1000].cpu(), sys.argv[1])
print(getattr(optimizer, "kernel_used", str)(model[0].weight))
"""


@pytest.mark.gpu
def test_run_on_a_script_that_moves_its_model_after_making_the_optimizer(tmp_path):
    said = run_python("-m", "dualadam", "run", "-c", SCRIPT, tmp_path / "ours")
    run_python("-c", SCRIPT, tmp_path / "stock")
    assert "1 of 1 tables of AdamW were lazy" in said.stderr
    assert said.stdout.split() == ["triton"]
    ours, stock = (torch.load(tmp_path / name) for name in ("ours", "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-6)


def assert_ends_as_stock(gpu, prepare=lambda model: model, finish=lambda model: model):
    setup = setup_on(gpu, "dense", torch.float64, samples=2)
    ours = Run(setup, "lazify")
    stock = Run(setup, "stock")
    for run in (ours, stock):
        run.forward = prepare(run.model)
        run.train(4)
        assert run is stock or run.counts[:2] == (4, 0)
        run.model = finish(run.model)
    assert whole_error(ours, stock) <= 1e-5


def test_stock_ddp_on_one_rank(gpu):
    backend = "nccl" if gpu == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_ends_as_stock(gpu, torch.nn.parallel.DistributedDataParallel)
    finally:
        dist.destroy_process_group()


def test_a_compiled_model(gpu):
    torch.compiler.reset()
    backend = "inductor" if gpu == "cuda" else "aot_eager"  # Inductor cannot build for the emulator
    assert_ends_as_stock(gpu, functools.partial(torch.compile, backend=backend, fullgraph=True))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_model_is_saved_with_its_tables(gpu):
    def through_a_file(model):
        torchscript.save(torchscript.trace(model, batch(0, gpu)), file := io.BytesIO())
        return torchscript.load(io.BytesIO(file.getvalue()))

    assert_ends_as_stock(gpu, finish=through_a_file)


@pytest.mark.ptx
@pytest.mark.filterwarnings("ignore:dualadam")
@pytest.mark.parametrize(
    ("bandwidth", "kernel"), [(None, "torch"), (3350, "torch"), (20, "triton")]
)
def test_a_table_that_moves_is_judged_and_watched_as_a_gpus(bandwidth, kernel, monkeypatch):
    """The table is worth a lazy step on a CPU, and on a GPU only if its memory is slow."""
    monkeypatch.delenv("DUALADAM")
    monkeypatch.setattr(cuda, "gigabytes_per_second", lambda device: bandwidth)
    layer, ids = torch.nn.Embedding(500_000, 32), torch.arange(8)
    with monkeypatch.context() as before_the_move:
        before_the_move.setattr(cuda, "is_gpu", lambda device: False)
        optimizer = lazify(optim.AdamW(layer.parameters(), 0.1, weight_decay=0.1))
    expected = layer.weight.detach()[8:16] * 0.99**2
    for _ in range(2):
        optimizer.zero_grad()
        layer(ids).sum().backward()
        optimizer.step()
    assert optimizer.kernel_used(layer.weight) == kernel
    seen = []
    with torch.no_grad():
        captured("cpu", lambda: seen.append(layer(ids + 8)))
    torch.testing.assert_close(seen[0], expected)


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this release lacks the class")
def test_captures_by_the_generic_graph_class_are_heard_too(gpu):
    kind = torch.accelerator.Graph
    _optimizer = lazify(optim.SGD(Model("dense").to(gpu).parameters()))
    methods = kind.capture_begin, kind.capture_end, kind.replay
    assert {x.__globals__["__name__"] for x in methods} == {"dualadam.torch.features.cuda_graphs"}
