"""`trial` on scripts with several processes, with input, and under signals."""

import os
import select
import signal
import subprocess
import sys

import pytest

from tests.conftest import ROOT, run_python
from tests.support.processes import free_addresses
from tests.trial.scripts import AGREES, TRAINING, old_file

COMMAND = sys.executable, "-m", "dualadam", "trial", "train.py"
ON_CHECKOUT = os.environ | {"PYTHONPATH": str(ROOT)}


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


def test_a_script_that_asks_for_input_or_is_killed_gets_a_message(trial):
    assert "give that as `< file`" in trial("raise EOFError", start="").stderr
    assert "with signal 9" in trial("import os; os.kill(os.getpid(), 9)", start="").stderr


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
