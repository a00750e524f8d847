"""Moving a whole model's run between the stock optimizers of two frameworks."""

import contextlib
import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from torch import nn, optim

import dualadam.tf
import dualadam.torch
from dualadam import parity
from tests.support.oracles import relative_error

pytestmark = [
    pytest.mark.usefixtures("any_size", "any_keras_size"),
    pytest.mark.filterwarnings("ignore:.*(dualadam (leaves|visits)|Each step visits)"),
]
SHAPES = {"words": (12, 3), "conv": (3, 3, 3, 4), "linear": (4, 4), "bias": (4,)}  # Keras's
KERNELS = "conv", "linear"
AXES = {"conv": (3, 2, 0, 1), "linear": (1, 0)}  # from Keras's order to torch's


def arrays(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(0.3, 1, shape).astype("float32") for name, shape in SHAPES.items()}


class InKeras:
    def __init__(self, optimizer, weights=None):
        weights = weights or {name: x / 50 for name, x in arrays(99).items()}
        kind = keras.Variable if isinstance(optimizer, keras.Optimizer) else tf.Variable
        self.optimizer, self.named = optimizer, {k: kind(x, name=k) for k, x in weights.items()}
        getattr(optimizer, "build", getattr(optimizer, "_create_all_weights", None))(
            list(self.named.values())
        )

    def train(self, seeds):
        for seed in seeds:
            grads = map(tf.constant, arrays(seed).values())
            self.optimizer.apply_gradients(zip(grads, self.named.values(), strict=True))
        return {name: x.numpy() for name, x in self.named.items()}


class InTorch:
    def __init__(self, make, weights=None):
        weights = weights or {name: x / 50 for name, x in arrays(99).items()}
        self.named = {name: nn.Parameter(self.tensor(name, x)) for name, x in weights.items()}
        self.optimizer = make(list(self.named.items()))

    @staticmethod
    def tensor(name, array):
        return torch.tensor(array.transpose(AXES.get(name, range(array.ndim)))).contiguous()

    def train(self, seeds):
        for seed in seeds:
            for name, grad in arrays(seed).items():
                self.named[name].grad = self.tensor(name, grad)
            self.optimizer.step()
        weights = {name: x.detach().numpy().copy() for name, x in self.named.items()}
        return weights | {name: weights[name].transpose(np.argsort(x)) for name, x in AXES.items()}


def assert_goes_on(source, start_target, path, warns=False, transpose=KERNELS):
    halfway = source.train(range(4))
    target = start_target(halfway)
    parity.export_state(source.optimizer, source.named, path := path / "state.safetensors")
    with pytest.warns(UserWarning, match="epsilon") if warns else contextlib.nullcontext():
        parity.import_state(target.optimizer, target.named, path, transpose=transpose)
    actual, expected = target.train(range(4, 8)), source.train(range(4, 8))
    assert max(relative_error(actual[x], expected[x], halfway[x]) for x in SHAPES) <= 2e-5
    return target


# The options of the source in Keras and in torch, and those that shape the target's state.
BETAS = {"beta_1": 0.75, "beta_2": 0.875}, {"betas": (0.75, 0.875)}
TINY = {"epsilon": 1e-12}, {"eps": 1e-12}  # so that its place does not matter
CASES = {
    "Adam": ("Adam", BETAS[0] | TINY[0], BETAS[1] | TINY[1], {"amsgrad": True}),
    "AdamW": ("AdamW", BETAS[0] | TINY[0], BETAS[1] | TINY[1], {"weight_decay": 0.25}),
    "Adamax": ("Adamax", BETAS[0] | TINY[0], BETAS[1] | TINY[1], {}),
    "Adagrad": ("Adagrad", {"epsilon": 0.5}, TINY[1], {}),
    "RMSprop": ("RMSprop", TINY[0], TINY[1], {"momentum": 0.5, "centered": True}),
    "SGD": ("SGD", {"weight_decay": 0.25}, {"weight_decay": 0.25}, {}),
    "nesterov": ("SGD", {"nesterov": True}, {"nesterov": True}, {"momentum": 0.5}),
}


