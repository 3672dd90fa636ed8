"""Flash attention, forward."""

import triton.language as tl

from ascend_attn.tiles.bias import add_biases, scale_and_cap
from ascend_attn.tiles.dot import dot
from ascend_attn.tiles.dropout import KEYS, QUERIES, dropout_codes, kept
from ascend_attn.tiles.edges import mask_edges
from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.floats import LOG2E
from ascend_attn.tiles.formats import round_to_format
from ascend_attn.tiles.memory import load_rows, store_per_row, store_rows
from ascend_attn.tiles.packing import (
    INNER,
    OUTER,
    count_tasks,
    end_alignment,
    find_sequence,
    first_row,
    pick_block,
)
from ascend_attn.tiles.schedule import place_tile, visible_tiles
from ascend_attn.tiles.softmax import fused_step, softmax_finish, softmax_start, softmax_step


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
    seed_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    owners_ptr: tl.tensor,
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
    align_ends: tl.tensor,
    scale: tl.float32,
    softcap: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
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
    FUSED: tl.constexpr,
    MASK: tl.constexpr,
    EDGES: tl.constexpr,
    BYPASS: tl.constexpr,
    P_FORMAT: tl.constexpr,
) -> None:
    """A task is BLOCK_M queries of one head. For packed sequences, a length counts all tokens."""
    count = count_tasks(tasks, spans_ptr, heads)
    for slot in range(tl.program_id(0), count, tl.num_programs(0)):
        b, h, row = pick_block(slot, count, spans_ptr, owners_ptr, heads, len_q, BLOCK_M)
        q_at, rows = find_sequence(spans_ptr, b, len_q, OUTER)
        k_at, cols = find_sequence(spans_ptr, b, len_k, INNER)
        kv_h, moved = h // group, end_alignment(rows, cols, align_ends)
        origin, tiles, end = visible_tiles(
            row + moved, rows + moved, cols, first, last, BLOCK_M, BLOCK_N, LOAD == "whole"
        )

        q = load_rows(q_ptr, q_at, h, row, q_b, q_h, q_s, rows, BLOCK_M, BLOCK_D, D, UNIT)
        if SCALE_AT == "query":
            q = (q.to(tl.float32) * scale).to(q.dtype)
        log2_scale = None
        if SCALE_AT == "exponent":
            log2_scale = tl.full([BLOCK_M], scale * LOG2E, tl.float32)
        slope = None if slopes_ptr is None else tl.load(slopes_ptr + b * slopes_b + h)
        if seed_ptr is not None:
            q_codes = dropout_codes(seed_ptr, b * heads + h, row, BLOCK_M, QUERIES)
        row_max, row_sum = softmax_start(BLOCK_M)
        if FUSED:
            excess = tl.full([BLOCK_M], 0.0, tl.float32)
        acc = tl.full([BLOCK_M, BLOCK_DV], 0.0, tl.float32)

        for tile in range(tiles):
            col, keys = place_tile(origin, tile, end, BLOCK_N)
            lead = row + moved - col
            k = load_rows(
                k_ptr, k_at, kv_h, col, k_b, k_h, k_s, cols, BLOCK_N, BLOCK_D, D, UNIT, LOAD
            )
            scores = dot(q, tl.trans(k), None)
            scores = scale_and_cap(scores, scale, softcap, SCALE_AT, PRECISE_CAP)
            offset = b * mask_b + h * mask_h
            scores = add_biases(
                scores, slope, position + lead, mask_ptr, offset, mask_s, row, col, rows, cols, MASK
            )
            if EDGES:
                scores = mask_edges(scores, edges_ptr, lead, keys, first, last, BYPASS)

            if FUSED:
                p, rescale, row_max, row_sum, excess = fused_step(scores, row_max, row_sum, excess)
            else:
                p, rescale, row_max, row_sum = softmax_step(scores, log2_scale, row_max, row_sum)
            p = round_to_format(p, P_FORMAT)
            if seed_ptr is not None:
                k_codes = dropout_codes(seed_ptr, b * heads + h, col, BLOCK_N, KEYS)
                p *= kept(q_codes, k_codes, threshold)
            v = load_rows(
                v_ptr, k_at, kv_h, col, v_b, v_h, v_s, cols, BLOCK_N, BLOCK_DV, DV, UNIT, LOAD
            )
            acc = dot(p.to(v.dtype), v, acc * rescale[:, None])

        if FUSED:
            acc, row_sum = acc * tl.exp2(-excess)[:, None], row_sum * tl.exp2(-excess)
        if seed_ptr is not None:
            acc *= gain
        sink = None if sinks_ptr is None else tl.load(sinks_ptr + h)
        out, lse = softmax_finish(acc, log2_scale, row_max, row_sum, sink)
        store_rows(out_ptr, out, q_at, h, row, out_b, out_h, out_s, rows, DV, UNIT)
        store_per_row(lse_ptr + first_row(spans_ptr, q_at, h, heads, len_q), lse, 0, row, rows)
