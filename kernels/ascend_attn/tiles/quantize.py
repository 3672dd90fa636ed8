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
def row_tops(x: tl.tensor) -> tl.tensor:
    return larger(row_maximum(tl.abs(x)), TINY)


@helper
def quantize_against(
    x: tl.tensor, tops: tl.tensor, HOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """(int8 values, a scale per row), where each row's top becomes 127."""
    return round_to_int8(x, (127.0 / tops)[:, None], 0, HOW), tops / 127.0


@helper
def quantize_rows(x: tl.tensor, HOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Symmetric absmax quantisation: (int8 values, a positive scale per row)."""
    return quantize_against(x, row_tops(x), HOW)


@helper
def _mix_four(x: tl.tensor) -> tl.tensor:
    """Apply (J - 2I) / 2, an orthogonal Hadamard matrix, to a base-4 digit of the channel."""
    CHANNELS: tl.constexpr = x.shape[0]
    ROWS: tl.constexpr = x.shape[1]
    groups = tl.reshape(x, (4, CHANNELS // 4, ROWS))
    groups = tl.sum(groups, 0)[None, :, :] * 0.5 - groups
    return tl.reshape(tl.permute(groups, (1, 0, 2)), (CHANNELS, ROWS))  # The next digit leads.


@helper
def _mix_digit(x: tl.tensor, BEFORE: tl.constexpr) -> tl.tensor:
    """`_mix_four` on the digit that follows BEFORE values, which stays in its place.

    The loop has one trip. Without it, Huawei's compiler fuses the reshapes of all stages into one
    with axes of four, and pads each of them to 32 bytes.
    """
    for _ in range(tl.minimum(tl.num_programs(0), 1)):
        groups = tl.reshape(x, (BEFORE, 4, x.shape[0] * x.shape[1] // BEFORE // 4))
        x = tl.reshape(tl.sum(groups, 1)[:, None, :] * 0.5 - groups, x.shape)
    return x


@helper
def rotate(x: tl.tensor) -> tl.tensor:
    """Spread each channel evenly over 64, which flattens outliers and keeps every dot product."""
    x = tl.trans(x)  # Ascend's vectors then run along the rows.
    if FOR_ASCEND:
        x = _mix_digit(_mix_digit(_mix_digit(x, 1), 4), 16)
    else:
        x = _mix_four(_mix_four(_mix_four(x)))
    return tl.trans(x)
