"""`python -m dualadam run` is Python's own run of the script, with its optimizers lazified."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.conftest import ROOT, run_python

RUN = "-m", "dualadam", "run"
NOTHING_LAZY = (
    "\ndualadam: there was nothing to make lazy, since this process took no step with a stock "
    "optimizer of `torch.optim`, or of Keras on TensorFlow.\n"
)
PROBE = """
import signal, sys
print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, sorted(globals()))
print(sys.flags, sys.stdout.write_through, signal.getsignal(signal.SIGTERM))
print({"torch", "numpy", "tensorflow", "keras"} & set(sys.modules), file=sys.stderr)
"""
ENDINGS = {
    "exit code": "sys.exit(7)",
    "traceback": "def fail():\n    raise KeyError('mine')\nfail()",
    "signal": "signal.raise_signal(signal.SIGTERM)",
    "interrupt": "signal.raise_signal(signal.SIGINT)",
    "syntax error": "def",
}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(code, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(code))
        return name

    return write


def outcome(*arguments, **env):
    result = run_python(*arguments, check=False, **env)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.parametrize("target", [("train.py",), ("-m", "train")], ids=" ".join)
def test_the_script_cannot_tell(target, ending, script):
    script(PROBE + ending)
    arguments = *target, "--help", "-m", "two words", "--", "run"
    expected = outcome("-u", "-O", *arguments)
    assert expected[0] in (1, 7, -signal.SIGTERM, -signal.SIGINT)
    *actual, said = outcome("-u", "-Om", *RUN[1:], *arguments)
    assert (*actual, said.removesuffix(NOTHING_LAZY)) == expected
    assert said.endswith(NOTHING_LAZY) or expected[0] == -signal.SIGTERM


def test_a_missing_script_gets_pythons_message():
    *expected, said = outcome("--", "absent.py")
    assert outcome(*RUN, "absent.py") == (*expected, said + NOTHING_LAZY)
    assert "name a script" in outcome(*RUN)[2]


def test_another_sitecustomize_still_runs(script, tmp_path):
    script("print('theirs')", "sitecustomize.py")
    script("import sitecustomize, sys; print(sitecustomize.__file__, 'dualadam' in sys.modules)")
    printed = outcome(*RUN, "train.py", PYTHONPATH=f"{tmp_path}:{ROOT}")[1].splitlines()
    assert printed[-2:] == ["theirs", f"{tmp_path / 'sitecustomize.py'} True"]


@pytest.mark.parametrize(
    "arguments", [["-E", *RUN], [*RUN, "-I"], [*RUN, "-W", "ignore", "-uS"]], ids=" ".join
)
def test_an_isolated_python_is_refused(arguments):
    command = [sys.executable, *arguments, "train.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, "-E, -I or -S" in result.stderr) == (1, True)


@pytest.mark.parametrize("before", [["-WI"], ["-X", "I"]], ids=" ".join)
def test_other_options_are_not_taken_for_those(before):
    assert run_python(*RUN, *before, "-c", "print(1)", "-E").stdout == "1\n"


TRAINING = """
import copy, multiprocessing, os, subprocess, sys
import torch

def train(name, steps):
    torch.manual_seed(0)
    layers = {name: torch.nn.Embedding(100_000, 16), "few": torch.nn.Embedding(9, 16)}
    model = torch.nn.ModuleDict(layers | {"head": torch.nn.Linear(16, 1)}).double()
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    for step in range(steps):
        if step == 2:
            model, optimizer = copy.deepcopy((model, optimizer))
        optimizer.zero_grad()
        model.head(model[name](torch.tensor([step])) + model.few(torch.tensor([0]))).backward()
        optimizer.step()
    print(name, type(optimizer) is torch.optim.AdamW, f"{model[name].weight[:9].sum():.6f}")

if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1], 3)
        sys.exit()
    for way in ("fork", "spawn"):
        child = multiprocessing.get_context(way).Process(target=train, args=(way, 3))
        child.start(), child.join()
    subprocess.run([sys.executable, __file__, "started"], check=True)
    train("main", 5)
