"""Translating the control flow of the kernel's loops, which are written as Python functions.

Python itself runs each simple statement once, on `scalars`, whose operators emit LLVM code. This
module adds what operators cannot: `if`, `while`, `for` over a `range`, and variables. A condition
that is a plain Python value is decided while compiling, which is how a kernel's variants differ.

A translated function gives what Python would give on 64-bit integers, or is refused.
"""

import ast
import collections
import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeVar, cast

from llvmlite import ir

from dualadam.kernels.cpu.scalars import (
    BUILDER,
    I64,
    Array,
    Int,
    Record,
    Scalar,
    is_true,
    raw,
    repeat_from,
    variable,
    where,
)

Function = TypeVar("Function", bound=Callable[..., object])
# The names that have a value on every path to some point. None if no path leads there.
Assigned = frozenset[str] | None
_INNER_SCOPES = (
    *(ast.Lambda, ast.FunctionDef, ast.ClassDef),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


class TranslationError(TypeError):
    """The compiled function would not do what Python does. The message names the line."""


def translated(function: Function) -> Function:
    """Calling the result emits the function's body in place. It may return one integer."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def emit(*args: object, **kwargs: object) -> Int:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return _Translation(function, bound.arguments).run()

    return cast(Function, emit)


class _Definition(NamedTuple):
    body: list[ast.stmt]
    names: frozenset[str]  # the local ones
    variables: frozenset[str]  # those that are assigned more than once


@functools.cache
def _definition(function: Callable[..., object]) -> _Definition:
    lines, first_line = inspect.getsourcelines(function)
    module = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first_line - 1)
    body = cast(ast.FunctionDef, module.body[0]).body
    counts = collections.Counter(inspect.signature(function).parameters.keys())
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, _INNER_SCOPES):
            _refuse(function, node, "an inner scope cannot see its variables. Call a helper")
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            counts[node.id] += 1
    variables = frozenset(name for name, count in counts.items() if count > 1)
    return _Definition(body, frozenset(counts), variables)


def _refuse(function: Callable[..., object], node: ast.stmt | ast.expr, problem: str) -> NoReturn:
    place = f"{function.__code__.co_filename}:{node.lineno}"
    raise TranslationError(f"Cannot compile {place}: {problem}.") from None


def _on_both(one: Assigned, other: Assigned) -> Assigned:
    """What is assigned where two paths meet."""
    if one is None or other is None:
        return other if one is None else one
    return one & other


class _UnassignedError(Exception):
    """A name is read that may have no value. Python would take a KeyError to mean a global."""


class _Locals(dict[str, object]):
    """A name that is assigned more than once is an integer variable. Any other holds anything."""

    def __init__(self, definition: _Definition) -> None:
        self.assigned: Assigned = frozenset()
        self._names = definition.names
        self._variables = {name: variable(I64) for name in sorted(definition.variables)}

    def __getitem__(self, name: str) -> object:
        if name in self._names and self.assigned is not None and name not in self.assigned:
            raise _UnassignedError(name)
        if name in self._variables:
            return Scalar(BUILDER.get().load(self._variables[name]))
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._variables:
            BUILDER.get().store(raw(value), self._variables[name])
        else:
            super().__setitem__(name, value)
        if self.assigned is not None:
            self.assigned |= {name}


@dataclasses.dataclass
class _Loop:
    test: ir.Block  # where `continue` leads
    after: ir.Block  # where `break` leads
    assigned_after: Assigned


class _Translation:
    """One call of a translated function."""

    def __init__(self, function: Callable[..., object], arguments: dict[str, object]) -> None:
        self._function = function
        self._definition = _definition(function)
        self._builder = BUILDER.get()
        self._locals = _Locals(self._definition)
        for name, value in arguments.items():
            self._locals[name] = value
        self._result = variable(I64)
        self._end = self._builder.append_basic_block()
        self._loops: list[_Loop] = []
        self._depth = 0  # how many branches and loops of the compiled code we are in

    def run(self) -> Int:
        self._emit(self._definition.body)
        self._builder.store(raw(0), self._result)
        self._builder.branch(self._end)
        self._builder.position_at_end(self._end)
        return Scalar(self._builder.load(self._result))

    def _evaluate(self, node: ast.expr | ast.stmt) -> object:
        file = self._function.__code__.co_filename
        scope = self._function.__globals__
        try:
            if isinstance(node, ast.expr):
                return eval(compile(ast.Expression(node), file, "eval"), scope, self._locals)
            exec(compile(ast.Module([node], []), file, "exec"), scope, self._locals)
            return None
        except _UnassignedError as error:
            _refuse(self._function, node, f"`{error}` has no value on some path. Assign it first")

    def _leave_for(self, target: ir.Block) -> None:
        """Jump, and go on in a block that nothing reaches."""
        self._builder.branch(target)
        self._builder.position_at_end(self._builder.append_basic_block())
        self._locals.assigned = None

    def _emit(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self._locals.assigned is None:
                return  # Python would not run the rest either
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.While(orelse=[_, *_]) | ast.For(orelse=[_, *_]):
                _refuse(self._function, statement, "a loop cannot have an `else`. Use a flag")
            case ast.If(test, body, orelse):
                self._if(self._evaluate(test), body, orelse)
            case ast.While(test, body):
                self._loop(functools.partial(self._evaluate, test), body)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), limits), body):
                self._for(statement, name, list(map(self._evaluate, limits)), body)
            case ast.Continue():
                self._leave_for(self._loops[-1].test)
            case ast.Break():
                loop = self._loops[-1]
                loop.assigned_after = _on_both(loop.assigned_after, self._locals.assigned)
                self._leave_for(loop.after)
            case ast.Return(value):
                self._builder.store(raw(self._evaluate(value) if value else 0), self._result)
                self._leave_for(self._end)
            case _:
                self._check_stores(statement)
                self._evaluate(statement)

    def _check_stores(self, statement: ast.stmt) -> None:
        """Python would change an object of its own once, whatever path the compiled code takes."""
        if not self._depth:
            return
        for node in ast.walk(statement):
            match node:
                case ast.Attribute(ast.Name() as owner, ctx=ast.Store()) | ast.Subscript(
                    ast.Name() as owner, ctx=ast.Store()
                ) if not isinstance(self._evaluate(owner), Array | Record):
                    problem = f"`{owner.id}` exists only while compiling. Use an `Array`"
                    _refuse(self._function, statement, problem)

    def _if(self, condition: object, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        if not isinstance(condition, Scalar):
            self._emit(body if condition else orelse)
            return
        before = self._locals.assigned
        after: Assigned = None
        self._depth += 1
        with self._builder.if_else(is_true(condition)) as branches:
            for branch, statements in zip(branches, (body, orelse), strict=True):
                self._locals.assigned = before
                with branch:
                    self._emit(statements)
                after = _on_both(after, self._locals.assigned)
        self._depth -= 1
        self._locals.assigned = after

    def _loop(
        self,
        condition: Callable[[], Int],
        body: list[ast.stmt],
        begin_round: Callable[[], None] = lambda: None,
    ) -> None:
        test, inside, after = (self._builder.append_basic_block() for _ in range(3))
        self._builder.branch(test)
        self._builder.position_at_end(test)
        goes_on = condition()
        if goes_on is True:
            self._builder.branch(inside)
        else:
            self._builder.cbranch(is_true(goes_on), inside, after)
        loop = _Loop(test, after, None if goes_on is True else self._locals.assigned)
        self._builder.position_at_end(inside)
        self._loops.append(loop)
        self._depth += 1
        begin_round()
        self._emit(body)
        self._depth -= 1
        self._loops.pop()
        repeat_from(test)
        self._builder.position_at_end(after)
        self._locals.assigned = loop.assigned_after

    def _for(self, node: ast.stmt, name: str, limits: list[Int], body: list[ast.stmt]) -> None:
        start, stop, step = _as_range(*limits)
        if not isinstance(step, Scalar) and step == 0:
            _refuse(self._function, node, "a range cannot have a step of zero")
        counter = variable(I64)
        self._builder.store(raw(start), counter)

        def is_in_range() -> Int:
            index = Scalar(self._builder.load(counter))
            if isinstance(step, Scalar):
                return where(step < 0, index > stop, index < stop)
            return index > stop if step < 0 else index < stop

        def begin_round() -> None:
            index = Scalar(self._builder.load(counter))
            self._locals[name] = index
            self._builder.store(raw(index + step), counter)

        self._loop(is_in_range, body, begin_round)


def _as_range(first: Int, stop: Int | None = None, step: Int = 1) -> tuple[Int, Int, Int]:
    return (0, first, 1) if stop is None else (first, stop, step)
