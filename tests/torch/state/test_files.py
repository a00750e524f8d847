"""State in memory-mapped files."""

import copy
import errno
import gc
import io
import os
import pathlib
import signal
import sys

import pytest
import torch

from dualadam.torch import LazyAdagrad, LazyAdam
from tests.conftest import run_python
from tests.support.cases import CASES
from tests.support.tensors import assert_same, counts, sparse, table, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="`state_dir` needs Linux")


@pytest.mark.parametrize(
    ("name", "options"),
    [("amsgrad-all-per-row", {}), ("adagrad-warm-l2", {}), ("adamw", {"catch_up": True})],
)
def test_the_bits_are_the_same_through_saving_loading_and_copying(name, options, tmp_path):
    def run(folder):
        params = [table(40, 3), table(7, 2, seed=1)]
        train(optimizer := CASES[name].torch(params, state_dir=folder, **options), range(3))
        torch.save(optimizer.state_dict(), tmp_path / "saved.pt")
        optimizer.detach()
        optimizer = CASES[name].torch(params, state_dir=folder, **options)
        optimizer.load_state_dict(torch.load(tmp_path / "saved.pt", mmap=True, weights_only=True))
        train(optimizer, range(3, 6))
        assert counts(optimizer) == (3, 0, 0)
        params, optimizer = copy.deepcopy((params, optimizer))
        train(optimizer, range(6, 9))
        assert folder is None or len(list(folder.iterdir())) >= 2
        return copy.deepcopy((params, optimizer.state_dict()["state"]))

    assert_same(run(tmp_path / "state"), run(None))
    gc.collect()
    assert list((tmp_path / "state").iterdir()) == []


def resident_megabytes(folder):
    mappings = pathlib.Path("/proc/self/smaps").read_text().split("VmFlags")
    return sum(int(x.split("Rss:")[1].split()[0]) for x in mappings if str(folder) in x) / 1000


@pytest.mark.parametrize("make", [LazyAdam, LazyAdagrad])
def test_memory_follows_the_rows_in_use(make, tmp_path):
    options = {"initial_accumulator_value": 0.1} if make is LazyAdagrad else {}
    param, folder = torch.zeros(200_000, 64), tmp_path / "state"
    optimizer, param.grad = make([param], state_dir=folder, **options), sparse(param, [5, 150_000])
    optimizer.step()
    assert 0 < resident_megabytes(folder) < 10  # of at least 51
    torch.save(optimizer.state_dict(), tmp_path / "saved.pt")
    assert resident_megabytes(folder) < 10
    optimizer.load_state_dict(torch.load(tmp_path / "saved.pt", mmap=True))
    optimizer.step()
    assert 0 < resident_megabytes(folder) < 10


def test_a_full_disk_is_an_error_that_changes_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    optimizer = LazyAdam([param := table(6, 3)], state_dir=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no room for 72 more bytes"):  # noqa: PT012
        patch.setattr(os, "posix_fallocate", full)
        train(optimizer, [0])
    assert (list(tmp_path.iterdir()), dict(optimizer.state)) == ([], {})
    assert_same(param, table(6, 3))
    train(optimizer, [0])
    assert all(x.stat().st_blocks for x in tmp_path.iterdir())  # so no write can find it full


def test_a_folder_serves_one_run_and_is_cleared_after_a_crash(tmp_path):
    code = f"""
        import os, torch, dualadam.torch
        param = torch.ones(3)
        param.grad = torch.ones(3)
        optimizer = dualadam.torch.LazyAdam([param], state_dir={str(tmp_path)!r})
        optimizer.step()
        os._exit(0)
    """
    (tmp_path / "mine.txt").touch()
    run_python(code)
    assert len(list(tmp_path.iterdir())) == 3
    _optimizer = LazyAdam([table(2)], state_dir=tmp_path)
    assert [x.name for x in tmp_path.iterdir()] == ["mine.txt"]
    assert "Another run is using" in run_python(code, check=False).stderr


def is_refused_in_a_child(action):
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)  # torch's own threads do not survive a fork
            action()
        except RuntimeError as error:
            os._exit(int("`state_dir`" not in str(error)))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("catch_up", [False, True])
def test_a_forked_child_can_neither_save_nor_spoil_the_parents_state(catch_up, tmp_path):
    optimizer = LazyAdam([param := table(40, 3)], catch_up=catch_up, state_dir=tmp_path)
    train(optimizer, range(3))
    assert is_refused_in_a_child(optimizer.step)
    assert is_refused_in_a_child(param.sum) == catch_up
    optimizer.flush()
    before = copy.deepcopy(earlier := optimizer.state_dict())
    assert is_refused_in_a_child(optimizer.step)
    for saved in (optimizer.state_dict, lambda: optimizer, lambda: earlier):
        assert is_refused_in_a_child(lambda: torch.save(saved(), io.BytesIO()))  # noqa: B023
    assert not is_refused_in_a_child(param.sum)
    assert_same(optimizer.state_dict()["state"], before["state"])


def test_loader_workers_do_not_keep_the_folder_locked(tmp_path):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(range(4), **options)
    for _ in range(2):
        optimizer = LazyAdam([table(40, 3)], state_dir=tmp_path)
        train(optimizer, map(int, loader))
        assert len(list(tmp_path.iterdir())) == 2
        del optimizer
        gc.collect()


def test_a_child_that_outlives_a_killed_run_does_not_either(tmp_path):
    reader, writer = os.pipe()
    if not (run := os.fork()):
        _optimizer = LazyAdam([table(2)], state_dir=tmp_path)
        if not os.fork():
            os.close(writer), os.kill(os.getppid(), signal.SIGKILL), os.read(reader, 1), os._exit(0)
        signal.pause()
    try:
        assert os.waitpid(run, 0)[1] == signal.SIGKILL
        LazyAdam([table(2)], state_dir=tmp_path)
    finally:
        os.close(reader), os.close(writer)


def test_bad_folders_and_devices(tmp_path):
    with pytest.raises(ValueError, match="path of a folder"):
        LazyAdam([table(2)], state_dir=True)
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        LazyAdam([table(2)], state_dir=tmp_path / "file")
    param = torch.zeros(2, device="meta")
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="on the CPU"):
        LazyAdam([param], state_dir=tmp_path).step()
