"""Query tiles that hold several heads, so that the heads of a group share one read of K and V.

Row `t * HEADS + h` of a tile is head h of token t. In ascendnpu-ir 1.2.0, a reshape to or from
[tokens, heads] on the vector cores idles one of them, so there only the cube's float Q has one.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.memory import load_rows, store_per_row, store_rows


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
def load_group(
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
        tile = load_rows(ptr, offset, 0, 0, 1, 0, stride_h, heads, HEADS, COLS, WIDTH, UNIT)
    else:
        ptrs, valid = _locate(
            ptr + offset * UNIT, stride_h, stride_s, heads, tokens, HEADS, TOKENS, COLS, WIDTH, UNIT
        )
        tile = tl.reshape(tl.load(ptrs, valid, 0.0), (HEADS * TOKENS, COLS))
    return tile


@triton.jit
def store_run(
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Store a tile's first `count` rows from row `index` of dense results."""
    store_rows(out_ptr, out, index, 0, 0, 1, 0, 1, count, WIDTH, WIDTH)
    store_per_row(lse_ptr + index, lse, 0, 0, count)


@triton.jit
def store_group(
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    index: tl.tensor,
    all_heads: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store the `heads` and `tokens` that exist, from row `index` of dense [tokens, all_heads]."""
    HEADS: tl.constexpr = out.shape[0] // TOKENS
    COLS: tl.constexpr = out.shape[1]
    step = all_heads.to(tl.int64)
    corner = out_ptr + index * WIDTH
    ptrs, valid = _locate(corner, 1, step, heads, tokens, HEADS, TOKENS, COLS, WIDTH, WIDTH)
    tl.store(ptrs, tl.reshape(out.to(out_ptr.dtype.element_ty), (TOKENS, HEADS, COLS)), valid)
    ptrs, valid = _locate(lse_ptr + index, 1, step, heads, tokens, HEADS, TOKENS, 1, 1, 1)
    tl.store(ptrs, tl.reshape(lse, (TOKENS, HEADS, 1)), valid)


@triton.jit
def name_rows(ROWS: tl.constexpr, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's head, and its token less its own number. In fp32, which Ascend compares fast."""
    rows = tl.arange(0, ROWS).to(tl.float32)
    tokens = tl.floor(rows * (1.0 / HEADS))
    return rows - tokens * HEADS, tokens - rows


@triton.jit
def load_per_head(
    ptr: tl.tensor, heads: tl.tensor, row_heads: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """Each row's value, from one value a head."""
    h = tl.arange(0, 8 if HEADS < 8 else HEADS)
    values = tl.load(ptr + h, h < heads, 0.0)
    if row_heads.shape[0] > HEADS:
        is_own = row_heads[:, None] == h.to(tl.float32)[None, :]
        values = tl.sum(tl.where(is_own, values[None, :], 0.0), 1)
    return values
