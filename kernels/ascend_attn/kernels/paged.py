"""Attention over a KV cache: float, int8 or latent."""

import triton.language as tl

from ascend_attn.tiles.bias import add_alibi, soft_cap
from ascend_attn.tiles.edges import mask_edges
from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.formats import round_to_format
from ascend_attn.tiles.groups import (
    find_request,
    for_each_head,
    load_packed,
    load_per_head,
    store_packed,
    store_per_packed_row,
)
from ascend_attn.tiles.memory import load_rows
from ascend_attn.tiles.paging import find_keys, load_scales, put_columns, split_tiles, take_columns
from ascend_attn.tiles.schedule import clamp, pick_task, visible_tiles
from ascend_attn.tiles.softmax import NEG_INF, softmax_finish, softmax_start, softmax_step
from ascend_attn.tiles.wide import join_terms, split_rows


@kernel
def paged_forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_rope_ptr: tl.tensor,
    k_rope_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_b: tl.int64,
    q_h: tl.int64,
    q_s: tl.int64,
    k_b: tl.int64,
    k_h: tl.int64,
    k_s: tl.int64,
    v_b: tl.int64,
    v_h: tl.int64,
    v_s: tl.int64,
    q_rope_b: tl.int64,
    q_rope_h: tl.int64,
    q_rope_s: tl.int64,
    k_rope_b: tl.int64,
    k_rope_s: tl.int64,
    k_scale_b: tl.int64,
    k_scale_h: tl.int64,
    k_scale_s: tl.int64,
    v_scale_b: tl.int64,
    v_scale_h: tl.int64,
    v_scale_s: tl.int64,
    out_b: tl.int64,
    out_h: tl.int64,
    out_s: tl.int64,
    table_b: tl.int64,
    slopes_b: tl.int32,
    tasks: tl.int32,
    blocks: tl.int32,
    splits: tl.int32,
    requests: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    tokens: tl.int32,
    pages: tl.int32,
    capacity: tl.int32,
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.float32,
    softcap: tl.tensor,
    D: tl.constexpr,
    DV: tl.constexpr,
    DR: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_DR: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TOKENS: tl.constexpr,
    PIECE: tl.constexpr,
    PAGE: tl.constexpr,
    UNIT: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
    K_SCALE: tl.constexpr,
    V_SCALE: tl.constexpr,
    INTEGER_PV: tl.constexpr,
    PRECISE_CAP: tl.constexpr,
    P_FORMAT: tl.constexpr,
    ON_CUBE: tl.constexpr,
    TO_INT: tl.constexpr,
) -> None:
    """A task is one split of the keys, for TOKENS tokens of some heads of one group.

    K_SCALE and V_SCALE are "channel", "token" or, for a float cache, `None`. The rotary pair adds
    to the scores. Without `v_ptr` the keys are the values too. The LSE is laid out like the output,
    and splits lead the axes of both.
    """
    HEADS: tl.constexpr = BLOCK_M // TOKENS
    DOT: tl.constexpr = tl.float32 if K_SCALE is None else tl.int32
    down, across = tl.arange(0, PIECE)[:, None], tl.arange(0, PIECE)
    head_blocks = tl.cdiv(group, HEADS)

    for slot in range(tl.program_id(0), tasks, tl.num_programs(0)):
        rest, block = pick_task(slot, tasks, blocks)
        member, rest = rest % head_blocks * HEADS, rest // head_blocks
        kv_h, rest = rest % kv_heads, rest // kv_heads
        split, b = rest % splits, rest // splits
        if starts_ptr is None:
            request, start, len_q, row = b, 0, tokens, block * TOKENS
        else:
            request, start, len_q, row = find_request(
                starts_ptr, block, requests, tokens, TOKENS, SEARCH_STEPS
            )
        h, token = kv_h * group + member, tl.minimum(start + row, tokens - 1)
        heads, rows = group - member, tl.maximum(len_q - row, 0)

        len_k = clamp(tl.load(lengths_ptr + request), 0, capacity).to(tl.int32)
        position = len_k - len_q
        first = None if left is None else position - left
        last = None if right is None else position + right
        low = None if left is None else row + first
        origin, tiles, end = visible_tiles(
            row, len_q, tl.maximum(len_k, 1), first, last, TOKENS, BLOCK_N, False
        )
        skipped, tiles = split_tiles(tiles, split, splits)
        # A task with no keys still makes one trip, which reads nothing.
        idle = (tiles == 0) | (rows == 0) | (len_k == 0)
        origin = tl.where(idle, 0, origin + skipped * BLOCK_N)
        tiles, end = tl.where(idle, 1, tiles), tl.where(idle, 0, end)
        table = None if table_ptr is None else table_ptr + request * table_b

        loaded = tl.maximum(
            rows, 1
        )  # On Ascend a dot shrinks to what is read, and must not vanish.
        at = b * q_b + h * q_h + token * q_s
        q = load_packed(q_ptr, at, q_h, q_s, heads, loaded, HEADS, TOKENS, BLOCK_D, D, UNIT)
        if q_rope_ptr is not None:
            at = b * q_rope_b + h * q_rope_h + token * q_rope_s
            q_rope = load_packed(
                q_rope_ptr, at, q_rope_h, q_rope_s, heads, loaded, HEADS, TOKENS, BLOCK_DR, DR, UNIT
            )
        if K_SCALE is not None:
            q = q.to(tl.float32) * scale
            if K_SCALE == "channel":
                q *= load_rows(k_scale_ptr, 0, kv_h, 0, 0, k_scale_h, 0, 1, 1, BLOCK_D, D, 1)
            q, q_fine, q_step = split_rows(q, TO_INT)
        if slopes_ptr is not None:
            slopes = load_per_head(slopes_ptr + (request * slopes_b + h), heads, HEADS, TOKENS)
        row_max, row_sum = softmax_start(BLOCK_M)
        acc = tl.full([BLOCK_M, BLOCK_DV], 0.0, tl.float32)

        for tile in range(tiles):
            col = origin + tile * BLOCK_N
            scores = tl.full([BLOCK_M, BLOCK_N], 0, DOT)
            fine = tl.full([BLOCK_M, BLOCK_N], 0, DOT)
            stops = tl.full([BLOCK_N], 0.0, tl.float32)
            k_scale, v_scale = stops, stops
            for i in tl.static_range(0, BLOCK_N, PIECE):
                page, r, n = find_keys(table, request, pages, col + i, low, end, down, PAGE)
                if ON_CUBE:
                    n = tl.maximum(n, 1)
                k = load_rows(k_ptr, page, kv_h, r, k_b, k_h, k_s, r + n, PIECE, BLOCK_D, D, UNIT)
                dot = tl.dot(q, tl.trans(k), input_precision="ieee", out_dtype=DOT)
                if k_rope_ptr is not None:
                    k_rope = load_rows(
                        k_rope_ptr,
                        page,
                        0,
                        r,
                        k_rope_b,
                        0,
                        k_rope_s,
                        r + n,
                        PIECE,
                        BLOCK_DR,
                        DR,
                        UNIT,
                    )
                    dot = tl.dot(q_rope, tl.trans(k_rope), dot, input_precision="ieee")
                scores = put_columns(scores, dot, i)
                if K_SCALE is not None:
                    fine = put_columns(fine, tl.dot(q_fine, tl.trans(k), out_dtype=DOT), i)

                page, r, n = find_keys(table, request, pages, col + i, low, end, across, PAGE)
                stops = put_columns(stops, tl.broadcast_to((n + i).to(tl.float32), across.shape), i)
                if K_SCALE == "token":
                    piece = load_scales(
                        k_scale_ptr, page, kv_h, r, k_scale_b, k_scale_h, k_scale_s, n, across
                    )
                    k_scale = put_columns(k_scale, piece, i)
                if V_SCALE == "token":
                    piece = load_scales(
                        v_scale_ptr, page, kv_h, r, v_scale_b, v_scale_h, v_scale_s, n, across
                    )
                    v_scale = put_columns(v_scale, piece, i)

            if K_SCALE is None:
                scores *= scale
            else:
                scores = join_terms(scores, fine) * q_step[:, None]
            if K_SCALE == "token":
                scores *= k_scale[None, :]
            if softcap is not None:
                scores = soft_cap(scores, softcap, PRECISE_CAP)
            level = tl.full([TOKENS, BLOCK_N], 0.0, tl.float32)
            if slopes_ptr is not None:
                distance = add_alibi(level, 1.0, position + row - col)
                scores += slopes[:, None] * for_each_head(distance, HEADS)
            if first is not None or last is not None:
                edges = mask_edges(level, edges_ptr, row - col, BLOCK_N, first, last, False)
                scores += for_each_head(edges, HEADS)
            # A select, since on Ascend the scores of keys that were not read may be NaN.
            was_read = tl.arange(0, BLOCK_N).to(tl.float32)[None, :] < stops[None, :]
            scores = tl.where(was_read, scores, NEG_INF)

            p, rescale, row_max, row_sum = softmax_step(scores, None, row_max, row_sum)
            p = round_to_format(p, P_FORMAT)
            if V_SCALE == "token":
                p *= v_scale[None, :]
            acc *= rescale[:, None]
            if INTEGER_PV:
                p, p_fine, p_step = split_rows(p, TO_INT)
                pv = tl.full([BLOCK_M, BLOCK_DV], 0, tl.int32)
                pv_fine = tl.full([BLOCK_M, BLOCK_DV], 0, tl.int32)
            else:
                p = p.to(q_ptr.dtype.element_ty if V_SCALE is None else tl.bfloat16)
                pv = tl.full([BLOCK_M, BLOCK_DV], 0.0, tl.float32) if ON_CUBE else acc
            for i in tl.static_range(0, BLOCK_N, PIECE):
                page, r, n = find_keys(table, request, pages, col + i, low, end, down, PAGE)
                if v_ptr is None:
                    v = k
                else:
                    v = load_rows(
                        v_ptr, page, kv_h, r, v_b, v_h, v_s, r + n, PIECE, BLOCK_DV, DV, UNIT
                    )
                if INTEGER_PV:
                    pv = tl.dot(take_columns(p, i, PIECE), v, pv, out_dtype=tl.int32)
                    pv_fine = tl.dot(take_columns(p_fine, i, PIECE), v, pv_fine, out_dtype=tl.int32)
                else:
                    pv = tl.dot(
                        take_columns(p, i, PIECE), v.to(p.dtype), pv, input_precision="ieee"
                    )
            if INTEGER_PV:
                acc += join_terms(pv, pv_fine) * p_step[:, None]
            else:
                acc = acc + pv if ON_CUBE else pv

        if V_SCALE == "channel":
            acc *= load_rows(v_scale_ptr, 0, kv_h, 0, 0, v_scale_h, 0, 1, 1, BLOCK_DV, DV, 1)
        sink = None
        if sinks_ptr is not None:
            sink = load_per_head(sinks_ptr + h, heads, HEADS, TOKENS)
            sink += tl.where(split == 0, 0.0, NEG_INF)
        out, lse = softmax_finish(acc, None, row_max, row_sum, sink)
        part = tl.cast(split, tl.int64) * (requests if starts_ptr is None else 1) + b
        at = part * out_b + h * out_h + token * out_s
        store_packed(out_ptr, out, at, out_h, out_s, heads, rows, TOKENS, DV, UNIT)
        corner = lse_ptr + ((part * tokens + token) * kv_heads * group + h)
        store_per_packed_row(corner, lse, kv_heads * group, heads, rows, TOKENS)
