"""Rounding probabilities to 8-bit float formats, by arithmetic: A2 has neither in hardware.

`big - (big - p)` is `p` rounded to the spacing of the floats around `big`, ties to even. With
`big = p * 2^20` that keeps three mantissa bits, and each doubling drops one. Nothing here reads a
float's bits: in ascendnpu-ir 1.2.0 each reinterpretation takes another whole tile of memory.
"""

import triton.language as tl

from ascend_attn.tiles.floats import larger, smaller
from ascend_attn.tiles.records import helper

P_FORMATS = ("fp8_e4m3", "hif8")


@helper
def _drop_a_bit_below(size: tl.tensor, p: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """Raise the exponent of `size` by one where `p` is below EDGE, a power of two."""
    return larger(p, smaller(size * 2.0, 1.5 * EDGE))


@helper
def round_to_format(p: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The value of FORMAT nearest to each fp32 `p` from 0 to 16, in fp32. `None` keeps `p`.

    Every result is exact in fp16 and bf16 too.
    """
    # Each bound is 1.5 times a power of two, so that `big - p` keeps the exponent of `big`.
    if FORMAT == "fp8_e4m3":
        big = larger(p, 1.5 * 2.0**-6) * 2.0**20  # Subnormals keep the spacing of 2^-6.
        p = big - (big - p)
    elif FORMAT == "hif8":
        size = _drop_a_bit_below(larger(p, 1.5 * 2.0**-22), p, 2.0**-15)
        size = _drop_a_bit_below(size, p, 2.0**-7)
        big = _drop_a_bit_below(size, p, 2.0**-3) * 2.0**20
        # The next float breaks ties the other way, and HiFloat8 takes the larger.
        after = big + big * (1.25 * 2.0**-24)
        p = larger(big - (big - p), after - (after - p))
    return p
