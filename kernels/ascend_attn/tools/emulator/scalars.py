"""Scalar operations, as Python expressions over their operands {0}, {1} and {2}.

An integer is a signed Python `int`, and `i1` is 0 or 1. A float is an `np.float32`.
"""

import re
from typing import Any

import numpy as np

from ascend_attn.tools.emulator.elements import STORED, decode, encode, is_float
from ascend_attn.tools.emulator.faults import EmulationError
from ascend_attn.tools.toolchain.mlir import Op

# {u0} and {u1} are the operands as unsigned numbers, and {s0} is operand 0 as a signed one.
_WRAPPING = {
    "arith.addi": "{0} + {1}",
    "arith.subi": "{0} - {1}",
    "arith.muli": "{0} * {1}",
    "arith.shli": "{0} << {1}",
    "arith.shrui": "{u0} >> {1}",
    "arith.divui": "quotient({u0}, {u1})",
    "arith.remui": "remainder({u0}, {u1})",
    "arith.trunci": "{0}",
    "arith.index_cast": "{s0}",
    "arith.index_castui": "{u0}",
    "arith.fptosi": "int(np.nan_to_num({0}))",
    "arith.fptoui": "int(np.nan_to_num({0}))",
    "arith.maxui": "max({u0}, {u1})",
    "arith.minui": "min({u0}, {u1})",
}
_EXACT = {
    "arith.divsi": "quotient({0}, {1})",
    "arith.remsi": "remainder({0}, {1})",
    "arith.floordivsi": "{0} // {1}",
    "arith.ceildivsi": "-(-{0} // {1})",
    "arith.shrsi": "{0} >> {1}",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.maxsi": "{0} if {0} > {1} else {1}",
    "arith.minsi": "{0} if {0} < {1} else {1}",
    "arith.extsi": "{s0}",
    "arith.extui": "{u0}",
    "arith.extf": "{0}",
    "arith.select": "{1} if {0} else {2}",
    "math.absi": "abs({0})",
}
_ROUNDING = {
    "arith.addf": "{0} + {1}",
    "arith.subf": "{0} - {1}",
    "arith.mulf": "{0} * {1}",
    "arith.divf": "{0} / {1}",
    "arith.negf": "-{0}",
    "arith.maximumf": "np.maximum({0}, {1})",
    "arith.minimumf": "np.minimum({0}, {1})",
    "arith.maxnumf": "np.fmax({0}, {1})",
    "arith.minnumf": "np.fmin({0}, {1})",
    "arith.sitofp": "{s0}",
    "arith.uitofp": "{u0}",
    "arith.truncf": "{0}",
    "math.absf": "abs({0})",
    "math.sqrt": "np.sqrt({0})",
}
_RELATIONS = ("==", "!=", "<", "<=", ">", ">=")
_INTEGER_TESTS = [f"{{0}} {sign} {{1}}" for sign in _RELATIONS]
_INTEGER_TESTS += [f"{{u0}} {sign} {{u1}}" for sign in _RELATIONS[2:]]
_ORDERED = [f"{{0}} {sign} {{1}}" for sign in ("==", ">", ">=", "<", "<=")]
_ORDERED += ["{0} < {1} or {0} > {1}", "{0} == {0} and {1} == {1}"]
_EITHER_NAN = "{0} != {0} or {1} != {1}"
_FLOAT_TESTS = ["0", *_ORDERED, *(f"{x} or {_EITHER_NAN}" for x in _ORDERED[:6]), _EITHER_NAN, "1"]


def quotient(a: int, b: int) -> int:
    """Division that truncates."""
    if b == 0:
        raise EmulationError("undefined", "a scalar division by zero follows it")
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def remainder(a: int, b: int) -> int:
    return a - quotient(a, b) * b


def rounded(value: Any, element: str) -> np.float32:
    return np.float32(decode(encode(value, element), element))


def reinterpreted(value: Any, source: str, target: str) -> int | np.float32:
    number = decode(encode(value, source).view(STORED[target]), target)
    return np.float32(number) if is_float(target) else int(number)


NAMES = {"np": np} | {x.__name__: x for x in (quotient, remainder, rounded, reinterpreted)}
"""What the expressions use."""


def _bits(kind: str) -> int:
    return 64 if kind == "index" else int(kind[1:])


def _wrapped(expression: str, kind: str) -> str:
    if kind == "i1":
        return f"({expression}) & 1"
    half = 1 << (_bits(kind) - 1)
    return f"((({expression}) + {half}) & {2 * half - 1}) - {half}"


def constant(op: Op) -> int | np.float32:
    text, kind = str(op.word("value")), op.result_types[0]
    if not is_float(kind):
        return int({"true": 1, "false": 0}.get(text, text))
    if not text.startswith("0x"):
        return rounded(float(text), kind)
    bits = np.array(int(text, 16), f"u{STORED[kind].itemsize}")
    return np.float32(decode(bits.view(STORED[kind]), kind))


def _affine(op: Op) -> str:
    """`floordiv` and `mod` mean what they do in Python."""
    found = re.search(r"affine_map<(.*?) -> \((.*)\)>", op.attributes)
    assert found is not None
    inputs, results = re.findall(r"[ds]\d+", found[1]), found[2]
    if "ceildiv" in results:
        results = re.sub(r"ceildiv (\w+)", r"* -1 // \1 * -1", results)
    results = results.replace("floordiv", "//").replace("mod", "%")
    results = re.sub(r"[ds]\d+", lambda name: f"{{{inputs.index(name[0])}}}", results)
    return results if op.name == "affine.apply" else f"{op.name[-3:]}(({results},))"


def expression(op: Op, operands: list[str]) -> str | None:
    """The Python for a scalar operation, or `None` if `op` is not one."""
    name, source, result = op.name, (op.operand_types or [""])[0], (op.result_types or [""])[0]
    if name in ("affine.apply", "affine.min", "affine.max"):
        template = _affine(op)
    elif name in ("arith.cmpi", "arith.cmpf"):
        tests = _INTEGER_TESTS if name == "arith.cmpi" else _FLOAT_TESTS
        template = f"1 if {tests[int(str(op.word('predicate')))]} else 0"
    elif name in ("arith.bitcast", "hivm.hir.bitcast") and not result.startswith("memref"):
        template = f"reinterpreted({{0}}, {source!r}, {result!r})"
    elif name in ("arith.mului_extended", "arith.mulsi_extended"):
        product = "{u0} * {u1}" if "mului" in name else "{0} * {1}"
        halves = product, f"{product} >> {_bits(result)}"
        template = ", ".join(_wrapped(half, result) for half in halves)
    elif name in _EXACT:
        template = _EXACT[name]
    elif name == "arith.index_cast" and _bits(source) <= _bits(result):
        template = "{s0}"
    elif name in _WRAPPING:
        template = _wrapped(_WRAPPING[name], result)
    elif name in _ROUNDING:
        template = f"rounded({_ROUNDING[name]}, {result!r})"
    else:
        return None
    views = {"s0": f"-{operands[0]}" if source == "i1" else operands[0]} if operands else {}
    if "{u" in template:
        views |= {f"u{i}": f"({x} & {2 ** _bits(source) - 1})" for i, x in enumerate(operands)}
    return template.format(*operands, **views)
