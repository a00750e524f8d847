"""`python -m dualadam trial` compares a script's first steps with and without dualadam."""

import os
import re
import select
import signal
import subprocess
import sys
import textwrap

import pytest

from dualadam.trial.journal import Journal
from tests.conftest import ROOT, run_python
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


@pytest.mark.slow
def test_a_script_that_clears_its_output_and_resumes_leaves_the_files_as_they_were(trial, tmp_path):
    finished = old_file(tmp_path / "out/model")
    result = trial("""
        import shutil
        shutil.rmtree("out")
        assert not os.path.exists("checkpoints")
        while True:
            step()
            os.makedirs("checkpoints", exist_ok=True)
            torch.save(model[1], "checkpoints/last.pt")
    """)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, AGREES)
    assert finished.read_text() == "finished"
    assert sorted(os.listdir(tmp_path)) == ["out", "train.py"]


def files_in(folder):
    paths = (x for x in folder.rglob("*") if x.is_file())
    return {x.relative_to(folder).as_posix(): (x.read_text(), x.stat().st_mtime) for x in paths}


@pytest.fixture
def guarded(tmp_path):
    """Runs code under the guard alone, which is quick, and then undoes its changes."""
    own = tmp_path / "own"
    own.mkdir()

    def run(code, has_stepped):
        result = run_python(f"""
            import os, shutil, time
            from dualadam.trial import findings, saving
            os.chdir({str(tmp_path / "work")!r})
            request = findings.Request({str(own)!r}, 1, 0, time.time() - 60)
            def end(path):
                print(path, flush=True)
                os._exit(0)
            saving.guard(request, lambda: {has_stepped}, end)
            {code}
        """)
        Journal(str(own)).undo()
        return result.stdout.strip()

    (tmp_path / "work").mkdir()
    old_file(tmp_path / "work/out/model")
    return run


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize(
    "code",
    [
        "open('out/model', 'w').close()",
        "os.remove('out/model')",
        "shutil.rmtree('out')",
        "os.replace('out/model', 'out/model.bak')",
        "shutil.move('out', 'out.bak')",
        "os.rename('out', 'out.bak'); shutil.rmtree('out.bak')",
        "open('draft', 'w').close(); os.replace('draft', 'out/model')",
    ],
)
def test_an_old_file_is_put_back_or_ends_the_run(code, has_stepped, guarded, tmp_path):
    ended_at = guarded(code, has_stepped)
    assert ended_at == (str(tmp_path / "work/out/model") if has_stepped else "")
    assert files_in(tmp_path / "work") == {"out/model": ("finished", 0)}


@pytest.mark.parametrize(
    ("code", "has_stepped", "left"),
    [
        ("open('data', 'w').close()", False, {"data"}),
        ("open('last', 'w').close()", True, set()),
        ("os.mkdir('a'); open('a/last', 'w').close(); os.rename('a', 'b')", True, set()),
        ("os.mkdir('.cache'); open('.cache/kernel', 'w').close()", True, {".cache/kernel"}),
        ("shutil.copy2('out/model', 'copy'); os.remove('copy')", True, set()),
        ("os.chdir('out'); os.mkdir('a'); open('a/model', 'w'); shutil.rmtree('a')", True, set()),
    ],
)
def test_which_new_files_stay(code, has_stepped, left, guarded, tmp_path):
    assert not guarded(code, has_stepped)
    assert set(files_in(tmp_path / "work")) == {"out/model", *left}


def test_a_log_that_has_grown_and_is_rotated_stays(guarded, tmp_path):
    guarded("print(file=open('out/model', 'a'), flush=True); os.rename('out/model', 'log.1')", True)
    assert (tmp_path / "work/log.1").read_text() == "finished\n"


@pytest.mark.slow
def test_runs_that_are_stopped_at_different_steps_are_no_real_difference(trial, tmp_path):
    old_file(tmp_path / "model.pt")
    result = trial("""
        for _ in range(2 if os.environ.get("DUALADAM") == "off" else 3):
            step()
        torch.save(model, "model.pt")
    """)
    assert result.returncode == 2
    assert "ended at different steps" in result.stderr


