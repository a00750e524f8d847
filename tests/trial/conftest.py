"""Running `trial` on a script in a folder of its own."""

import textwrap

import pytest

from tests.conftest import run_python
from tests.trial.scripts import TRAINING


@pytest.fixture
def trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(code, *options, start=TRAINING, arguments=()):
        (tmp_path / "train.py").write_text(start + textwrap.dedent(code))
        return run_python("-m", "dualadam", "trial", *options, "train.py", *arguments, check=False)

    return run
