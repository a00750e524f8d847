"""The launcher's own calls, compiled for real GPUs without needing one."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from dualadam import spec
from dualadam.kernels.contract.executor import Clock, Launch, Update
from dualadam.kernels.contract.gradient import Gradient
from dualadam.kernels.gpu import sums
from dualadam.kernels.gpu.executor import TritonExecutor
from dualadam.kernels.gpu.launch import launcher, try_launching
from tests.kernels.helpers import table_of

pytestmark = pytest.mark.compiled


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def launches(request, monkeypatch):
    """Turns each launch into a compilation, and collects the compiled kernels."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    config = triton.runtime.driver
    monkeypatch.setattr(config, "_active" if "_active" in vars(config) else "active", driver)
    compiled = []
    monkeypatch.setattr(
        CompiledKernel, "__getitem__", lambda self, _: lambda *_: compiled.append(self)
    )
    launcher.cache_clear()  # those hold the other target's kernels
    return compiled


def step(rule, dtype, width, count=300, lr=0.1, number=1, key=0, rows=64, tables=1, bags=False):
    updates = []
    for _ in range(tables):
        weight = torch.zeros(rows, width, dtype=getattr(torch, dtype))
        table = table_of(rule, weight, sparse=bool(count))
        ids = torch.zeros(count, dtype=torch.int64) if count else None
        gradient = Gradient(ids, weight.new_zeros(count or rows, width), ids if bags else None)
        updates.append(Update(table, gradient, rule.coefficients(table.plan, lr, number), key))
    TritonExecutor(table.plan, table.layout).prepare(Launch(updates))()


def resources(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}


@pytest.mark.parametrize(
    ("rule", "dtype", "width", "count"),
    [
        (spec.Adam(), "float32", 64, 300),
        (spec.Adam(), "float32", 64, None),
        (spec.Adam(amsgrad=True, weight_decay=0.1), "float32", 100, 300),
        (spec.Adamax(), "float64", 16, 300),
        (spec.Momentum(), "float16", 2048, 300),
        (spec.Adagrad(rowwise=True), "float32", 128, 300),
        (
            spec.Adam(rowwise=True, bias_correction="row", state_dtype="bfloat16"),
            "bfloat16",
            128,
            300,
        ),
    ],
    ids=lambda x: getattr(x, "name", None),
)
def test_vector_loads_no_spills_no_atomics(rule, dtype, width, count, launches, tmp_path):
    step(rule, dtype, width, count, bags=width == 128)
    assert len(launches) == (3 if count else 1)
    for kernel in launches[-2:]:
        usage, ptx = resources(kernel, tmp_path), kernel.asm["ptx"]
        assert (usage["STACK"], usage["LOCAL"]) == (0, 0)
        assert usage["REG"] <= 128
        assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", ptx)
        assert not re.search(r"\b(atom|red)\.|sqrt\.approx", ptx)
    assert re.search(r"st\.global\S*\.(v4\.b32|v2\.b64)", launches[-1].asm["ptx"])


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (spec.Adam(catch_up=True), torch.bfloat16),
        (spec.Adamax(eps_mode="torch", catch_up=True), torch.float32),
        (spec.Momentum(catch_up=True), torch.float32),
        (spec.Adam(weight_decay=0.1, catch_up=True), torch.float32),  # by replay
    ],
    ids=lambda x: getattr(x, "name", None),
)
def test_catch_up_compiles_without_spills(rule, dtype, launches, tmp_path):
    table = table_of(rule, torch.zeros(64, 64, dtype=dtype))
    executor = TritonExecutor(table.plan, table.layout)
    executor.catch_up(rule.idle_steps(), [(table, torch.arange(5)), (table, range(64))])
    executor.advance(table.lag.history, rule.coefficients(table.plan, 0.1, 2))
    assert [resources(kernel, tmp_path)["STACK"] for kernel in launches] == [0, 0]
    assert re.search(r"ld\.global\S*\.v4\.b32", launches[0].asm["ptx"])


def test_the_kernels_around_a_step_compile(launches, tmp_path):
    sums.summed(Gradient(torch.arange(5), torch.ones(5, 64, dtype=torch.bfloat16)), 9)
    rule, one = spec.Adam(), torch.ones((), dtype=torch.float64)
    table = table_of(rule, torch.zeros(64, 64), sparse=False)
    table.clock = Clock(one, one, 0, 0, 0, rule.debias_for(table.plan), 7)
    update = Update(table, Gradient(None, torch.ones(64, 64)), rule.biased_coefficients(1.0), 0)
    TritonExecutor(table.plan, table.layout).prepare(Launch([update]))()
    assert {"rank_keys", "write_words", "set_scalars"} < {kernel.name for kernel in launches}
    assert not any(resources(kernel, tmp_path)["STACK"] for kernel in launches)


def test_each_formula_gets_a_kernel_of_its_own(launches):
    """Triton caches kernels by their source, which is the same for all plans."""
    for options in ({}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled_weight_decay": 1}):
        step(spec.Momentum(**options), "float32", 64, None)
    assert len({kernel.asm["cubin"] for kernel in launches}) == 3


def test_new_rates_steps_batches_and_heights_compile_nothing(launches):
    for count, lr, number, key, rows in [
        (300, 0.1, 1, 0, 64),
        (1, 1.0, 2, 1, 1),
        (9000, 0.0, 16, -5, 99),
    ]:
        step(spec.Adam(), "float32", 64, count, lr, number, key, rows)
    assert len(launches) == 9
    assert len({kernel.hash for kernel in launches}) == 3


@pytest.mark.parametrize("launches", [60, 70], ids="sm_{}".format, indirect=True)
def test_a_gpu_that_passes_the_trial_launch_compiles_catch_up_too(launches):
    def compiles(action):
        try:
            action()
        except triton.errors.TritonError:
            return False
        return True

    table = table_of(rule := spec.Adam(catch_up=True), torch.zeros(64, 8))
    executor, refresh = TritonExecutor(table.plan, table.layout), (table, range(64))
    passes = compiles(lambda: try_launching.__wrapped__(torch.device("cpu")))
    assert passes == compiles(lambda: executor.catch_up(rule.idle_steps(), [refresh]))
    assert not passes or compiles(lambda: step(rule, "float32", 8))
