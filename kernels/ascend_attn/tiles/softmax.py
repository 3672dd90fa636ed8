"""The online softmax.

The running maximum starts at the lowest finite float and an excluded key scores -inf. So an
excluded key loses to any finite score, and `score - maximum` is never NaN.

With no maximum, the weights are plain exponentials, and need the range of bf16. A row that leaves
the safe range gets an LSE of NaN, and `launchers.redo` has its task computed again.
"""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.dot import SIGN, accumulate, dot
from ascend_attn.tiles.floats import LOG2E, LOWEST, NEG_INF, clip, exp, larger, row_maximum
from ascend_attn.tiles.records import helper

_LN2 = tl.constexpr(0.6931471805599453)
_COARSE = tl.constexpr(2.0**29)  # From here, a score below the maximum has no weight in any base.
_LEAST_TOTAL = tl.constexpr(2.0**-58)  # Below this, weights times values may have underflowed.
_MOST_TOTAL = tl.constexpr(2.0**120)
_NAN = tl.constexpr(float("nan"))


class Exponent(NamedTuple):
    """How a score becomes a weight."""

    SCALES: tl.constexpr = False
    """Whether the scores still lack a positive scale. NVIDIA applies it here for free, in base 2.

    Ascend has no `exp2`, and a bias of `finfo.min` would overflow in base 2.
    """
    SHIFT: tl.constexpr = "maximum"
    """What is subtracted from the scores: the running "maximum", its "fused" form, or "none"."""
    WEIGHTS: tl.constexpr = None
    """With "fp16" or "bf16", weights are narrowed before their sum, to reach the cube sooner."""


class Softmax(NamedTuple):
    """The running state, with one value per row."""

    top: tl.tensor
    total: tl.tensor
    gain: tl.tensor
    """With SCALES, the scale in base 2."""
    excess: tl.tensor
    """With a fused shift, the weights and sums are 2^excess times too large."""


@helper
def softmax_start(ROWS: tl.constexpr, scale: tl.tensor) -> Softmax:
    """The state before any key. `scale` is a scalar, or has one value per row."""
    zeros = tl.full([ROWS], 0.0, tl.float32)
    return Softmax(tl.full([ROWS], LOWEST, tl.float32), zeros, zeros + scale * LOG2E, zeros)


@helper
def _fused_weights(
    state: Softmax, scores: tl.tensor, top: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each exponent from one of NVIDIA's multiply-adds.

    The maximum's product is rounded, which leaves an excess within 32 of 0. So the weights need
    the range of bf16.
    """
    gain = tl.where(tl.abs(top) < _COARSE, LOG2E, 1.0)
    shift = -(top * gain)
    excess = tl.fma(top, gain, shift)
    weights = tl.exp2(tl.fma(scores, gain[:, None], shift[:, None]))
    return weights, tl.exp2((state.top - top) * LOG2E + (excess - state.excess)), excess


@helper
def softmax_step(
    state: Softmax, scores: tl.tensor, exponent: Exponent
) -> tuple[tl.tensor, tl.tensor, Softmax]:
    """Take in a tile. Returns its weights, the factor for all earlier weights, and the state."""
    excess = state.excess
    if exponent.SHIFT == "none":
        weights = tl.exp2(scores * state.gain[:, None]) if exponent.SCALES else exp(scores)
        top, rescale = state.top, 1.0
    elif exponent.SCALES:
        top = larger(state.top, row_maximum(scores) * state.gain)
        weights = tl.exp2(scores * state.gain[:, None] - top[:, None])
        rescale = tl.exp2(state.top - top)
    else:
        top = larger(state.top, row_maximum(scores))
        if exponent.SHIFT == "fused":
            weights, rescale, excess = _fused_weights(state, scores, top)
        else:
            weights, rescale = exp(scores - top[:, None]), exp(state.top - top)
    narrowed = weights
    if exponent.WEIGHTS is not None:
        narrowed = weights.to(tl.float16 if exponent.WEIGHTS == "fp16" else tl.bfloat16)
    total = state.total * rescale + tl.sum(weights, 1)
    return narrowed, rescale, Softmax(top, total, state.gain, excess)


@helper
def add_values(
    acc: tl.tensor, rescale: tl.tensor, weights: tl.tensor, values: tl.tensor, exponent: Exponent
) -> tl.tensor:
    """The sum of the weighted values, after one more tile. With no shift, it is times SIGN."""
    if exponent.SHIFT == "none":
        acc = accumulate(acc, weights, values)
    else:
        acc = dot(weights.to(values.dtype), values, acc * rescale[:, None])
    return acc


@helper
def _finish_unshifted(
    total: tl.tensor, acc: tl.tensor, sink: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    whole = total if sink is None else total + tl.exp(sink)
    result = acc * (1.0 / whole * SIGN)[:, None]
    safe = (total > _LEAST_TOTAL) & (whole < _MOST_TOTAL)
    lse = tl.where(safe, tl.log(whole), _NAN)
    return result, lse + tl.sum(result, 1) * 0.0  # This is NaN too if the result overflowed.


@helper
def within_range(result: tl.tensor, dtype: tl.constexpr, exponent: Exponent) -> tl.tensor:
    """With no shift, an fp16 V is rounded to bf16, which can carry it past the range of fp16."""
    if exponent.SHIFT == "none" and dtype == tl.float16:
        result = clip(result, -65504.0, 65504.0)
    return result


@helper
def _finish_shifted(
    state: Softmax, acc: tl.tensor, sink: tl.tensor, exponent: Exponent
) -> tuple[tl.tensor, tl.tensor]:
    """A row that saw no key gives zeros, whatever `acc` holds."""
    top, total, share = state.top, state.total, 1.0
    seen = total != 0
    if exponent.SCALES:
        top *= _LN2
    if exponent.SHIFT == "fused":
        share = tl.exp2(-state.excess)
        total *= share
    if sink is None:
        total = tl.where(seen, total, 1.0)
        lse = tl.where(seen, top + tl.log(total), NEG_INF)
    else:
        new_top = larger(top, sink)
        rescale = tl.exp(top - new_top)
        total = tl.where(seen, total * rescale + tl.exp(sink - new_top), 1.0)
        lse = tl.where(seen, new_top + tl.log(total), sink)
        share *= rescale
    return tl.where(seen[:, None], acc * (share / total)[:, None], 0.0), lse


@helper
def softmax_finish(
    state: Softmax, acc: tl.tensor, sink: tl.tensor, exponent: Exponent
) -> tuple[tl.tensor, tl.tensor]:
    """The output and its log-sum-exp."""
    if exponent.SHIFT == "none":
        result, lse = _finish_unshifted(state.total, acc, sink)
    else:
        result, lse = _finish_shifted(state, acc, sink, exponent)
    return result, lse
