"""What `make gpu-check` runs is tried here first, since a GPU's time is scarce."""

import time

import pytest
import torch

from scripts import gpu_check
from tests.support.ptx import streams


class Event:
    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, later):
        return 1e3 * (later.time - self.time)


@pytest.mark.ptx
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("suite", gpu_check.SUITES)
def test_the_gpu_benchmarks_run(suite, monkeypatch):
    from benchmarks import gpu

    tiny = 2, 300, 16, 9
    shrunk = dict.fromkeys(("SMALL_TABLES", "ONE_TABLE", "LAZIFIED"), (tiny,))
    shrunk |= {"ANCHOR": tiny, "DEVICE": "cpu", "WARM_UP": 1, "STEPS": 2, "_bandwidth": lambda: 1}
    shrunk["capture"] = lambda function: (function(), streams.Graph(function))[1]
    for name, value in shrunk.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    records = list(getattr(gpu, suite)())
    times = [x for record in records for name, x in record.items() if name.endswith(" ms")]
    assert len(times) >= 2
    assert all(x.median > 0 for x in times)


@pytest.mark.ptx
def test_the_paired_gpu_benchmark_runs(monkeypatch):
    from benchmarks import gpu_paired
    from benchmarks.programs import Case

    for name in ("STEPS", "WARM_UP_STEPS", "TURNS"):
        monkeypatch.setattr(gpu_paired, name, 2)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    record = gpu_paired.compare(Case((300,), 16, 9))
    assert record["steps"] == "stock"
    assert record["if always lazy"] > 0


def test_a_failing_case_does_not_stop_the_others(capsys):
    from benchmarks.gpu import each_case

    records = each_case(lambda shape, x: {"x": 1 / x}, [((1, 1, 1, 1), x) for x in (0, 2)])
    assert next(records)["x"] == 0.5
    with pytest.raises(RuntimeError, match="1 cases failed"):
        next(records)
    assert "ZeroDivisionError" in capsys.readouterr().out


def test_the_most_telling_tests_come_first_and_none_is_lost():
    tests = [f"tests/torch/test_rules.py::test[{number}]" for number in range(90)]
    tests += ["tests/gpu/test_training.py::a", "tests/gpu/test_unedited.py::b"]
    parts = list(gpu_check.parts_of(tests).values())
    assert [len(part) for part in parts] == [1, 1, 40, 40, 10]
    assert [test for part in parts for test in part] == [tests[-1], tests[-2], *tests[:90]]
    assert all((gpu_check.ROOT / "tests/gpu" / x).exists() for x in gpu_check.MOST_TELLING)


@pytest.mark.slow
def test_the_check_goes_on_past_failures_and_overruns(monkeypatch, tmp_path):
    bodies = {"a": "import os; os.abort()", "b": "import time; time.sleep(99)", "c": "pass"}
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "benchmarks.py").write_text("import sys; print('figures of', sys.argv[1])")
    for name, body in bodies.items():
        test = f"import pytest\n@pytest.mark.gpu\ndef test_it(): {body}"
        (tmp_path / f"test_{name}.py").write_text(test)
    stand_ins = {"ROOT": tmp_path, "RESULTS": tmp_path / "out.md", "FOLDERS": (), "MACHINE": ""}
    for name, value in (stand_ins | {"TEST_SECONDS": 15}).items():
        monkeypatch.setattr(gpu_check, name, value)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    assert gpu_check.main() == 1
    text = (tmp_path / "out.md").read_text()
    for expected in (
        "test_a.py: FAILED",
        "test_b.py: STOPPED",
        "test_c.py: ok",
        "figures of gpu\n",
    ):
        assert expected in text
