"""Every change to TensorFlow and Keras is declared, checked before it is made, and undone."""

import json
import warnings

import keras
import numpy as np
import pytest

import dualadam
import dualadam.tf.legacy
from dualadam import notices, patching
from dualadam.patches import for_keras
from tests.conftest import run_python
from tests.tf import framework_scan
from tests.tf.helpers import Squares, assert_same, data, fit, stored, traced_step
from tests.tf.test_lazify import (
    ADAM,
    KERAS_2,
    KERAS_3,
    LEGACY,
    SCRIPT,
    everywhere,
    step_of_the_table,
    versions,
)

DECLARED = [
    patch
    for value in vars(for_keras).values()
    for patch in (value if isinstance(value, tuple) else [value])
    if isinstance(patch, patching.Patch)
]


@pytest.fixture(autouse=True)
def _untouched(monkeypatch):
    """Each test starts and ends with stock frameworks, and hears each failure anew."""
    monkeypatch.delenv("DUALADAM", raising=False)
    monkeypatch.setattr(notices, "_reported", set())
    dualadam.uninstall()
    yield
    dualadam.uninstall()


def adam(version):
    return version.optimizers.Adam(0.05, **ADAM)


def train(made, seeds):
    for seed in seeds:
        made.train_on_batch(*data(3, seed))


def is_behind(ours, stock):
    return np.abs(stored(ours.weights[0]) - stock.weights[0].numpy()).max() > 1e-2


def classes(made):
    state = made.optimizer.variables
    variables = [*made.weights, *(state() if callable(state) else state)]
    return {(type(x), type(getattr(x, "_value", x))) for x in variables}


def call_each_method(optimizer, made):
    optimizer.attach(made)
    optimizer.flush()
    optimizer.detach()
    return optimizer.report()


def replaced():
    return [x for x in patching.applied() if not isinstance(x, patching.Addition)]


# The list.


@pytest.mark.parametrize("patch", DECLARED, ids=lambda patch: patch.target)
def test_each_patch_fits(patch):
    patch.probe()
    assert patch.reason.endswith(".")
    assert ". " not in patch.reason


def test_all_that_lazy_steps_need_is_probed_beforehand():
    probed = {*for_keras.needed_by("keras"), *for_keras.needed_by("tf_keras")}
    assert set(DECLARED) - probed == {*for_keras.NEW_OPTIMIZER, *for_keras.OPTIMIZER_METHODS}


def test_a_function_is_found_where_an_earlier_release_has_it():
    patch = patching.Replacement("keras.gone:relu", "", earlier_target="keras:ops.relu")
    patch.apply(lambda stock: [stock])
    (stock,) = keras.ops.relu
    dualadam.uninstall()
    assert keras.ops.relu is stock


@pytest.mark.slow
def test_importing_changes_nothing_and_uninstall_restores_all():
    stages = json.loads(run_python("-m", framework_scan.__name__).stdout.splitlines()[-1])
    assert stages["imported"] == []
    assert all("  lazy" in report for report in stages["reports"])
    assert stages["applied"] == len(DECLARED)
    # The scan finds just as many changes as are declared. It cannot see into TensorFlow's C++.
    visible = [x for x in DECLARED if x is not for_keras.DISPATCHABLE_TYPE]
    assert len(stages["trained"]) == sum(len(getattr(x, "names", [x])) for x in visible)
    assert stages["uninstalled"] == []


@everywhere
@pytest.mark.usefixtures("any_keras_size")
def test_a_step_that_was_traced_before_any_patch_keeps_no_table_dense(version):
    made = version.model(adam(version))
    train(made, range(2))
    version.lazify(made.optimizer)
    train(made, range(2))
    assert step_of_the_table(made) == "lazy"


# uninstall()


@everywhere
@pytest.mark.usefixtures("any_keras_size")
def test_training_goes_on_after_uninstall_and_can_be_lazy_again(version):
    options = ADAM if version is LEGACY else ADAM | {"weight_decay": 0.2}
    ours, stock = version.pair("Adam", options)
    for made in (ours, stock):
        train(made, range(8))
    assert is_behind(ours, stock)

    dualadam.uninstall()
    assert not is_behind(ours, stock)
    assert classes(ours) == classes(stock)
    assert "uninstall" in call_each_method(ours.optimizer, ours)
    assert patching.applied() == []

    version.lazify(adam(version))  # this brings the patches back, but for another optimizer
    for made in (ours, stock):
        train(made, range(8, 12))
    assert not is_behind(ours, stock)
    assert classes(ours) == classes(stock)

    version.lazify(ours.optimizer)
    for made in (ours, stock):
        train(made, range(12, 20))
    assert is_behind(ours, stock)
    version.assert_close(ours.get_weights(), stock.get_weights())


