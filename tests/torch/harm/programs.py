"""The names by which `test_self_test.py` reaches the harness. Other tests use that directly."""

import torch

from dualadam.torch import lazify
from tests.support.harness import Run
from tests.support.setups import WITH_A_HEAD

ALL = torch.arange(60)


def stock(optimizer):
    return optimizer


class Training(Run):
    def __init__(self, convert=lazify, make=WITH_A_HEAD.optimizer):
        way = "lazify" if convert is lazify else "stock"
        super().__init__(WITH_A_HEAD.but(optimizer=make), way)
