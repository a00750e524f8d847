import json
import signal

import numpy as np
import pytest

from tests.support.processes import exit_codes, free_addresses, started

pytestmark = pytest.mark.distributed
WORKER = "-m", "tests.tf.distributed_worker"


def cluster(env=(), **sizes):
    """The environment of each task of a cluster."""
    addresses = iter(free_addresses(sum(sizes.values())))
    jobs = {job: [next(addresses) for _ in range(size)] for job, size in sizes.items()}
    tasks = [{"type": job, "index": index} for job in jobs for index in range(sizes[job])]
    return [dict(env, TF_CONFIG=json.dumps({"cluster": jobs, "task": task})) for task in tasks]


def test_mirrored_fit_equals_one_replica():
    assert exit_codes([*WORKER, "mirrored"], [{}]) == [0]


def test_two_workers_equal_one_and_survive_a_restart(tmp_path):
    def run(name, **env):
        return exit_codes([*WORKER, "multi_worker", tmp_path / name], cluster(env, worker=2))

    survivor, victim = run("killed", DIE_AT="4")
    assert (survivor != 0, victim) == (True, -signal.SIGKILL)
    assert run("killed") == run("calm") == [0, 0]
    finals = [list(np.load(path).values()) for path in sorted(tmp_path.glob("*/final-*.npz"))]
    assert [int(final[0]) for final in finals] == [0, 0, 3, 3]
    assert len({b"".join(x.tobytes() for x in final[1:]) for final in finals}) == 1


def test_a_table_in_shards_on_two_parameter_servers():
    with started([*WORKER, "parameter_servers"], cluster(chief=1, worker=1, ps=2)) as processes:
        assert processes[0].wait(200) == 0


def test_the_example(capfd):
    assert exit_codes(["examples/distributed_keras.py"], [{}]) == [0]
    losses = [float(x.split()[-1]) for x in capfd.readouterr().out.splitlines() if "loss" in x]
    assert losses[-1] < losses[0] / 2
