"""Int8 attention, forward, on the buffers that `kernels.quantize` writes."""

import triton.language as tl

from ascend_attn.tiles.convert import Conversions, int_to_float, round_to_int8
from ascend_attn.tiles.dot import SIGN
from ascend_attn.tiles.floats import larger, positive_row_maximum
from ascend_attn.tiles.memory import (
    Rows,
    block_at,
    load_ahead,
    load_block,
    load_per_column,
    vector_at,
)
from ascend_attn.tiles.nvidia import interleave_keys
from ascend_attn.tiles.quantize import KEY_TILE, Int8Keys, Int8Queries, Int8Values
from ascend_attn.tiles.records import helper, kernel
from ascend_attn.tiles.scoring import Scoring, add_biases
from ascend_attn.tiles.sequences import count_tasks, first_tile
from ascend_attn.tiles.softmax import (
    Softmax,
    add_values,
    softmax_finish,
    softmax_start,
    softmax_step,
)
from ascend_attn.tiles.walk import (
    Task,
    Tile,
    Walk,
    accumulator,
    count_phase,
    first_slot,
    phase_tile,
    pick_task,
    store_lse,
    store_outer,
)

# The accumulator counts in steps of the latest tile. With a lower bound on a tile's top weight,
# it stays finite however faint that tile is.
_FAINTEST = tl.constexpr(1e-21)
_TINY = tl.constexpr(1e-35)  # 255 over this is finite.


@helper
def _products(
    queries: tl.tensor, k: Int8Keys, index: tl.tensor, TILES: tl.constexpr, convert: Conversions
) -> tl.tensor:
    """The dot products with TILES stored tiles of keys, but for the queries' scales."""
    N: tl.constexpr = TILES * KEY_TILE
    keys = load_block(k.ptr, index, KEY_TILE, N, k.COLS, k.LOAD)
    products = int_to_float(tl.dot(queries, tl.trans(keys)), convert.TO_FLOAT)
    return products * _per_key(k.scale_ptr, index, N, k.AHEAD)


@helper
def _per_key(ptr: tl.tensor, index: tl.tensor, N: tl.constexpr, AHEAD: tl.constexpr) -> tl.tensor:
    return load_ahead(ptr + tl.cast(index, tl.int64) * KEY_TILE, N, AHEAD)


@helper
def _integer_pv(
    weights: tl.tensor,
    v: Int8Values,
    sums: tl.tensor,
    index: tl.tensor,
    least: tl.constexpr,
    convert: Conversions,
) -> tuple[tl.tensor, tl.tensor]:
    """`weights @ V` in steps of top / 255, and `top`, the largest weight of each row or `least`.

    The dot is signed, so P enters as P - 128, and 128 times V's column sums make up for it exactly.
    """
    N: tl.constexpr = weights.shape[1]
    weights *= _per_key(v.scale_ptr, index, N, v.AHEAD)
    top = larger(positive_row_maximum(weights), least)
    p = round_to_int8(weights, (255.0 / top)[:, None], -128, convert.TO_INT)
    if v.TRANSPOSED:
        p = interleave_keys(p)
        values = tl.trans(load_block(v.ptr, index, v.COLS, v.COLS, N, v.LOAD))
    else:
        values = load_block(v.ptr, index, KEY_TILE, N, v.COLS, v.LOAD)
        sums = load_per_column(v.sums_ptr, index, v.COLS)
        if N > KEY_TILE:
            sums += load_per_column(v.sums_ptr, index + 1, v.COLS)
    offset = tl.broadcast_to(sums, (p.shape[0], v.COLS))
    return int_to_float(tl.dot(p, values, offset, out_dtype=tl.int32), convert.TO_FLOAT), top


@kernel
def int8_forward(
    q: Int8Queries,
    k: Int8Keys,
    v: Int8Values,
    out: Rows,
    lse_ptr: tl.tensor,
    walk: Walk,
    scoring: Scoring,
    convert: Conversions,
    STAGES: tl.constexpr,
) -> None:
    """A task is BLOCK_M queries of one head.

    NVIDIA prefetches V's column sums only if the loop itself names its number of STAGES.
    """
    M: tl.constexpr = walk.BLOCK_M
    count, kv_heads = count_tasks(walk.batch), walk.batch.heads // walk.group
    for slot in range(first_slot(walk, count), count, tl.num_programs(0)):
        task: Task = pick_task(walk, slot, count)
        kv_h = task.h // walk.group
        own = first_tile(
            walk.batch, task.b, task.rows_at, task.h, walk.batch.heads, task.rows, q.TILE
        )
        own = own * (q.TILE // M) + task.row // M
        start = first_tile(walk.batch, task.b, task.cols_at, kv_h, kv_heads, task.cols, KEY_TILE)
        queries = tl.load(block_at(q.ptr, own, M, k.COLS))
        row_scale = tl.load(vector_at(q.scale_ptr, own, M))
        state: Softmax = softmax_start(M, row_scale)
        acc = accumulator(walk, task, v.COLS)
        top = tl.full([M], 1.0, tl.float32)

        for PHASE in tl.static_range(walk.PHASES):
            trips = count_phase(walk, task, PHASE)
            if PHASE == 0 or trips > 0:  # Ascend takes time even for a loop with no trips.
                for index in tl.range(trips, num_stages=STAGES):
                    tile: Tile = phase_tile(walk, task, PHASE, index)
                    stored = start + tile.col // KEY_TILE
                    # On Ascend these must stay beside their dot.
                    sums = load_per_column(v.sums_ptr, stored, v.COLS) if v.TRANSPOSED else None
                    scores = _products(
                        queries, k, stored, walk.JOINED if PHASE == 0 else 1, convert
                    )
                    if not scoring.exponent.SCALES:
                        scores *= row_scale[:, None]
                    if k.bias_ptr is not None:
                        scores += _per_key(k.bias_ptr, stored, scores.shape[1], k.AHEAD)
                    scores = add_biases(scores, scoring, walk, task, tile, PHASE)
                    if v.scale_ptr is None:
                        values = load_block(
                            v.ptr, stored, KEY_TILE, scores.shape[1], v.COLS, v.LOAD
                        )
                    weights, rescale, state = softmax_step(state, scores, scoring.exponent)
                    if v.scale_ptr is None:
                        acc = add_values(acc, rescale, weights, values, scoring.exponent)
                    elif scoring.exponent.SHIFT == "none":
                        pv, step = _integer_pv(weights, v, sums, stored, _TINY, convert)
                        acc += pv * (step * SIGN)[:, None]
                    else:
                        pv, step = _integer_pv(weights, v, sums, stored, _FAINTEST, convert)
                        acc, top = acc * (rescale * top / step)[:, None] + pv, step

        if v.scale_ptr is not None:
            head = task.b * kv_heads + kv_h
            acc = acc * (top / 255.0)[:, None] * load_per_column(v.size_ptr, head, v.COLS)
            total = state.total * SIGN if scoring.exponent.SHIFT == "none" else state.total
            acc += total[:, None] * load_per_column(v.mean_ptr, head, v.COLS)
        result, lse = softmax_finish(state, acc, None, scoring.exponent)
        store_outer(out, result, task)
        store_lse(lse_ptr, lse + tl.load(vector_at(q.shift_ptr, own, M)), walk, task)
