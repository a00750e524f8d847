"""The spec run on NumPy: the plainest executor, and the parity kit's baseline."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dualadam import spec
from dualadam.spec.namespace import NumPy, numpy_dtype
from dualadam.spec.rounding import host_noise_key


class Reference:
    """Trains a copy of one table with one rule.

    >>> from dualadam.spec import Adam
    >>> run = Reference(Adam(), np.zeros((3, 1)))
    >>> run.step([2, 2], [[1.0], [3.0]], lr=0.1)
    >>> run.table.round(3).tolist()
    [[0.0], [0.0], [-0.1]]
    """

    def __init__(self, rule: spec.Rule, table: NDArray[np.floating]) -> None:
        if rule.catch_up:
            raise ValueError("The reference has no catch_up. Give it dense gradients instead.")
        self.rule = rule
        self.table = np.array(table, order="C")
        self.steps = 0
        self._plan = rule.plan(self.table.dtype.name, self.table.ndim)
        self.slots = {
            slot.name: np.full(
                slot.shape(self.table.shape), rule.initial_value(slot), numpy_dtype(slot.dtype)
            )
            for slot in self._plan.slots
        }

    def step(
        self, ids: ArrayLike | None, values: ArrayLike, lr: float, squares: ArrayLike | None = None
    ) -> None:
        """Apply one gradient: a vector of `values` per id, or per row if `ids` is None.

        `squares` takes the place of the gradient's square, for each distinct id in ascending order.
        """
        plan = self._plan
        lr = spec.check_learning_rate(lr)
        height = len(self.table) if self.table.ndim else 1
        width = math.prod(self.table.shape[1:])
        touched = np.arange(height) if ids is None else np.asarray(ids, np.int64)
        rows, inverse = np.unique(touched, return_inverse=True)
        if rows.size and not 0 <= rows[0] <= rows[-1] < height:
            raise IndexError(f"Ids span {rows[0]} to {rows[-1]}, but the table has {height} rows.")
        grad = np.zeros((len(rows), width), plan.compute_dtype)
        np.add.at(grad, inverse, np.asarray(values, grad.dtype).reshape(len(touched), width))

        self.steps += 1
        coefficients = self.rule.coefficients(plan, lr, self.steps)
        buffers = [x.reshape(height, -1) for x in (self.table, *self.slots.values())]
        if squares is not None:
            squares = np.asarray(squares, grad.dtype).reshape(grad.shape)
        with np.errstate(all="ignore"):
            results = spec.step_rows(
                NumPy,
                plan,
                [buffer[rows] for buffer in buffers],
                grad,
                width,
                self.rule.at_first_step(coefficients) if self.steps == 1 else coefficients,
                (rows[:, None] * width + np.arange(width)).astype(np.int32),
                np.array([host_noise_key(self.rule.seed, 0, self.steps)], np.int32),
                squares=squares,
            )
        for buffer, result in zip(buffers, results, strict=True):
            buffer[rows] = result
