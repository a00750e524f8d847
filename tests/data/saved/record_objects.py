"""Saves whole objects, which name our modules: python -m tests.data.saved.record_objects FOLDER

As with `record`, never run this over the files of a release.
"""

import pathlib
import sys

import keras
import numpy as np
import torch

import dualadam.tf.legacy
import dualadam.torch
from tests.tf import test_legacy as legacy
from tests.tf.helpers import fit, model

FIRST_CLASSES = "LazyAdam", "LazyAdamW", "LazyAdamax", "LazyMomentum", "LazyQHM", "LazyAdagrad"
CLASSES = *FIRST_CLASSES, "LazySGD", "LazyRMSprop", "LazyFtrl", "LazyLion"
HALFWAY = 6


def torch_model(sparse=True):
    weights = torch.arange(60.0, dtype=torch.float64).view(20, 3) / 60
    return torch.nn.Sequential(torch.nn.Embedding.from_pretrained(weights, False, sparse=sparse))


def train(model, optimizer, steps):
    for step in steps:
        model(torch.tensor([[step, 3 * step % 7]])).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()["0.weight"]


def bags_model():
    bags = dualadam.torch.EmbeddingBags([20, 7], 3, "mean", dtype=torch.float64)
    bags.load_state_dict({"weight": torch.arange(81.0).view(27, 3) / 81})
    return torch.nn.Sequential(bags)


def keras_optimizers():
    optimizers = {name: getattr(dualadam.tf, name)() for name in CLASSES}
    scaled = dualadam.tf.LossScaleOptimizer(dualadam.tf.LazyAdamW(catch_up=True))
    return optimizers | {"scaled-catch-up": scaled}


def attach_if_needed(made):
    inner = getattr(made.optimizer, "inner_optimizer", made.optimizer)
    if getattr(inner, "catch_up", False):
        inner.attach(made)
    return made


def record(folder):
    folder.mkdir()
    attached = torch_model()
    optimizer = dualadam.torch.LazyAdamW(attached.parameters(), eps_mode="torch", catch_up=True)
    train(attached, optimizer, range(HALFWAY))
    torch.save(attached, folder / "attached_model.pt")
    torch.save((attached, optimizer), folder / "attached_pair.pt")

    pairs = {}
    for name in CLASSES:
        plain = torch_model()
        pairs[name] = plain, getattr(dualadam.torch, name)(plain.parameters())
        train(*pairs[name], range(HALFWAY))
    torch.save(pairs, folder / "pairs.pt")

    bags = bags_model()
    lazified = dualadam.torch.lazify(torch.optim.AdamW(bags.parameters()))
    train(bags, lazified, range(HALFWAY))
    torch.save((bags, lazified), folder / "lazified_bags.pt")

    keras_2 = legacy.model(dualadam.tf.legacy.LazyAdamW(amsgrad=True))
    legacy.fit(keras_2)
    keras_2.save(folder / "legacy.h5")
    np.save(folder / "legacy.npy", legacy.fit(keras_2, seed=1)[0])

    for name, optimizer in keras_optimizers().items():
        made = attach_if_needed(model(optimizer))
        fit(made)
        keras.saving.save_model(made, folder / f"{name}.keras")
        np.save(folder / f"{name}.npy", fit(made, seed=1)[0])  # where a resumed run must end


if __name__ == "__main__":
    record(pathlib.Path(sys.argv[1]))
