"""The executor on resource ops: gather the touched rows, run the plan, scatter them back."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dualadam import interrupts, spec
from dualadam.spec.rounding import noise_key
from dualadam.tf._private.internals import Scalar
from dualadam.tf.core import fusing
from dualadam.tf.core.fusing import can_fuse
from dualadam.tf.core.gradients import Summed
from dualadam.tf.core.history import without_and_with_decay
from dualadam.tf.core.namespace import Namespace, for_rounding
from dualadam.tf.core.table import Table
from dualadam.tf.core.variables import allow_plain_reads, dtype_name, read, run_last, write

# Takes tables and their gradients, and gives what `stored_rows` does, but up to date.
Refresh = Callable[[Sequence[Table], Sequence[Summed]], list[tf.Tensor]]
_FEWEST_TO_FUSE = 2**16  # On fewer elements, the formula's ops cost less than a call into XLA.


class Step:
    """One step of one rule, which can be applied to any of an optimizer's tables."""

    def __init__(
        self,
        rule: spec.Rule,
        lr: Scalar,
        number: tf.Tensor,
        live: Mapping[str, tf.Tensor] | None = None,
    ) -> None:
        """`live` holds float64 tensors that take the place of some of the rule's options."""
        self.lr = lr
        self.number = number
        self._live = live
        self._rules = without_and_with_decay(rule)
        self._coefficients: dict[tuple[spec.Rule, spec.Plan], spec.Coefficients] = {}

    def plan(self, table: Table) -> spec.Plan:
        variable = table.variable
        plan = self._rules[table.decays].plan(dtype_name(variable), len(variable.shape))
        if plan.slots != table.slots:
            raise ValueError(
                "An option that shapes the state was changed after the optimizer was built. "
                "Make a new optimizer."
            )
        return plan

    def coefficients(self, decays: bool, plan: spec.Plan) -> spec.Coefficients:
        """This step's scalars, computed in float64 and then cast."""
        key = self._rules[decays], plan
        if key not in self._coefficients:
            self._coefficients[key] = self._compute(*key)
        return self._coefficients[key]

    def exact_coefficients(self, decays: bool) -> spec.Coefficients:
        rule = dataclasses.replace(self._rules[decays], state_dtype=None)
        return self.coefficients(decays, rule.plan("float64", 2))

    def _compute(self, rule: spec.Rule, plan: spec.Plan) -> spec.Coefficients:
        if tf.executing_eagerly():  # Python is much faster than a dozen scalar ops
            if self._live:
                rule = rule.with_arrays(rule.log, {x: float(y) for x, y in self._live.items()})
            return rule.coefficients(plan, float(self.lr), int(self.number))

        def cast(scalars: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
            return tuple(tf.cast(x, plan.compute_dtype) if tf.is_tensor(x) else x for x in scalars)

        lr = tf.cast(self.lr, tf.float64) if tf.is_tensor(self.lr) else self.lr
        rule = rule.with_arrays(tf.math.log, self._live) if self._live else rule
        exact = rule.coefficients(plan, lr, tf.cast(self.number, tf.float64), Namespace)
        return spec.Coefficients(*map(cast, exact))

    def apply(
        self, tables: Sequence[Table], grads: Sequence[Summed], refresh: Refresh | None = None
    ) -> None:
        """Update tables and their state. Each variable is written once, or XLA would copy it.

        Several tables share one run of the arithmetic. They must then have sparse gradients, one
        width and one plan, which rounds nothing.
        """
        first = tables[0]
        rows = grads[0].rows
        due = grads[0].due
        squares = grads[0].squares
        shape = tuple(first.variable.shape)
        plan = self.plan(first)
        if not math.prod(shape):
            return
        width = math.prod(shape[1:])
        if grads[0].padded_rows is not None:
            return self._apply_fused(first, plan, grads[0])
        scalars = self.coefficients(first.decays, plan)
        if rows is None and due is None and can_fuse(first.buffers):
            given = {} if squares is None else {"squares": squares}
            return _step_all_rows(first, plan, scalars, grad=grads[0].values, **given)
        if penalty := grads[0].penalty:
            plan = plan.with_penalty
            scalars = scalars._replace(update=(*scalars.update, *penalty))
            # The writes come last, and this one first, so the batch's rows overwrite what it gives.
            _step_all_rows(first, plan, scalars)
        touched = (
            refresh(tables, grads) if refresh else stored_rows(tables, [x.rows for x in grads])
        )
        as_rows = _as_matrices(touched, plan, width)
        values = _reshape(joined([grad.values for grad in grads]), [-1, width])
        namespace, index, key = self._noise(first, rows) if plan.rounds else (Namespace, None, None)
        if squares is not None:
            squares = _reshape(joined([grad.squares for grad in grads]), [-1, width])
        results = spec.step_rows(
            namespace, plan, as_rows, values, width, scalars, index, key, squares=squares
        )

        sizes = tf.stack([tf.size(grad.rows) for grad in grads]) if len(grads) > 1 else None
        for number, (old, new) in enumerate(zip(touched, results, strict=True)):
            new = _reshape(new, [-1, *first.buffers[number].shape[1:]] if shape else [])
            new = new if due is None else tf.where(due, new, old)
            parts = [new] if sizes is None else tf.split(new, sizes, num=len(grads))
            for table, grad, part in zip(tables, grads, parts, strict=True):
                write(table.buffers[number], grad.rows, part)
        if rows is not None:
            for table in tables:
                allow_plain_reads(table.variable)

    def _apply_fused(self, table: Table, plan: spec.Plan, grad: Summed) -> None:
        """With one temporary for each buffer, where each op of the formula would make its own."""
        count = tf.size(grad.rows)
        formula = _fused_formula(self._rules[table.decays], plan)
        lr = self.lr if tf.is_tensor(self.lr) else tf.constant(self.lr, tf.float64)
        stored = stored_rows([table], [grad.padded_rows])
        results = formula(stored, grad.values, lr, self.number, dict(self._live or {}))
        for buffer, new in zip(table.buffers, results, strict=True):
            write(buffer, grad.rows, new[:count])
        allow_plain_reads(table.variable)

    def _noise(
        self, table: Table, rows: tf.Tensor | None
    ) -> tuple[type[Namespace], tf.Tensor, tf.Tensor]:
        """For stochastic rounding: the namespace, each element's flat index, and the key."""
        namespace: Any = for_rounding()
        shape = tuple(table.variable.shape)
        dtype = namespace.bits_dtype
        width = math.prod(shape[1:])
        index = (
            tf.range(math.prod(shape[:1]), dtype=dtype) if rows is None else tf.cast(rows, dtype)
        )
        parts = (tf.cast(x, dtype) for x in (self._rules[0].seed, table.position, self.number))
        elements = index[:, None] * width + tf.range(width, dtype=dtype)
        return namespace, elements, spec.bind(noise_key, namespace)(*parts)


def stored_rows(tables: Sequence[Table], rows: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
    """The weights of these rows of each table, joined, and likewise each slot."""
    each = ([read(x, ids) for x in table.buffers] for table, ids in zip(tables, rows, strict=True))
    return [joined(parts) for parts in zip(*each, strict=True)]


@fusing.cached
def _fused_formula(rule: spec.Rule, plan: spec.Plan) -> Callable[..., list[tf.Tensor]]:
    """It takes the stored rows, their gradient, and the last three arguments of a `Step`."""

    def step(
        stored: list[tf.Tensor],
        grad: tf.Tensor,
        lr: tf.Tensor,
        number: tf.Tensor,
        live: dict[str, tf.Tensor],
    ) -> list[tf.Tensor]:
        scalars = Step(rule, lr, number, live).coefficients(True, plan)
        return _stepped(plan, _packed(scalars, plan), stored, grad)

    fused = fusing.shared(step, is_fused=True)

    def by_size(stored: list[tf.Tensor], grad: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
        branches = (functools.partial(x, stored, grad, *rest) for x in (step, fused))
        return list(tf.cond(tf.size(grad) < _FEWEST_TO_FUSE, *branches))

    return by_size


def _step_all_rows(
    table: Table, plan: spec.Plan, scalars: spec.Coefficients, **grad: tf.Tensor
) -> None:
    """In one pass and in place, where each op of the formula would make a table-sized temporary."""
    variables = table.buffers

    def step(
        coefficients: tf.Tensor, grad: tf.Tensor | None = None, squares: tf.Tensor | None = None
    ) -> None:
        stored = [read(x) for x in variables]
        grad = tf.zeros_like(stored[0]) if grad is None else grad
        results = _stepped(plan, coefficients, stored, grad, squares)
        for variable, new in zip(variables, results, strict=True):
            write(variable, None, new)

    if plan not in table.fused:
        table.fused[plan] = fusing.shared(step, is_fused=True)
    run_last(table.fused[plan], coefficients=_packed(scalars, plan), **grad)


def _packed(scalars: spec.Coefficients, plan: spec.Plan) -> tf.Tensor:
    each = (*scalars.decay, *scalars.update)
    return tf.stack([tf.convert_to_tensor(x, plan.compute_dtype) for x in each])


def _stepped(
    plan: spec.Plan,
    coefficients: tf.Tensor,
    stored: Sequence[tf.Tensor],
    grad: tf.Tensor,
    squares: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    """The new values of a weight and its slots, given coefficients that were `_packed`."""
    width = tf.reduce_prod(tf.shape(stored[0])[1:])
    rows = _as_matrices(stored, plan, width)
    grad = _reshape(grad, [-1, width])
    squares = None if squares is None else _reshape(squares, [-1, width])
    each = Namespace.unstack(coefficients)
    scalars = spec.Coefficients(each[:2], each[2:])
    divisor = tf.cast(width, plan.compute_dtype)
    results = spec.step_rows(Namespace, plan, rows, grad, divisor, scalars, squares=squares)
    return [tf.reshape(new, tf.shape(old)) for new, old in zip(results, stored, strict=True)]


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """A graph runs outside Python, so only eager ops can have a signal handler between them."""
    return interrupts.Deferred() if tf.executing_eagerly() else contextlib.nullcontext()


def joined(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return parts[0] if len(parts) == 1 else tf.concat(list(parts), 0)


def _as_matrices(buffers: Sequence[tf.Tensor], plan: spec.Plan, width: int) -> list[tf.Tensor]:
    """A weight and its slots, in the shapes that the formulas take."""
    pairs = zip(buffers, plan.buffers, strict=True)
    return [_reshape(x, [-1, 1 if buffer.per_row else width]) for x, buffer in pairs]


def _reshape(x: tf.Tensor, shape: list[int]) -> tf.Tensor:
    # A matrix has the shape already, and in eager mode every op counts.
    return x if x.shape.rank == len(shape) == 2 else tf.reshape(x, shape)
