"""Continuing a run of TensorFlow Addons' LazyAdam."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualadam import spec
from dualadam._frameworks import require
from dualadam.parity import transfer
from dualadam.parity.files import Path
from dualadam.parity.records import TableState
from dualadam.parity.trace import glue_for

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_SLOT = "/.OPTIMIZER_SLOT/"


def import_addons(
    optimizer: object,
    params: transfer.Named,
    checkpoint: Path,
    config: Mapping[str, Any],
    *,
    transpose: transfer.Transpose = (),
) -> None:
    """Load the state of an Addons LazyAdam, and the weights that it trained.

    Keras 3 itself restores nothing from such a checkpoint, and does not say so. If this raises,
    nothing has changed.

    >>> import tensorflow as tf, torch
    >>> from dualadam.tf import legacy  # which writes the checkpoints that Addons does
    >>> from dualadam.torch import LazyAdam
    >>> old, words = legacy.LazyAdam(), tf.Variable(tf.ones((10, 4)))
    >>> _ = old.apply_gradients([(tf.ones((10, 4)), words)])
    >>> prefix = tf.train.Checkpoint(words=words, optimizer=old).write("old")
    >>> table = torch.nn.Parameter(torch.zeros(10, 4))
    >>> import_addons(LazyAdam([table]), {"words": table}, prefix, old.get_config())
    >>> round(table[0, 0].item(), 3)
    0.999

    Args:
        optimizer: Our `LazyAdam` or a stock `Adam`, of either framework. In Keras it must be built.
        params: Its parameters, under their paths in the checkpoint. The error lists those.
        checkpoint: The prefix that `tf.train.Checkpoint.save` returned, or its folder.
        config: The old optimizer's `get_config()`. A checkpoint does not hold epsilon.
        transpose: As for `import_state`.
    """
    tf = require("tensorflow", extra="tf")
    if config.get("decay"):
        raise ValueError(
            f"The old optimizer had decay={config['decay']}. Give the new one the schedule "
            f"InverseTimeDecay(rate, decay_steps=1, decay_rate={config['decay']}), and set "
            '`config["decay"]` to 0.'
        )
    if missing := sorted({"beta_1", "beta_2", "epsilon"} - set(config)):
        raise ValueError(f"The config lacks {missing}. Pass the old optimizer's `get_config()`.")
    rule = spec.Adam(
        beta1=config["beta_1"],
        beta2=config["beta_2"],
        eps=config["epsilon"],
        amsgrad=config.get("amsgrad", False),
    )
    try:
        reader = tf.train.load_checkpoint(os.fspath(checkpoint))
        states, weights = _read(reader, rule)
    except (tf.errors.OpError, IndexError) as error:
        raise ValueError(f"The checkpoint {checkpoint} is missing or damaged: {error}") from error

    glue, _, named = transfer.resolve(optimizer, params)
    transfer.restore(optimizer, named, states, transpose)
    changes = transfer.rearrangers(glue, transpose)
    for name, param in named.items():
        glue_for(param).assign(param, np.array(changes.get(name, np.asarray)(weights[name])))


def _read(reader: Any, rule: spec.Adam) -> tuple[dict[str, TableState], dict[str, NDArray[Any]]]:
    keys = {key.removesuffix(_VALUE) for key in reader.get_variable_to_shape_map()}
    pairs = [key[:-2].split(_SLOT) for key in keys if _SLOT in key and key.endswith("/v")]
    owners = sorted({owner for _, owner in pairs})
    if len(owners) != 1:
        raise ValueError(
            f"The checkpoint must hold the slots of one Adam optimizer, but holds {len(owners)}. "
            "Save it with `tf.train.Checkpoint(model=model, optimizer=optimizer)`."
        )

    def value(key: str) -> Any:
        return reader.get_tensor(key + _VALUE)

    owner = owners[0]
    lr = float(value(f"{owner}/learning_rate")) if f"{owner}/learning_rate" in keys else None
    states = {}
    weights = {}
    for name, _ in pairs:
        prefix = f"{name}{_SLOT}{owner}"
        slots = {"exp_avg": value(f"{prefix}/m"), "exp_avg_sq": value(f"{prefix}/v")}
        if rule.amsgrad:  # Addons never updated this slot under sparse gradients
            slots["max_exp_avg_sq"] = np.maximum(value(f"{prefix}/vhat"), slots["exp_avg_sq"])
        weights[name] = value(name)
        step = int(value(f"{owner}/iter"))
        states[name] = TableState(rule, lr, step, weights[name].shape, slots)
    return states, weights
