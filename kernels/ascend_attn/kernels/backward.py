"""Flash attention, backward.

Each gradient has one writer, which sums in a fixed order, so there are no atomics and the result is
deterministic. The price is that both kernels rebuild the weights.
"""

import triton.language as tl

from ascend_attn.tiles.bias import add_biases, scale_and_cap
from ascend_attn.tiles.dot import dot
from ascend_attn.tiles.dropout import KEYS, QUERIES, dropout_codes, kept
from ascend_attn.tiles.edges import mask_edges
from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.floats import NEG_INF
from ascend_attn.tiles.gradients import (
    DELTA,
    SHARE,
    SHIFT,
    accumulate,
    rebuild_weights,
    shift_from_lse,
    soft_cap_slope,
    stats_at,
    stats_of_head,
)
from ascend_attn.tiles.memory import load_per_row, load_rows, store_per_row, store_rows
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


@kernel
def flash_backward_q(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    do_ptr: tl.tensor,
    dlse_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    dsinks_ptr: tl.tensor,
    scaled_q_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    stats_ptr: tl.tensor,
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
    do_b: tl.int64,
    do_h: tl.int64,
    do_s: tl.int64,
    dq_b: tl.int64,
    dq_h: tl.int64,
    dq_s: tl.int64,
    mask_b: tl.int64,
    mask_h: tl.int64,
    mask_s: tl.int64,
    slopes_b: tl.int32,
    stats_tiles: tl.int64,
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
    one: tl.tensor,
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
    REFINE: tl.constexpr,
) -> None:
    """A task is BLOCK_M queries of one head.

    It also leaves what the other kernels need of them: their statistics, and Q as the forward pass
    scaled and rounded it. REFINE, which sinks need, sums SHARE and DELTA from the weights.
    `earlier_ptr` is a copy of the statistics to take DELTA from, which lets a second launch give
    dQ the refined one. Reading the buffer that it writes would idle one of Ascend's vector cores.
    """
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
            store_rows(scaled_q_ptr, q, q_at, h, row, dq_b, dq_h, dq_s, rows, D, UNIT)
        do = load_rows(do_ptr, q_at, h, row, do_b, do_h, do_s, rows, BLOCK_M, BLOCK_DV, DV, UNIT)
        out = load_rows(
            out_ptr, q_at, h, row, out_b, out_h, out_s, rows, BLOCK_M, BLOCK_DV, DV, UNIT
        )
        per_row = first_row(spans_ptr, q_at, h, heads, len_q)
        dlse = (
            0.0 if dlse_ptr is None else load_per_row(dlse_ptr + per_row, row, rows, BLOCK_M, 0.0)
        )
        delta = tl.sum(out.to(tl.float32) * do.to(tl.float32), 1) - dlse
        shift = shift_from_lse(
            load_per_row(lse_ptr + per_row, row, rows, BLOCK_M, NEG_INF), SCALE_AT
        )
        stats = stats_of_head(stats_ptr, spans_ptr, b, q_at, h, heads, rows)
        tl.store(stats_at(stats, stats_tiles, row, BLOCK_M, SHIFT), shift)
        if earlier_ptr is not None:
            earlier = stats_of_head(earlier_ptr, spans_ptr, b, q_at, h, heads, rows)
            delta = tl.load(stats_at(earlier, stats_tiles, row, BLOCK_M, DELTA))

        slope = None if slopes_ptr is None else tl.load(slopes_ptr + b * slopes_b + h)
        if seed_ptr is not None:
            q_codes = dropout_codes(seed_ptr, b * heads + h, row, BLOCK_M, QUERIES)
        p_sum = tl.full([BLOCK_M], 0.0, tl.float32)
        ds_sum = tl.full([BLOCK_M], 0.0, tl.float32)
        dq = tl.full([BLOCK_M, BLOCK_D], 0.0, tl.float32)

        for tile in range(tiles):
            col, keys = place_tile(origin, tile, end, BLOCK_N)
            lead = row + moved - col
            k = load_rows(
                k_ptr, k_at, kv_h, col, k_b, k_h, k_s, cols, BLOCK_N, BLOCK_D, D, UNIT, LOAD
            )
            v = load_rows(
                v_ptr, k_at, kv_h, col, v_b, v_h, v_s, cols, BLOCK_N, BLOCK_DV, DV, UNIT, LOAD
            )
            capped = dot(q, tl.trans(k), None)
            dp = dot(do, tl.trans(v), None)
            capped = scale_and_cap(capped, scale, softcap, SCALE_AT, PRECISE_CAP)
            offset = b * mask_b + h * mask_h
            scores = add_biases(
                capped, slope, position + lead, mask_ptr, offset, mask_s, row, col, rows, cols, MASK
            )
            scores = mask_edges(scores, edges_ptr, lead, keys, first, last, BYPASS)
            p = rebuild_weights(scores, shift[:, None], scale, SCALE_AT)

            if seed_ptr is not None:
                k_codes = dropout_codes(seed_ptr, b * heads + h, col, BLOCK_N, KEYS)
                dp *= kept(q_codes, k_codes, threshold) * gain
            ds = p * (dp - delta[:, None])
            if REFINE:
                p_sum += tl.sum(p, 1)
                ds_sum += tl.sum(ds, 1)
            if softcap is not None:
                ds *= soft_cap_slope(capped, softcap)
            dq = accumulate(dq, ds, k, one)

        sink_weight = 0.0
        if sinks_ptr is not None:
            sink_weight = rebuild_weights(tl.load(sinks_ptr + h), shift, 1.0, SCALE_AT)
        if REFINE:
            total = p_sum + sink_weight
            share = 1.0 / tl.where(total == 0, 1.0, total)
            tl.store(stats_at(stats, stats_tiles, row, BLOCK_M, SHARE), share)
            dq *= share[:, None]
            delta = (ds_sum + delta * p_sum) * share - dlse
            if sinks_ptr is not None:
                store_per_row(dsinks_ptr + per_row, -sink_weight * share * delta, 0, row, rows)
        tl.store(stats_at(stats, stats_tiles, row, BLOCK_M, DELTA), delta)
        store_rows(dq_ptr, dq * scale, q_at, h, row, dq_b, dq_h, dq_s, rows, D, UNIT)


