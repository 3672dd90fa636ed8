"""Attention over a KV cache: float, int8 or latent."""

import triton.language as tl

from ascend_attn.tiles.bias import add_alibi, soft_cap
from ascend_attn.tiles.edges import mask_edges
from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.floats import NEG_INF
from ascend_attn.tiles.formats import round_to_format
from ascend_attn.tiles.groups import load_group, load_per_head, name_rows, store_group, store_run
from ascend_attn.tiles.memory import load_rows
from ascend_attn.tiles.packing import OUTER, count_tasks, find_sequence, pick_block
from ascend_attn.tiles.paging import find_keys, load_scales, put_columns, split_tiles, take_columns
from ascend_attn.tiles.schedule import clamp, visible_tiles
from ascend_attn.tiles.softmax import softmax_finish, softmax_start, softmax_step
from ascend_attn.tiles.wide import join_terms, split_rows, unpack_pairs


@kernel
def paged_forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_rope_ptr: tl.tensor,
    rope_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    owners_ptr: tl.tensor,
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
    rope_b: tl.int64,
    rope_s: tl.int64,
    k_scale_b: tl.int64,
    k_scale_h: tl.int64,
    k_scale_s: tl.int64,
    v_scale_b: tl.int64,
    v_scale_h: tl.int64,
    v_scale_s: tl.int64,
    table_b: tl.int64,
    slopes_b: tl.int32,
    tasks: tl.int32,
    splits: tl.int32,
    batch: tl.int32,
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
    K_SCALE: tl.constexpr,
    V_SCALE: tl.constexpr,
    PV: tl.constexpr,
    Q_BY_GROUP: tl.constexpr,
    PRECISE_CAP: tl.constexpr,
    P_FORMAT: tl.constexpr,
    ON_CUBE: tl.constexpr,
    TO_INT: tl.constexpr,
) -> None:
    """A task is one split of the keys, for TOKENS tokens of some heads of one group.

    K_SCALE and V_SCALE are "channel", "token" or, for a float cache, `None`. PV is "float", or for
    int8 "integer" or "pairs". The rotary pair adds to the scores. Without `v_ptr` the keys are the
    values too. The results are dense [splits, batch, tokens, heads] rows; on Ascend, tiles of
    several tokens write [splits, batch, blocks of heads, tokens, HEADS], which with Q_BY_GROUP is
    also how Q comes.
    """
    HEADS: tl.constexpr = BLOCK_M // TOKENS
    DOT: tl.constexpr = tl.float32 if K_SCALE is None else tl.int32
    PER: tl.constexpr = 2 if PV == "pairs" else 1  # Values in one element of a tile of V.
    V_COLS: tl.constexpr = BLOCK_DV // PER
    V_DIM: tl.constexpr = DV // PER
    V_UNIT: tl.constexpr = UNIT // PER
    if PV == "pairs":
        v_ptr = v_ptr.to(tl.pointer_type(tl.int16))
    down, across = tl.arange(0, PIECE)[:, None], tl.arange(0, PIECE)
    row_heads, row_shift = name_rows(BLOCK_M, HEADS)
    head_blocks = tl.cdiv(group, HEADS)
    groups = kv_heads * head_blocks
    tasks = count_tasks(tasks, spans_ptr, splits * groups)

    for slot in range(tl.program_id(0), tasks, tl.num_programs(0)):
        # The task's rows, and the keys that they see.
        request, part, row = pick_block(
            slot, tasks, spans_ptr, owners_ptr, splits * groups, tokens, TOKENS
        )
        split, g = part // groups, part % groups
        kv_h, member = g // head_blocks, g % head_blocks * HEADS
        start, len_q = find_sequence(spans_ptr, 0 if spans_ptr is None else request, tokens, OUTER)
        b = request if spans_ptr is None else 0
        h, token = kv_h * group + member, start + row
        heads, rows = group - member, len_q - row

        len_k = clamp(tl.load(lengths_ptr + request), 0, capacity).to(tl.int32)
        position = len_k - len_q
        first = None if left is None else position - left
        last = None if right is None else position + right
        low = None if left is None else row + first
        origin, tiles, end = visible_tiles(
            row, len_q, tl.maximum(len_k, 1), first, last, TOKENS, BLOCK_N, False
        )
        origin, tiles, end = split_tiles(origin, tiles, end, len_k, split, splits, BLOCK_N)
        table = None if table_ptr is None else table_ptr + request * table_b

        # The queries. Against an int8 cache they become two int8 terms.
        run = tl.minimum(rows, TOKENS) * HEADS
        if Q_BY_GROUP:
            at = ((tl.cast(b, tl.int64) * groups + g) * tokens + token) * HEADS
            q = load_rows(q_ptr, at, 0, 0, 1, 0, 1, run, BLOCK_M, BLOCK_D, D, D)
        else:
            at = b * q_b + h * q_h + token * q_s
            q = load_group(q_ptr, at, q_h, q_s, heads, rows, HEADS, TOKENS, BLOCK_D, D, UNIT)
        if q_rope_ptr is not None and Q_BY_GROUP:
            q_rope = load_rows(q_rope_ptr, at, 0, 0, 1, 0, 1, run, BLOCK_M, BLOCK_DR, DR, DR)
        elif q_rope_ptr is not None:
            at = b * q_rope_b + h * q_rope_h + token * q_rope_s
            q_rope = load_group(
                q_rope_ptr, at, q_rope_h, q_rope_s, heads, rows, HEADS, TOKENS, BLOCK_DR, DR, UNIT
            )
        if K_SCALE is not None:
            q = q.to(tl.float32) * scale
            if K_SCALE == "channel":
                q *= load_rows(k_scale_ptr, 0, kv_h, 0, 0, k_scale_h, 0, 1, 1, BLOCK_D, D, 1)
            q, q_fine, q_step = split_rows(q, TO_INT)
        if slopes_ptr is not None:
            slopes = load_per_head(slopes_ptr + (request * slopes_b + h), heads, row_heads, HEADS)
        row_max, row_sum = softmax_start(BLOCK_M)
        acc = tl.full([BLOCK_M, V_COLS], 0.0, tl.float32)
        acc_odd = acc

        for tile in range(tiles):
            # The tile's products, one piece of a page at a time.
            col = origin + tile * BLOCK_N
            scores = tl.full([BLOCK_M, BLOCK_N], 0.0, tl.float32)
            v_scale, stops = scores, tl.full([BLOCK_N], 0.0, tl.float32)
            for i in tl.static_range(0, BLOCK_N, PIECE):
                page, r, n = find_keys(table, request, pages, col + i, low, end, down, PAGE)
                if ON_CUBE:  # The dot shrinks to the keys that are read, and must not vanish.
                    n = tl.maximum(n, 1)
                k = load_rows(k_ptr, page, kv_h, r, k_b, k_h, k_s, r + n, PIECE, BLOCK_D, D, UNIT)
                dot = tl.dot(q, tl.trans(k), input_precision="ieee", out_dtype=DOT)
                if rope_ptr is not None:
                    k_rope = load_rows(
                        rope_ptr, page, 0, r, rope_b, 0, rope_s, r + n, PIECE, BLOCK_DR, DR, UNIT
                    )
                    dot = tl.dot(q_rope, tl.trans(k_rope), dot, input_precision="ieee")
                if K_SCALE is not None:
                    dot = join_terms(dot, tl.dot(q_fine, tl.trans(k), out_dtype=DOT))

                page, r, n = find_keys(table, request, pages, col + i, low, end, across, PAGE)
                stops = put_columns(stops, tl.broadcast_to((n + i).to(tl.float32), across.shape), i)
                if K_SCALE == "token":
                    corner = page * k_scale_b + kv_h * k_scale_h + r * k_scale_s
                    dot *= load_scales(k_scale_ptr + corner, k_scale_s, n, PIECE, ON_CUBE)
                if V_SCALE == "token":
                    corner = page * v_scale_b + kv_h * v_scale_h + r * v_scale_s
                    piece = load_scales(v_scale_ptr + corner, v_scale_s, n, PIECE, ON_CUBE)
                    v_scale = put_columns(v_scale, tl.broadcast_to(piece, dot.shape), i)
                scores = put_columns(scores, dot, i)

            scores *= scale if K_SCALE is None else q_step[:, None]
            if softcap is not None:
                scores = soft_cap(scores, softcap, PRECISE_CAP)
            lead = row - col
            if slopes_ptr is not None:
                ahead = (position + lead).to(tl.float32) + row_shift[:, None]
                scores = add_alibi(scores, slopes[:, None], ahead)
            # By a select and with no table, since the scores of keys that were not read may be NaN.
            tile_first = None if first is None else first + lead
            tile_last = None if last is None else last + lead
            scores = mask_edges(
                scores, None, row_shift[:, None], stops[None, :], tile_first, tile_last, False
            )

            # The update, which walks the same pieces for their values.
            p, rescale, row_max, row_sum = softmax_step(scores, None, row_max, row_sum)
            p = round_to_format(p, P_FORMAT)
            if V_SCALE == "token":
                p *= v_scale
            acc *= rescale[:, None]
            if PV == "integer":
                p, p_fine, p_step = split_rows(p, TO_INT)
                pv = tl.full([BLOCK_M, BLOCK_DV], 0, tl.int32)
                pv_fine = tl.full([BLOCK_M, BLOCK_DV], 0, tl.int32)
            else:
                p = p.to(tl.bfloat16 if PV == "pairs" else q_ptr.dtype.element_ty)
                pv = tl.full([BLOCK_M, BLOCK_DV], 0.0, tl.float32) if ON_CUBE else acc
            for i in tl.static_range(0, BLOCK_N, PIECE):
                page, r, n = find_keys(table, request, pages, col + i, low, end, down, PAGE)
                if v_ptr is None:
                    v = k
                else:
                    v = load_rows(
                        v_ptr, page, kv_h, r, v_b, v_h, v_s, r + n, PIECE, V_COLS, V_DIM, V_UNIT
                    )
                if PV == "integer":
                    pv = tl.dot(take_columns(p, i, PIECE), v, pv, out_dtype=tl.int32)
                    pv_fine = tl.dot(take_columns(p_fine, i, PIECE), v, pv_fine, out_dtype=tl.int32)
                elif PV == "pairs":
                    even, odd = unpack_pairs(v)
                    pv, acc_odd = tl.dot(p, even, pv), tl.dot(p, odd, acc_odd * rescale[:, None])
                else:
                    pv = tl.dot(take_columns(p, i, PIECE), v, pv, input_precision="ieee")
            if PV == "integer":
                acc += join_terms(pv, pv_fine) * p_step[:, None]
            else:
                acc = acc + pv if ON_CUBE else pv

        if PV == "pairs":
            acc = tl.reshape(tl.join(acc, acc_odd), (BLOCK_M, BLOCK_DV))
        if V_SCALE == "channel":
            acc *= load_rows(v_scale_ptr, 0, kv_h, 0, 0, v_scale_h, 0, 1, 1, BLOCK_DV, DV, 1)
        sink = None
        if sinks_ptr is not None:
            sink = load_per_head(sinks_ptr + h, heads, row_heads, HEADS)
            sink += tl.where(split == 0, 0.0, NEG_INF)
        out, lse = softmax_finish(acc, None, row_max, row_sum, sink)
        result = tl.cast(split, tl.int64) * batch + b
        index = (result * tokens + token) * kv_heads * group + h
        if TOKENS == 1:
            store_run(out_ptr, lse_ptr, out, lse, index, heads, DV)
        elif ON_CUBE:
            index = ((result * groups + g) * tokens + token) * HEADS
            store_run(out_ptr, lse_ptr, out, lse, index, run, DV)
        else:
            store_group(
                out_ptr, lse_ptr, out, lse, index, kv_heads * group, heads, rows, TOKENS, DV
            )
