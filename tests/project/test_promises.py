"""What was released keeps working: stored files, and public signatures."""

import json
import shutil
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import dualadam.tf.legacy
import dualadam.torch
from dualadam import parity
from tests.conftest import ROOT, run_python
from tests.data.saved import record_changed as changed
from tests.data.saved import record_keras_lazified as keras_lazified
from tests.data.saved import record_lazified as lazified
from tests.data.saved import record_named_classes as named
from tests.data.saved import record_objects as objects
from tests.data.saved import record_without_momentum as without_momentum
from tests.data.saved.record import CASE, HALFWAY, keras_model, train_keras, train_torch
from tests.project import signatures
from tests.support import own_rule
from tests.support.cases import LR, TOLERANCE
from tests.support.oracles import relative_error, textbook_result
from tests.tf.helpers import fit

LAST_RELEASE = "d9d6ffd"
RELEASES = {"0.1": objects.FIRST_CLASSES} | dict.fromkeys(("0.2", "0.3", "0.4"), objects.CLASSES)
SAVED = ROOT / "tests/data/saved"
since_0_2 = pytest.mark.parametrize("release", list(RELEASES)[1:])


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
    folder = SAVED / release
    trace = parity.Trace.load(folder / "trace.safetensors")
    expected = textbook_result(trace, CASE.rule, LR, **CASE.options)
    assert relative_error(resume(folder, trace.steps[HALFWAY:]), expected, trace.table) <= TOLERANCE


def saved_object(release, name):
    return SAVED / release / "objects" / name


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
    torch.testing.assert_close(objects.train(*pair, later), objects.train(dense, stock, later))


@since_0_2
def test_pickled_bags_and_a_lazified_optimizer_resume(release):
    fresh = objects.bags_model()
    expected = objects.train(fresh, torch.optim.AdamW(fresh.parameters()), range(12))
    pair = unpickled(release, "lazified_bags.pt")
    torch.testing.assert_close(objects.train(*pair, range(objects.HALFWAY, 12)), expected)


def assert_ends_as_the_stock_run(name, model, optimizer):
    fresh = lazified.new_model()
    lazified.train(fresh, lazified.stock_optimizer(name, fresh), range(12))
    lazified.train(model, optimizer, range(lazified.HALFWAY, 12))
    torch.testing.assert_close(model.state_dict(), fresh.state_dict())


@pytest.mark.filterwarnings("ignore:dualadam visits all")
@pytest.mark.parametrize("name", lazified.STOCK)
@since_0_2
def test_what_lazify_stored_resumes(release, name, any_size):
    folder = SAVED / release / "lazified"
    pair = torch.load(folder / "pairs.pt", weights_only=False)[name]
    assert_ends_as_the_stock_run(name, *pair)

    model = lazified.new_model()
    pair = model, dualadam.torch.lazify(lazified.stock_optimizer(name, model))
    for part, saved in zip(pair, torch.load(folder / "state_dicts.pt")[name], strict=True):
        part.load_state_dict(saved)
    assert_ends_as_the_stock_run(name, *pair)
    stock = lazified.stock_optimizer(name, model)
    assert pair[1].param_groups[0].keys() == stock.param_groups[0].keys()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@since_0_2
