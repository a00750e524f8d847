"""`python -m dualadam trial` compares a script's first steps with and without dualadam."""

import os
import re
import textwrap

import pytest

from tests.conftest import run_python
from tests.support.processes import free_addresses

TRAINING = """
import os, sys, torch
model = torch.nn.Sequential(torch.nn.Embedding(100_000, 16), torch.nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())
def step():
    optimizer.zero_grad()
    model(torch.randint(1000, (64,))).square().mean().backward()
    optimizer.step()
"""
AGREES = "No weight differs by more than rounding."


@pytest.fixture
def trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(code, *options, start=TRAINING, arguments=()):
        (tmp_path / "train.py").write_text(start + textwrap.dedent(code))
        return run_python("-m", "dualadam", "trial", *options, "train.py", *arguments, check=False)

    return run


def old_file(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("finished")
    os.utime(path, (0, 0))
    return path


def test_an_unseeded_script_agrees_and_is_stopped_before_it_saves(trial, tmp_path):
    result = trial(
        """
        assert sys.argv[1:] == ["--steps", "--help"]
        print("its own output")
        try:
            while True:
                step()
        finally:
            torch.save(model.state_dict(), "model.pt")
        """,
        arguments=("--steps", "--help"),
    )
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, AGREES)
    assert re.search(r"time of a step +[\d.]+ ms +[\d.]+ ms +[\d.]+ times as fast", result.stdout)
    assert re.search(r"peak memory, host +[\d,]+ MB +[\d,]+ MB", result.stdout)
    assert "1 of 1 tables of Adam were lazy" in result.stdout
    assert "After 40 steps" in result.stdout
    assert result.stderr.count("." * 40 + " 40 steps") == 3
    assert "its own output" not in result.stdout + result.stderr
    assert os.listdir(tmp_path) == ["train.py"]


@pytest.mark.slow
def test_a_planted_wrong_step_is_reported(trial):
    """After the self-test, catch-up is made to skip its work."""
    result = trial("""
        from dualadam.kernels.cpu.executor import CpuExecutor
        step()
        CpuExecutor.catch_up = lambda *_: None
        while True:
            step()
    """)
    assert result.returncode == 1
    report = result.stdout.split("```")[1]
    assert "That is a real difference" in result.stdout
    assert "python -m dualadam trial train.py" in report
    assert re.search(r"torch 2\.\d+.*\nAfter 40 steps, '0.weight' is", report)


@pytest.mark.slow
def test_a_script_that_fails_only_with_dualadam_is_reported(trial):
    result = trial("""
        for _ in range(50):
            step()
            assert type(model[0].weight) is torch.nn.Parameter, "another class"
    """)
    assert result.returncode == 1
    assert "AssertionError: another class" in result.stdout.split("```")[1]


@pytest.mark.slow
def test_a_script_that_does_not_repeat_itself_passes(trial):
    result = trial("torch.seed()\nwhile True: step()")
    assert result.returncode == 0
    assert "does not repeat itself" in result.stdout


@pytest.mark.slow
def test_a_short_script_is_compared_at_its_end(trial):
    result = trial("for _ in range(5): step()")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, AGREES)
    assert "After 5 steps" in result.stdout
    assert "too few steps to tell" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "save",
    [
        "torch.save(model.state_dict(), 'out/model')",
        "import pickle; pickle.dump(model, open('out/model', 'wb'))",
        "torch.save(model, 'draft'); os.replace('draft', 'out/model')",
        "import shutil; shutil.rmtree('out')",
        "import h5py; h5py.File('out/model', 'w')",
    ],
)
def test_a_finished_model_is_not_overwritten(save, trial, tmp_path):
    finished = old_file(tmp_path / "out/model")
    result = trial(f"for _ in range(3): step()\n{save}")
    assert finished.read_text() == "finished"
    assert result.returncode == 0
    assert f"before the script could save over {finished}" in result.stdout


@pytest.mark.slow
def test_a_script_that_saves_before_its_first_step_is_stopped(trial, tmp_path):
    finished = old_file(tmp_path / "model.pt")
    result = trial("torch.save(model, 'model.pt'); step()")
    assert (result.returncode, finished.read_text()) == (2, "finished")
    assert "before its first step" in result.stderr


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("raise KeyError('mine')", "fails without dualadam too, with status 1.*KeyError: 'mine'"),
        ("print('usage: ...')", "ended without a training step.*usage: ..."),
    ],
)
def test_a_script_that_does_not_train_gets_a_message(code, expected, trial):
    result = trial(code, start="")
    assert (result.returncode, result.stdout) == (2, "")
    assert re.search(expected, result.stderr, re.DOTALL)


@pytest.mark.parametrize("options", [(), ("--steps", "0", "x.py"), ("--steps=many", "x.py")])
def test_bad_arguments(options):
    result = run_python("-m", "dualadam", "trial", *options, check=False)
    assert result.returncode == 2
    assert "usage: python -m dualadam trial" in result.stderr


@pytest.mark.slow
def test_a_loop_with_no_optimizer(trial):
    code = """
        import torch
        layer = torch.nn.Embedding(400_000, 16)
        while True:
            layer.zero_grad()
            layer(torch.randint(1000, (64,))).square().sum().backward()
            layer.weight.data.mul_(0.999).sub_(layer.weight.grad, alpha=0.1)
    """
    result = trial(code, "--steps", "20", start="")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, AGREES)
    assert "1 of 1 tables of the script's own optimizer were lazy" in result.stdout
    assert "After 20 steps" in result.stdout


KERAS = """
import numpy as np, tensorflow as tf, {package} as keras
model = keras.Sequential([keras.layers.Embedding(100_000, 16), keras.layers.Dense(1)])
optimizer = keras.optimizers.{optimizer}()
ids = np.random.randint(1000, size=(6400, 1))
"""
FIT = "model.compile(optimizer, 'mse'); model.fit(ids, ids % 2, batch_size=64)"
LOOP = """
@{decorator}
def step(ids):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(ids) - 1))
    weights = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
for batch in ids.reshape(-1, 64, 1):
    step(tf.constant(batch))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "optimizer", "code"),
    [
        ("keras", "Adam", FIT),
        ("keras", "AdamW", LOOP.format(decorator="lambda x: x")),
        ("tf_keras", "Adam", LOOP.format(decorator="tf.function")),
        ("tf_keras", "legacy.Adam", FIT),
    ],
    ids=["fit", "an eager loop", "a graph in Keras 2", "a legacy optimizer"],
)
def test_keras(package, optimizer, code, trial):
    result = trial(code, start=KERAS.format(package=package, optimizer=optimizer))
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, AGREES), result.stderr
    assert "1 of 1 tables" in result.stdout
    assert "After 40 steps" in result.stdout


@pytest.mark.distributed
def test_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(
        TRAINING
        + "torch.distributed.init_process_group('gloo')\n"
        + "model = torch.nn.parallel.DistributedDataParallel(model)\n"
        + "while True: step()"
    )
    host, port = free_addresses(1)[0].split(":")
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", host
    launcher += "--master-port", port
    result = run_python(
        "-m", "dualadam", "trial", *launcher, tmp_path / "train.py", GLOO_SOCKET_IFNAME="lo"
    )
    assert result.stdout.splitlines()[-1] == AGREES
    assert "dualadam on rank 0: 1 of 1 tables" in result.stdout
