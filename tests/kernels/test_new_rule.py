"""A rule that the package has never heard of runs on every executor, with no change to any."""

import dataclasses

import torch

from dualadam import spec
from dualadam.spec.namespace import Array, xp
from dualadam.spec.rules.base import Moment
from dualadam.torch.base import LazyOptimizer
from tests.support.tensors import sparse


def peak_update(
    weight: "Array", grad: "Array", square: "Array", moments: "Array", coefficients: "Array"
) -> "Array":
    peak = xp.maximum(moments[0], square)
    return weight - coefficients[0] * peak, (peak,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Peak(spec.Rule):
    name = "peak"

    def formula(self):
        return peak_update

    def moments(self):
        return (Moment("peak", initial=2),)

    def scalars(self, lr):
        return (lr,)


class LazyPeak(LazyOptimizer):
    rule_type = Peak


def test_a_new_rule(executor):
    param = torch.zeros(3, device=executor.device)
    optimizer = LazyPeak([param], {"kernel": executor.kernel}, lr=0.5)
    for values in ([1, 2, 1], [0, 0, 2]):
        param.grad = sparse(param, [0, 0, 2], values)
        optimizer.step()
    assert param.tolist() == [-9, 0, -3]
