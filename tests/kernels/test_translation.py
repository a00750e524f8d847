"""The CPU kernel's compiler gives what Python gives, or refuses the function."""

import ctypes
import itertools
import linecache
import random
import textwrap

import pytest

from dualadam.kernels.cpu.compiler import compile_function
from dualadam.kernels.cpu.scalars import Array
from dualadam.kernels.cpu.translation import translated

ARGUMENTS = list(itertools.product((-7, -1, 0, 1, 6), (-3, -1, 2, 4)))
_numbers = itertools.count()


def function_of(body):
    """`f(a, b)` with this body. `b` is never zero."""
    source = "def f(a, b):\n" + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ") + "\n"
    name, scope = f"<function {next(_numbers)}>", {"x": 99}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), scope)
    return scope["f"]


def compiled(function):
    def entry(address):
        words = Array(address)
        words[2] = translated(function)(words[0], words[1])

    native = compile_function(entry)

    def call(a, b):
        words = (ctypes.c_int64 * 3)(a, b)
        native(ctypes.addressof(words))
        return words[2]

    return call


def assert_is_as_python(body):
    function = function_of(body)
    native = compiled(function)
    assert [native(*x) for x in ARGUMENTS] == [function(*x) or 0 for x in ARGUMENTS], body


AS_PYTHON = {
    "floor division": "return a // b * 1000 + a % b",
    "division by constants": "return a // 4 * 10**6 + a % 4 * 10**4 + a // -3 * 100 + a % 3",
    "division of a constant": "return -9 // b * 100 + 9 % b",
    "shifts": "return (a >> 1) * 100 + (a << 2)",
    "a step at run time": "n = 0\nfor i in range(a, 0, b):\n    n = 3 * n + i\nreturn n",
    "a constant step": "n = 0\nfor i in range(a, -3, -2):\n    n = 3 * n + i\nreturn n",
    "the index after its loop": "i = 50\nfor i in range(a):\n    pass\nreturn i",
    "an index that is assigned": "n = 0\nfor i in range(a):\n    i += 3\n    n += i\nreturn n",
    "a limit that changes": "n = 0\nfor i in range(a):\n    a = 0\n    n += 1\nreturn n",
    "a name from both branches": "if a > 0:\n    x = 1\nelse:\n    x = 2\nreturn x",
    "a branch that returns": "if a > 0:\n    x = b\nelse:\n    return 5\nreturn x",
    "a name before a break": "while True:\n    x = a + b\n    break\nreturn x",
    "falling off the end": "if a > 0:\n    return b",
    "code after a return": "return a\nreturn undefined",
    "a loop over a tuple": "n = 0\nfor k in (2, 3):\n    n = n * k + a\nreturn n",
}


@pytest.mark.parametrize("body", AS_PYTHON.values(), ids=AS_PYTHON)
def test_it_gives_what_python_gives(body):
    assert_is_as_python(body)


REFUSED = {
    "return a * 1.5": "1.5 is not one",
    "return a < 0.5": "0.5 is not one",
    "n = 0\nn = 0.5\nreturn n": "0.5 is not one",
    "return a + 2**63": "is not one",
    "return a << 64": "shifted by 64",
    "return a / b": "unsupported operand",
    "return a and b": "only at run time",
    "for i in range(a):\n    pass\nelse:\n    return 1": "cannot have an `else`",
    "while a > 0:\n    a -= 1\nelse:\n    return 1": "cannot have an `else`",
    "for i in range(0, a, 0):\n    pass": "step of zero",
    "if a > 0:\n    x = 5\nreturn x": "`x` has no value on some path",
    "if a > 0:\n    x = 5\nelif b > 0:\n    x = 6\nreturn x": "`x` has no value",
    "if False:\n    x = 5\nreturn x": "`x` has no value",
    "for i in range(a):\n    x = 5\nreturn x": "`x` has no value",
    "for x in range(a):\n    pass\nreturn x": "`x` has no value",
    "while True:\n    if a > 0:\n        break\n    x = 1\n    break\nreturn x": "`x` has no value",
    "box = [0]\nif a > 0:\n    box[0] = 1\nreturn box[0]": "`box` exists only while compiling",
    "x = a\nreturn sum([x for _ in (1, 2)])": "inner scope",
}


@pytest.mark.parametrize(("body", "cause"), REFUSED.items())
def test_it_refuses_what_it_would_get_wrong(body, cause):
    with pytest.raises(TypeError, match=cause):
        compiled(function_of(body))


def random_expression(draw, depth=2):
    if not depth or draw.random() < 0.2:
        return draw.choice(["a", "b", "m", "n", str(draw.randint(-5, 5))])
    left, right = random_expression(draw, depth - 1), random_expression(draw, depth - 1)
    operator = draw.choice(["+", "-", "*", "&", "|", "<", "==", ">=", "//", "%"])
    return f"({left} {operator} {draw.choice(['b', '8', '-3']) if operator in '//%' else right})"


def random_block(draw, depth, in_loop=False):
    lines = []
    for _ in range(draw.randint(1, 3)):
        kind, value = draw.choice("==if" if depth else "="), random_expression(draw)
        if kind == "=":
            lines.append(f"{draw.choice('mn')} = {value} % 1009")
            continue
        if kind == "i":
            lines.append(f"if {value}:")
        else:
            step = draw.choice(["b", "1", "-2"])
            lines.append(f"for {draw.choice('mn')} in range(a, {value} % 7, {step}):")
        inner = random_block(draw, depth - 1, in_loop or kind == "f")
        if kind == "i" and draw.random() < 0.4:
            inner.append(draw.choice(["break", "continue"] if in_loop else ["return m - n"]))
        lines += ["    " + line for line in inner]
        if kind == "i" and draw.random() < 0.5:
            lines += ["else:", *("    " + line for line in random_block(draw, depth - 1, in_loop))]
    return lines


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_gives_what_python_gives(seed):
    lines = "m = 1", "n = 2", *random_block(random.Random(seed), 3), "return 10_000 * m + n"
    assert_is_as_python("\n".join(lines))
