"""The self-test: a few of our steps on a tiny table, beside a fresh instance of the stock class.

`matching` finds that the step is Keras's own code. This finds whether that code still does what our
rule does, in this release of Keras, with the user's options, and on the table's device. Our
steps are dense ones, which need no tracing. Catch-up stands for just such steps.
"""

import functools

import numpy as np
import tensorflow as tf

from dualadam import lazified_keras, spec
from dualadam.tf import stock_rules
from dualadam.tf._private.internals import Variable, copies_of, unwrap
from dualadam.tf._private.stock import StockOptimizer
from dualadam.tf.core import fusing, gradients
from dualadam.tf.core.decide import ANY_DENSE
from dualadam.tf.core.step import StepOptions, Update, take_step
from dualadam.tf.core.table import Table
from dualadam.tf.core.variables import apart_from_tracing, dtype_name
from dualadam.tf.matching import Match

_SHAPE = 6, 4
_IDS = [1, 3, 3], [3, 4, 5], [4, 4, 1]  # with repeats, and with rows that a step leaves out
_RATE = 0.125
_TOLERANCE = 1e-3  # of the distance moved, or of a slot's size. It looks for another formula.

_passed: set[object] = set()


class SelfTestError(RuntimeError):
    """Our step has given another result than the stock one."""


def check(stock: StockOptimizer, match: Match, variable: Variable) -> None:
    """Raise unless it passes. It runs once for each class, set of options, dtype and device."""
    dtype = dtype_name(variable)
    device = copies_of(unwrap(variable))[0].device
    case = type(stock), match, dtype, device
    if case in _passed:
        return
    names = [*stock_rules.option_names(stock).values(), "adaptive_epsilon"]
    options = {name: stock.option(name) for name in names if stock.option(name) is not None}
    try:
        apart_from_tracing(functools.partial(_compare, type(stock), match, options, dtype, device))
    except tf.errors.OpError as error:
        raise SelfTestError(f"an op failed in a self-test: {error.message}") from error
    _passed.add(case)


def _compare(
    stock_type: type[StockOptimizer],
    match: Match,
    options: dict[str, object],
    dtype: str,
    device: str,
) -> None:
    optimizer = stock_type.known[match.kind](learning_rate=_RATE, name="self_test", **options)
    lazified_keras.leave_alone(optimizer)
    stock = stock_type(optimizer)
    random = np.random.default_rng(0)
    initial = random.normal(0, 1, _SHAPE).astype(dtype)
    with tf.device(device):
        # Our steps use XLA even where the program does not, and some machines lack parts of it.
        fusing.shared(lambda x: tf.math.expm1(x), is_fused=True)(tf.ones((), dtype))
        theirs = stock.new_variable(initial)
        stock.build([theirs])
        table = _table_like([theirs, *stock.slots(theirs)], match.rule)
        for taken, ids in enumerate(_IDS):
            # The smallest vectors show where epsilon stands.
            values = random.normal(0, 1, (len(ids), _SHAPE[1])) * np.logspace(0, -6, _SHAPE[1])
            grad = tf.IndexedSlices(
                tf.constant(values, dtype), tf.constant(ids), tf.constant(_SHAPE)
            )
            optimizer.apply_gradients([(grad, theirs)])
            update = Update(table, ANY_DENSE, gradients.prepare(grad, theirs))
            live = stock.live_options(match.kind)
            step = StepOptions(match.rule, _RATE, np.int64(taken), live, repeats=match.repeats)
            take_step([update], step, None)
    names = "weights", *(slot.name for slot in table.slots)
    for name, actual, expected in zip(
        names, table.buffers, [theirs, *stock.slots(theirs)], strict=True
    ):
        size = np.abs(expected.numpy() - (initial if name == "weights" else 0)).max()
        error = np.abs(actual.numpy() - expected.numpy()).max()
        if not error <= _TOLERANCE * size + 4 * np.finfo(dtype).eps:
            raise SelfTestError(
                f"in a self-test, the {name} differed from {match.kind}'s by {error:.1e}"
            )


def _table_like(buffers: list[Variable], rule: spec.Rule) -> Table:
    variable, *slots = (tf.Variable(buffer.numpy()) for buffer in buffers)
    table = Table(variable, 0)
    table.set_slots(rule.plan(dtype_name(variable), len(_SHAPE)).slots, slots)
    return table