def test_a_distributed_checkpoint_of_lazify_resumes(release, any_size):
    model = lazified.new_model()
    pair = model, dualadam.torch.lazify(lazified.stock_optimizer("AdamW", model))
    state = dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))
    # That of 0.2 needs the changelog's upgrade step.
    planner = dcp.DefaultLoadPlanner(allow_partial_load=release == "0.2")
    dcp.load(state, checkpoint_id=SAVED / release / "lazified/distributed", planner=planner)
    set_state_dict(*pair, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_ends_as_the_stock_run("AdamW", *pair)


@pytest.mark.parametrize("kind", lazified.PARALLEL)
@since_0_2
def test_a_pickled_parallel_model_resumes(release, kind):
    folder = SAVED / release / "lazified"
    with lazified.one_rank():
        fresh = lazified.train(*lazified.parallel_pair(kind), range(12))
        pair = torch.load(folder / f"{kind.replace(' ', '_')}.pt", weights_only=False)
        resumed = lazified.train(*pair, range(lazified.HALFWAY, 12))
        torch.testing.assert_close(resumed(torch.arange(40)), fresh(torch.arange(40)))


@since_0_2
def test_an_h5_file_of_keras_2_resumes(release):
    model = tf_keras.models.load_model(saved_object(release, "legacy.h5"))
    initial, expected = model.get_weights()[0], np.load(saved_object(release, "legacy.npy"))
    assert relative_error(objects.legacy.fit(model, seed=1)[0], expected, initial) <= TOLERANCE


@classes()
def test_pickled_optimizers_resume(release, name):
    pair, fresh = unpickled(release, "pairs.pt")[name], objects.torch_model()
    expected = objects.train(fresh, getattr(dualadam.torch, name)(fresh.parameters()), range(12))
    torch.testing.assert_close(objects.train(*pair, range(objects.HALFWAY, 12)), expected)


@classes("scaled-catch-up")
def test_keras_files_of_every_class_resume(release, name):
    model = keras.saving.load_model(saved_object(release, f"{name}.keras"))
    initial, expected = model.get_weights()[0], np.load(saved_object(release, f"{name}.npy"))
    assert relative_error(fit(model, seed=1)[0], expected, initial) <= TOLERANCE


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", changed.CHANGES)
def test_a_model_that_was_frozen_or_quantized_after_training_loads(name, release):
    folder = SAVED / release / "changed"
    model = keras.saving.load_model(folder / f"{name}.keras")
    np.testing.assert_allclose(model(changed.IDS), np.load(folder / f"{name}.npy"), atol=1e-6)


# The changelog's upgrade step, for the three cases of 0.2 that need one.
UPGRADED = {
    "Adam": lambda: dualadam.tf.LazyAdam(0.05, amsgrad=True, catch_up=True),
    "RMSprop": lambda: dualadam.tf.LazyRMSprop(0.05, momentum=0.5, centered=True, catch_up=True),
    "Adagrad": lambda: dualadam.tf.LazyAdagrad(0.05, epsilon=1e-30, catch_up=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", keras_lazified.STOCK)
@since_0_2
def test_weights_and_checkpoints_of_lazify_in_keras_resume(release, name, any_keras_size):
    def upgraded(_, model):
        (optimizer := UPGRADED[name]()).attach(model)
        return optimizer

    path = SAVED / release / "keras_lazified" / name
    stock = keras_lazified.new_model(name, lambda optimizer, _: optimizer)
    halfway, expected = (keras_lazified.train(stock, seed)[0] for seed in range(2))
    for is_checkpoint in {False, name in keras_lazified.IN_CHECKPOINTS}:
        model = keras_lazified.new_model(
            name, *[upgraded] * (release == "0.2" and name in UPGRADED)
        )
        if is_checkpoint:
            tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(path).expect_partial()
        else:
            model.load_weights(f"{path}.weights.h5")
        assert relative_error(keras_lazified.train(model, 1)[0], expected, halfway) <= TOLERANCE


def test_a_pickled_optimizer_of_a_users_rule_resumes():
    pair = torch.load(SAVED / "0.3/named_classes/own_rule.pt", weights_only=False)
    weight = named.train_own_rule(*pair, own_rule.IDS[named.HALFWAY :])
    np.testing.assert_allclose(weight.detach(), own_rule.dense_result(), atol=1e-12)


@pytest.mark.parametrize("name", named.LAZIFIED)
def test_a_model_with_a_lazified_keras_optimizer_resumes(name, any_keras_size):
    package, stock_class, _ = named.LAZIFIED[name]
    stock = named.keras_model(package, stock_class(0.05))
    halfway, expected = (keras_lazified.train(stock, seed)[0] for seed in range(2))
    model = package.models.load_model(str(SAVED / "0.3/named_classes" / name))
    assert relative_error(keras_lazified.train(model, 1)[0], expected, halfway) <= TOLERANCE
    assert " lazy" in model.optimizer.report()


def resumed_without_momentum(file, case, steps):
    """The tables after `steps`, in a run that goes on from `file`."""
    weights = np.load(file.parent / "weights.npy")
    package = tf_keras if file.name in ("model.h5", "tf_keras") else keras
    if file.name == "pair.pt":
        return [train_torch(*torch.load(file, weights_only=False), steps)]
    if file.stem == "optimizer":
        param = torch.nn.Parameter(torch.tensor(weights))
        optimizer = case.torch([param], betas=(0.5, 0.5))  # the file's betas replace these
        if file.suffix == ".pt":
            optimizer.load_state_dict(torch.load(file))
        else:
            parity.import_state(optimizer, {"table": param}, file)
        return [train_torch(optimizer, param, steps)]
    if file.stem == "model":
        model = package.models.load_model(file)
    else:
        model = without_momentum.keras_model(case, package)
        status = tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(file)
        tables = without_momentum.train_keras(model, steps)
        status.assert_consumed()
        return tables
    return without_momentum.train_keras(model, steps)


@pytest.mark.parametrize("name", without_momentum.CASES)
@pytest.mark.parametrize(
    "file",
    [
        "optimizer.pt",
        "pair.pt",
        "optimizer.safetensors",
        "model.keras",
        "model.h5",
        "keras",
        "tf_keras",
    ],
)
def test_adam_without_momentum_resumes_from_state_with_a_first_moment(name, file):
    folder, case = SAVED / "0.3/without_momentum", without_momentum.CASES[name]
    trace = parity.Trace.load(folder / "trace.safetensors")
    expected = textbook_result(trace, case.rule, LR, **case.options)
    for table in resumed_without_momentum(folder / name / file, case, trace.steps[HALFWAY:]):
        assert relative_error(table, expected, trace.table) <= TOLERANCE


def broken_calls(released, current):
    for name, arguments in released.items():
        if name not in current:
            yield name
            continue
        for argument, (position, default) in arguments.items():
            new_position, new_default = current[name].get(argument, (None, None))
            is_now_optional = new_default and "inspect._empty" in default
            is_moved = position not in (None, new_position)
            if is_moved or (new_default != default and not is_now_optional):
                yield f"{name}({argument})"
        for argument in current[name].keys() - arguments.keys():
            if "inspect._empty" in current[name][argument][1]:
                yield f"{name}({argument})"


@pytest.mark.slow
def test_released_calls_work_or_have_an_upgrade_step(tmp_path):
    """The release's own code says what was promised, so no edit of today's can hide a break."""
    command = "git", "archive", "--output", tmp_path / "release.tar", LAST_RELEASE
    if subprocess.run(command, cwd=ROOT).returncode:
        pytest.skip("needs the repository's history")
    shutil.unpack_archive(tmp_path / "release.tar", tmp_path)
    printed = run_python(signatures.__file__, "", PYTHONPATH=tmp_path).stdout.splitlines()[-1]
    released = json.loads(printed)
    assert released["file"].startswith(str(tmp_path))
    assert list(broken_calls(released["signatures"], dict(signatures.signatures()))) == []
