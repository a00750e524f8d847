"""A gradient trace: a table, and the gradients to apply to it."""

import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dualadam.parity import files
from dualadam.parity.records import Step
from dualadam.spec import check_learning_rate
from dualadam.spec.namespace import numpy_dtype


def glue_for(thing: object, part: str = "glue") -> Any:
    """The module `torch_{part}` or `keras_{part}`, by the framework of `thing`, or None."""
    packages = {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
    if "torch" in packages:
        return importlib.import_module(f"dualadam.parity.torch_{part}")
    if packages & {"keras", "tensorflow"}:
        return importlib.import_module(f"dualadam.parity.keras_{part}")
    return None


def _read(tensor: object) -> tuple[NDArray[np.int64] | None, NDArray[np.floating]]:
    glue = glue_for(tensor)
    return glue.read_gradient(tensor) if glue else (None, np.asarray(tensor))


class Trace:
    """A table's initial value, and a gradient for each step.

    >>> trace = Trace(np.zeros((10, 4), "float32"))
    >>> trace.record(np.ones((10, 4), "float32"))
    >>> len(trace.steps)
    1

    Args:
        table: An array, tensor or variable, which is copied.
        steps: Gradients to start with. `record` adds more.
    """

    def __init__(self, table: object, steps: Iterable[Step] = ()) -> None:
        self.table = np.array(_read(table)[1])
        if not self.table.ndim or not self.table.size:
            raise ValueError(f"A table needs rows, but this one has shape {self.table.shape}.")
        self.steps: list[Step] = []
        for step in steps:
            self._append(*step)

    def record(self, gradient: object, lr_scale: float = 1.0) -> None:
        """Add a copy of a gradient: a sparse or dense tensor, `tf.IndexedSlices` or an array."""
        if gradient is None:
            raise ValueError("The gradient is None. Record it after the backward pass.")
        self._append(*_read(gradient), lr_scale)

    def _append(self, ids: ArrayLike | None, values: ArrayLike, lr_scale: float = 1.0) -> None:
        where = f"Step {len(self.steps) + 1}"
        height = len(self.table)
        if ids is not None:
            ids = np.array(ids)
            if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
                raise ValueError(f"{where} needs a list of integer ids, not {ids!r}.")
            if ids.size and not 0 <= ids.min() <= ids.max() < height:
                raise IndexError(f"{where} has an id out of range for {height} rows.")
            ids = ids.astype(np.int64)
        values = np.array(values, self.table.dtype)
        shape = (height if ids is None else len(ids), *self.table.shape[1:])
        if values.shape != shape:
            raise ValueError(f"{where} has values of shape {values.shape}, not {shape}.")
        self.steps.append(Step(ids, values, check_learning_rate(lr_scale, "lr_scale")))

    @classmethod
    def generate(
        cls,
        rows: int = 200,
        width: int = 8,
        steps: int = 100,
        ids: int = 48,
        *,
        dtype: str = "float32",
        vary_lr: bool = True,
        seed: int = 0,
    ) -> "Trace":
        """A trace that brings out the usual differences between optimizers.

        Rows change from step to step and repeat within one, a tenth are never touched, and
        gradients range in size from 1 to below epsilon. With `vary_lr`, the learning rate
        warms up and then falls.

        Args:
            rows: Of the table.
            width: Of the table.
            steps: How many gradients there are.
            ids: How many ids a gradient has.
            dtype: Of the table and the gradients.
            vary_lr: Whether the learning rate changes from step to step.
            seed: Of the random numbers.
        """
        random = np.random.default_rng(seed)
        trace = cls(random.normal(0, 0.02, (rows, width)).astype(numpy_dtype(dtype)))
        touchable = random.permutation(rows)[: rows - rows // 10]
        sizes = np.array([1, 1e-2, 1, 1e-4, 1e-7, 1e-9])[np.arange(rows) % 6]
        for step in range(steps):
            touched = touchable[(len(touchable) * random.random(ids) ** 3).astype(int)]
            values = random.normal(0.3, 1, (ids, width)) * sizes[touched, None]
            schedule = min(0.5 + step / 20, 1) * (1 - 0.8 * step / steps)
            trace._append(touched, values, schedule if vary_lr else 1.0)
        return trace

    def save(self, path: files.Path) -> None:
        """Write one safetensors file, atomically."""
        arrays = {"table": self.table}
        for number, (ids, values, _) in enumerate(self.steps):
            arrays[f"values/{number}"] = values
            if ids is not None:
                arrays[f"ids/{number}"] = ids
        content = {"lr_scales": [step.lr_scale for step in self.steps]}
        files.save(path, "dualadam.trace", content, arrays)

    @classmethod
    def load(cls, path: files.Path) -> "Trace":
        """Read what `save` wrote."""
        file = files.File(path, "dualadam.trace")
        with file.reporting_damage():
            scales = [check_learning_rate(x, "lr_scale") for x in file.content["lr_scales"]]
            shape = file.expect("table", files.FLOATS)
            for number in range(len(scales)):
                ids = f"ids/{number}"
                count = file.expect(ids, files.INTEGERS) if ids in file else shape[:1]
                if file.expect(f"values/{number}", files.FLOATS) != (*count, *shape[1:]):
                    raise ValueError(f"the values of step {number + 1} have the wrong shape")
        arrays = file.read()
        with file.reporting_damage():
            steps = (
                Step(arrays.get(f"ids/{number}"), arrays[f"values/{number}"], scale)
                for number, scale in enumerate(scales)
            )
            return cls(arrays["table"], steps)
