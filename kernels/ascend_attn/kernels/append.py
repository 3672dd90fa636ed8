"""Writing new keys and values into a cache."""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.convert import round_to_int8
from ascend_attn.tiles.floats import clip
from ascend_attn.tiles.memory import Rows, load_rows, store_rows
from ascend_attn.tiles.paging import Scales, channel_scales
from ascend_attn.tiles.quantize import quantize_rows
from ascend_attn.tiles.records import helper, kernel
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
def _append(
    new: Rows, cache: Rows, scales: Scales, move: Move, ROWS: tl.constexpr, TO_INT: tl.constexpr
) -> None:
    """The rows of a tile are heads here, so in `new` and `cache` the tokens take their place."""
    x = load_rows(new, move.b, move.token, move.h, move.heads, ROWS)
    if scales.KIND == "token":
        x, scale = quantize_rows(x.to(tl.float32), TO_INT)
        corner = scales.ptr + (move.page * scales.b + move.row * scales.s + move.h * scales.h)
        rows = tl.arange(0, ROWS)
        tl.store(corner + rows * scales.h, scale, rows < move.heads - move.h)
    elif scales.KIND == "channel":
        scale = channel_scales(scales, move.h, move.heads, cache, ROWS)
        steps = x.to(tl.float32) / tl.where(scale == 0, float("inf"), scale)
        x = round_to_int8(clip(steps, -127.0, 127.0), 1.0, 0, TO_INT)
    store_rows(cache, x, move.page, move.row, move.h, move.heads)


@kernel
def append_tokens(
    k: Rows,
    v: Rows,
    k_cache: Rows,
    v_cache: Rows,
    k_scale: Scales,
    v_scale: Scales,
    slots_ptr: tl.tensor,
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
