import pytest

from tests.support.processes import torchrun


@pytest.mark.stacks
def test_the_recipes_for_lightning_and_accelerate_equal_one_process(tmp_path):
    torchrun(2, "-m", "tests.stacks.distributed_worker", tmp_path)
