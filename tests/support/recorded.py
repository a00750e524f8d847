"""Optimizers and habits of a program's own, whose steps are recorded."""

import copy
from functools import partial

import torch
from torch import optim
from torch.nn import functional
from torch.optim import swa_utils

from tests.support.harness import AtLeast
from tests.support.setups import (
    WITH_A_HEAD,
)

RADAM = WITH_A_HEAD.but(optimizer=partial(optim.RAdam, lr=0.05), steps=12, rtol=1e-9, atol=1e-11)
ADAM = RADAM.but(optimizer=WITH_A_HEAD.optimizer, rtol=1e-6, atol=1e-7)
MOSTLY_LAZY = (AtLeast(8),)


class Custom(optim.Optimizer):
    """Its step is `update(param, state)`, for each parameter."""

    def __init__(self, params, update):
        super().__init__(params, {})
        self.update = update

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            self.update(param, self.state[param])


def under(update, **changes):
    return RADAM.but(optimizer=partial(Custom, update=update), **changes)


def momentum(param, state):
    if not state:
        state["velocity"] = torch.zeros_like(param)
    state["velocity"].mul_(0.9).add_(param.grad)
    param.sub_(state["velocity"], alpha=0.05)


def cause(run):
    return run.optimizer.report().splitlines()[1]


def with_habit(habit):
    """A program that calls `habit(model)` once, and what that returns after each step."""

    def program(run):
        after_step, tensors = habit(run.model)
        for _ in range(run.setup.steps):
            run.train(1)
            after_step()
        return [x.detach().clone() for x in tensors]

    return program


def averaged_model(model, **options):
    average = swa_utils.AveragedModel(model, **options)
    return partial(average.update_parameters, model), list(average.parameters())


def average_of_copies(model):
    copies = [x.detach().clone() for x in model.parameters()]

    @torch.no_grad()
    def update():
        for old, new in zip(copies, model.parameters(), strict=True):
            old.sub_((old - new).mul_(0.1))

    return update, copies


def average_in_inference_mode(model):
    average = copy.deepcopy(model)

    @torch.inference_mode()
    def update():
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.mul_(0.9).add_(new.data, alpha=0.1)

    return update, list(average.parameters())


def average_by_assignment(model):
    average = copy.deepcopy(model)

    def update():
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data = old.data * 0.9 + new.data * 0.1

    return update, list(average.parameters())


def constraint(apply):
    return lambda model: (partial(apply, model[0].weight), [])


def normalize_as_pykeen(weight):
    weight.data = functional.normalize(weight.view(60, 2, 2), dim=(1, 2)).view(*weight.data.shape)


def cut_off(weight):
    weight.data[weight.data < -0.5] = -0.5


def masked(model):
    mask = (torch.arange(60 * 4).view(60, 4) % 3).bool().double()
    return lambda: model[0].weight.data.mul_(mask), [mask]


HABITS = {
    "equal average": averaged_model,
    "moving average": partial(averaged_model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)),
    "average of copies": average_of_copies,
    "average in inference mode": average_in_inference_mode,
    "average by assignment": average_by_assignment,
    "clamp_": constraint(lambda weight: weight.data.clamp_(-0.5, 0.5)),
    "renorm_": constraint(lambda weight: weight.data.renorm_(2, 0, 1.5)),
    "unit rows": constraint(normalize_as_pykeen),
    "assignment by a mask": constraint(cut_off),
    "mask": masked,
}
