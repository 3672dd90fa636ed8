"""The online softmax.

The running maximum starts at the lowest finite float and an excluded key scores -inf. So an
excluded key loses to any finite score, and `score - maximum` is never NaN.

`log2_scale` is a positive factor per row that the scores still lack, times log2(e). NVIDIA applies
it in the subtraction, for free. With `None` the scores are final and the exponent is natural:
Ascend has no `exp2`, and a bias of `finfo.min` would overflow in base 2.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.floats import LOG2E, LOWEST, NEG_INF, exp, larger, row_maximum

_LN2 = tl.constexpr(0.6931471805599453)
_COARSE = tl.constexpr(2.0**29)  # From here, a score below the maximum has no weight in any base.


@triton.jit
def softmax_start(ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The running maximum and sum of no keys."""
    return tl.full([ROWS], LOWEST, tl.float32), tl.full([ROWS], 0.0, tl.float32)


@triton.jit
def softmax_step(
    scores: tl.tensor, log2_scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take in a tile: its weights, the factor for all earlier ones, the new maximum and sum."""
    if log2_scale is None:
        new_max = larger(row_max, row_maximum(scores))
        weights = exp(scores - new_max[:, None])
        rescale = exp(row_max - new_max)
    else:
        new_max = larger(row_max, row_maximum(scores) * log2_scale)
        weights = tl.exp2(scores * log2_scale[:, None] - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def fused_step(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, excess: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`softmax_step` on final scores, with each exponent from one of NVIDIA's multiply-adds.

    Rounding the maximum's product leaves a row's weights and sums 2^excess times too large, which
    the caller undoes at the end. `excess` lies within 32 of 0, so weights need the range of bf16.
    """
    new_max = larger(row_max, row_maximum(scores))
    gain = tl.where(tl.abs(new_max) < _COARSE, LOG2E, 1.0)
    shift = -(new_max * gain)
    new_excess = tl.fma(new_max, gain, shift)
    weights = tl.exp2(tl.fma(scores, gain[:, None], shift[:, None]))
    rescale = tl.exp2((row_max - new_max) * LOG2E + (new_excess - excess))
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, 1), new_excess


@triton.jit
def softmax_finish(
    acc: tl.tensor,
    log2_scale: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    sink: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The output and its log-sum-exp. A row that saw no key gives zeros, whatever `acc` holds."""
    seen = row_sum != 0
    if log2_scale is not None:
        row_max *= _LN2
    share = 1.0
    if sink is None:
        row_sum = tl.where(seen, row_sum, 1.0)
        lse = tl.where(seen, row_max + tl.log(row_sum), NEG_INF)
    else:
        new_max = larger(row_max, sink)
        share = tl.exp(row_max - new_max)
        row_sum = tl.where(seen, row_sum * share + tl.exp(sink - new_max), 1.0)
        lse = tl.where(seen, new_max + tl.log(row_sum), sink)
    return tl.where(seen[:, None], acc * (share / row_sum)[:, None], 0.0), lse
