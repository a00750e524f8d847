"""dualadam changes nothing in the process that is not its own, and depends on little in it."""

import faulthandler
import platform
import signal
import tomllib

import pytest
import torch

from dualadam import interrupts, spec
from dualadam.kernels.contract.layout import describe
from dualadam.kernels.eager import EagerExecutor
from dualadam.torch import LazyAdam
from tests.conftest import ROOT, run_python
from tests.support.tensors import table, train


def held_back():
    with interrupts.Deferred():  # as the Triton kernel's and Keras's steps do
        pass


@pytest.mark.parametrize("action", [held_back, lambda: train(LazyAdam([table(6, 3)]), [0])])
def test_a_native_signal_handler_stays_in_front_of_pythons(action, tmp_path):
    heard = []
    original = signal.signal(signal.SIGTERM, lambda *_: heard.append("Python"))
    with (tmp_path / "log").open("w") as log:
        faulthandler.register(signal.SIGTERM, file=log, chain=True)
        try:
            action()
            signal.raise_signal(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
            signal.signal(signal.SIGTERM, original)
    assert heard == ["Python"]
    assert "most recent call first" in (tmp_path / "log").read_text()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="this is about glibc's malloc")
@pytest.mark.slow
def test_a_step_leaves_mallocs_threshold_alone():
    run_python("""
        import ctypes, torch
        from dualadam.torch import LazyAdam
        layer = torch.nn.Embedding(100, 4, sparse=True)
        optimizer = LazyAdam(layer.parameters())
        layer(torch.tensor([1])).sum().backward()
        optimizer.step()
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.POINTER(ctypes.c_size_t)
        assert malloc(30 << 20)[-1] & 2  # the flag of a block that goes back to Linux when freed
    """)


@pytest.mark.slow
def test_it_trains_on_a_torch_without_distributed():
    run_python("""
        import torch, torch._dynamo, torch.distributed as dist
        for name in [x for x in vars(dist) if not x.startswith("_") and x != "ProcessGroup"]:
            delattr(dist, name)
        dist.is_available = lambda: False
        from dualadam.torch import lazify
        layer = torch.nn.Embedding(100_000, 16)
        optimizer = lazify(torch.optim.AdamW(layer.parameters()))
        for whole in (0, 1):
            (layer(torch.tensor([1])).sum() + (whole and layer.weight.sum())).backward()
            optimizer.step()
        assert optimizer.kernel_used(layer.weight) == "numba"
    """)


@pytest.mark.slow
def test_the_garbage_collector_stays_as_the_program_has_set_it():
    run_python("""
        import gc, weakref, torch, dualadam

        def garbage():
            cycle = torch.nn.Identity()
            cycle.itself = [cycle]
            return weakref.ref(cycle)

        gc.collect()
        frozen = gc.get_freeze_count()
        recent = garbage()
        dualadam.install()
        gc.collect(1)
        assert recent() is None and gc.isenabled() and gc.get_freeze_count() <= frozen

        dualadam.uninstall()
        gc.disable()
        dualadam.install()
        assert not gc.isenabled()

        dualadam.uninstall()
        gc.enable()
        gc.freeze()
        dualadam.install()
        assert gc.isenabled() and gc.get_freeze_count() > 10_000
    """)


def test_installing_leaves_triton_to_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = project["dependencies"] + project["optional-dependencies"]["torch"]
    assert [x for x in needed if x.startswith(("torch", "triton"))] == ["torch>=2.8"]


@pytest.mark.parametrize("kernel", ["numba", "eager"])
@pytest.mark.slow
def test_the_default_device_does_not_matter(kernel, tmp_path):
    """The meta device stands in for a GPU that is the default while the tables are on the CPU."""
    run_python(f"""
        import copy, numpy as np, torch
        import torch._dynamo  # in torch 2.8, this import fails on the meta device
        from torch import nn

        def run():
            import dualadam.torch as ours
            torch.manual_seed(0)
            ids = torch.tensor([[3, 3, 7], [0, 1, 2]], device="cpu")
            layers = nn.ModuleList([
                nn.Embedding(9, 4, 0, sparse=True, device="cpu"),
                nn.EmbeddingBag(9, 4, padding_idx=1, device="cpu", dtype=torch.bfloat16),
                ours.EmbeddingBags([9, 9, 9], 4, "mean", device="cpu"),
                nn.Embedding(100_000, 16, device="cpu"),
                nn.Linear(9, 9, device="cpu"),
            ])
            a, b, c, d, e = layers
            groups = [
                dict(params=[a.weight], state_dir={str(tmp_path)!r}),
                dict(params=[b.weight, c.weight], auto_sparse=True),
                dict(params=[e.weight], catch_up=False),
            ]
            optimizer = ours.LazyAdamW(groups, catch_up=True, kernel={kernel!r})
            stock = ours.lazify(torch.optim.Adamax(d.parameters()))
            for _ in range(3):
                layers.zero_grad()
                for _ in range(3):
                    outputs = a(ids), b(ids), c(ids), d.weight[[1]], d.weight[np.arange(2)]
                    sum(x.square().sum() for x in (*outputs, e.weight)).backward()
                ours.clip_grad_norm_(layers.parameters(), 1.0)
                ours.clip_grad_value_(layers.parameters(), 0.01)
                ours.restrict_grad_(e.weight, [2, 2])
                optimizer.step(), stock.step()
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            optimizer.resize(a, keep=[0, 3, 7])
            return layers.state_dict()

        torch.set_default_device("meta")
        actual = run()
        torch.set_default_device(None)
        torch.testing.assert_close(actual, run(), rtol=0, atol=0)
    """)


def test_torchs_ops_keep_their_float64_history_on_the_host():
    """Apple's MPS has no float64. The meta device stands in for it."""
    rule = spec.Adam(catch_up=True)
    plan, weight = rule.plan("float32", 2), torch.empty(9, 4, device="meta")
    executor = EagerExecutor(plan, describe(plan, [weight] * 3, 1, weight.dtype)[0])
    history = executor.blank_history(rule.idle_steps())
    assert executor.advance(history, rule.coefficients(plan, 0.1, 1)).scalars.is_cpu


@pytest.mark.slow
def test_the_first_lazy_table_keeps_no_variable_of_its_caller():
    code = """
        import gc, weakref, torch
        from dualadam.torch import lazify
        optimizer = torch.optim.Adam(torch.nn.Embedding(100_000, 32).parameters())
        gc.disable()
        def set_up():
            pretrained = torch.ones(3)
            lazify(optimizer)
            return weakref.ref(pretrained)
        print(set_up()() is None)
    """
    assert run_python(code).stdout == "True\n"
