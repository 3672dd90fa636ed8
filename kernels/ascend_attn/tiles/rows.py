"""The steps of a row op. KIND is "softmax", "l2", "sum" or "absmax".

A row's `top` is what its values are measured against, so that nothing overflows. Its `total` is
the sum of those measured terms. Both keep the reduced axis, with size 1. They reach a row's values
by broadcasting, or through `owners`: the row of each value, where a tile is rows end to end.
"""

import triton.language as tl

from ascend_attn.tiles.floats import LOWEST, NEG_INF, exp, larger, smaller
from ascend_attn.tiles.nvidia import pick
from ascend_attn.tiles.quantize import TINY
from ascend_attn.tiles.records import helper

_HUGE = tl.constexpr(1e30)  # From TINY up to this, 1 / top is a normal float.
_GAIN = tl.constexpr(2.0**32)


@helper
def _locate(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    FLAT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    corner = ptr + (row * tl.cast(stride, tl.int64) + col)
    if FLAT:
        index = tl.arange(0, ROWS * COLS)
        ptrs, valid = corner + index, index < tl.minimum(rows - row, ROWS) * COLS
    else:
        down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
        ptrs = corner + down * tl.cast(stride, tl.int64) + across
        valid = (down < rows - row) & (across < width - col)
    return ptrs, valid


@helper
def load_values(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    FLAT: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """An fp32 tile of a [rows, width] matrix, padded with what KIND ignores.

    FLAT reads adjacent rows of exactly COLS values as one long row, in a single transfer.
    """
    ptrs, valid = _locate(ptr, row, col, stride, rows, width, ROWS, COLS, FLAT)
    tile = tl.load(ptrs, valid, NEG_INF if KIND == "softmax" else 0.0).to(tl.float32)
    return tl.reshape(tile, (ROWS, COLS)) if FLAT else tile


@helper
def store_values(
    ptr: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    FLAT: tl.constexpr,
) -> None:
    """Store the part of a tile that lies inside a dense [rows, width] matrix."""
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    ptrs, valid = _locate(ptr, row, col, width, rows, width, ROWS, COLS, FLAT)
    if FLAT:
        tile = tl.reshape(tile, (ROWS * COLS,))
    tl.store(ptrs, tile.to(ptr.dtype.element_ty), valid)


@helper
def spread(per_row: tl.tensor, owners: tl.tensor) -> tl.tensor:
    return per_row if owners is None else pick(per_row, owners)


@helper
def no_values(ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A top below any other, and a total of nothing."""
    return tl.full([ROWS, COLS], LOWEST, tl.float32), tl.full([ROWS, COLS], 0.0, tl.float32)


@helper
def top_of(x: tl.tensor, AXIS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Always finite for finite or -inf values, and positive unless KIND is "softmax"."""
    if KIND == "sum":
        top = tl.full([1, 1], 1.0, tl.float32)
    elif KIND == "softmax":
        top = larger(tl.reduce(x, AXIS, larger, keep_dims=True), LOWEST)
    else:
        top = larger(tl.reduce(tl.abs(x), AXIS, larger, keep_dims=True), TINY)
        if KIND == "l2":
            top = smaller(top, _HUGE)
    return top


@helper
def terms_of(
    x: tl.tensor, top: tl.tensor, KIND: tl.constexpr, owners: tl.tensor = None
) -> tl.tensor:
    """The result, but for one factor a row."""
    if KIND == "softmax":
        x = exp(x - spread(top, owners))
    elif KIND == "l2":
        x *= spread(1.0 / top, owners)
    return x


@helper
def total_of(terms: tl.tensor, AXIS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    return tl.sum(terms * terms if KIND == "l2" else terms, AXIS, keep_dims=True)


@helper
def rebase(total: tl.tensor, top: tl.tensor, new_top: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A total that was measured against `top`, as measured against a larger one."""
    if KIND == "softmax":
        total *= exp(top - new_top)
    elif KIND == "l2":
        ratio = larger(top, 0.0) / new_top
        total *= ratio * ratio
    return total


@helper
def add_tile(
    x: tl.tensor, top: tl.tensor, total: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The top and total of some rows, once they have taken in more columns."""
    new_top = larger(top, top_of(x, 1, KIND))
    added = total_of(terms_of(x, new_top, KIND), 1, KIND)
    return new_top, rebase(total, top, new_top, KIND) + added


@helper
def divide(
    terms: tl.tensor, total: tl.tensor, KIND: tl.constexpr, owners: tl.tensor = None
) -> tl.tensor:
    """The result. A row whose total is zero gives zeros."""
    size = tl.sqrt(total) if KIND == "l2" else total
    if KIND == "sum":
        # The reciprocal of a subnormal sum would overflow.
        gain = tl.where(size == 0, 0.0, tl.where(tl.abs(size) < TINY, _GAIN, 1.0))
        terms, size = terms * spread(gain, owners), size * gain
    return terms * spread(tl.where(size == 0, 0.0, 1.0 / size), owners)


@helper
def normalize(x: tl.tensor, AXIS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """All the steps, on whole rows."""
    terms = terms_of(x, top_of(x, AXIS, KIND), KIND)
    return divide(terms, total_of(terms, AXIS, KIND), KIND)
