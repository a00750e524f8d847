"""Other libraries' own training code, run as it is and under `python -m dualadam run`."""

import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import Record

SCRIPTS = (
    *("deepctr", "rechub", "pykeen_pipeline", "pyg", "torchrec_dlrm", "static_embedding"),
    *("lightning_towers", "language_model", "language_model_lora", "gpt_with_muon"),
    *("language_model_tied", "no_table"),
)
IN_KERAS = "deepctr_keras", "recommenders", "keras_rs_ranking"
ON_RANKS = "plain_ddp", "in_lightning", "in_accelerate", "in_trainer"


def _figures(launcher: list[str], module: str, lazy: bool, *options: str) -> Record:
    command = [sys.executable, *launcher, *["-m", "dualadam", "run"] * lazy, "-m", module, *options]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(re.findall(r'{"loss.*?}', printed)[-1])


def ranks() -> Iterator[Record]:
    """Each script of `examples/ranks` on 2 ranks over gloo, with a table of 2,000,000 x 64."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
    ]
    for script in ON_RANKS:
        run = functools.partial(_figures, launcher, f"examples.ranks.{script}")
        short = run(True, "--rows", "200000")  # which also compiles the kernels
        stock, lazy = run(False, "--steps", "10"), run(True, "--steps", "200")
        yield {
            "script": script,
            "stock ms": stock["step ms"],
            "lazy ms": lazy["step ms"],
            "speedup": stock["step ms"] / lazy["step ms"],
            "stock kB sent": stock["kB sent a step"],
            "lazy kB sent": lazy["kB sent a step"],
            "with a tenth of the rows": short["kB sent a step"],
        }
