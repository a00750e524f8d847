"""What was released keeps working: stored files, and public signatures."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import dualadam.tf
import dualadam.torch
from dualadam import parity
from tests.cases import LR, TOLERANCE
from tests.conftest import ROOT
from tests.data.saved.record import CASE, HALFWAY, keras_model, train_keras, train_torch
from tests.oracles import relative_error, textbook_result


def from_torch_file(folder, steps, neutral=False):
    param = torch.nn.Parameter(torch.tensor(np.load(folder / "weights.npy")))
    optimizer = dualadam.torch.LazyAdam([param], rowwise=True, bias_correction="row")
    if neutral:
        parity.import_state(optimizer, {"table": param}, folder / "optimizer.safetensors")
    else:
        optimizer.load_state_dict(torch.load(folder / "optimizer.pt", weights_only=True))
    return train_torch(optimizer, param, steps)


def from_neutral_file(folder, steps):
    return from_torch_file(folder, steps, neutral=True)


def from_keras_file(folder, steps):
    return train_keras(keras.saving.load_model(folder / "model.keras"), steps)


def from_checkpoint(folder, steps):
    model = keras_model()
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(folder / "checkpoint")
    return train_keras(model, steps)


@pytest.mark.parametrize("release", ["0.1"])
@pytest.mark.parametrize(
    "resume", [from_torch_file, from_neutral_file, from_keras_file, from_checkpoint]
)
def test_old_files_resume(resume, release):
    folder = ROOT / "tests/data/saved" / release
    trace = parity.Trace.load(folder / "trace.safetensors")
    expected = textbook_result(trace, CASE.rule, LR, **CASE.options)
    assert relative_error(resume(folder, trace.steps[HALFWAY:]), expected, trace.table) <= TOLERANCE


def signatures():
    def describe(name, function):
        signature = inspect.signature(function)
        bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
        return f"{name}{inspect.Signature(bare)}"

    for module in (dualadam.torch, dualadam.tf, parity):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield describe(f"{module.__name__}.{name}", value)
    for owner, names in (
        (dualadam.torch.LazyAdam, "attach flush kernel_used"),
        (dualadam.tf.LazyAdam, "attach flush"),
        (parity.Trace, "generate record save load"),
        (parity.Report, "plot"),
    ):
        for name in names.split():
            package = owner.__module__.rpartition(".")[0]
            yield describe(f"{package}.{owner.__name__}.{name}", getattr(owner, name))


def test_public_signatures():
    """A line of this file may gain optional arguments, but never lose or reorder any."""
    assert list(signatures()) == (ROOT / "tests/data/signatures.txt").read_text().splitlines()
