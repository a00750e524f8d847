import shutil
import signal

import pytest
import torch

from tests.distributed.processes import exit_codes, free_addresses, torchrun
from tests.torch_backend.helpers import assert_same

pytestmark = pytest.mark.distributed
WORKER = "-m", "tests.distributed.shard_worker"


def test_shards_equal_one_process(tmp_path):
    checks = "rules,options,overflow,fsdp,catch_up,rounding,meta,bad_ids,refusals,traffic"
    torchrun(3, *WORKER, checks, tmp_path)


def test_a_restart_after_a_killed_rank_ends_the_same_on_any_number_of_ranks(tmp_path):
    # Without torchrun, which would stop the survivor itself.
    host, port = free_addresses(1)[0].split(":")
    shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2", "DIE_AT": "4"}
    ranks = [shared | {"RANK": rank} for rank in "01"]
    codes = exit_codes([*WORKER, "resumable", tmp_path / "killed"], ranks)
    assert codes == [1, -signal.SIGKILL]
    shutil.copytree(tmp_path / "killed", tmp_path / "three")

    runs = {"killed": 2, "three": 3, "calm": 2}
    for name, world in runs.items():
        torchrun(world, *WORKER, "resumable", tmp_path / name)
    killed, three, calm = (torch.load(tmp_path / name / "final.pt") for name in runs)
    assert (killed[0], three[0], calm[0]) == (3, 3, 0)
    assert_same(killed[1], calm[1])
