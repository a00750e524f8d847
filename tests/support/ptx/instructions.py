"""What each PTX instruction that Triton emits for our kernels does, in C.

Each function takes a `translate.Statement` as `op`, for which `op(0)` is the destination and
`op(1)`, `op(2)` are the sources. Approximate instructions, such as `div.full`, are exact here.
"""

_MEANINGS = {}
_UNKNOWN_MODIFIERS = {"rz", "rm", "rp", "rni", "rmi", "rpi", "sat", "cc", "relu", "clamp"}
_OPERATORS = {"add": "+", "sub": "-", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}


def meaning(op):
    halves = op.name != "cvt" and op.type and ("f16" in op.type or "x2" in op.type)
    if halves or _UNKNOWN_MODIFIERS.intersection(op.modifiers):
        raise NotImplementedError("its modifiers")
    return _MEANINGS[op.name](op)


def instruction(*names):
    def register(function):
        _MEANINGS.update(dict.fromkeys(names, function))
        return function

    return register


def _source(op, number):
    return f"flush_subnormal({op(number)})" if "ftz" in op.modifiers else op(number)


def _whole(op, name, kind=None):
    """A destination, such that an integer fills all of the register, as loads and casts do."""
    kind = kind or op.c_type
    return op.value(name, kind if kind[0] == "f" else f"{kind[0]}64")


# Control


@instruction("ret")
def _return(op):
    return "break;"


@instruction("trap")
def _trap(op):
    return f"trap({op.line}); break;"


@instruction("bra")
def _branch(op):
    return f"goto {op.operands[0]};"


@instruction("bar", "barrier")
def _barrier(op):
    return op.pause("WAITS_FOR_WARP" if "warp" in op.modifiers else "WAITS_FOR_BLOCK")


# Memory


def _access(op, access, address, values):
    space = next(x for x in ("global", "shared") if any(m.startswith(x) for m in op.modifiers))
    at = op.address(address, "u64" if space == "global" else "u32")
    call = f"access_{space}(thread, {access}, {at}, data, sizeof data, {op.line});"
    return f"{op.c_type} data[] = {{{', '.join(values)}}}; {call}"


@instruction("ld")
def _load(op):
    names = op.vector(0)
    if any(x.startswith("param") for x in op.modifiers):
        number = op.scope.parameters.index(op.operands[1].strip("[]"))
        return f"{_whole(op, names[0])} = *({op.c_type} *)parameters[{number}];"
    access = "STRONG_LOAD" if {"volatile", "relaxed"}.intersection(op.modifiers) else "LOAD"
    results = "".join(f"{_whole(op, name)} = data[{i}];" for i, name in enumerate(names))
    return _access(op, access, 1, ["0"] * len(names)) + results


@instruction("st")
def _store(op):
    return _access(op, "STORE", 0, map(op.value, op.vector(1)))


@instruction("atom")
def _atomic(op):
    if "exch" not in op.modifiers:
        raise NotImplementedError("any atomic but an exchange")
    return f"{_access(op, 'EXCHANGE', 1, [op(2)])} {op(0)} = data[0];"


# Across a warp


def _across_the_warp(op, own, then):
    """Every thread offers `own`, and only once all have, runs `then` on the `lanes`."""
    offer, done = op.pause("WAITS_FOR_WARP"), op.pause("WAITS_FOR_WARP")
    return f"lanes[lane] = {own}; {offer} {{ {then} }} {done}"


@instruction("shfl")
def _shuffle(op):
    kind, clamp = op.modifiers[1], op.operands[3]
    other = {
        ("bfly", "31"): f"(lane ^ {op(2)}) % 32",
        ("idx", "31"): f"{op(2)} % 32",
        ("up", "0"): f"lane < {op(2)} ? lane : lane - {op(2)}",
    }[kind, clamp]
    return _across_the_warp(op, op(1), f"{op(0)} = lanes[{other}];")


@instruction("redux")
def _reduce(op):
    combined = {"add": "a + b", "max": "a > b ? a : b", "min": "a < b ? a : b", "or": "a | b"}
    loop = f"for (u32 i = 0; i < 32; i++) if (i != lane && {op(2, 'u32')} >> i & 1)"
    step = f"{{ {op.c_type} b = lanes[i]; a = {combined[op.modifiers[1]]}; }}"
    return _across_the_warp(op, op(1), f"{op.c_type} a = lanes[lane]; {loop} {step} {op(0)} = a;")


@instruction("ldmatrix", "stmatrix")
def _matrix(op):
    """Each register is a thread's two halves of an 8 x 8 matrix. Eight lanes give its rows."""
    access, registers, address = ("LOAD", 0, 1) if op.name == "ldmatrix" else ("STORE", 1, 0)
    code = ""
    for matrix, name in enumerate(op.vector(registers)):
        for half in (0, 1):
            row, column = "lane / 4", f"(lane % 4 * 2 + {half})"
            if "trans" in op.modifiers:
                row, column = column, row
            at = f"lanes[{8 * matrix} + {row}] + 2 * ({column})"
            value = f"&{op.value(name, 'u16')} + {half}"
            code += f"access_shared(thread, {access}, {at}, {value}, 2, {op.line});"
    return _across_the_warp(op, op.address(address, "u32"), code)


# Moves and conversions


