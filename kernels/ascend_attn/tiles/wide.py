"""Dots with an int8 cache, whose other operand stays wider: as two int8 terms, or in bf16.

Nothing smooths a stored cache, so a Q or P of 8 bits would add more error than the cache has. The
second dot is nearly free where memory is the bound.
"""

import triton.language as tl

from ascend_attn.tiles.convert import round_to_int8
from ascend_attn.tiles.quantize import quantize_rows
from ascend_attn.tiles.records import helper

_FINE_STEPS = tl.constexpr(250)  # In a coarse step. Half of them fit int8, with room for rounding.


@helper
def split_rows(x: tl.tensor, HOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(coarse, fine, step): each row of `x` is `join_terms(coarse, fine)` times its step."""
    coarse, step = quantize_rows(x, HOW)
    rest = x * (1.0 / step)[:, None] - coarse.to(tl.float32)
    return coarse, round_to_int8(rest, 1.0 * _FINE_STEPS, 0, HOW), step / _FINE_STEPS


@helper
def join_terms(coarse: tl.tensor, fine: tl.tensor) -> tl.tensor:
    """The two terms' dots as one, in fp32. The sum fits int32 for dots up to 512 long."""
    return (coarse * _FINE_STEPS + fine).to(tl.float32)
