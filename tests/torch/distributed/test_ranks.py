import shutil
import signal

import pytest
import torch

from tests.support.processes import exit_codes, free_addresses, torchrun
from tests.support.tensors import assert_same

pytestmark = pytest.mark.distributed
WORKER = "-m", "tests.torch.distributed.copies_worker"
SHARD_WORKER = "-m", "tests.torch.distributed.shard_worker"
HAZARDS = "-m", "tests.torch.distributed.hazards_worker"


@pytest.mark.parametrize("world", [2, 3])
def test_ranks_equal_one_process(world):
    checks = "stock,ours,catch_up,lazified,traffic,only_tables_on_one_rank,strided,options_of_ddp"
    torchrun(world, *WORKER, checks)


def test_lazify_under_stock_ddp_equals_the_stock_run():
    checks = (
        "options,hooks,one_rank_reads,compiled,uneven_inputs_and_copies,sharded_optimizer,traffic"
    )
    torchrun(2, "-m", "tests.torch.distributed.stock_ddp_worker", checks)


def test_ranks_agree_on_tables_that_leave_and_come_back():
    torchrun(2, "-m", "tests.torch.distributed.stock_ddp_worker", "the_ledger")


def test_recorded_steps_under_stock_ddp():
    torchrun(2, "-m", "tests.torch.distributed.stock_ddp_worker", "recorded_steps")


def test_the_exchange_follows_ddps_reducer():
    checks = "arming_by_hand,several_backward_passes,unused_and_frozen,sparse_layers,leaving"
    torchrun(2, "-m", "tests.torch.distributed.stock_ddp_worker", checks)


def test_shards_equal_one_process(tmp_path):
    checks = "rules,options,overflow,fsdp,catch_up,rounding,meta,bad_ids,refusals,traffic"
    torchrun(3, *SHARD_WORKER, checks, tmp_path)


def test_shards_lose_nothing_and_never_hang(tmp_path):
    checks = "saving,first_checkpoint,initialising,recomputing,devices,lopsided,slow_rank"
    torchrun(2, *HAZARDS, checks, tmp_path)


def test_a_rank_that_evaluates_alone_raises_and_ends_the_job(capfd):
    host, port = free_addresses(1)[0].split(":")
    shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2"}
    assert exit_codes([*HAZARDS, "alone"], [shared | {"RANK": rank} for rank in "01"], 60) == [1, 1]
    assert "Rank 0 is looking up sharded table 0 alone, while rank 1" in capfd.readouterr().err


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
