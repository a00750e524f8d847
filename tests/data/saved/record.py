"""Saves one short run in every stored format: python -m tests.data.saved.record FOLDER

Each folder stands for a release that users saved files with. Add a folder when a format changes,
and never record over an old one.
"""

import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf
import torch

from dualadam import parity
from tests.support.cases import CASES
from tests.support.tensors import sparse
from tests.tf.helpers import slices

CASE = CASES["amsgrad-all-per-row"]
HALFWAY = 4


def keras_model():
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(12, 3)])
    model.compile(CASE.keras(), "mse")
    return model


def train_torch(optimizer, param, steps):
    for ids, values, _ in steps:
        param.grad = sparse(param, ids, values)
        optimizer.step()
    return param.detach().numpy()


def train_keras(model, steps):
    for ids, values, _ in steps:
        model.optimizer.apply([slices(ids, values)], model.trainable_variables)
    return model.get_weights()[0]


def record(folder):
    folder.mkdir()
    trace = parity.Trace.generate(rows=12, width=3, steps=2 * HALFWAY, ids=5, vary_lr=False)
    trace.save(folder / "trace.safetensors")

    param = torch.nn.Parameter(torch.tensor(trace.table))
    optimizer = CASE.torch([param])
    np.save(folder / "weights.npy", train_torch(optimizer, param, trace.steps[:HALFWAY]))
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    parity.export_state(optimizer, {"table": param}, folder / "optimizer.safetensors")

    model = keras_model()
    model.set_weights([trace.table])
    train_keras(model, trace.steps[:HALFWAY])
    model.save(folder / "model.keras")
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(folder / "checkpoint")


if __name__ == "__main__":
    record(pathlib.Path(sys.argv[1]))
