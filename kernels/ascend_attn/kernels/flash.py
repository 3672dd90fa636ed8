"""Flash attention, forward."""

import triton.language as tl

from ascend_attn.tiles.bias import add_alibi, add_mask, soft_cap
from ascend_attn.tiles.edges import mask_edges
from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.memory import load_rows, store_per_row, store_rows
from ascend_attn.tiles.schedule import pick_task, place_tile, visible_tiles
from ascend_attn.tiles.softmax import LOG2E, softmax_finish, softmax_start, softmax_step


@kernel
def flash_forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    q_b: tl.int64,
    q_h: tl.int64,
    q_s: tl.int64,
    k_b: tl.int64,
    k_h: tl.int64,
    k_s: tl.int64,
    v_b: tl.int64,
    v_h: tl.int64,
    v_s: tl.int64,
    out_b: tl.int64,
    out_h: tl.int64,
    out_s: tl.int64,
    mask_b: tl.int64,
    mask_h: tl.int64,
    mask_s: tl.int64,
    slopes_b: tl.int32,
    tasks: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    len_q: tl.int32,
    len_k: tl.int32,
    position: tl.int32,
    first: tl.tensor,
    last: tl.tensor,
    scale: tl.float32,
    softcap: tl.tensor,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNIT: tl.constexpr,
    LOAD: tl.constexpr,
    SCALE_AT: tl.constexpr,
    PRECISE_CAP: tl.constexpr,
    MASK: tl.constexpr,
    BYPASS: tl.constexpr,
) -> None:
    """A task is BLOCK_M queries of one head. SCALE_AT is "query", "scores" or "exponent"."""
    for slot in range(tl.program_id(0), tasks, tl.num_programs(0)):
        head, block = pick_task(slot, tasks, tl.cdiv(len_q, BLOCK_M))
        b, h, row = head // heads, head % heads, block * BLOCK_M
        kv_h = h // group
        origin, tiles, end = visible_tiles(
            row, len_q, len_k, first, last, BLOCK_M, BLOCK_N, LOAD == "whole"
        )

        q = load_rows(q_ptr, b, h, row, q_b, q_h, q_s, len_q, BLOCK_M, BLOCK_D, D, UNIT)
        if SCALE_AT == "query":
            q = (q.to(tl.float32) * scale).to(q.dtype)
        log2_scale = None
        if SCALE_AT == "exponent":
            log2_scale = tl.full([BLOCK_M], scale * LOG2E, tl.float32)
        slope = None if slopes_ptr is None else tl.load(slopes_ptr + b * slopes_b + h)
        row_max, row_sum = softmax_start(BLOCK_M)
        acc = tl.full([BLOCK_M, BLOCK_DV], 0.0, tl.float32)

        for tile in range(tiles):
            col, keys = place_tile(origin, tile, end, BLOCK_N)
            k = load_rows(
                k_ptr, b, kv_h, col, k_b, k_h, k_s, len_k, BLOCK_N, BLOCK_D, D, UNIT, LOAD
            )
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if SCALE_AT == "scores":
                scores *= scale
            if softcap is not None:
                scores = soft_cap(scores, softcap, PRECISE_CAP)
            if slope is not None:
                scores = add_alibi(scores, slope, position + row - col)
            if mask_ptr is not None:
                offset = b * mask_b + h * mask_h
                scores = add_mask(scores, mask_ptr, offset, mask_s, row, col, len_q, len_k, MASK)
            scores = mask_edges(scores, edges_ptr, row - col, keys, first, last, BYPASS)

            p, rescale, row_max, row_sum = softmax_step(scores, log2_scale, row_max, row_sum)
            v = load_rows(
                v_ptr, b, kv_h, col, v_b, v_h, v_s, len_k, BLOCK_N, BLOCK_DV, DV, UNIT, LOAD
            )
            acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

        sink = None if sinks_ptr is None else tl.load(sinks_ptr + h)
        out, lse = softmax_finish(acc, log2_scale, row_max, row_sum, sink)
        store_rows(out_ptr, out, b, h, row, out_b, out_h, out_s, len_q, DV, UNIT)
        store_per_row(lse_ptr, lse, head, row, len_q)
