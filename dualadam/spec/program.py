"""A traced formula, written out again as plain arithmetic for the executors to run.

Executors disagree on much of Python: on what `+=` changes, on when a global is read, and on which
objects may be used at all. A program has none of that. Each of its lines is one operation on
earlier results and on literal numbers.
"""

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import NamedTuple

from dualadam.spec.namespace import Formula

Operand = str | float  # the name of an input or of an earlier result, or else a constant


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int


class Operation(NamedTuple):
    result: str
    name: str  # an operator's symbol, or a function such as "xp.sqrt"
    operands: tuple[Operand, ...]
    place: Place


class Program(NamedTuple):
    function: Formula  # equal programs share one, and so they share their kernels
    operations: tuple[Operation, ...]
    results: tuple[Operand, ...]
    place: Place  # where the formula is defined


def moment_name(number: int) -> str:
    return f"moment_{number}"


def coefficient_name(number: int) -> str:
    return f"coefficient_{number}"


def update_function(
    moment_count: int, count: int, operations: Sequence[Operation], results: Sequence[Operand]
) -> Formula:
    """An update with `count` coefficients. `results` are the weight, and then the moments."""
    lines = [f"{moment_name(i)} = moments[{i}]" for i in range(moment_count)]
    lines += [f"{coefficient_name(i)} = coefficients[{i}]" for i in range(count)]
    lines += [_statement(x, [_written(y) for y in x.operands]) for x in operations]
    weight, *moments = map(_written, results)
    lines.append(f"return {weight}, {_tuple(moments)}")
    return _define("update", "weight, grad, square, moments, coefficients", lines)


def debias_function(
    count: int, operations: Sequence[Operation], results: Sequence[Operand]
) -> Formula:
    """A `debias` with `count` scalars.

    No executor's functions take plain numbers alone. So adding `zero` makes a number an array of
    the step's kind, wherever that is needed.
    """

    def as_array(operand: Operand) -> str:
        return operand if isinstance(operand, str) else f"zero + {_written(operand)}"

    lines = ["zero = step - step"]
    lines += [f"{coefficient_name(i)} = zero + scalars[{i}]" for i in range(count)]
    for operation in operations:
        write = as_array if operation.name == "xp.where" else _written
        lines.append(_statement(operation, [write(x) for x in operation.operands]))
    lines.append(f"return {_tuple([as_array(x) for x in results])}")
    return _define("debias", "step, scalars", lines)


def _written(operand: Operand) -> str:
    if isinstance(operand, str):
        return operand
    literal = repr(operand)
    # Python has no literal for infinity, but rounds this one to it.
    return literal.replace("inf", "1e999") if math.isinf(operand) else literal


def _statement(operation: Operation, operands: Sequence[str]) -> str:
    if operation.name.startswith("xp.") or len(operands) == 1:
        return f"{operation.result} = {operation.name}({', '.join(operands)})"
    left, right = operands
    return f"{operation.result} = {left} {operation.name} {right}"


def _tuple(items: Sequence[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


def _define(name: str, parameters: str, lines: Sequence[str]) -> Formula:
    source = f"def {name}({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    file = f"<dualadam formula {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    # Triton compiles a function's source, which it looks for in this cache.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    return _compiled(name, source, file)


@functools.cache
def _compiled(name: str, source: str, file: str) -> Formula:
    defined: dict[str, Formula] = {}
    exec(compile(source, file, "exec"), {"__name__": __name__}, defined)
    return defined[name]