"""


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.slow
def test_every_process_is_lazy_and_says_so(script):
    ours = run_python(*RUN, script(TRAINING))
    assert ours.stdout == run_python("--", "train.py").stdout
    lines = lines_of(ours.stderr)
    assert lines.count("dualadam: 1 of 2 tables of AdamW were lazy.") == 4
    for name, steps in {"fork": 3, "spawn": 3, "started": 3, "main": 5}.items():
        start = f"'{name}.weight' (shape (100000, 16)), in 2 optimizers {steps} 0 0"
        assert any(x.startswith(start) for x in lines)
    assert lines.count("1 table is too small to gain, and took stock steps.") == 4
    assert "few" not in ours.stderr
    assert "head" not in ours.stderr


@pytest.mark.slow
def test_install_after_torch_with_a_wrapper_and_an_unknown_optimizer():
    result = run_python("""
        import torch, dualadam
        dualadam.install(), dualadam.install()

        class Wrapper(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__(inner.param_groups, inner.defaults)
                self.inner = inner

            def step(self):
                self.inner.step()

        for make in (lambda x: Wrapper(torch.optim.Adam(x)), torch.optim.Adafactor):
            model = torch.nn.Embedding(400_000, 16)
            optimizer = make(model.parameters())
            for _ in range(6):
                model(torch.tensor([1])).sum().backward()
                optimizer.step()
            print(optimizer.kernel_used(model.weight))
    """)
    assert result.stdout.split() == ["numba", "torch"]
    assert [x for x in result.stderr.splitlines() if x.startswith("dualadam")] == [
        "dualadam: 1 of 1 tables of Adam were lazy.",
        "dualadam: 0 of 1 tables of Adafactor were lazy.",
    ]
    assert result.stderr.count("UserWarning: dualadam") == 1
    assert "at every step: `norm` uses it whole" in result.stderr


def test_tables_of_one_name_share_a_line_only_if_they_fared_alike(script):
    script("""
        import torch
        layers = [torch.nn.Embedding(30_000, 64) for _ in range(3)]
        optimizers = [torch.optim.Adam(layer.parameters()) for layer in layers]
        for layer, optimizer, ids in zip(layers, optimizers, (30_000, 4, 4)):
            for _ in range(2):
                optimizer.zero_grad()
                layer(torch.arange(ids)).sum().backward()
                optimizer.step()
    """)
    _, heading, _, dense, lazy, _ = lines_of(outcome(*RUN, "train.py")[2])
    assert heading == "dualadam: 1 of 2 tables of Adam were lazy."
    assert re.fullmatch(
        r"'weight' \(shape \(30000, 64\)\) 0 2 0 0 .* looks up 30,000 ids .*", dense
    )
    assert lazy == "'weight' (shape (30000, 64)), in 2 optimizers 4 0 0 0"


def test_a_table_is_found_where_there_is_no_optimizer(script):
    script("""
        import torch
        torch.manual_seed(0)
        layer = torch.nn.Embedding(200_000, 16).double()
        velocity = torch.zeros_like(layer.weight)
        for ids in torch.randint(50, (20, 8)):
            layer.zero_grad()
            layer(ids).square().sum().backward()
            velocity = 0.9 * velocity + layer.weight.grad
            layer.weight.data -= 0.01 * velocity
        print(*(f"{x:.9f}" for x in layer.weight[:50].flatten().tolist()))
    """)
    status, output, errors = outcome(*RUN, "train.py")
    assert (status, output) == outcome("-u", "train.py")[:2]
    assert "1 of 1 tables of the script's own optimizer were lazy" in errors


def test_a_process_that_the_script_starts_says_nothing_unless_it_trains(script):
    script("import subprocess, sys; subprocess.run([sys.executable, '-c', 'pass'])")
    assert outcome(*RUN, "train.py") == (0, "", NOTHING_LAZY)


def test_the_summary_is_true_and_starts_on_a_line_of_its_own(script):
    script("""
        import sys, time, torch
        sizes = {"large": 100_000, "tiny": 5, "other": 7}
        model = torch.nn.ModuleDict({x: torch.nn.Embedding(n, 16) for x, n in sizes.items()})
        model.picked = torch.nn.Parameter(torch.zeros(100_000, 16))
        optimizer = torch.optim.Adam(model.parameters())
        ids = torch.arange(4)

        def closure():
            time.sleep(0.3)
            optimizer.zero_grad()
            picked = model.picked.gather(0, ids[:, None].expand(-1, 16))
            sum((table(ids) for table in model.values()), picked).sum().backward()

        for _ in range(5):
            optimizer.step(closure)
        torch.save(model.state_dict(), "model.pt")
        print("100%", end="", file=sys.stderr)
    """)
    progress, heading, _, picked, large, small, share = lines_of(outcome(*RUN, "train.py")[2])
    assert (progress, heading) == ("100%", "dualadam: 1 of 4 tables of Adam were lazy.")
    assert re.fullmatch(r"'picked' .* 0 0 5 0 `gather` at .*train.py:12 uses it whole", picked)
    assert large == "'large.weight' (shape (100000, 16)) 5 0 0 1"
    assert small == "2 tables are too small to gain, and took stock steps."
    found = re.fullmatch(r"The steps of Adam took (\d+)% of this run's ([\d.]+) s.", share)
    percent, seconds = map(float, found.groups())
    assert percent / 100 * seconds <= seconds - 1.5  # The closure's sleep is no part of a step.


def test_a_finder_of_the_old_kind_is_passed_over():
    code = """
        import sys, warnings
        warnings.simplefilter("ignore")
        class Old:
            def find_module(self, name, path=None):
                return None
        sys.meta_path.insert(0, Old())
        from dualadam import importing
        importing.after_import("colorsys", lambda: print("heard"))
        sys.meta_path.insert(0, Old())
        import colorsys
    """
    assert run_python(code).stdout == "heard\n"


def test_on_windows_ctrl_c_leaves_the_script_time_to_save(script):
    """That system's branch of `run` is forced. A console sends Ctrl-C to both processes."""
    script("""
        import time
        try:
            print("training", flush=True)
            time.sleep(60)
        except KeyboardInterrupt:
            time.sleep(0.6)
            print("saved")
    """)
    as_on_windows = f"""if True:
        import os, sys, types
        sys.path.insert(0, {str(ROOT)!r})
        import dualadam.run
        dualadam.run.os = types.SimpleNamespace(**vars(os) | {{"name": "nt"}})
        dualadam.run.run(["train.py"])
    """
    command = [sys.executable, "-c", as_on_windows]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"training\n"
        os.killpg(process.pid, signal.SIGINT)
        assert (process.communicate(timeout=30)[0], process.returncode) == (b"saved\n", 0)


def test_off_runs_the_script_with_nothing_of_ours(script):
    script("import sys; print('dualadam' in sys.modules)")
    assert outcome(*RUN, "train.py", DUALADAM="off") == (0, "False\n", "")
    assert outcome(*RUN, "train.py", DUALADAM=" OFF ") == (0, "False\n", "")
    status, printed, said = outcome(*RUN, "train.py", DUALADAM="0")
    assert (status, printed, "Set it to `off`" in said) == (1, "", True)