@pytest.mark.slow
@versions("keras 3", "keras 2")
@pytest.mark.usefixtures("any_keras_size")
def test_uninstall_in_the_middle_of_fit(version):
    def stop(batch, logs):
        if batch == 3:
            dualadam.uninstall()

    ours, stock = version.pair()
    callback = version.keras.callbacks.LambdaCallback(on_batch_end=stop)
    actual = fit(ours, epochs=2, validation_data=data(seed=1), callbacks=[callback])
    version.assert_close(actual, fit(stock, epochs=2))
    assert classes(ours) == classes(stock)


@pytest.mark.slow
@versions("keras 3", "keras 2")
@pytest.mark.usefixtures("any_keras_size")
def test_a_step_that_the_user_has_traced_stays_right(version):
    def run(convert):
        made = version.model("sgd")
        optimizer = convert(adam(version), made)
        step = traced_step(made, optimizer)
        for seed in range(12):
            if seed == 5:
                dualadam.uninstall()
            is_traced = seed < 8 or seed % 2
            (step if is_traced else step.python_function)(*data(3, seed))
        return made.get_weights()

    version.assert_close(run(version.lazify), run(lambda optimizer, _: optimizer))


@versions("keras 3", "keras 2")
@pytest.mark.usefixtures("any_keras_size")
def test_install_after_uninstall(version):
    stock = version.model(adam(version))
    train(stock, range(16))
    dualadam.install()
    ours = version.model(adam(version))
    train(ours, range(4))
    dualadam.uninstall()
    assert not hasattr(ours.optimizer, "report")
    train(ours, range(4, 8))
    dualadam.install()
    train(ours, range(8, 16))
    assert step_of_the_table(ours) == "lazy"
    assert is_behind(ours, stock)
    version.assert_close(ours.get_weights(), stock.get_weights())


@versions("keras 3", "keras 2", "legacy")
def test_what_came_from_lazify_keeps_its_methods(version):
    dualadam.install()
    wrapper = version.keras.mixed_precision.LossScaleOptimizer(adam(version))
    optimizers = version.lazify(adam(version)), version.lazify(wrapper)
    dualadam.uninstall()
    for optimizer in optimizers:
        assert "uninstall" in call_each_method(optimizer, version.model("sgd"))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("catch_up", [False, True], ids=["plain", "catch-up"])
@pytest.mark.parametrize(
    ("version", "kind"),
    [(KERAS_3, dualadam.tf.LazyAdam), (KERAS_2, dualadam.tf.legacy.LazyAdam)],
    ids=["keras 3", "keras 2"],
)
@pytest.mark.usefixtures("any_keras_size")
def test_our_own_optimizers_take_their_tables_up_again(version, kind, catch_up, mode):
    undisturbed, ours = (version.model(kind(0.05, catch_up=catch_up, **ADAM), mode) for _ in "ab")
    for made in (undisturbed, ours) if catch_up else ():
        made.optimizer.attach(made)
    for seed in range(2):
        fit(undisturbed, seed)
    expected_classes = classes(undisturbed)
    fit(ours, seed=0)
    dualadam.uninstall()
    assert patching.applied() == []
    fit(ours, seed=1)
    assert step_of_the_table(ours) == "lazy"
    assert classes(ours) == expected_classes
    version.assert_close(ours.get_weights(), undisturbed.get_weights())


# DUALADAM


@everywhere
@pytest.mark.usefixtures("any_keras_size")
def test_off(version, monkeypatch):
    monkeypatch.setenv("DUALADAM", "off")
    ours, stock = version.pair(mode="eager")
    assert "DUALADAM is off" in call_each_method(ours.optimizer, ours)
    assert replaced() == []

    own = dualadam.tf.LazyAdam if version is KERAS_3 else dualadam.tf.legacy.LazyAdam
    unaffected = version.model(own(catch_up=True), "eager")
    for made in (unaffected, ours, stock):
        train(made, range(3))
    assert step_of_the_table(unaffected) == "lazy"
    assert_same(ours.get_weights(), stock.get_weights())
    assert classes(ours) == classes(stock)


def test_attach_builds_the_optimizer_even_when_off(monkeypatch):
    monkeypatch.setenv("DUALADAM", "off")
    assert dualadam.tf.lazify(adam(KERAS_3), KERAS_3.model("sgd")).built


@everywhere
def test_install_when_off_only_adds_the_methods(version, monkeypatch):
    monkeypatch.setenv("DUALADAM", "off")
    dualadam.install()
    made = version.model(adam(version))
    assert "DUALADAM is off" in call_each_method(made.optimizer, made)
    assert replaced() == []


