import shutil
import signal

import pytest
import torch

from tests.support.processes import exit_codes, free_addresses, torchrun
from tests.support.tensors import assert_same

pytestmark = pytest.mark.distributed
WORKER = "-m", "tests.torch.distributed.copies_worker"
SHARD_WORKER = "-m", "tests.torch.distributed.shard_worker"


@pytest.mark.parametrize("world", [2, 3])
def test_ranks_equal_one_process(world):
    torchrun(world, *WORKER, "stock,ours,catch_up,lazified,traffic")


def test_shards_equal_one_process(tmp_path):
    checks = "rules,options,overflow,fsdp,catch_up,rounding,meta,bad_ids,refusals,traffic"
    torchrun(3, *SHARD_WORKER, checks, tmp_path)


def test_ranks_shut_down(tmp_path):
    torchrun(2, *WORKER, "leaving", tmp_path)


@pytest.mark.parametrize("worker", [WORKER, SHARD_WORKER], ids=["copied", "sharded"])
def test_a_killed_rank_fails_the_others_and_a_restart_ends_the_same(worker, tmp_path):
    # Without torchrun, which would stop the survivor itself.
    host, port = free_addresses(1)[0].split(":")
    shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2", "DIE_AT": "4"}
    ranks = [shared | {"RANK": rank} for rank in "01"]
    codes = exit_codes([*worker, "resumable", tmp_path / "killed"], ranks, 90)
    assert codes == [1, -signal.SIGKILL]
    shutil.copytree(tmp_path / "killed", tmp_path / "three")

    runs = {"killed": 2, "three": 3, "calm": 2}
    for name, world in runs.items():
        torchrun(world, *worker, "resumable", tmp_path / name)
    killed, three, calm = (torch.load(tmp_path / name / "final.pt") for name in runs)
    assert (killed[0], three[0], calm[0]) == (3, 3, 0)
    assert_same(killed[1], calm[1])


def test_the_example(capfd):
    torchrun(2, "examples/distributed_torch.py")
    losses = [float(x.split()[-1]) for x in capfd.readouterr().out.splitlines() if "loss" in x]
    assert losses[-1] < losses[0] / 2
