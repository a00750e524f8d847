"""Whole training steps on a GPU: they give dense torch's result, and the host never waits."""

import contextlib
import functools
import math
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from dualadam.kernels.contract import cuda
from dualadam.torch import LazyAdam, LazyMomentum, clip_grad_norm_, clip_grad_value_, lazify
from dualadam.torch import data_parallel as parallel
from tests.gpu.helpers import Model, batch, never_waiting, setup_on, whole_error
from tests.support.cases import TOLERANCE
from tests.support.harness import AtLeast, Run
from tests.support.ptx import streams
from tests.support.tensors import assert_same, counts, sparse, table, train, twin

KINDS = "sparse", "dense", "padded", "bags", "padded bags", "merged"
STOCK = torch.nn.utils


def plain_sgd(params, kind):
    """Without momentum, lazy and dense steps are the same."""
    return LazyMomentum(params, 0.3, 0, auto_sparse=kind not in ("sparse", "merged"))


def sgd_pair(device, kind):
    """Our side and the stock side under plain SGD. The stock side has dense gradients."""
    setup = setup_on(device, kind).but(
        optimizer=functools.partial(torch.optim.SGD, lr=0.3),
        our_class=functools.partial(plain_sgd, kind=kind),
    )
    dense = setup.but(model=lambda: setup.model().with_dense_gradients())
    return Run(setup, "our class"), Run(dense, "stock")


@pytest.mark.parametrize("clip", ["norm", "value"])
@pytest.mark.parametrize("kind", KINDS)
def test_accumulating_and_clipping(kind, clip, gpu):
    ours, stock = sgd_pair(gpu, kind)
    torchs = STOCK.clip_grad_norm_ if clip == "norm" else STOCK.clip_grad_value_
    for_sparse = clip_grad_norm_ if clip == "norm" else clip_grad_value_
    for step in range(3):
        for run in (ours, stock):
            batches = [run.batch() for _ in range(4)]
            clipping = for_sparse if run is ours and kind == "sparse" else torchs
            checked = step and run is ours
            with never_waiting(gpu, ours.optimizer) if checked else contextlib.nullcontext():
                run.optimizer.zero_grad()
                for ids in batches:
                    run.loss(ids).backward()
                clipping(run.model.parameters(), 0.05)
                run.optimizer.step()
    assert ours.counts == (3, 0, 0)
    assert ours.optimizer.kernel_used(ours.table) == "triton"
    assert whole_error(ours, stock) <= TOLERANCE


@pytest.mark.parametrize("kind", ["sparse", "padded", "merged"])
def test_grad_scaler_unscales_shared_gradients_once_and_skips_an_overflow(kind, gpu):
    ours, stock = sgd_pair(gpu, kind)
    for run in (ours, stock):
        scaler = torch.GradScaler(gpu, init_scale=64)
        for factor in (1, math.inf, 1):
            run.optimizer.zero_grad()
            scaler.scale(run.loss(run.batch()) * factor).backward()
            scaler.step(run.optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
    assert ours.counts[:2] == (AtLeast(2), 0)
    assert whole_error(ours, stock) <= TOLERANCE


@pytest.mark.parametrize("kind", ["dense", "padded bags", "merged"])
@pytest.mark.usefixtures("any_size")
def test_lazify_in_float32(kind, gpu):
    # Moving a batch to the device would wait, so they are all there beforehand.
    batches = [batch(step, gpu, samples=2) for step in range(12)]
    setup = setup_on(gpu, kind).but(batch=lambda number: batches[number])
    ours = Run(setup, "lazify").train(2)
    for _ in range(10):
        with never_waiting(gpu, ours.optimizer):
            ours.train(1)
    assert ours.counts == (12, 0, 0)
    assert whole_error(ours, Run(setup, "stock").train(12)) <= TOLERANCE


def test_a_wait_is_noticed(gpu):
    optimizer = LazyAdam([param := table(6, 3, device=gpu)], kernel="eager")
    param.grad = sparse(param, [1, 1])
    with pytest.raises((AssertionError, RuntimeError)), never_waiting(gpu, optimizer):
        optimizer.step()


@pytest.mark.parametrize("kernel", ["triton", "eager"])
def test_a_batch_of_only_padding_changes_nothing(kernel, gpu):
    model = Model("padded").to(gpu)
    initial = model.flat()
    optimizer = LazyAdam(model.tables.parameters(), auto_sparse=True, weight_decay=1, kernel=kernel)
    for clipped in (False, True):
        optimizer.zero_grad()
        model(batch(0, gpu) * 0).backward()
        assert not clipped or STOCK.clip_grad_norm_(model.tables.parameters(), 1) == 0
        optimizer.step()
    assert_same(model.flat(), initial)


def test_tied_weights_add_their_rows_without_waiting(gpu):
    param = table(30, 8, device=gpu)
    dense, optimizer = twin(param), LazyAdam([param], auto_sparse=True)
    ids = batch(0, gpu)[:, 1]
    for weight in (dense, param):
        with never_waiting(gpu, optimizer) if weight is param else contextlib.nullcontext():
            (torch.nn.functional.embedding(ids, weight) @ weight.T).square().sum().backward()
    torch.testing.assert_close(param.grad, dense.grad)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "ids", [[5], [5] * 700 + [0, 3] * 40, list(range(6)) * 64, [[0, 0, 5], [1, 1, 2]]], ids=len
)
def test_clipping_lists_the_same_rows_with_their_sums(ids, dtype, gpu):
    param = table(6, 3, device=gpu, dtype=dtype)
    ones = torch.ones_like(sparse(param, ids)._values())
    param.grad = sparse(param, ids, ones)
    expected = param.grad.double().coalesce()
    clip_grad_value_(param, 512)
    assert_same(param.grad.coalesce().indices(), expected.indices())
    assert_same(param.grad.double().coalesce().values(), expected.values().clamp(max=512))


