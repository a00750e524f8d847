"""What the command asks of one run of the script, and what that leaves in its folder."""

import dataclasses
import json
import os
import pathlib
from typing import Self

VARIABLE = "DUALADAM_TRIAL"  # the environment variable that holds a `Request`


@dataclasses.dataclass(frozen=True)
class Request:
    folder: str
    steps: int
    nudge: int  # If it is not zero, it seeds the rounding error by which the weights are moved.
    began: float  # when the trial did, so that any older file is the user's

    def as_text(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[VARIABLE]))

    @property
    def progress_file(self) -> pathlib.Path:
        """It gains a byte at each step."""
        return pathlib.Path(self.folder, "progress")

    @property
    def speaker_file(self) -> pathlib.Path:
        """The process that makes it speaks for all those that train."""
        return pathlib.Path(self.folder, "speaker")

    @property
    def findings_file(self) -> pathlib.Path:
        return pathlib.Path(self.folder, "findings.json")

    def weights_file(self, number: int, is_final: bool) -> pathlib.Path:
        """The raw elements of one weight."""
        return pathlib.Path(self.folder, f"{'final' if is_final else 'initial'}-{number}")


@dataclasses.dataclass(frozen=True)
class Weight:
    name: str
    stored_as: str  # the dtype in its files
    rounding: float  # the relative size of one rounding error in its own dtype


@dataclasses.dataclass(frozen=True)
class Findings:
    steps: int
    step_seconds: float | None  # None if there were too few steps to tell
    peak_bytes: dict[str, int]  # by device
    weights: list[Weight]
    summary: list[str]  # as `run` would print it
    versions: dict[str, str]
    spared_file: str | None  # the one that the script was about to overwrite, if that ended the run

    def write(self, path: pathlib.Path) -> None:
        """The file appears whole, since the command ends the run as soon as it sees it."""
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.rename(path)

    @classmethod
    def read(cls, path: pathlib.Path) -> Self:
        fields = json.loads(path.read_text())
        return cls(**fields | {"weights": [Weight(**each) for each in fields["weights"]]})
