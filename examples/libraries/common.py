"""The harness of the scripts for PyTorch."""

import argparse
import time

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from examples.libraries.experiment import BaseExperiment


class Experiment(BaseExperiment):
    def __init__(self, steps: int = 100, rows: int = 1_000_000) -> None:
        parser = argparse.ArgumentParser()
        parser.add_argument("--float64", action="store_true")
        super().__init__(parser, steps, rows)
        options = self.options
        torch.set_default_dtype(torch.float64 if options.float64 else torch.float32)
        torch.manual_seed(0)
        self._step_ends: dict[int, list[float]] = {}  # for each optimizer
        self._initial: dict[int, torch.Tensor] = {}  # by the parameter's id
        self._hooks = [register_optimizer_step_post_hook(self.note_step)]
        if options.with_initial:
            self._hooks.append(register_optimizer_step_pre_hook(self._note_initial_weights))

    def note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._step_ends.setdefault(id(optimizer), []).append(time.perf_counter())

    def _note_initial_weights(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        params = (x for group in optimizer.param_groups for x in group["params"])
        self._initial |= {id(x): x.detach().clone() for x in params if id(x) not in self._initial}

    def finish(self, model: torch.nn.Module, **metric: float) -> None:
        for hook in self._hooks:
            hook.remove()
        start = time.perf_counter()
        for param in model.parameters():
            param.detach().sum()  # any work that was put off counts towards the steps
        put_off = time.perf_counter() - start
        self.print_figures(max(self._step_ends.values(), key=len), put_off, metric)
        if self.file:
            final = list(model.parameters())
            torch.save((final, [self._initial.get(id(x), x) for x in final]), self.file)