@versions("keras 3", "keras 2")
def test_always_makes_a_small_table_lazy(version, monkeypatch):
    monkeypatch.setenv("DUALADAM", "always")
    ours, stock = version.pair()
    for made in (ours, stock):
        train(made, range(8))
    assert is_behind(ours, stock)
    version.assert_close(ours.get_weights(), stock.get_weights())


# Failures.


def take_away(patch, monkeypatch):
    """To dualadam, the target is gone. The framework, which needs it, still has it."""
    resolve = patching.resolve

    def resolve_renamed(target):
        is_gone = target in (patch.target, getattr(patch, "earlier_target", None))
        return resolve(f"{target}_renamed" if is_gone else target)

    monkeypatch.setattr(patching, "resolve", resolve_renamed)


def by_lazify(version):
    return version.lazify(adam(version))


def by_install(version):
    dualadam.install()
    return adam(version)


@pytest.mark.parametrize("make", [by_lazify, by_install])
@versions("keras 3", "keras 2")
def test_no_patch_is_applied_unless_all_fit(version, make, monkeypatch):
    package = version.keras.__name__
    needed = for_keras.needed_by(package)
    for patch in needed:
        dualadam.uninstall()
        with monkeypatch.context() as patched:
            patched.setattr(notices, "_reported", set())
            take_away(patch, patched)
            with pytest.warns(RuntimeWarning, match="_renamed` does not exist"):
                assert "has failed" in make(version).report()
        assert for_keras.of(package, set(replaced()) & set(needed)) == []


@everywhere
@pytest.mark.usefixtures("any_size")
def test_a_missing_target_gives_the_stock_result_with_one_warning(version, monkeypatch):
    monkeypatch.delattr(version.keras.regularizers, "L1L2")
    with pytest.warns(RuntimeWarning, match="L1L2.__call__` does not exist") as heard:
        ours, stock = version.pair()
    assert len(heard) == 1
    assert "L1L2" in call_each_method(by_lazify(version), ours)  # and warns no more
    for made in (ours, stock):
        train(made, range(3))
    assert_same(ours.get_weights(), stock.get_weights())


@pytest.mark.usefixtures("any_size")
def test_a_failure_halfway_through_the_patches_gives_the_stock_result(monkeypatch):
    monkeypatch.setattr("dualadam.tf.fitting.hook", lambda package: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        ours, stock = KERAS_2.pair("AdamW", ADAM | {"weight_decay": 0.2})
    assert for_keras.DECAY_OF_KERAS_2.is_applied
    for made in (ours, stock):
        train(made, range(3))
    assert_same(ours.get_weights(), stock.get_weights())


def test_a_changed_signature_raises_under_always_and_in_our_own_optimizers(monkeypatch):
    monkeypatch.setattr(keras.optimizers.LossScaleOptimizer, "check_finite", lambda self, x: x)
    with pytest.raises(patching.MismatchError, match="takes no `grads`"):
        dualadam.tf.LazyAdam()
    monkeypatch.setenv("DUALADAM", "always")
    with pytest.raises(patching.MismatchError, match="takes no `grads`"):
        by_lazify(KERAS_3)


@pytest.mark.usefixtures("any_keras_size")
def test_a_warning_does_not_stop_a_script_under_install(capsys):
    dualadam.install()
    made = KERAS_3.model(adam(KERAS_3), "eager", embeddings_regularizer=Squares())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Each step visits")
        train(made, range(2))
    assert "Each step visits all of" in capsys.readouterr().err


# The backend imports this module. TensorFlow has done so already, and is unharmed.
WITHOUT_A_NAME = """
import sys, {keras}
from tensorflow.python import saved_model
del saved_model.save_context
sys.modules["tensorflow.python.saved_model.save_context"] = None
"""
AFTERWARDS = """
print(model.optimizer.report())
from dualadam.{package} import lazify
print(lazify(keras.optimizers.SGD(), model).report())
try:
    from dualadam.{package} import LazyAdam
except ImportError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("module", "package"), [("keras", "tf"), ("tf_keras", "tf.legacy")])
def test_a_backend_that_cannot_be_imported(module, package, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT.format(keras=module))
    run_python(script, tmp_path / "stock.npy")
    script.write_text((WITHOUT_A_NAME + SCRIPT + AFTERWARDS).format(keras=module, package=package))
    result = run_python("-m", "dualadam", "run", script, tmp_path / "ours.npy")
    assert result.stderr.count("dualadam has failed") == 1
    assert ["save_context" in line for line in result.stdout.splitlines()] == [True] * 3
    assert_same([np.load(tmp_path / "ours.npy")], [np.load(tmp_path / "stock.npy")])
