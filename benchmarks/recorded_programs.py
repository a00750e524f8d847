"""Training programs that know nothing of dualadam, and whose steps it can only record.

Each takes a `Job` and a function to call after every step. It returns the tensors that it has
trained, having done whatever such a program does at its end.
"""

import contextlib
import copy
import functools
import io
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.optim import swa_utils

from benchmarks.harness import draw_ids
from benchmarks.optimizer_zoo import Make, timm_optimizers

_MAX_NORM = 0.01  # low enough to clip nearly every step


class Job(NamedTuple):
    """The sizes of a training run, and whether it is *eventful*.

    An eventful run clips, accumulates two gradients a step, and loads a checkpoint halfway.
    In a process group, the ranks of DDP share each of its batches.
    """

    rows: int = 1_000_000
    width: int = 32
    batch: int = 4096
    steps: int = 500
    is_eventful: bool = False

    def ids(self) -> np.ndarray:
        """Those of all steps."""
        return draw_ids("zipf", self.rows, self.batch * self.steps)


class _Saved(Protocol):
    def state_dict(self) -> Mapping[str, object]: ...

    def load_state_dict(self, state_dict: Mapping[str, object]) -> object: ...


class Habit(NamedTuple):
    """What a loop does to its model after each step."""

    follow: Callable[[], object]
    average: _Saved | None = None
    tensors: Callable[[], Iterable[Tensor]] = tuple  # those of the average


AfterStep = Callable[[], None]
Program = Callable[[Job, AfterStep], list[Tensor]]
HabitOf = Callable[[nn.Module], Habit]


def _shared_by_ranks(model: nn.Module) -> nn.Module:
    return DistributedDataParallel(model) if dist.is_initialized() else model


def _own_share(batch: Tensor) -> Tensor:
    return batch.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else batch


class _Trainer:
    def __init__(self, make: Make, habit_of: HabitOf, job: Job) -> None:
        self.model = nn.Sequential(nn.Embedding(job.rows, job.width), nn.Linear(job.width, 1))
        self.optimizer = make(self.model.parameters())
        self.habit = habit_of(self.model)
        self.forward = _shared_by_ranks(self.model)
        self.parts = [x for x in (self.model, self.optimizer, self.habit.average) if x is not None]
        self.switch_to("train")

    def switch_to(self, mode: str) -> None:
        """A schedule-free optimizer has to be told."""
        getattr(self.optimizer, mode, lambda: None)()

    def _loss(self, ids: Tensor) -> Tensor:
        return (self.forward(ids) - 1).square().mean()

    def step(self, ids: Tensor, is_eventful: bool) -> None:
        self.optimizer.zero_grad()
        if is_eventful:
            first, second = _own_share(ids).chunk(2)
            with getattr(self.forward, "no_sync", contextlib.nullcontext)():
                self._loss(first).backward()
            self._loss(second).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_NORM)
        else:
            self._loss(ids).backward()
        self.optimizer.step()
        self.habit.follow()

    def save(self) -> bytes:
        self.switch_to("eval")
        file = io.BytesIO()
        torch.save([part.state_dict() for part in self.parts], file)
        return file.getvalue()

    def load(self, checkpoint: bytes) -> None:
        for part, state in zip(self.parts, torch.load(io.BytesIO(checkpoint)), strict=True):
            part.load_state_dict(state)
        self.switch_to("train")

    def trained_tensors(self) -> list[Tensor]:
        self.switch_to("eval")
        return [*self.model.parameters(), *self.habit.tensors()]


def _loop(make: Make, habit_of: HabitOf, job: Job, after_step: AfterStep) -> list[Tensor]:
    trainer = _Trainer(make, habit_of, job)
    for number, ids in enumerate(torch.from_numpy(job.ids()).split(job.batch)):
        if job.is_eventful and number == job.steps // 2:
            checkpoint = trainer.save()
            trainer = _Trainer(make, habit_of, job)
            trainer.load(checkpoint)
        trainer.step(ids, job.is_eventful)
        after_step()
    return trainer.trained_tensors()


def _no_habit(model: nn.Module) -> Habit:
    return Habit(lambda: None)


def _averaged_model(model: nn.Module) -> Habit:
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99))
    return Habit(functools.partial(average.update_parameters, model), average, average.parameters)


def _torch_ema(model: nn.Module) -> Habit:
    from torch_ema import ExponentialMovingAverage

    average = ExponentialMovingAverage(model.parameters(), decay=0.99)
    return Habit(average.update, average, lambda: average.shadow_params)


