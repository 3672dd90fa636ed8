"""Conversions between fp32 and integers. Every method gives the same bits on its stated range.

"native" uses the conversion unit. "magic" adds a constant that lines the integer up with the low
bits of a float's mantissa and reinterprets, which pays where that unit is slow (before sm_89).
"saturate" is Ascend's, where any other narrowing cast wraps in several steps.
"""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.records import helper
from ascend_attn.tiles.vendor import ascend

_MAGIC = tl.constexpr(1.5 * 2**23)  # Floats near it are one apart.
_MAGIC_BITS = tl.constexpr(0x4B400000)


class Conversions(NamedTuple):
    TO_FLOAT: tl.constexpr
    TO_INT: tl.constexpr


@helper
def int_to_float(x: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """Convert int32 to fp32, exactly for |x| <= 2^22."""
    if HOW == "magic":
        y = (x + _MAGIC_BITS).to(tl.float32, bitcast=True) - _MAGIC
    else:
        y = x.to(tl.float32)
    return y


@helper
def round_to_int8(
    x: tl.tensor, factor: tl.tensor, OFFSET: tl.constexpr, HOW: tl.constexpr
) -> tl.tensor:
    """`round(x * factor) + OFFSET`, ties to even, for an even OFFSET and a result within int8."""
    shifted = x * factor + (_MAGIC + OFFSET)
    if HOW == "magic":
        y = shifted.to(tl.int32, bitcast=True).to(tl.int8)
    elif HOW == "saturate":
        y = ascend.cast(shifted - _MAGIC, tl.int8, overflow_mode="saturate")
    else:
        y = (shifted - _MAGIC).to(tl.int8)
    return y
