"""Saves Adam with beta1=0: python -m tests.data.saved.record_without_momentum FOLDER

Release 0.3 kept a first moment for it. As with `record`, never run this over a release's files.
"""

import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import torch

from dualadam import parity
from tests.data.saved.record import HALFWAY, train_torch
from tests.support.cases import ADAM
from tests.tf.helpers import slices

CASES = {
    "plain": ADAM.but(betas=(0.0, 0.9)),
    "rowwise": ADAM.but(betas=(0.0, 0.9), amsgrad=True, rowwise=True, bias_correction="row"),
}


def keras_model(case, package=keras):
    """It has two tables, which train alike, so that a slot in the wrong position shows."""
    ids = package.Input((), dtype="int32")
    model = package.Model(ids, [package.layers.Embedding(12, 3)(ids) for _ in range(2)])
    model.compile(case.keras("dualadam.tf" if package is keras else "dualadam.tf.legacy"), "mse")
    return model


def train_keras(model, steps):
    for ids, values, _ in steps:
        model.optimizer.apply_gradients((slices(ids, values), x) for x in model.trainable_variables)
    return model.get_weights()


def record_case(folder, case, trace):
    folder.mkdir()
    steps = trace.steps[:HALFWAY]
    param = torch.nn.Parameter(torch.tensor(trace.table))
    optimizer = case.torch([param])
    np.save(folder / "weights.npy", train_torch(optimizer, param, steps))
    param.grad = None
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save((optimizer, param), folder / "pair.pt")
    parity.export_state(optimizer, {"table": param}, folder / "optimizer.safetensors")

    for package, name in ((keras, "model.keras"), (tf_keras, "model.h5")):
        model = keras_model(case, package)
        model.set_weights([trace.table] * 2)
        train_keras(model, steps)
        model.save(folder / name)
        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        checkpoint.write(folder / package.__name__)


def record(folder):
    folder.mkdir()
    trace = parity.Trace.generate(rows=12, width=3, steps=2 * HALFWAY, ids=5, vary_lr=False)
    trace.save(folder / "trace.safetensors")
    for name, case in CASES.items():
        record_case(folder / name, case, trace)


if __name__ == "__main__":
    record(pathlib.Path(sys.argv[1]))
