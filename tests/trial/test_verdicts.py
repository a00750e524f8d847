"""`python -m dualadam trial` compares a script's first steps with and without dualadam."""

import os
import re

import pytest

from dualadam.trial import command
from tests.conftest import run_python
from tests.trial.scripts import AGREES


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
    assert re.search(r"torch 2\.\d+.*\nAfter 40 steps, '0.weight' differs", report)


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
def test_a_small_learning_rate_is_not_blamed_on_the_script(trial):
    result = trial("optimizer.param_groups[0]['lr'] = 2e-5\nwhile True: step()")
    assert result.returncode == 0
    assert "moved so little for their precision" in result.stdout


@pytest.mark.slow
def test_a_short_script_is_compared_at_its_end(trial):
    result = trial("for _ in range(5): step()")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, AGREES)
    assert "After 5 steps" in result.stdout
    assert "too few steps to tell" in result.stdout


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "other", ["torch.nn.Embedding(50, 4)", "copy.deepcopy(model[0]).requires_grad_(False)"]
)
def test_a_table_that_the_optimizer_does_not_hold_is_compared(other, trial):
    result = trial(f"""
        import copy
        other = {other}
        while True:
            step()
            other.weight.data[0] += 1 if os.environ.get("DUALADAM") == "off" else 2
    """)
    assert result.returncode == 1
    assert "'weight' differs" in result.stdout


def test_a_failure_of_the_trial_itself_is_no_real_difference(monkeypatch, capsys):
    monkeypatch.setattr(command, "run_script", lambda *_: int("a fault"))
    assert command.trial(["train.py"], 5) == 2
    assert "ValueError: invalid literal" in capsys.readouterr().err


@pytest.mark.slow
def test_a_new_optimizer_each_epoch_with_numpy_unseeded_and_a_logger_for_stdout(trial):
    result = trial("""
        import numpy as np
        sys.stdout = type("Logger", (), {"write": lambda *_: None})()
        torch.manual_seed(np.random.default_rng().integers(2**31))
        for _ in range(9):
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(7):
                step()
    """)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, AGREES)
    assert "After 40 steps" in result.stdout


@pytest.mark.slow
def test_a_keras_model_that_is_compiled_anew_is_stopped(trial):
    code = """
        for _ in range(9):
            model.compile("adam", "mse")
            model.fit(ids[:192], ids[:192] % 2, batch_size=64)
    """
    result = trial(code, "--steps", "5", start=KERAS.format(package="keras", optimizer="Adam"))
    assert result.returncode == 0, result.stderr
    assert "After 5 steps" in result.stdout


@pytest.mark.slow
def test_a_weight_that_is_unfrozen_later_is_compared(trial):
    result = trial("""
        model[0].requires_grad_(False)
        step()
        model[0].requires_grad_(True)
        step()
        if os.environ.get("DUALADAM") != "off":
            model[0].weight.data[-1] += 1
    """)
    assert result.returncode == 1
    assert "'0.weight' differs" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("step(); model[1].weight.data.fill_(torch.nan); step()", "holds NaN or infinity"),
        ("optimizer.param_groups[0]['lr'] = 0; step()", "No weight has moved"),
        ("os.mkdir('run'); step()", "trained once without dualadam, but not a second time"),
    ],
)
def test_no_verdict(code, expected, trial):
    result = trial(code)
    assert result.returncode == 2
    assert expected in result.stderr
    assert "No weight differs" not in result.stdout