@instruction("mov")
def _move(op):
    targets, sources = op.vector(0), op.vector(1)
    if op.type == "pred":
        return f"{op(0)} = {op(1)} != 0;"
    if len(targets) == len(sources):
        return f"{op(0)} = {op(1)};"
    bits = op.bits // max(len(targets), len(sources))
    if len(sources) > 1:
        parts = (f"(u64){op.value(x, f'u{bits}')} << {bits * i}" for i, x in enumerate(sources))
        return f"{op(0)} = {' | '.join(parts)};"
    parts = (f"{op.value(x, f'u{bits}')} = whole >> {bits * i};" for i, x in enumerate(targets))
    return f"u64 whole = {op(1)}; {''.join(parts)}"


@instruction("cvt")
def _convert(op):
    target = op.modifiers[-2]
    if target.endswith("x2"):
        narrow = f"to_{target.removesuffix('x2')}"
        return f"{op(0, 'u32')} = (u32){narrow}({op(1)}) << 16 | {narrow}({op(2)});"
    value = f"from_bf16({op(1)})" if op.type == "bf16" else _source(op, 1)
    if target == "bf16":
        return f"{op(0, target)} = to_bf16({value});"
    return f"{_whole(op, op.operands[0], target)} = ({target}){value};"


@instruction("cvta")
def _convert_address(op):
    return f"{op(0)} = {op(1)};"


@instruction("selp")
def _select(op):
    return f"{op(0)} = {op(3, 'pred')} ? {op(1)} : {op(2)};"


@instruction("setp")
def _compare(op):
    if len(op.operands) > 3:
        raise NotImplementedError("a third source")
    a, b, test = _source(op, 1), _source(op, 2), op.modifiers[0]
    has_nan = f"isunordered({a}, {b})" if op.is_float else "0"
    if test in ("nan", "num"):
        return f"{op(0, 'pred')} = {has_nan} == {int(test == 'nan')};"
    # A test with a trailing "u", for unordered, holds for NaN.
    return (
        f"{op(0, 'pred')} = {has_nan} ? {int(len(test) == 3)} : {a} {_COMPARISONS[test[:2]]} {b};"
    )


# Arithmetic


@instruction(*_OPERATORS)
def _binary(op):
    return f"{op(0)} = {_source(op, 1)} {_OPERATORS[op.name]} {_source(op, 2)};"


@instruction("mul", "mad")
def _multiply(op):
    if op.is_float and op.name == "mul":
        return f"{op(0)} = {_source(op, 1)} * {_source(op, 2)};"
    result = f"{op.type[0]}{2 * op.bits}" if "wide" in op.modifiers else op.type
    exact = "__int128" if op.type[0] == "s" else "unsigned __int128"
    shift = {"lo": 0, "wide": 0, "hi": op.bits}[op.modifiers[0]]
    addend = op(3, result) if op.name == "mad" else 0
    return f"{op(0, result)} = (({exact}){op(1)} * {op(2)} >> {shift}) + {addend};"


@instruction("fma", "sqrt")
def _from_libm(op):
    sources = ", ".join(_source(op, i) for i in range(1, len(op.operands)))
    return f"{op(0)} = {op.name}{'f' * (op.bits == 32)}({sources});"


@instruction("neg", "not", "rcp", "abs")
def _unary(op):
    x = _source(op, 1)
    results = {
        "neg": f"-{x}",
        "not": f"!{x}" if op.type == "pred" else f"~{x}",
        "rcp": f"1 / {x}",
        "abs": f"fabs({x})" if op.is_float else f"{x} < 0 ? -{x} : {x}",
    }
    return f"{op(0)} = {results[op.name]};"


@instruction("min", "max")
def _extreme(op):
    a, b = _source(op, 1), _source(op, 2)
    if not op.is_float:
        return f"{op(0)} = {a} {'<' if op.name == 'min' else '>'} {b} ? {a} : {b};"
    keeps_nan = f"isunordered({a}, {b})" if "NaN" in op.modifiers else "0"
    return f"{op(0)} = {keeps_nan} ? NAN : f{op.name}({a}, {b});"


# Bits


@instruction("shl", "shr")
def _shift(op):
    """Unlike C, PTX allows a shift beyond the width."""
    amount = f"({op(2, 'u32')} < {op.bits} ? {op(2, 'u32')} : {op.bits})"
    return f"{op(0)} = (__int128){op(1)} {'<<' if op.name == 'shl' else '>>'} {amount};"


@instruction("shf")
def _funnel_shift(op):
    pair, amount = f"((u64){op(2)} << 32 | {op(1)})", f"{op(3)} % 32"
    shifted = f"{pair} << {amount} >> 32" if "l" in op.modifiers else f"{pair} >> {amount}"
    return f"{op(0)} = {shifted};"


@instruction("bfe")
def _extract_bits(op):
    start, length = op(2, "u32"), op(3, "u32")
    on_top = f"({op.c_type[0]}64)((u64){op(1)} << (64 - {start} - {length}))"
    return f"{op(0)} = {on_top} >> (64 - {length});"


@instruction("bfi")
def _insert_bits(op):
    return f"{op(0)} = insert_bits({op(1)}, {op(2)}, {op(3, 'u32')}, {op(4, 'u32')});"


@instruction("prmt")
def _permute(op):
    if len(op.modifiers) > 1:
        raise NotImplementedError("a mode")
    return f"{op(0)} = permute_bytes({op(1)}, {op(2)}, {op(3)});"


@instruction("popc")
def _count_ones(op):
    return f"{op(0, 'u32')} = __builtin_popcountll({op(1)});"
