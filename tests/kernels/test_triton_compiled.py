"""The launcher's own calls, compiled for real GPUs without needing one."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget

from dualadam import spec
from dualadam.kernels import gpu
from dualadam.kernels.gpu import catch_up
from dualadam.kernels.layout import describe
from dualadam.spec.catch_up import coasting_for
from dualadam.torch.state import new_state

pytestmark = pytest.mark.compiled


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def launches(request, monkeypatch):
    """Turns each launch into a compilation, and collects the compiled kernels."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, **kwargs):
        compiled.append(run(self, *args, **kwargs | {"warmup": True}))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return compiled


def step(rule, dtype, width, count=300, lr=0.1, number=1, key=0, rows=64):
    param = torch.zeros(rows, width, dtype=getattr(torch, dtype))
    plan = rule.plan(dtype, 2)
    buffers = [param, *list(new_state(rule, plan, param).values())[1:]]
    ids = torch.zeros(count, dtype=torch.int64) if count else None
    apply = gpu.launcher(plan, describe(plan, buffers, 1 if count else None, param.dtype))
    apply(
        buffers,
        ids,
        param.new_zeros(count or rows, width),
        rule.coefficients(plan, lr, number),
        key,
    )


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
    step(rule, dtype, width, count)
    assert len(launches) == (2 if count else 1)
    for kernel in launches:
        usage, ptx = resources(kernel, tmp_path), kernel.asm["ptx"]
        assert (usage["STACK"], usage["LOCAL"]) == (0, 0)
        assert usage["REG"] <= 128
        assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", ptx)
        assert not re.search(r"\b(atom|red)\.|sqrt\.approx", ptx)
    assert re.search(r"st\.global\S*\.(v4\.b32|v2\.b64)", launches[-1].asm["ptx"])


@pytest.mark.parametrize(
    "rule", [spec.Adam(), spec.Adamax(eps_mode="torch"), spec.Momentum()], ids=lambda x: x.name
)
def test_catch_up_compiles_without_spills(rule, launches, tmp_path):
    plan, coasting = rule.plan("float32", 2), coasting_for(rule)
    buffers = [torch.zeros(64, 64) for _ in plan.buffers]
    launch = catch_up.launcher(plan, describe(plan, buffers, 1, torch.float32), coasting)
    history, last = torch.from_numpy(coasting.new_history()), torch.zeros(64, dtype=torch.int32)
    for rows in (torch.arange(5), range(64)):
        launch(buffers, rows, last, history, 1, 1)
    assert [resources(kernel, tmp_path)["STACK"] for kernel in launches] == [0, 0]
    assert all(re.search(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"]) for kernel in launches)


def test_new_rates_steps_batches_and_heights_compile_nothing(launches):
    for count, lr, number, key, rows in [
        (300, 0.1, 1, 0, 64),
        (1, 1.0, 2, 1, 1),
        (9000, 0.0, 16, -5, 99),
    ]:
        step(spec.Adam(), "float32", 64, count, lr, number, key, rows)
    assert len(launches) == 5
    assert len({kernel.hash for kernel in launches}) == 2
