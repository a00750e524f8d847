"""Libraries' own default training code, with no edit, under `python -m dualadam run`."""

import re
import runpy
import sys

import pytest
import torch

from benchmarks.libraries import SCRIPTS
from tests.conftest import run_python
from tests.support.tensors import error, saved_weights

pytestmark = pytest.mark.stacks
STEPS = 6
NOT_LAZY = {
    "language_model_tied": "0 of 1 tables",
    "language_model_lora": "no optimizer trained",  # it looks up the transpose of its factor
    "no_table": "no optimizer trained",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_result_is_the_stock_one(script, tmp_path, monkeypatch):
    module = f"examples.libraries.{script}"
    rows = (
        13_000 if script in ("language_model", "language_model_tied", "gpt_with_muon") else 100_000
    )
    options = ["--float64", "--rows", str(rows), "--steps", str(STEPS), "--save"]
    printed = run_python("-m", "dualadam", "run", "-m", module, *options, tmp_path / "ours").stderr
    monkeypatch.setattr(sys, "argv", [module, *options, str(tmp_path / "stock"), "--with-initial"])
    try:
        runpy.run_module(module, run_name="__main__")
    finally:
        torch.set_default_dtype(torch.float32)

    assert re.search(NOT_LAZY.get(script, rf"{rows}.*\) +{STEPS} +0 +0 "), printed), printed
    (expected, initial), (ours, _) = (saved_weights(tmp_path / x) for x in ("stock", "ours"))
    assert ours.dtype is torch.float64
    assert error(ours, expected, initial) <= 1e-5
