"""Dots with an int8 cache, whose other operand stays wider: as two int8 terms, or in bf16.

Nothing smooths a stored cache, so a Q or P of 8 bits would add more error than the cache has. The
second dot is nearly free where memory is the bound.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.convert import round_to_int8
from ascend_attn.tiles.quantize import quantize_rows

_FINE_STEPS = tl.constexpr(250)  # In a coarse step. Half of them fit int8, with room for rounding.
# From 128 (0x4300) bf16 counts in ones, so a byte is (128 + its low 7 bits) - (128 + its top bit).
_UNPACK = tl.constexpr("""{
.reg .b32 odd, size, sign, minus;
mov.b32 minus, 0xBF80BF80;
lop3.b32 size, $2, 0x007F007F, 0x43004300, 0xEA;
lop3.b32 sign, $2, 0x00800080, 0x43004300, 0xEA;
shr.u32 odd, $2, 8;
fma.rn.bf16x2 $0, sign, minus, size;
lop3.b32 size, odd, 0x007F007F, 0x43004300, 0xEA;
lop3.b32 sign, odd, 0x00800080, 0x43004300, 0xEA;
fma.rn.bf16x2 $1, sign, minus, size;
}""")


@triton.jit
def split_rows(x: tl.tensor, HOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(coarse, fine, step): each row of `x` is `join_terms(coarse, fine)` times its step."""
    coarse, step = quantize_rows(x, HOW)
    rest = x * (1.0 / step)[:, None] - coarse.to(tl.float32)
    return coarse, round_to_int8(rest, 1.0 * _FINE_STEPS, 0, HOW), step / _FINE_STEPS


@triton.jit
def join_terms(coarse: tl.tensor, fine: tl.tensor) -> tl.tensor:
    """The two terms' dots as one, in fp32. The sum fits int32 for dots up to 512 long."""
    return (coarse * _FINE_STEPS + fine).to(tl.float32)


@triton.jit
def unpack_pairs(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns, in bf16, of an int8 tile that NVIDIA loaded as int16.

    It transposes a dot's operand in hardware only if that has 16 bits, and else byte by byte.
    """
    return tl.inline_asm_elementwise(
        _UNPACK, "=r,=r,r", [pairs], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=2
    )