@pytest.mark.parametrize("lazified", [False, True], ids=["stock", "lazified"])
@pytest.mark.parametrize("case", CASES)
def test_a_model_moves_both_ways(case, lazified, tmp_path):
    name, of_keras, of_torch, layout = CASES[case]

    def in_keras(weights=None, **options):
        optimizer = getattr(keras.optimizers, name)(**layout, **options)
        return InKeras(dualadam.tf.lazify(optimizer) if lazified else optimizer, weights)

    def in_torch(weights=None, **options):
        convert = dualadam.torch.lazify if lazified else lambda x: x
        return InTorch(lambda x: convert(getattr(optim, name)(x, **layout, **options)), weights)

    warns = name != "SGD"
    source = in_keras(learning_rate=0.125, **of_keras)
    assert_goes_on(source, in_torch, tmp_path, warns and name != "Adagrad")
    assert_goes_on(in_torch(lr=0.125, **of_torch), in_keras, tmp_path, warns)


@pytest.mark.parametrize("kind", [tf_keras.optimizers.Adam, tf_keras.optimizers.legacy.Adam])
def test_between_the_versions_of_keras(kind, tmp_path):
    source, kinds = InKeras(kind(0.125, epsilon=0.5, **BETAS[0])), (keras.optimizers.Adam, kind)
    for each in kinds:
        source = assert_goes_on(source, lambda x, k=each: InKeras(k(), x), tmp_path, transpose=())


def test_our_classes_take_the_very_same_steps_with_any_epsilon(tmp_path):
    source = InKeras(keras.optimizers.Adam(0.125, epsilon=0.5, **BETAS[0]))
    assert_goes_on(source, lambda x: InTorch(dualadam.torch.LazyAdam, x), tmp_path)
    source = InTorch(lambda x: optim.SGD(x, 0.125))
    assert_goes_on(source, lambda x: InKeras(dualadam.tf.LazySGD(), x), tmp_path)


def excluding_the_bias():
    optimizer = keras.optimizers.AdamW(0.125, 0.5, **BETAS[0], **TINY[0])
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return InKeras(optimizer)


def test_exclusions_from_decay_move_both_ways(tmp_path):
    moved = assert_goes_on(excluding_the_bias(), lambda x: InTorch(optim.AdamW, x), tmp_path, True)
    assert [x["param_names"] for x in moved.optimizer.param_groups][1:] == [["bias"]]
    assert_goes_on(moved, lambda x: InKeras(keras.optimizers.AdamW(), x), tmp_path, True)


@pytest.mark.filterwarnings("ignore:This stock optimizer adds epsilon")
def test_a_subset_in_a_layout_of_ones_own(tmp_path):
    (source := excluding_the_bias()).train(range(2))
    subset = {name: source.named[name] for name in ("words", "conv")}
    parity.export_state(source.optimizer, subset, path := tmp_path / "state.safetensors")
    flat, other = nn.Parameter(torch.zeros(4, 27)), nn.Parameter(torch.zeros(2))
    target, other.grad = optim.AdamW([flat, other]), torch.ones(2)
    target.step()
    before = copy.deepcopy(target.state[other])
    with pytest.raises(ValueError, match=r"transpose=\{'conv': function\}"):
        parity.import_state(target, {"conv": flat}, path)
    parity.import_state(
        target, {"conv": flat}, path, transpose={"conv": lambda x: x.reshape(27, 4).T}
    )
    expected = 0.75 * 0.25 * arrays(0)["conv"] + 0.25 * arrays(1)["conv"]
    np.testing.assert_allclose(target.state[flat]["exp_avg"], expected.reshape(27, 4).T, atol=1e-6)
    torch.testing.assert_close(target.state[other], before)


def scheduled(params):
    optimizer = optim.AdamW(params)
    optim.lr_scheduler.StepLR(optimizer, 1)
    return optimizer


@pytest.mark.filterwarnings("ignore:This stock optimizer adds epsilon")
@pytest.mark.parametrize(
    ("make", "message"),
    [(scheduled, "before you make the scheduler"), (optim.NAdam, "NAdam cannot move")],
)
def test_what_torch_cannot_take_is_refused(make, message, tmp_path):
    source, target = excluding_the_bias(), InTorch(make)
    parity.export_state(source.optimizer, source.named, path := tmp_path / "state.safetensors")
    before = copy.deepcopy(target.optimizer.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        parity.import_state(target.optimizer, target.named, path, transpose=KERNELS)
    assert target.optimizer.state_dict() == before


def test_l2_decay_does_not_become_the_decoupled_kind(tmp_path):
    source = InTorch(lambda x: optim.Adam(x, weight_decay=0.1))
    parity.export_state(source.optimizer, source.named, path := tmp_path / "state.safetensors")
    for target, names in ((InKeras(keras.optimizers.Adam()), KERNELS), (InTorch(optim.AdamW), ())):
        with pytest.raises(ValueError, match="'decoupled_weight_decay': False"):
            parity.import_state(target.optimizer, target.named, path, transpose=names)
