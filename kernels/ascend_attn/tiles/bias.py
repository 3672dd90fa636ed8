"""What changes a score between the dot and the softmax: softcap, ALiBi and the caller's mask."""

import triton
import triton.language as tl

from ascend_attn.tiles.floats import clip, exp

_LOAD_PAIR = tl.constexpr("ld.global.nc.v2.f32 {$0, $1}, [$2];")
_HUGE = tl.constexpr(1e38)


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """`cap * tanh(x / cap)`.

    One exponential gives an absolute error of 1e-7 * cap, which 16-bit inputs hide at any usual
    cap. PRECISE bounds the relative error instead.
    """
    if PRECISE:
        # Lambert's continued fraction gives tanh(x / 2), cut where fp32 tanh reaches 1.
        half = clip(x * (0.5 / cap), -4.6, 4.6)
        z = half * half
        above = (((z + 990.0) * z + 135135.0) * z + 4729725.0) * z + 34459425.0
        below = (((45.0 * z + 13860.0) * z + 945945.0) * z + 16216200.0) * z + 34459425.0
        t = half * above / below
        capped = (2.0 * cap) * t / (t * t + 1.0)
    else:
        capped = cap - (2.0 * cap) / (exp(x * (2.0 / cap)) + 1.0)
    return capped


@triton.jit
def add_alibi(scores: tl.tensor, slope: tl.tensor, lead: tl.tensor) -> tl.tensor:
    """Add `-slope * |position - key|`, where row 0's position is `lead` past column 0."""
    rows = tl.arange(0, scores.shape[0]).to(tl.float32)
    cols = tl.arange(0, scores.shape[1]).to(tl.float32)
    return scores - slope * tl.abs(rows[:, None] - cols[None, :] + lead.to(tl.float32))


@triton.jit
def _load_direct(ptr: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A vector, straight into the registers of NVIDIA's threads that use it.

    Triton would stage a load in shared memory, behind a barrier that the dot then waits for.
    """
    pairs = ptr + 2 * tl.arange(0, SIZE // 2)
    even, odd = tl.inline_asm_elementwise(
        _LOAD_PAIR, "=f,=f,l", [pairs], (tl.float32, tl.float32), is_pure=True, pack=1
    )
    return tl.interleave(even, odd)


@triton.jit
def _load_dense(
    ptr: tl.tensor,
    row_stride: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    corner = ptr + (row * row_stride + col)
    valid = (rows[:, None] < height - row) & (cols[None, :] < width - col)
    return tl.load(corner + rows[:, None] * row_stride + cols[None, :], mask=valid, other=0)


@triton.jit
def add_mask(
    scores: tl.tensor,
    mask_ptr: tl.tensor,
    offset: tl.tensor,
    row_stride: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    len_q: tl.tensor,
    len_k: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Add the caller's mask, of the head at `offset`.

    KIND is "dense" for a value per score, where a bool arrives as int8. A "key" or "query" mask has
    one value per column or row, and arrives as an fp32 bias that is padded to whole tiles.
    "key_direct" is a key mask that a dot can start from, since no scale comes between them.
    "transposed" is a dense mask whose rows are this tile's columns.
    """
    rows = tl.arange(0, scores.shape[0])
    cols = tl.arange(0, scores.shape[1])
    if KIND == "key_direct":
        mask = _load_direct(mask_ptr + (offset + col), scores.shape[1])[None, :]
    elif KIND == "key":
        # Naming the tile that `offset` is a multiple of lets NVIDIA load values in pairs.
        corner = offset // cols.shape[0] * cols.shape[0] + col
        mask = tl.load(mask_ptr + corner + cols)[None, :]
    elif KIND == "query":
        mask = tl.load(mask_ptr + (offset + row) + rows)[:, None]
    elif KIND == "dense":
        mask = _load_dense(mask_ptr + offset, row_stride, row, col, rows, cols, len_q, len_k)
    else:
        mask = _load_dense(mask_ptr + offset, row_stride, col, row, cols, rows, len_k, len_q)
    bias = mask.to(tl.float32)
    if KIND == "transposed":
        bias = tl.trans(bias)
    if mask.dtype == tl.int8:
        # 1 becomes 0 and 0 overflows to -inf, with no select and no `0 * inf`.
        bias = (bias * _HUGE - _HUGE) * _HUGE
    scores += bias
    return scores


@triton.jit
def scale_and_cap(
    products: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    SCALE_AT: tl.constexpr,
    PRECISE: tl.constexpr,
) -> tl.tensor:
    """Scores before any bias. SCALE_AT is "query", "scores" or "exponent"."""
    if SCALE_AT == "scores":
        products *= scale
    if cap is not None:
        products = soft_cap(products, cap, PRECISE)
    return products


@triton.jit
def add_biases(
    scores: tl.tensor,
    slope: tl.tensor,
    lead: tl.tensor,
    mask_ptr: tl.tensor,
    offset: tl.tensor,
    row_stride: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    len_q: tl.tensor,
    len_k: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """`add_alibi` and then `add_mask`, each if it is given."""
    if slope is not None:
        scores = add_alibi(scores, slope, lead)
    if mask_ptr is not None:
        scores = add_mask(scores, mask_ptr, offset, row_stride, row, col, len_q, len_k, KIND)
    return scores