@pytest.mark.slow
def test_a_checkpoint_manager_does_not_delete_a_finished_checkpoint(guarded, tmp_path):
    old_file(tmp_path / "work/out/ckpt-9.index")
    state = old_file(tmp_path / "work/out/checkpoint")
    state.write_text('model_checkpoint_path: "ckpt-9"\nall_model_checkpoint_paths: "ckpt-9"\n')
    os.utime(state, (0, 0))
    before = files_in(tmp_path / "work")
    manager = "tf.train.CheckpointManager(tf.train.Checkpoint(), 'out', max_to_keep=1)"
    assert guarded(f"import tensorflow as tf; {manager}.save()", has_stepped=True) == str(state)
    assert files_in(tmp_path / "work") == before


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
    assert "'0.weight' is" in result.stdout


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


def test_a_script_that_asks_for_input_or_is_killed_gets_a_message(trial):
    assert "give that as `< file`" in trial("raise EOFError", start="").stderr
    assert "with signal 9" in trial("import os; os.kill(os.getpid(), 9)", start="").stderr


COMMAND = sys.executable, "-m", "dualadam", "trial", "train.py"
ON_CHECKOUT = os.environ | {"PYTHONPATH": str(ROOT)}


@pytest.mark.slow
def test_each_run_reads_a_file_on_standard_input(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING + "for _ in range(int(input())): step()")
    (tmp_path / "answers").write_text("3\n")
    with (tmp_path / "answers").open() as file:
        output = subprocess.check_output(COMMAND, stdin=file, cwd=tmp_path, env=ON_CHECKOUT)
    assert b"After 3 steps" in output


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_an_interrupted_trial_leaves_nothing_behind(name, tmp_path):
    """The worker has a session of its own, as those of torchrun do, and holds a pipe open."""
    number = getattr(signal, name)
    if signal.getsignal(number) is signal.SIG_IGN:
        pytest.skip("The trial would inherit that this signal is ignored.")
    finished = old_file(tmp_path / "model")
    (tmp_path / "temporary").mkdir()
    os.mkfifo(tmp_path / "pipe")
    worker = "import time; pipe = open('pipe', 'w'); time.sleep(60)"
    (tmp_path / "train.py").write_text(
        "import os, subprocess, sys\n"
        "os.remove('model')\n"
        f"subprocess.run([sys.executable, '-c', {worker!r}], start_new_session=True)"
    )
    environment = ON_CHECKOUT | {"TMPDIR": str(tmp_path / "temporary")}
    process = subprocess.Popen(COMMAND, cwd=tmp_path, env=environment, stderr=subprocess.PIPE)
    with (tmp_path / "pipe").open() as pipe:
        process.send_signal(number)
        _, message = process.communicate(timeout=30)
        is_closed, _, _ = select.select([pipe], [], [], 10)
    assert is_closed
    assert process.returncode == 130
    assert b"Traceback" not in message
    assert finished.read_text() == "finished"
    assert not os.listdir(tmp_path / "temporary")


@pytest.mark.slow
def test_short_forked_workers_are_counted_once(trial):
    result = trial("""
        import multiprocessing
        def train():
            for _ in range(5):
                step()
        for _ in range(2):
            worker = multiprocessing.get_context("fork").Process(target=train)
            worker.start()
            worker.join()
    """)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(" 5 steps") == 3


@pytest.mark.distributed
def test_under_torch_multiprocessing_spawn(trial, monkeypatch):
    """Its workers have no rank in their environment."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    code = """
        def train(rank, meeting):
            global model
            torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(model)
            while True:
                step()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, (f"file://{os.getcwd()}/{os.getpid()}",), 2)
    """
    result = trial(code, "--steps", "5")
    assert result.stdout.splitlines()[-1] == AGREES
    assert "1 of 1 tables" in result.stdout
    assert result.stderr.count(" 5 steps") == 3
