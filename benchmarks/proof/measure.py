"""Measuring one project: a trial, and then its whole run in each way."""

import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypedDict

import numpy as np

from benchmarks.proof.launch import STEP_TIMES
from benchmarks.proof.projects import PROJECTS, Project
from benchmarks.proof.turns import Runner, run_in_turns
from benchmarks.runner import processor

_CHECKOUT = Path(__file__).parents[2]
_LAUNCH = "-m", "benchmarks.proof.launch"


class Way(TypedDict):
    seconds: float  # of the whole process
    step_seconds: float  # the median
    steps: int
    result: float
    output: str  # its end, which has the summary of `run`


class Measured(TypedDict):
    ways: dict[str, Way]
    repeats: list[dict[str, float]]  # for each further round, the seconds of each way
    trial_status: int
    trial_output: str
    machine: str


def measure(name: str, sources: Path) -> Measured:
    project = PROJECTS[name]
    commands = {"stock": [*_LAUNCH, name], "lazy": ["-m", "dualadam", "run", *_LAUNCH, name]}
    if project.can_fuse:
        commands["fused"] = [*_LAUNCH, name, "--fused"]
    with tempfile.TemporaryDirectory() as scratch:
        prepared = Path(scratch, "prepared")
        prepared.mkdir()
        if project.repository:
            ignored = shutil.ignore_patterns(".git")
            shutil.copytree(
                _fetched(project, sources), prepared, ignore=ignored, dirs_exist_ok=True
            )
        project.prepare(prepared)
        trial = _trial(name, _copy(prepared, "trial"))  # It warms the cache of files too.
        ways = _round(project, prepared, commands)
        # One run cannot tell a small loss from noise.
        has_lost = ways["lazy"]["seconds"] > ways["stock"]["seconds"]
        repeats = _repeats(project, prepared, commands) if has_lost else []
    return Measured(
        ways=ways,
        repeats=repeats,
        trial_status=trial.returncode,
        trial_output=trial.stdout,
        machine=f"{os.cpu_count()} cores of an {processor()}",
    )


def _repeats(
    project: Project, prepared: Path, commands: dict[str, list[str]]
) -> list[dict[str, float]]:
    """A second stock run, the control, shows the noise. Each round has another order of turns."""
    compared = {"stock": commands["stock"], "lazy": commands["lazy"], "control": commands["stock"]}
    repeats = []
    for order in itertools.permutations(compared):
        ways = _round(project, prepared, {way: compared[way] for way in order})
        repeats.append({way: figures["seconds"] for way, figures in ways.items()})
    return repeats


def _copy(prepared: Path, name: str) -> Path:
    """Each run saves its own model."""
    folder = Path(tempfile.mkdtemp(dir=prepared.parent), name)
    shutil.copytree(prepared, folder)
    return folder


def _round(project: Project, prepared: Path, commands: dict[str, list[str]]) -> dict[str, Way]:
    runners = {}
    for way, command in commands.items():
        copy = _copy(prepared, way)
        runners[way] = Runner([sys.executable, *command], copy, _environment(copy))
    run_in_turns(list(runners.values()))
    return {way: _figures(project, runner) for way, runner in runners.items()}


def _fetched(project: Project, sources: Path) -> Path:
    _, name = project.repository.split("/")
    folder = sources / f"{name}-{project.commit[:12]}"
    if not folder.exists():
        with tempfile.TemporaryDirectory() as draft:
            address = f"https://github.com/{project.repository}"
            fetch = ["fetch", "--depth=1", address, project.commit]
            for arguments in (["init"], fetch, ["checkout", "FETCH_HEAD"]):
                subprocess.run(["git", *arguments, "--quiet"], cwd=draft, check=True)
            shutil.copytree(draft, folder)
    return folder


def _environment(home: Path) -> dict[str, str]:
    """Some projects look for their data in the user's home."""
    path = os.pathsep.join(filter(None, [str(_CHECKOUT), os.environ.get("PYTHONPATH")]))
    ours = {"HOME": str(home), "PYTHONPATH": path, "PYTHONHASHSEED": "0", "MPLBACKEND": "agg"}
    return os.environ | ours


def _trial(name: str, folder: Path) -> "subprocess.CompletedProcess[str]":
    steps = str(PROJECTS[name].trial_steps)
    command = [sys.executable, "-m", "dualadam", "trial", "--steps", steps, *_LAUNCH, name]
    return subprocess.run(
        command,
        cwd=folder,
        env=_environment(folder),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )


def _figures(project: Project, runner: Runner) -> Way:
    output = runner.output
    if runner.status:
        raise RuntimeError(f"{project.title} has failed, {runner.folder.name}:\n{output[-3000:]}")
    moments = json.loads((runner.folder / STEP_TIMES).read_text())
    steps = np.diff([runner.seconds_until(moment) for moment in moments])
    return Way(
        seconds=runner.seconds_until(math.inf),
        step_seconds=float(np.median(steps)),
        steps=len(moments),
        result=float(re.findall(project.result, output)[-1]),
        output=output[-3000:],
    )