def _average_by_hand(model: nn.Module) -> Habit:
    average = copy.deepcopy(model)

    def update() -> None:
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.mul_(0.99).add_(new.data, alpha=0.01)

    return Habit(update, average, average.parameters)


def _clamp(model: nn.Module) -> Habit:
    return Habit(lambda: model[0].weight.data.clamp_(-1, 1))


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

    def state_dict(self) -> dict[int, Tensor]:
        return dict(enumerate(self.velocities.values()))

    def load_state_dict(self, saved: dict[int, Tensor]) -> None:
        self.velocities = dict(zip(self.velocities, saved.values(), strict=True))


def _fastai(job: Job, after_step: AfterStep) -> list[Tensor]:
    import pandas
    from fastai.callback.core import Callback
    from fastai.callback.training import GradientAccumulation, GradientClip
    from fastai.collab import CollabDataLoaders, collab_learner
    from fastai.learner import load_model, save_model

    class AfterEachStep(Callback):
        def after_step(self) -> None:
            after_step()

    class SharingAndReloading(Callback):
        def before_fit(self) -> None:
            self.learn.model = _shared_by_ranks(self.learn.model)

        def before_batch(self) -> None:
            self.learn.xb = tuple(map(_own_share, self.xb))
            self.learn.yb = tuple(map(_own_share, self.yb))
            if self.training and self.iter == job.steps:  # A step takes two batches.
                file = io.BytesIO()
                save_model(file, self.learn.model, self.opt)
                load_model(io.BytesIO(file.getvalue()), self.learn.model, self.opt)

    callbacks = [AfterEachStep()]
    batch = job.batch
    if job.is_eventful:
        own_batch = len(_own_share(torch.arange(job.batch)))
        callbacks += SharingAndReloading(), GradientAccumulation(own_batch), GradientClip(_MAX_NORM)
        batch //= 2
    # A table has a row for each category, whether it occurs or not.
    ids = job.ids()
    users = pandas.Categorical(ids, categories=np.arange(job.rows), ordered=True)
    frame = pandas.DataFrame({"user": users, "item": ids % 997, "rating": ids % 5 + 1.0})
    loaders = CollabDataLoaders.from_df(frame, valid_pct=0.01, seed=0, bs=batch)
    learner = collab_learner(loaders, n_factors=job.width, y_range=(0, 5.5))
    with learner.no_bar(), learner.no_logging():
        learner.fit_one_cycle(1, 5e-3, wd=0.1, cbs=callbacks)
    return list(learner.model.parameters())


def _pykeen(name: str, job: Job, after_step: AfterStep) -> list[Tensor]:
    from pykeen import models
    from pykeen.training import SLCWATrainingLoop, TrainingCallback
    from pykeen.triples import CoreTriplesFactory

    class AtEachStep(TrainingCallback):
        def post_batch(self, epoch: int, batch: object, **_: object) -> None:
            # The step is still to come. PyKEEN 1.11's option for clipping raises in any program.
            if job.is_eventful:
                nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_NORM)
            after_step()

    # A triple and its negative look up four entities.
    batch = job.batch // 4
    epochs = 2 if job.is_eventful else 1
    heads, tails = job.ids()[: 2 * batch * job.steps // epochs].reshape(2, -1)
    mapped = torch.from_numpy(np.stack([heads, heads % 20, tails], 1))
    triples = CoreTriplesFactory.create(mapped, job.rows, 20)

    def train(**options: object) -> list[Tensor]:
        kind = getattr(models, name)
        model = kind(triples_factory=triples, embedding_dim=job.width, random_seed=0)
        loop = SLCWATrainingLoop(
            model=model, triples_factory=triples, automatic_memory_optimization=False
        )
        loop.train(triples, batch_size=batch, use_tqdm=False, callbacks=AtEachStep(), **options)
        return list(model.parameters())

    if not job.is_eventful:
        return train()
    with tempfile.TemporaryDirectory() as folder:
        events = {
            "sub_batch_size": batch // 2,
            "checkpoint_directory": folder,
            "checkpoint_name": "halfway.pt",
            "checkpoint_frequency": 0,
        }
        train(num_epochs=1, **events)
        return train(num_epochs=2, **events)


def _under(make: Make, habit_of: HabitOf = _no_habit) -> Program:
    return functools.partial(_loop, make, habit_of)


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


def has_ddp(name: str) -> bool:
    """PyKEEN's own training loop has none."""
    return not name.startswith("PyKEEN")


def chosen_programs() -> list[str]:
    """The variable ONLY may hold a pattern for their names."""
    return [name for name in PROGRAMS if re.search(os.environ.get("ONLY", ""), name)]
