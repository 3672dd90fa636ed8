"""Writing new keys and values into a cache."""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.convert import round_to_int8
from ascend_attn.tiles.floats import clip, row_maximum
from ascend_attn.tiles.memory import Rows, load_rows, store_rows
from ascend_attn.tiles.paging import Scales, static_scales
from ascend_attn.tiles.quantize import TINY, quantize_rows
from ascend_attn.tiles.records import Indices, helper, kernel
from ascend_attn.tiles.schedule import clamp


class Move(NamedTuple):
    """A token's heads from `h` on, and the place in the cache that they go to."""

    b: tl.tensor
    token: tl.tensor
    h: tl.tensor
    heads: tl.tensor
    page: tl.tensor
    row: tl.tensor


@helper
def _round_off(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Round away the last BITS bits. Compiler 1.0.0 would drop a conversion there and back."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits + (1 << (BITS - 1))) & -(1 << BITS)).to(tl.float32, bitcast=True)


@helper
def _narrow_scale(x: tl.tensor, scales: Scales) -> tl.tensor:
    """Each row's scale, as a value that its 16-bit dtype holds exactly."""
    scale = row_maximum(tl.abs(x)) / 127.0
    if scales.ptr.dtype.element_ty == tl.float16:
        # The least step of fp16 is 2^-24, as is the step of fp32 at 0.5.
        scale = (_round_off(clip(scale + 2.0**-24, 0.0, 65504.0), 13) + 0.5) - 0.5
    else:
        scale = _round_off(scale + TINY, 16)
    return scale


@helper
def _quantize(x: tl.tensor, scale: tl.tensor, TO_INT: tl.constexpr) -> tl.tensor:
    return round_to_int8(clip(x.to(tl.float32) / scale, -127.0, 127.0), 1.0, 0, TO_INT)


@helper
def _append(
    new: Rows, cache: Rows, scales: Scales, move: Move, ROWS: tl.constexpr, TO_INT: tl.constexpr
) -> None:
    """The rows of a tile are heads here, so in `new` and `cache` the tokens take their place."""
    x = load_rows(new, move.b, move.token, move.h, move.heads, ROWS)
    if scales.KIND == "token":
        if scales.ptr.dtype.element_ty == tl.float32:
            x, scale = quantize_rows(x.to(tl.float32), TO_INT)
        else:
            scale = _narrow_scale(x.to(tl.float32), scales)
            x = _quantize(x, scale[:, None], TO_INT)
        corner = scales.ptr + (move.page * scales.b + move.row * scales.s + move.h * scales.h)
        rows = tl.arange(0, ROWS)
        tl.store(
            corner + rows * scales.h,
            scale.to(scales.ptr.dtype.element_ty),
            rows < move.heads - move.h,
        )
    elif scales.KIND is not None:
        scale = static_scales(scales, move.h, move.heads, cache, ROWS)
        x = _quantize(x, tl.where(scale == 0, float("inf"), scale), TO_INT)
    store_rows(cache, x, move.page, move.row, move.h, move.heads)


@kernel
def append_tokens(
    k: Rows,
    v: Rows,
    k_cache: Rows,
    v_cache: Rows,
    k_scale: Scales,
    v_scale: Scales,
    slots_ptr: Indices,
    tokens: tl.int32,
    length: tl.int32,
    kv_heads: tl.int32,
    page_size: tl.int64,
    capacity: tl.int64,
    ROWS: tl.constexpr,
    TO_INT: tl.constexpr,
) -> None:
    """A task is ROWS heads of one token. A token whose slot does not exist has no heads."""
    blocks = tl.cdiv(kv_heads, ROWS)
    for task in range(tl.program_id(0), tokens * blocks, tl.num_programs(0)):
        token, h = task // blocks, task % blocks * ROWS
        slot = tl.load(slots_ptr + token).to(tl.int64)
        heads = tl.where((slot >= 0) & (slot < capacity), kv_heads, h)
        slot = clamp(slot, 0, capacity - 1)
        page, row = slot // page_size, slot % page_size
        move: Move = Move(token // length, token % length, h, heads, page, row)
        _append(k, k_cache, k_scale, move, ROWS, TO_INT)
        _append(v, v_cache, v_scale, move, ROWS, TO_INT)
