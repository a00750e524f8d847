import json
import re

import pytest
import torch

from benchmarks.libraries import ON_RANKS
from tests.support.processes import torchrun
from tests.support.tensors import error, saved_weights

pytestmark = pytest.mark.stacks
STEPS = 5


def test_data_parallel_inside_lightning_and_accelerate_equals_one_process(tmp_path):
    torchrun(2, "-m", "tests.stacks.distributed_worker", tmp_path)


@pytest.mark.parametrize("script", ON_RANKS)
def test_an_unedited_script_sends_rows_and_ends_as_the_stock_run(script, tmp_path, capfd):
    program = "-m", f"examples.ranks.{script}", "--float64", "--rows", 50_000, "--steps", STEPS
    torchrun(2, "-m", "dualadam", "run", *program, "--save", tmp_path / "ours")
    printed = capfd.readouterr()
    torchrun(2, *program, "--save", tmp_path / "stock", "--with-initial")

    assert len(re.findall(rf"50000, 64\)\) +{STEPS} +0 +0 ", printed.err)) == 2, printed.err
    figures = json.loads(re.search(r'{"loss.*?}', printed.out)[0])
    assert 0 < figures["kB sent a step"] < 1024 * 65 * 8 / 1000  # one id and one vector a sample
    (ours, _), (replica, _) = (saved_weights(tmp_path / f"ours.{rank}") for rank in (0, 1))
    assert torch.equal(ours, replica)
    assert error(ours, *saved_weights(tmp_path / "stock.0")) <= 1e-5
