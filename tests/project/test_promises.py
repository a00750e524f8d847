"""What was released keeps working: stored files, and public signatures."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

import dualadam.tf.legacy
import dualadam.torch
from dualadam import parity
from tests.conftest import ROOT
from tests.data.saved import record_objects as objects
from tests.data.saved.record import CASE, HALFWAY, keras_model, train_keras, train_torch
from tests.support.cases import LR, TOLERANCE
from tests.support.oracles import relative_error, textbook_result
from tests.tf.helpers import fit

RELEASES = {"0.1": objects.FIRST_CLASSES, "0.2": objects.CLASSES}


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


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    "resume", [from_torch_file, from_neutral_file, from_keras_file, from_checkpoint]
)
def test_old_files_resume(resume, release):
    folder = ROOT / "tests/data/saved" / release
    trace = parity.Trace.load(folder / "trace.safetensors")
    expected = textbook_result(trace, CASE.rule, LR, **CASE.options)
    assert relative_error(resume(folder, trace.steps[HALFWAY:]), expected, trace.table) <= TOLERANCE


def saved_object(release, name):
    return ROOT / "tests/data/saved" / release / "objects" / name


def unpickled(release, name):
    return torch.load(saved_object(release, name), weights_only=False)


def classes(*more):
    pairs = [(release, x) for release, names in RELEASES.items() for x in (*names, *more)]
    return pytest.mark.parametrize(("release", "name"), pairs)


@pytest.mark.parametrize("release", RELEASES)
def test_a_pickled_attached_model_and_its_optimizer_resume(release):
    dense = objects.torch_model(sparse=False)
    stock = torch.optim.AdamW(dense.parameters())
    halfway = objects.train(dense, stock, range(objects.HALFWAY)).clone()
    alone = unpickled(release, "attached_model.pt")
    alone.load_state_dict(alone.state_dict())
    torch.testing.assert_close(alone(torch.arange(20)), halfway)
    pair, later = unpickled(release, "attached_pair.pt"), range(6, 12)
    pair[1].attach(pair[0])
    torch.testing.assert_close(objects.train(*pair, later), objects.train(dense, stock, later))


def test_pickled_bags_and_a_lazified_optimizer_resume():
    fresh = objects.bags_model()
    expected = objects.train(fresh, torch.optim.AdamW(fresh.parameters()), range(12))
    pair = unpickled("0.2", "lazified_bags.pt")
    torch.testing.assert_close(objects.train(*pair, range(objects.HALFWAY, 12)), expected)


def test_an_h5_file_of_keras_2_resumes():
    model = tf_keras.models.load_model(saved_object("0.2", "legacy.h5"))
    initial, expected = model.get_weights()[0], np.load(saved_object("0.2", "legacy.npy"))
    assert relative_error(objects.legacy.fit(model, seed=1)[0], expected, initial) <= TOLERANCE


@classes()
def test_pickled_optimizers_resume(release, name):
    pair, fresh = unpickled(release, "pairs.pt")[name], objects.torch_model()
    expected = objects.train(fresh, getattr(dualadam.torch, name)(fresh.parameters()), range(12))
    torch.testing.assert_close(objects.train(*pair, range(objects.HALFWAY, 12)), expected)


@classes("scaled-catch-up")
def test_keras_files_of_every_class_resume(release, name):
    model = objects.attach_if_needed(
        keras.saving.load_model(saved_object(release, f"{name}.keras"))
    )
    initial, expected = model.get_weights()[0], np.load(saved_object(release, f"{name}.npy"))
    assert relative_error(fit(model, seed=1)[0], expected, initial) <= TOLERANCE


def signatures():
    def describe(name, function):
        signature = inspect.signature(function)
        bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
        return f"{name}{inspect.Signature(bare)}"

    for module in (dualadam.torch, dualadam.tf, dualadam.tf.legacy, parity):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield describe(f"{module.__name__}.{name}", value)
    for owner, names in (
        (dualadam.torch.LazyAdam, "attach flush kernel_used detach report resize"),
        (dualadam.torch.EmbeddingBags, "forward from_layers to_layers"),
        (dualadam.tf.LazyAdam, "attach flush detach report"),
        (dualadam.tf.legacy.LazyAdam, "report"),
        (parity.Trace, "generate record save load"),
        (parity.Report, "plot"),
    ):
        for name in names.split():
            package = owner.__module__.rpartition(".")[0]
            yield describe(f"{package}.{owner.__name__}.{name}", getattr(owner, name))


def test_public_signatures():
    """A line of this file may gain optional arguments, but never lose or reorder any."""
    assert list(signatures()) == (ROOT / "tests/data/signatures.txt").read_text().splitlines()
