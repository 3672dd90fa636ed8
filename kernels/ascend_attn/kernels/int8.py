"""Int8 attention, forward, on the buffers that `kernels.quantize` writes."""

import triton
import triton.language as tl

from ascend_attn.tiles.bias import add_mask
from ascend_attn.tiles.convert import int_to_float, round_to_int8
from ascend_attn.tiles.edges import mask_edges
from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.floats import LOG2E, larger, row_maximum
from ascend_attn.tiles.memory import (
    block_at,
    load_block,
    load_per_column,
    store_per_row,
    store_rows,
    vector_at,
)
from ascend_attn.tiles.packing import (
    INNER,
    OUTER,
    count_tasks,
    end_alignment,
    find_sequence,
    first_row,
    first_tile,
    pick_block,
)
from ascend_attn.tiles.quantize import interleave_keys
from ascend_attn.tiles.schedule import place_tile, visible_tiles
from ascend_attn.tiles.softmax import softmax_finish, softmax_start, softmax_step

# The accumulator counts in steps of the latest tile. With a lower bound on a tile's top weight,
# it stays finite however faint that tile is.
_FAINTEST = tl.constexpr(1e-21)


@triton.jit
def _integer_pv(
    weights: tl.tensor,
    v_ptr: tl.tensor,
    v_sums: tl.tensor,
    index: tl.tensor,
    LOAD: tl.constexpr,
    TO_FLOAT: tl.constexpr,
    TO_INT: tl.constexpr,
    V_TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`weights @ V` in steps of top / 255, and `top`, the largest weight of each row.

    The dot is signed, so P enters as P - 128, and 128 times V's column sums make up for it exactly.
    """
    top = larger(row_maximum(weights), _FAINTEST)
    p = round_to_int8(weights, (255.0 / top)[:, None], -128, TO_INT)
    if V_TRANSPOSED:
        p = interleave_keys(p)
        v = tl.trans(load_block(v_ptr, index, v_sums.shape[1], p.shape[1], LOAD))
    else:
        v = load_block(v_ptr, index, p.shape[1], v_sums.shape[1], LOAD)
    offset = tl.broadcast_to(v_sums, (p.shape[0], v.shape[1]))
    return int_to_float(tl.dot(p, v, offset, out_dtype=tl.int32), TO_FLOAT), top


@kernel
def int8_forward(
    q_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    q_shift_ptr: tl.tensor,
    k_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    v_sums_ptr: tl.tensor,
    v_size_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    out_b: tl.int64,
    out_h: tl.int64,
    out_s: tl.int64,
    mask_b: tl.int64,
    mask_h: tl.int64,
    mask_s: tl.int64,
    tasks: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    len_q: tl.int32,
    len_k: tl.int32,
    first: tl.tensor,
    last: tl.tensor,
    align_ends: tl.tensor,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    Q_TILE: tl.constexpr,
    UNIT: tl.constexpr,
    LOAD: tl.constexpr,
    SCALE_AT: tl.constexpr,
    MASK: tl.constexpr,
    BYPASS: tl.constexpr,
    TO_FLOAT: tl.constexpr,
    TO_INT: tl.constexpr,
    V_TRANSPOSED: tl.constexpr,
) -> None:
    """A task is BLOCK_M queries of one head. Without `v_scale_ptr`, V and its dot are float."""
    count, kv_heads = count_tasks(tasks, spans_ptr, heads), heads // group
    for slot in range(tl.program_id(0), count, tl.num_programs(0)):
        b, h, row = pick_block(slot, count, spans_ptr, owners_ptr, heads, len_q, BLOCK_M)
        q_at, rows = find_sequence(spans_ptr, b, len_q, OUTER)
        k_at, cols = find_sequence(spans_ptr, b, len_k, INNER)
        kv_h, moved = h // group, end_alignment(rows, cols, align_ends)
        q_tile = first_tile(spans_ptr, b, q_at, h, heads, rows, Q_TILE)
        q_index = q_tile * (Q_TILE // BLOCK_M) + row // BLOCK_M
        k_tile = first_tile(spans_ptr, b, k_at, kv_h, kv_heads, cols, BLOCK_N)
        origin, tiles, end = visible_tiles(
            row + moved, rows + moved, cols, first, last, BLOCK_M, BLOCK_N, False
        )

        q = tl.load(block_at(q_ptr, q_index, BLOCK_M, BLOCK_D))
        q_scale = tl.load(vector_at(q_scale_ptr, q_index, BLOCK_M))
        log2_scale = q_scale * LOG2E if SCALE_AT == "exponent" else None
        row_max, row_sum = softmax_start(BLOCK_M)
        acc = tl.full([BLOCK_M, BLOCK_DV], 0.0, tl.float32)
        top = tl.full([BLOCK_M], 1.0, tl.float32)

        for tile in range(tiles):
            col, keys = place_tile(origin, tile, end, BLOCK_N)
            index = k_tile + col // BLOCK_N
            k = load_block(k_ptr, index, BLOCK_N, BLOCK_D, LOAD)
            scores = int_to_float(tl.dot(q, tl.trans(k)), TO_FLOAT)
            scores *= load_per_column(k_scale_ptr, index, BLOCK_N)
            if SCALE_AT == "scores":
                scores *= q_scale[:, None]
            if key_bias_ptr is not None:
                scores += load_per_column(key_bias_ptr, index, BLOCK_N)
            if mask_ptr is not None:
                offset = b * mask_b + h * mask_h
                scores = add_mask(scores, mask_ptr, offset, mask_s, row, col, rows, cols, MASK)
            scores = mask_edges(scores, edges_ptr, row + moved - col, keys, first, last, BYPASS)

            p, rescale, row_max, row_sum = softmax_step(scores, log2_scale, row_max, row_sum)
            if v_scale_ptr is None:
                v = load_block(v_ptr, index, BLOCK_N, BLOCK_DV, LOAD)
                acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
            else:
                p *= load_per_column(v_scale_ptr, index, BLOCK_N)
                v_sums = load_per_column(v_sums_ptr, index, BLOCK_DV)
                pv, new_top = _integer_pv(
                    p, v_ptr, v_sums, index, LOAD, TO_FLOAT, TO_INT, V_TRANSPOSED
                )
                acc = acc * (rescale * top / new_top)[:, None] + pv
                top = new_top

        if v_scale_ptr is not None:
            acc *= (top / 255.0)[:, None]
            acc *= load_per_column(v_size_ptr, b * kv_heads + kv_h, BLOCK_DV)
        out, lse = softmax_finish(acc, log2_scale, row_max, row_sum, None)
        lse += tl.load(vector_at(q_shift_ptr, q_index, BLOCK_M))
        store_rows(out_ptr, out, q_at, h, row, out_b, out_h, out_s, rows, DV, UNIT)
        store_per_row(lse_ptr + first_row(spans_ptr, q_at, h, heads, len_q), lse, 0, row, rows)
