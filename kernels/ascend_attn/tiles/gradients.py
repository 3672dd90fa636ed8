"""What the backward kernels share: rebuilding weights, and the statistics that go with each query.

The statistics are planes of one fp32 buffer, each head padded to STATS_TILE:

- SHIFT is the LSE, in the base of the exponential, and the largest float for a row with no weight.
- DELTA is `out . d_out - d_lse`, so that a score's gradient is `p * (dp - delta)`.
- SHARE is one over the sum of the weights that SHIFT gives. It is not 1 where the LSE has lost the
  row's sum to rounding, as in `finfo.min + log(n)`.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.dot import dot
from ascend_attn.tiles.floats import LOG2E, NEG_INF, exp
from ascend_attn.tiles.packing import first_tile

STATS_TILE = tl.constexpr(128)
SHIFT = tl.constexpr(0)
DELTA = tl.constexpr(1)
SHARE = tl.constexpr(2)
_LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def stats_of_head(
    stats_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    b: tl.tensor,
    at: tl.tensor,
    h: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    """A pointer to a head's first query in plane 0."""
    tile = first_tile(spans_ptr, b, at, h, heads, length, STATS_TILE)
    return stats_ptr + tl.cast(tile, tl.int64) * STATS_TILE


@triton.jit
def stats_at(
    head_ptr: tl.tensor, tiles: tl.tensor, row: tl.tensor, SIZE: tl.constexpr, PLANE: tl.constexpr
) -> tl.tensor:
    """Pointers to SIZE queries of a head, in a buffer of `tiles` tiles a plane."""
    return head_ptr + (tiles * (PLANE * STATS_TILE) + row) + tl.arange(0, SIZE)


@triton.jit
def shift_from_lse(lse: tl.tensor, SCALE_AT: tl.constexpr) -> tl.tensor:
    """SHIFT. Subtracting an LSE of -inf from an excluded key's score would give NaN."""
    return tl.where(lse == NEG_INF, _LARGEST, lse * LOG2E if SCALE_AT == "exponent" else lse)


@triton.jit
def rebuild_weights(
    scores: tl.tensor, shift: tl.tensor, scale: tl.tensor, SCALE_AT: tl.constexpr
) -> tl.tensor:
    """The softmax's weights, but for SHARE."""
    if SCALE_AT == "exponent":
        weights = tl.exp2(scores * (scale * LOG2E) - shift)
    else:
        weights = exp(scores - shift)
    return weights


@triton.jit
def soft_cap_slope(capped: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """The derivative of `soft_cap`, from its result."""
    tanh = capped * (1.0 / cap)
    return 1.0 - tanh * tanh


@triton.jit
def accumulate(acc: tl.tensor, a: tl.tensor, b: tl.tensor, one: tl.tensor) -> tl.tensor:
    """`acc + a @ b`, with `a` narrowed to the dtype of `b`.

    ascendnpu-ir 1.2.0 keeps a plain running sum of dots in L0C, which overflows. A factor that is
    1 only at run time moves the sum to the vector cores.
    """
    if one is None:
        acc = dot(a.to(b.dtype), b, acc)
    else:
        acc += dot(a.to(b.dtype), b, None) * one
    return acc
