"""Writing new keys and values into a cache."""

import triton
import triton.language as tl

from ascend_attn.tiles.convert import round_to_int8
from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.floats import clip
from ascend_attn.tiles.memory import load_rows, store_rows
from ascend_attn.tiles.quantize import quantize_rows
from ascend_attn.tiles.schedule import clamp


@triton.jit
def _encode(
    x: tl.tensor,
    scale_ptr: tl.tensor,
    offset: tl.tensor,
    stride_h: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    TO_INT: tl.constexpr,
) -> tl.tensor:
    """A token's heads as the cache holds them. Scales per token are stored from `offset`."""
    ROWS: tl.constexpr = x.shape[0]
    if SCALE == "token":
        x, scale = quantize_rows(x.to(tl.float32), TO_INT)
        rows = tl.arange(0, ROWS)
        tl.store(
            scale_ptr + (offset + head * stride_h) + rows * stride_h, scale, rows < heads - head
        )
    elif SCALE == "channel":
        scale = load_rows(scale_ptr, 0, 0, head, 0, 0, stride_h, heads, ROWS, x.shape[1], WIDTH, 1)
        steps = x.to(tl.float32) / tl.where(scale == 0, float("inf"), scale)
        x = round_to_int8(clip(steps, -127.0, 127.0), 1.0, 0, TO_INT)
    return x


@kernel
def append_tokens(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    k_b: tl.int64,
    k_h: tl.int64,
    k_s: tl.int64,
    v_b: tl.int64,
    v_h: tl.int64,
    v_s: tl.int64,
    k_cache_b: tl.int64,
    k_cache_h: tl.int64,
    k_cache_s: tl.int64,
    v_cache_b: tl.int64,
    v_cache_h: tl.int64,
    v_cache_s: tl.int64,
    k_scale_b: tl.int64,
    k_scale_h: tl.int64,
    k_scale_s: tl.int64,
    v_scale_b: tl.int64,
    v_scale_h: tl.int64,
    v_scale_s: tl.int64,
    tasks: tl.int32,
    length: tl.int32,
    kv_heads: tl.int32,
    page_size: tl.int64,
    slots: tl.int64,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    ROWS: tl.constexpr,
    UNIT: tl.constexpr,
    K_SCALE: tl.constexpr,
    V_SCALE: tl.constexpr,
    TO_INT: tl.constexpr,
) -> None:
    """A task is ROWS heads of one token. A token whose slot does not exist has no heads."""
    blocks = tl.cdiv(kv_heads, ROWS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        token, h = task // blocks, task % blocks * ROWS
        b, s = token // length, token % length
        slot = tl.load(slots_ptr + token).to(tl.int64)
        heads = tl.where((slot >= 0) & (slot < slots), kv_heads, h)
        slot = clamp(slot, 0, slots - 1)
        page, row = slot // page_size, slot % page_size

        k = load_rows(k_ptr, b, s, h, k_b, k_s, k_h, heads, ROWS, BLOCK_D, D, UNIT)
        at = page * k_scale_b + row * k_scale_s
        k = _encode(k, k_scale_ptr, at, k_scale_h, h, heads, D, K_SCALE, TO_INT)
        store_rows(k_cache_ptr, k, page, row, h, k_cache_b, k_cache_s, k_cache_h, heads, D, UNIT)

        v = load_rows(v_ptr, b, s, h, v_b, v_s, v_h, heads, ROWS, BLOCK_DV, DV, UNIT)
        at = page * v_scale_b + row * v_scale_s
        v = _encode(v, v_scale_ptr, at, v_scale_h, h, heads, DV, V_SCALE, TO_INT)
        store_rows(v_cache_ptr, v, page, row, h, v_cache_b, v_cache_s, v_cache_h, heads, DV, UNIT)
