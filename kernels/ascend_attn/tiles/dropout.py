"""Dropout from a counter-based generator that stays vectorised on Ascend, where `tl.rand` does not.

Each query and each key of a head gets an odd 32-bit code, a hash of the seed, the head and its
index. A weight's random number is the product of its two codes, modulo 2^32. That is multiply-shift
hashing: one multiplication a score, the same under any tiling, and symmetric in rows and columns.
`reference.keep_mask` is the same function in PyTorch.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.floats import clip

QUERIES = tl.constexpr(0)
KEYS = tl.constexpr(2)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """Chris Wellons's public-domain "lowbias32" hash. Ascend has no unsigned shift."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D
    x = (x ^ ((x >> 15) & 0x1FFFF)) * -0x7B935975
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def dropout_codes(
    seed_ptr: tl.tensor, head: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    """The codes of SIZE of a head's QUERIES or KEYS. The seed is four int32."""
    step = _mix(tl.load(seed_ptr + AXIS) + head) | 1
    origin = _mix(tl.load(seed_ptr + AXIS + 1) + head) + start * step
    return _mix(tl.arange(0, SIZE) * step + origin) | 1


@triton.jit
def kept(row_codes: tl.tensor, col_codes: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """1.0 where a weight's random number is above `threshold`, a whole number, and else 0.0."""
    excess = (row_codes[:, None] * col_codes[None, :]).to(tl.float32) - threshold
    # On Ascend a select takes several more tiles of memory.
    return clip(excess, 0.0, 1.0)
