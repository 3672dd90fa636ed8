"""Query tiles that hold several heads, so that the heads of a group share one read of K and V.

Row `t * HEADS + h` of a tile is head h of token t.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.memory import load_rows, store_rows
from ascend_attn.tiles.schedule import clamp


@triton.jit
def find_request(
    starts_ptr: tl.tensor,
    block: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    STEPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """(request, its first token, its length, the block's first row) in a ragged batch.

    Request r has the blocks from `starts[r] // TOKENS + r` on: enough for any lengths, with no sum
    to compute. A spare block gets a row at or past the length. The search takes STEPS halvings.
    """
    request = 0
    for step in range(STEPS):
        probe = tl.minimum(request + (1 << (STEPS - 1 - step)), requests - 1)
        begins = clamp(tl.load(starts_ptr + probe), 0, tokens).to(tl.int32) // TOKENS + probe
        request = tl.where(begins <= block, probe, request)
    start = clamp(tl.load(starts_ptr + request), 0, tokens).to(tl.int32)
    length = clamp(tl.load(starts_ptr + request + 1), start, tokens).to(tl.int32) - start
    row = (block - start // TOKENS - request) * TOKENS
    return request, start, length, tl.where(row < 0, length, row)


@triton.jit
def _locate(
    ptr: tl.tensor,
    stride_h: tl.tensor,
    stride_s: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    t = tl.arange(0, TOKENS)[:, None, None]
    h = tl.arange(0, HEADS)[None, :, None]
    cols = tl.arange(0, COLS)[None, None, :]
    valid = (h < heads) & (t < tokens)
    if WIDTH < COLS:
        valid = valid & (cols < WIDTH)
    return ptr + h * (stride_h * UNIT) + t * (stride_s * UNIT) + cols, valid


@triton.jit
def load_packed(
    ptr: tl.tensor,
    offset: tl.tensor,
    stride_h: tl.tensor,
    stride_s: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """The tile at `offset`, of which `heads` and `tokens` exist; the rest is zero."""
    if TOKENS == 1:
        rows = heads * tl.minimum(tokens, 1)
        tile = load_rows(ptr, offset, 0, 0, 1, 0, stride_h, rows, HEADS, COLS, WIDTH, UNIT)
    else:
        ptrs, valid = _locate(
            ptr + offset * UNIT, stride_h, stride_s, heads, tokens, HEADS, TOKENS, COLS, WIDTH, UNIT
        )
        tile = tl.reshape(tl.load(ptrs, valid, 0.0), (HEADS * TOKENS, COLS))
    return tile


@triton.jit
def store_packed(
    ptr: tl.tensor,
    tile: tl.tensor,
    offset: tl.tensor,
    stride_h: tl.tensor,
    stride_s: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    """Store the `heads` and `tokens` of a tile that exist."""
    HEADS: tl.constexpr = tile.shape[0] // TOKENS
    COLS: tl.constexpr = tile.shape[1]
    if TOKENS == 1:
        rows = heads * tl.minimum(tokens, 1)
        store_rows(ptr, tile, offset, 0, 0, 1, 0, stride_h, rows, WIDTH, UNIT)
    else:
        ptrs, valid = _locate(
            ptr + offset * UNIT, stride_h, stride_s, heads, tokens, HEADS, TOKENS, COLS, WIDTH, UNIT
        )
        tl.store(ptrs, tl.reshape(tile.to(ptr.dtype.element_ty), (TOKENS, HEADS, COLS)), valid)


@triton.jit
def store_per_packed_row(
    ptr: tl.tensor,
    values: tl.tensor,
    stride_s: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    """Store one value a row into a tensor whose heads are dense."""
    HEADS: tl.constexpr = values.shape[0] // TOKENS
    if TOKENS == 1:
        h = tl.arange(0, HEADS)
        tl.store(ptr + h, values, h < heads * tl.minimum(tokens, 1))
    else:
        t = tl.arange(0, TOKENS)[:, None]
        h = tl.arange(0, HEADS)[None, :]
        valid = (h < heads) & (t < tokens)
        tl.store(ptr + t * stride_s + h, tl.reshape(values, (TOKENS, HEADS)), valid)


@triton.jit
def load_per_head(
    ptr: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    """Each row's value, from one value a head."""
    h = tl.arange(0, HEADS)
    values = tl.load(ptr + h, h < heads, 0.0)
    if TOKENS > 1:
        values = tl.reshape(tl.broadcast_to(values[None, :], (TOKENS, HEADS)), (HEADS * TOKENS,))
    return values


@triton.jit
def for_each_head(tile: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """A tile with a row for each token, as one that broadcasts against the packed rows."""
    TOKENS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    if TOKENS > 1:
        copies = tl.broadcast_to(tile[:, None, :], (TOKENS, HEADS, COLS))
        tile = tl.reshape(copies, (HEADS * TOKENS, COLS))
    return tile
