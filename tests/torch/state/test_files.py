"""State in memory-mapped files."""

import copy
import errno
import gc
import os
import pathlib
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


def test_a_forked_child_cannot_spoil_the_parents_state(tmp_path):
    optimizer = LazyAdam([param := table(40, 3)], catch_up=True, state_dir=tmp_path)
    train(optimizer, range(3))
    if not (child := os.fork()):
        try:
            param.sum()
        except RuntimeError as error:
            os._exit(int("before forking" not in str(error)))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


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
