"""Saves classes that are made at run time: python -m tests.data.saved.record_named_classes FOLDER

They are those of `optimizer_for` and of Keras's `lazify`. As with `record`, never run this over the
files of a release.
"""

import pathlib
import sys

import keras
import numpy as np
import tf_keras
import torch

import dualadam.tf.legacy
import dualadam.torch
from tests.data.saved.record_keras_lazified import train
from tests.support.own_rule import BETA, DECAY, IDS, INITIAL, LR, RowAdam

HALFWAY = 3
# For each file: its version of Keras, the stock optimizer, and `lazify`.
LAZIFIED = {
    "keras_3.keras": (keras, keras.optimizers.AdamW, dualadam.tf.lazify),
    "keras_2.keras": (tf_keras, tf_keras.optimizers.AdamW, dualadam.tf.legacy.lazify),
    "keras_2_legacy.h5": (tf_keras, tf_keras.optimizers.legacy.Adam, dualadam.tf.legacy.lazify),
}


def train_own_rule(model, optimizer, steps):
    for ids in steps:
        model(torch.tensor(ids)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight


def keras_model(package, optimizer):
    layers = package.layers.Embedding(40, 3), package.layers.Dense(1)
    model = package.Sequential([package.Input((), dtype="int32"), *layers])
    model.set_weights([np.cos(np.arange(x.size)).reshape(x.shape) for x in model.get_weights()])
    model.compile(optimizer, "mse")
    return model


def record(folder):
    folder.mkdir()
    model = torch.nn.Embedding.from_pretrained(torch.tensor(INITIAL), freeze=False, sparse=True)
    optimizer = dualadam.torch.optimizer_for(RowAdam)(
        model.parameters(), LR, beta1=BETA, weight_decay=DECAY, catch_up=True
    )
    train_own_rule(model, optimizer, IDS[:HALFWAY])
    torch.save((model, optimizer), folder / "own_rule.pt")

    for name, (package, stock, lazify) in LAZIFIED.items():
        model = keras_model(package, lazify(stock(0.05)))
        train(model, seed=0)
        assert " lazy" in model.optimizer.report()
        model.save(str(folder / name))


if __name__ == "__main__":
    record(pathlib.Path(sys.argv[1]))
