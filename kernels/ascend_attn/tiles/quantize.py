"""Turning rows of floats into int8, and the buffers that hold the results for int8 attention."""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.convert import round_to_int8
from ascend_attn.tiles.floats import larger, row_maximum
from ascend_attn.tiles.records import helper
from ascend_attn.tiles.vendor import FOR_ASCEND

KEY_TILE = tl.constexpr(128)
"""Quantised K and V are laid out in tiles of this many keys."""
TINY = tl.constexpr(1e-30)  # The least scale: it keeps an all-zero row from dividing by zero.
FAINT = tl.constexpr(-5000.0)
"""A bias of at most this marks padding, whether it is -1e4, -1e9 or `finfo.min`."""


class Int8Queries(NamedTuple):
    """Q times the scale, with each head padded to a multiple of TILE rows."""

    TILE: tl.constexpr
    ptr: tl.tensor = None
    scale_ptr: tl.tensor = None
    shift_ptr: tl.tensor = None
    """What centring K takes from each row's scores."""


class Int8Keys(NamedTuple):
    """Centred K, with each head padded to whole tiles."""

    COLS: tl.constexpr
    LOAD: tl.constexpr
    AHEAD: tl.constexpr
    """For `load_ahead`, which reads the scales."""
    ptr: tl.tensor = None
    scale_ptr: tl.tensor = None
    mean_ptr: tl.tensor = None
    bias_ptr: tl.tensor = None
    """-inf at the keys that were removed."""


class Int8Values(NamedTuple):
    """V in the same tiles. Without `scale_ptr` it is still float."""

    COLS: tl.constexpr
    LOAD: tl.constexpr
    AHEAD: tl.constexpr
    TRANSPOSED: tl.constexpr
    ptr: tl.tensor = None
    scale_ptr: tl.tensor = None
    sums_ptr: tl.tensor = None
    """128 times the sum of each channel over each tile."""
    size_ptr: tl.tensor = None
    mean_ptr: tl.tensor = None
    """A channel is `(value - mean) / size` before it is quantised."""


@helper
def quantize_rows(x: tl.tensor, HOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Symmetric absmax quantisation: (int8 values, a positive scale per row)."""
    top = larger(row_maximum(tl.abs(x)), TINY)
    return round_to_int8(x, (127.0 / top)[:, None], 0, HOW), top / 127.0


@helper
def _mix_four(x: tl.tensor) -> tl.tensor:
    """Apply (J - 2I) / 2, an orthogonal Hadamard matrix, to a base-4 digit of the channel."""
    CHANNELS: tl.constexpr = x.shape[0]
    ROWS: tl.constexpr = x.shape[1]
    groups = tl.reshape(x, (4, CHANNELS // 4, ROWS))
    groups = tl.sum(groups, 0)[None, :, :] * 0.5 - groups
    return tl.reshape(tl.permute(groups, (1, 0, 2)), (CHANNELS, ROWS))  # The next digit leads.


@helper
def rotate(x: tl.tensor) -> tl.tensor:
    """Spread each channel evenly over 64, which flattens outliers and keeps every dot product.

    The rows become the last axis and the stages a real loop for Ascend, which otherwise fuses the
    reshapes into one with axes of four and pads each of them to 32 bytes.
    """
    x = tl.trans(x)
    if FOR_ASCEND:
        for _ in range(3):
            x = _mix_four(x)
    else:
        x = _mix_four(_mix_four(_mix_four(x)))
    return tl.trans(x)
