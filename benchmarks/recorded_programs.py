"""Training programs that know nothing of dualadam, and whose steps it can only record.

Each takes a `Size` and a function to call after every step. It returns the tensors that it has
trained, having done whatever such a program does at its end.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.optim import swa_utils

from benchmarks.harness import draw_ids
from benchmarks.optimizer_zoo import Make, timm_optimizers


class Size(NamedTuple):
    rows: int = 1_000_000
    width: int = 32
    batch: int = 4096
    steps: int = 500

    def ids(self) -> np.ndarray:
        """Those of all steps."""
        return draw_ids("zipf", self.rows, self.batch * self.steps)


AfterStep = Callable[[], None]
Program = Callable[[Size, AfterStep], list[Tensor]]
# Given the model: what the loop calls after each step, and the tensors that this updates.
Habit = Callable[[nn.Module], tuple[Callable[[], object], Iterable[Tensor]]]


def _no_habit(model: nn.Module) -> tuple[Callable[[], object], Iterable[Tensor]]:
    return (lambda: None), ()


def _loop(make: Make, habit: Habit, size: Size, after_step: AfterStep) -> list[Tensor]:
    model = nn.Sequential(nn.Embedding(size.rows, size.width), nn.Linear(size.width, 1))
    optimizer = make(model.parameters())
    follow, others = habit(model)
    getattr(optimizer, "train", lambda: None)()
    for ids in torch.from_numpy(size.ids()).split(size.batch):
        optimizer.zero_grad()
        (model(ids) - 1).square().mean().backward()
        optimizer.step()
        follow()
        after_step()
    getattr(optimizer, "eval", lambda: None)()
    return [*model.parameters(), *others]


def _averaged_model(model: nn.Module) -> tuple[Callable[[], object], Iterable[Tensor]]:
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99))
    return functools.partial(average.update_parameters, model), average.parameters()


def _torch_ema(model: nn.Module) -> tuple[Callable[[], object], Iterable[Tensor]]:
    from torch_ema import ExponentialMovingAverage

    average = ExponentialMovingAverage(model.parameters(), decay=0.99)
    return average.update, average.shadow_params


def _average_by_hand(model: nn.Module) -> tuple[Callable[[], object], Iterable[Tensor]]:
    average = copy.deepcopy(model)

    def update() -> None:
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.mul_(0.99).add_(new.data, alpha=0.01)

    return update, average.parameters()


def _clamp(model: nn.Module) -> tuple[Callable[[], object], Iterable[Tensor]]:
    return (lambda: model[0].weight.data.clamp_(-1, 1)), ()


def _schedule_free(params: Iterable[nn.Parameter]) -> optim.Optimizer:
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(params)


class _ByHand:
    """SGD with momentum, as a script without `torch.optim` has it."""

    def __init__(self, params: Iterable[nn.Parameter]) -> None:
        self.velocities = {param: torch.zeros_like(param) for param in params}

    def zero_grad(self) -> None:
        for param in self.velocities:
            param.grad = None

    def step(self) -> None:
        for param, velocity in self.velocities.items():
            velocity.mul_(0.9).add_(param.grad)
            param.data -= 0.01 * velocity


def _fastai(size: Size, after_step: AfterStep) -> list[Tensor]:
    import pandas
    from fastai.callback.core import Callback
    from fastai.collab import CollabDataLoaders, collab_learner

    class AfterEachStep(Callback):
        def after_step(self) -> None:
            after_step()

    # A table has a row for each category, whether it occurs or not.
    ids = size.ids()
    users = pandas.Categorical(ids, categories=np.arange(size.rows), ordered=True)
    frame = pandas.DataFrame({"user": users, "item": ids % 997, "rating": ids % 5 + 1.0})
    loaders = CollabDataLoaders.from_df(frame, valid_pct=0.01, seed=0, bs=size.batch)
    learner = collab_learner(loaders, n_factors=size.width, y_range=(0, 5.5))
    with learner.no_bar(), learner.no_logging():
        learner.fit_one_cycle(1, 5e-3, wd=0.1, cbs=AfterEachStep())
    return list(learner.model.parameters())


def _pykeen(name: str, size: Size, after_step: AfterStep) -> list[Tensor]:
    from pykeen import models
    from pykeen.training import SLCWATrainingLoop, TrainingCallback
    from pykeen.triples import CoreTriplesFactory

    class AfterEachStep(TrainingCallback):
        def post_batch(self, epoch: int, batch: object, **_: object) -> None:
            after_step()

    # A triple and its negative look up four entities.
    heads, tails = size.ids()[: size.batch * size.steps // 2].reshape(2, -1)
    mapped = torch.from_numpy(np.stack([heads, heads % 20, tails], 1))
    triples = CoreTriplesFactory.create(mapped, size.rows, 20)
    model = getattr(models, name)(triples_factory=triples, embedding_dim=size.width, random_seed=0)
    loop = SLCWATrainingLoop(
        model=model, triples_factory=triples, automatic_memory_optimization=False
    )
    loop.train(
        num_epochs=1,
        batch_size=size.batch // 4,
        triples_factory=triples,
        use_tqdm=False,
        callbacks=AfterEachStep(),
    )
    return list(model.parameters())


def _under(make: Make, habit: Habit = _no_habit) -> Program:
    return functools.partial(_loop, make, habit)


PROGRAMS: dict[str, Program] = {
    "RAdam": _under(optim.RAdam),
    "NAdam": _under(optim.NAdam),
    "Adadelta": _under(optim.Adadelta),
    "ASGD": _under(optim.ASGD),
    "timm's Lion": _under(lambda params: timm_optimizers().Lion(params)),
    "timm's AdaBelief": _under(lambda params: timm_optimizers().AdaBelief(params)),
    "AdamWScheduleFree": _under(_schedule_free),
    "momentum by hand": _under(_ByHand),
    "fastai's collab_learner": _fastai,
    "Adam and AveragedModel": _under(optim.Adam, _averaged_model),
    "Adam and torch_ema": _under(optim.Adam, _torch_ema),
    "Adam and an average by hand": _under(optim.Adam, _average_by_hand),
    "Adam and clamp_": _under(optim.Adam, _clamp),
    "PyKEEN's TransE": functools.partial(_pykeen, "TransE"),
    "PyKEEN's DistMult": functools.partial(_pykeen, "DistMult"),
}