def test_accumulated_memory_is_bounded_by_the_table(gpu):
    model = Model("sparse").to(gpu)
    _optimizer, small = LazyAdam(model.parameters()), model.tables[1].weight
    for step in range(20):
        model(batch(step, gpu)).backward()
        assert small.grad._nnz() <= 120


@pytest.mark.parametrize("kind", ["sparse", "padded", "merged"])
def test_data_parallel_with_one_rank(kind, gpu, tmp_path):
    backend = "nccl" if gpu == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ours, stock = sgd_pair(gpu, kind)
        ours.forward = parallel(ours.model)
        assert ours.train(2).counts == (2, 0, 0)
        assert whole_error(ours, stock.train(2)) <= TOLERANCE
    finally:
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_data_parallel_with_tables_on_the_cpu_and_on_the_gpu(backend, tmp_path):
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        layers = torch.nn.ModuleList(
            torch.nn.Embedding(4, 1, sparse=True, device=x) for x in ("cpu", "cuda")
        )
        ids = torch.tensor([1, 1, 3])
        layers.forward = lambda: layers[0](ids).sum() + layers[1](ids.cuda()).sum().cpu()
        if backend == "nccl":
            with pytest.raises(ValueError, match="on the cpu"):
                parallel(layers)
            return
        parallel(layers)().backward()
        assert [x.weight.grad.to_dense().view(-1).tolist() for x in layers] == [[0, 2, 0, 1]] * 2
    finally:
        dist.destroy_process_group()


def behind(device):
    """A table whose rows are out of date, and what they are when caught up."""
    params = [table(200, 8, device=device) for _ in range(2)]
    optimizers = [LazyAdam([param], 0.1, catch_up=True) for param in params]
    for optimizer in optimizers:
        train(optimizer, range(3))
    return params[0], optimizers[0], params[1].detach().clone()


@pytest.mark.ptx
@pytest.mark.parametrize("second", ["lookup", "whole", "step"])
@pytest.mark.parametrize("first", ["lookup", "whole"])
def test_work_on_another_stream_is_queued_behind_a_catch_up(first, second):
    (param, optimizer, _), one, two = behind("cpu"), streams.Stream(), streams.Stream()
    uses = {"lookup": lambda: param[[1, 2]], "whole": param.sum, "step": optimizer.step}
    with one, torch.no_grad():
        uses[first]()
    with two, torch.no_grad():
        uses[second]()
    assert (one.waited_for, two.waited_for) == ([streams.current_stream("cpu")], [one])
    assert len(one.recorded) == 5  # the weight, two moments, the rows' ages and the history


@pytest.mark.gpu
def test_two_streams_read_the_same_stale_rows():
    (param, _optimizer, expected), ids = behind("cuda"), torch.arange(200, device="cuda")
    look_up = functools.partial(torch.nn.functional.embedding, ids, param)
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            param.sum()  # after this flush, the host takes every row to be up to date
        with torch.cuda.stream(torch.cuda.Stream()):
            rows = look_up()
    torch.cuda.synchronize()
    assert_same(rows, expected)


@pytest.mark.ptx
def test_a_row_gradient_is_recorded_on_the_stream_that_steps():
    model = Model("merged")
    optimizer = plain_sgd(model.parameters(), "merged")
    model(batch(0, "cpu")).backward()
    with streams.Stream() as stream:
        optimizer.step()
    assert [x.shape for x in stream.recorded] == [(120,), (40, 16), (120,)]  # ids, vectors, bags


def test_the_bandwidth_follows_from_the_cards_properties(monkeypatch):
    """These are the properties of an H100 SXM, whose data sheet gives 3.35 TB/s."""
    h100 = SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120)
    for properties, expected in ((h100, pytest.approx(3350, rel=0.01)), (SimpleNamespace(), None)):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, x=properties: x)
        assert cuda.gigabytes_per_second(torch.device("cuda")) == expected


def test_the_first_lookup_after_a_move_leaves_the_old_memory_alone(gpu):
    param, optimizer, expected = behind("cpu")
    old = list(optimizer.state[param].values())
    param.data = param.data.to(gpu, copy=True)  # as `Module.cuda` does
    with streams.Stream() as stream, torch.no_grad():
        assert_same(param[[1, 2]].cpu(), expected[1:3])
    assert not set(map(id, stream.recorded)) & set(map(id, old))


def test_a_table_that_was_sent_to_another_process_stays_current(gpu):
    param, optimizer, _ = behind(gpu)
    ForkingPickler.dumps(param)
    train(optimizer, [3])
    assert counts(optimizer)[:2] == (3, 1)
    assert "another process may read it" in optimizer.report()


def test_a_table_that_is_large_for_a_cpu_is_small_for_a_gpu(gpu):
    layer = torch.nn.Embedding(100_000, 16, device=gpu)
    optimizer = lazify(torch.optim.AdamW(layer.parameters()))
    layer(torch.arange(5, device=gpu)).sum().backward()
    optimizer.step()
    assert counts(optimizer) == (0, 1, 0)