@kernel
def flash_backward_kv(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    do_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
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
    do_b: tl.int64,
    do_h: tl.int64,
    do_s: tl.int64,
    dk_b: tl.int64,
    dk_h: tl.int64,
    dk_s: tl.int64,
    dv_b: tl.int64,
    dv_h: tl.int64,
    dv_s: tl.int64,
    mask_b: tl.int64,
    mask_h: tl.int64,
    mask_s: tl.int64,
    slopes_b: tl.int32,
    stats_tiles: tl.int64,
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
    one: tl.tensor,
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
    REFINE: tl.constexpr,
) -> None:
    """A task is BLOCK_M keys of one K head, and takes BLOCK_N queries of its group at a time.

    Tiles are transposed, with a row for each key. So are `position`, `first`, `last` and MASK.
    """
    kv_heads = heads // group
    count = count_tasks(tasks, spans_ptr, kv_heads)
    for slot in range(tl.program_id(0), count, tl.num_programs(0)):
        b, kv_h, row = pick_block(slot, count, spans_ptr, owners_ptr, kv_heads, len_k, BLOCK_M)
        k_at, rows = find_sequence(spans_ptr, b, len_k, OUTER)
        q_at, cols = find_sequence(spans_ptr, b, len_q, INNER)
        moved = end_alignment(rows, cols, align_ends)
        origin, tiles, end = visible_tiles(
            row + moved, rows + moved, cols, first, last, BLOCK_M, BLOCK_N, LOAD == "whole"
        )

        k = load_rows(k_ptr, k_at, kv_h, row, k_b, k_h, k_s, rows, BLOCK_M, BLOCK_D, D, UNIT)
        v = load_rows(v_ptr, k_at, kv_h, row, v_b, v_h, v_s, rows, BLOCK_M, BLOCK_DV, DV, UNIT)
        dk = tl.full([BLOCK_M, BLOCK_D], 0.0, tl.float32)
        dv = tl.full([BLOCK_M, BLOCK_DV], 0.0, tl.float32)

        for step in range(group * tiles):
            h, tile = kv_h * group + step // tiles, step % tiles
            col, queries = place_tile(origin, tile, end, BLOCK_N)
            if LOAD != "whole":  # Saying that tiles are aligned lets NVIDIA load wider.
                col = col // BLOCK_N * BLOCK_N
            lead = row + moved - col
            q = load_rows(q_ptr, q_at, h, col, q_b, q_h, q_s, cols, BLOCK_N, BLOCK_D, D, UNIT, LOAD)
            do = load_rows(
                do_ptr, q_at, h, col, do_b, do_h, do_s, cols, BLOCK_N, BLOCK_DV, DV, UNIT, LOAD
            )
            stats = stats_of_head(stats_ptr, spans_ptr, b, q_at, h, heads, cols)
            shift = tl.load(stats_at(stats, stats_tiles, col, BLOCK_N, SHIFT))
            delta = tl.load(stats_at(stats, stats_tiles, col, BLOCK_N, DELTA))
            slope = None if slopes_ptr is None else tl.load(slopes_ptr + b * slopes_b + h)

            capped = dot(k, tl.trans(q), None)
            dp = dot(v, tl.trans(do), None)
            capped = scale_and_cap(capped, scale, softcap, SCALE_AT, PRECISE_CAP)
            offset = b * mask_b + h * mask_h
            scores = add_biases(
                capped, slope, position + lead, mask_ptr, offset, mask_s, row, col, rows, cols, MASK
            )
            scores = mask_edges(scores, edges_ptr, lead, queries, first, last, BYPASS)
            p = rebuild_weights(scores, shift[None, :], scale, SCALE_AT)
            if REFINE:
                p *= tl.load(stats_at(stats, stats_tiles, col, BLOCK_N, SHARE))[None, :]

            used = p
            if seed_ptr is not None:
                k_codes = dropout_codes(seed_ptr, b * heads + h, row, BLOCK_M, KEYS)
                q_codes = dropout_codes(seed_ptr, b * heads + h, col, BLOCK_N, QUERIES)
                keep = kept(k_codes, q_codes, threshold)
                used = p * keep
                dp *= keep * gain
            ds = p * (dp - delta[None, :])
            if softcap is not None:
                ds *= soft_cap_slope(capped, softcap)
            dv = accumulate(dv, used, do, one)
            dk = accumulate(dk, ds, q, one)

        if SCALE_AT != "query":
            dk *= scale
        if seed_ptr is not None:
            dv *= gain
        store_rows(dk_ptr, dk, k_at, kv_h, row, dk_b, dk_h, dk_s, rows, D, UNIT)
        store_rows(dv_ptr, dv, k_at, kv_h, row, dv_b, dv_h, dv_s, rows, DV, UNIT)
