"""The one table of cases that drives the tests of every rule, in both frameworks."""

import importlib
from typing import NamedTuple

import pytest

TOLERANCE = 2e-5  # in float32, relative to the distance moved
LR = 2.0**-7  # exact in Keras's float32 learning rate


class Case(NamedTuple):
    class_name: str
    rule: str
    options: dict  # in torch's spelling, with all that the frameworks default differently

    def torch(self, params, **more):
        import dualadam.torch

        return getattr(dualadam.torch, self.class_name)(params, **{"lr": LR} | self.options | more)

    def keras(self, package="dualadam.tf", **more):
        spelling = {"eps": "epsilon", "eps_mode": "epsilon_mode", "alpha": "rho"}
        spelling |= {x: f"{x}_regularization_strength" for x in ("l1", "l2", "l2_shrinkage")}
        options = {spelling.get(name, name): value for name, value in self.options.items()}
        if "betas" in options:
            options["beta_1"], options["beta_2"] = options.pop("betas")
        make = getattr(importlib.import_module(package), self.class_name)
        return make(**{"learning_rate": LR} | options | more)

    def spec_options(self):
        options = dict(self.options)
        if "betas" in options:
            options["beta1"], options["beta2"] = options.pop("betas")
        return {"rule": self.rule, "lr": LR, **options}

    def but(self, **options):
        return self._replace(options=self.options | options)


L2 = {"weight_decay": 0.1, "decoupled_weight_decay": False}
DECOUPLED = {"weight_decay": 0.1, "decoupled_weight_decay": True}
ADAM = Case("LazyAdam", "adam", {"eps": 1e-8})
ADAMAX = Case("LazyAdamax", "adamax", {"eps": 1e-8, "betas": (0.8, 0.95)})
MOMENTUM = Case("LazyMomentum", "momentum", {"momentum": 0.8})
QHM = Case("LazyQHM", "qhm", {"momentum": 0.95, "nu": 0.6})
ADAGRAD = Case("LazyAdagrad", "adagrad", {"eps": 1e-7, "initial_accumulator_value": 0.0})
SGD = Case("LazySGD", "sgd", {})
RMSPROP = Case("LazyRMSprop", "rmsprop", {"alpha": 0.9, "eps": 1e-3, "eps_mode": "torch"})

CASES = {
    "adam": ADAM,
    "adam-torch-eps-l2": ADAM.but(eps_mode="torch", betas=(0.5, 0.9), **L2),
    "adamw": Case("LazyAdamW", "adam", {"eps": 1e-7, "eps_mode": "torch", **DECOUPLED}),
    "amsgrad": ADAM.but(amsgrad=True, betas=(0.9, 0.8)),
    "adamax": ADAMAX,
    "adamax-torch-eps-decoupled": ADAMAX.but(eps_mode="torch", **DECOUPLED),
    "momentum": MOMENTUM,
    "nesterov-l2": MOMENTUM.but(nesterov=True, **L2),
    "qhm-decoupled": QHM.but(**DECOUPLED),
    "adagrad": ADAGRAD,
    "adagrad-warm-l2": ADAGRAD.but(initial_accumulator_value=0.1, **L2),
    "adam-rowwise-l2": ADAM.but(rowwise=True, **L2),
    "adagrad-rowwise": ADAGRAD.but(rowwise=True),
    "adam-row-steps": ADAM.but(bias_correction="row", eps_mode="torch"),
    "adamax-row-steps": ADAMAX.but(bias_correction="row"),
    "amsgrad-all-per-row": ADAM.but(amsgrad=True, rowwise=True, bias_correction="row"),
    "sgd-l2": SGD.but(**L2),
    "rmsprop-rowwise": RMSPROP.but(rowwise=True),
    "rmsprop-centered-momentum": RMSPROP.but(centered=True, momentum=0.8, eps_mode="tensorflow"),
    "ftrl": Case("LazyFtrl", "ftrl", {"l1": 0.3, "l2": 2.0, "l2_shrinkage": 0.5, "beta": 0.2}),
    "lion-decoupled": Case("LazyLion", "lion", {"betas": (0.8, 0.95), **DECOUPLED}),
}


def cases(*names):
    """Parametrize a test over the named cases, or over all."""
    return pytest.mark.parametrize(
        "case", [CASES[x] for x in names or CASES], ids=[*(names or CASES)]
    )
