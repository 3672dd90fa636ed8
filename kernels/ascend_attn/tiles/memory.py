"""Loads and stores: the only code that knows where a tensor ends.

The caller's tensors are strided. Their strides arrive in multiples of `UNIT` elements, which tells
the compiler their alignment without specialising on values that change with the length. Our own
buffers are dense and padded, and are read and written in whole blocks.
"""

import triton
import triton.language as tl

_MASKED = tl.constexpr("masked")  # Triton 3.6 cannot pass a plain string as a default.
RAGGED_ROWS = tl.constexpr(2**30)


@triton.jit
def _locate(
    ptr: tl.tensor,
    offset: tl.tensor,
    stride: tl.tensor,
    rows_left: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    valid = rows < rows_left
    if WIDTH < COLS:
        valid = valid & (cols < WIDTH)
    return ptr + offset * UNIT + rows * (stride * UNIT) + cols, valid


@triton.jit
def load_rows(
    ptr: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    stride_b: tl.tensor,
    stride_h: tl.tensor,
    stride_s: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    HOW: tl.constexpr = _MASKED,
) -> tl.tensor:
    """A [ROWS, COLS] tile of a [B, H, length, WIDTH] tensor, zero outside the tensor.

    HOW is "masked"; "whole" when the tile is known to lie inside; "descriptor" when `ptr` is a
    Hopper tensor descriptor; "ragged" when it is one of packed sequences; or "staged", a masked
    load that is safe to feed to an Ascend dot.
    """
    if HOW == "descriptor":
        tile = ptr.load([batch, head, row, 0]).reshape(ROWS, COLS)
    elif HOW == "ragged":
        # The sequence's end is moved onto the descriptor's, where the hardware fills in zeros.
        tile = ptr.load([RAGGED_ROWS, batch + length, head, RAGGED_ROWS - length + row, 0])
        tile = tile.reshape(ROWS, COLS)
    else:
        offset = batch * stride_b + head * stride_h + row * stride_s
        ptrs, valid = _locate(ptr, offset, stride_s, length - row, ROWS, COLS, WIDTH, UNIT)
        tile = tl.load(ptrs) if HOW == "whole" and WIDTH == COLS else tl.load(ptrs, valid, 0.0)
    if HOW == "staged":
        # The compiler shrinks a dot to the valid rows of a masked operand, yet copies out the full
        # result, so the rest is stale and may be NaN. A vector operation hides the mask from it.
        # The condition is always true, but the compiler cannot know that.
        tile = tl.where(length > 0, tile, tl.zeros_like(tile))
    return tile


@triton.jit
def store_rows(
    ptr: tl.tensor,
    tile: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    stride_b: tl.tensor,
    stride_h: tl.tensor,
    stride_s: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    """Store the part of a tile that lies inside a [B, H, length, WIDTH] tensor."""
    offset = batch * stride_b + head * stride_h + row * stride_s
    ptrs, valid = _locate(
        ptr, offset, stride_s, length - row, tile.shape[0], tile.shape[1], WIDTH, UNIT
    )
    tl.store(ptrs, tile.to(ptr.dtype.element_ty), mask=valid)


@triton.jit
def store_per_row(
    ptr: tl.tensor, values: tl.tensor, head: tl.tensor, row: tl.tensor, length: tl.tensor
) -> None:
    """Store one value a row into a dense [heads, length] tensor."""
    rows = tl.arange(0, values.shape[0])
    tl.store(
        ptr + (tl.cast(head, tl.int64) * length + row) + rows, values, mask=rows < length - row
    )


@triton.jit
def load_per_row(
    ptr: tl.tensor, row: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, OTHER: tl.constexpr
) -> tl.tensor:
    """One value a row from a vector of `length`, and OTHER past its end."""
    rows = tl.arange(0, ROWS)
    return tl.load(ptr + row + rows, mask=rows < length - row, other=OTHER)


@triton.jit
def store_tile(
    ptr: tl.tensor,
    tile: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> None:
    """Store the part of a tile that lies inside a dense [heads, height, width] tensor."""
    rows = tl.arange(0, tile.shape[0])[:, None]
    cols = tl.arange(0, tile.shape[1])[None, :]
    stride = tl.cast(width, tl.int64)
    corner = ptr + ((tl.cast(head, tl.int64) * height + row) * stride + col)
    valid = (rows < height - row) & (cols < width - col)
    tl.store(corner + rows * stride + cols, tile.to(ptr.dtype.element_ty), mask=valid)


@triton.jit
def vector_at(ptr: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Pointers to vector number `index` of a dense buffer."""
    return ptr + tl.cast(index, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def block_at(ptr: tl.tensor, index: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """Pointers to block number `index` of a dense buffer."""
    corner = ptr + tl.cast(index, tl.int64) * (ROWS * COLS)
    return corner + tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def load_per_column(ptr: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Vector number `index` of a dense buffer, as a [1, SIZE] tile."""
    return tl.load(vector_at(ptr, index, SIZE))[None, :]


@triton.jit
def load_block(
    ptr: tl.tensor, index: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, HOW: tl.constexpr
) -> tl.tensor:
    """Block number `index` of a dense buffer; HOW is "whole" or "descriptor"."""
    if HOW == "descriptor":
        block = ptr.load([index * ROWS, 0])
    else:
        block = tl.load(block_at(ptr, index, ROWS, COLS))
    return block
