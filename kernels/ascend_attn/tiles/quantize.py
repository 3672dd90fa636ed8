"""Turning rows of floats into int8."""

import triton
import triton.language as tl

from ascend_attn.tiles.convert import round_to_int8
from ascend_attn.tiles.floats import larger, row_maximum

TINY = tl.constexpr(1e-30)  # The least scale: it keeps an all-zero row from dividing by zero.


@triton.jit
def quantize_rows(x: tl.tensor, HOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Symmetric absmax quantisation: (int8 values, a positive scale per row)."""
    top = larger(row_maximum(tl.abs(x)), TINY)
    return round_to_int8(x, (127.0 / top)[:, None], 0, HOW), top / 127.0


@triton.jit
def _mix_four(x: tl.tensor) -> tl.tensor:
    """Apply (J - 2I) / 2, an orthogonal Hadamard matrix, to a base-4 digit of the channel."""
    CHANNELS: tl.constexpr = x.shape[0]
    ROWS: tl.constexpr = x.shape[1]
    groups = tl.reshape(x, (4, CHANNELS // 4, ROWS))
    groups = tl.sum(groups, 0)[None, :, :] * 0.5 - groups
    return tl.reshape(tl.permute(groups, (1, 0, 2)), (CHANNELS, ROWS))  # The next digit leads.


@triton.jit
def rotate(x: tl.tensor, UNROLL: tl.constexpr) -> tl.tensor:
    """Spread each channel evenly over 64, which flattens outliers and keeps every dot product.

    The rows become the last axis and the stages a real loop for Ascend, which otherwise fuses the
    reshapes into one with axes of four and pads each of them to 32 bytes.
    """
    x = tl.trans(x)
    if UNROLL:
        x = _mix_four(_mix_four(_mix_four(x)))
    else:
        for _ in range(3):
            x = _mix_four(x)
    return tl.trans(x)


@triton.jit
def interleave_keys(tile: tl.tensor) -> tl.tensor:
    """Reorder each 16 columns from how an NVIDIA dot returns them to how an int8 dot takes them.

    With V stored in this order, P goes from one dot into the next without leaving its threads.
    """
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    split = tl.reshape(tile, (ROWS, COLS // 16, 2, 4, 2))
    return tl.reshape(tl.permute(split, (0, 1, 3, 2, 4)), (ROWS, COLS))
