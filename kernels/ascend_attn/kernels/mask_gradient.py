"""The gradient of a float mask: that of the scores, summed over its broadcast axes."""

import triton
import triton.language as tl

from ascend_attn.tiles.bias import add_biases, scale_and_cap
from ascend_attn.tiles.dot import dot
from ascend_attn.tiles.dropout import KEYS, QUERIES, dropout_codes, kept
from ascend_attn.tiles.edges import mask_edges
from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.gradients import (
    DELTA,
    SHARE,
    SHIFT,
    rebuild_weights,
    stats_at,
    stats_of_head,
)
from ascend_attn.tiles.memory import load_rows, store_per_row, store_tile


@triton.jit
def _next_axis(
    task: tl.tensor, step: tl.tensor, size: tl.tensor, summed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take an index off `step` if the axis is `summed` (of `size`, else 1), or else off `task`."""
    own = size // summed
    return task % own + step % summed, task // own, step // summed


@kernel
def flash_backward_mask(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    do_ptr: tl.tensor,
    dmask_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    seed_ptr: tl.tensor,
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
    mask_b: tl.int64,
    mask_h: tl.int64,
    mask_s: tl.int64,
    sum_b: tl.int32,
    sum_h: tl.int32,
    sum_q: tl.int32,
    sum_k: tl.int32,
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
    MASK: tl.constexpr,
    BYPASS: tl.constexpr,
    RESULT: tl.constexpr,
) -> None:
    """A task is one tile of the result, and loops over the tiles of scores that it is added to.

    `sum_b` to `sum_k` count those along each axis. RESULT is "dense", "key" or "query", as MASK.
    """
    q_blocks, k_blocks = tl.cdiv(len_q, BLOCK_M), tl.cdiv(len_k, BLOCK_N)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        acc = tl.full([BLOCK_M, BLOCK_N], 0.0, tl.float32)
        for step in range(sum_b * sum_h * sum_q * sum_k):
            k_block, tasks_left, steps_left = _next_axis(task, step, k_blocks, sum_k)
            q_block, tasks_left, steps_left = _next_axis(tasks_left, steps_left, q_blocks, sum_q)
            h, tasks_left, steps_left = _next_axis(tasks_left, steps_left, heads, sum_h)
            b = tasks_left + steps_left
            row, col, kv_h = q_block * BLOCK_M, k_block * BLOCK_N, h // group

            q = load_rows(q_ptr, b, h, row, q_b, q_h, q_s, len_q, BLOCK_M, BLOCK_D, D, UNIT, LOAD)
            k = load_rows(
                k_ptr, b, kv_h, col, k_b, k_h, k_s, len_k, BLOCK_N, BLOCK_D, D, UNIT, LOAD
            )
            do = load_rows(
                do_ptr, b, h, row, do_b, do_h, do_s, len_q, BLOCK_M, BLOCK_DV, DV, UNIT, LOAD
            )
            v = load_rows(
                v_ptr, b, kv_h, col, v_b, v_h, v_s, len_k, BLOCK_N, BLOCK_DV, DV, UNIT, LOAD
            )
            stats = stats_of_head(stats_ptr, None, b, b, h, heads, len_q)
            shift = tl.load(stats_at(stats, stats_tiles, row, BLOCK_M, SHIFT))
            delta = tl.load(stats_at(stats, stats_tiles, row, BLOCK_M, DELTA))
            share = tl.load(stats_at(stats, stats_tiles, row, BLOCK_M, SHARE))
            slope = None if slopes_ptr is None else tl.load(slopes_ptr + b * slopes_b + h)

            scores = dot(q, tl.trans(k), None)
            dp = dot(do, tl.trans(v), None)
            scores = scale_and_cap(scores, scale, softcap, SCALE_AT, PRECISE_CAP)
            lead, offset = position + row - col, b * mask_b + h * mask_h
            scores = add_biases(
                scores, slope, lead, mask_ptr, offset, mask_s, row, col, len_q, len_k, MASK
            )
            keys = tl.minimum(len_k - col, BLOCK_N)
            scores = mask_edges(scores, edges_ptr, row - col, keys, first, last, BYPASS)
            p = rebuild_weights(scores, shift[:, None], scale, SCALE_AT) * share[:, None]
            if seed_ptr is not None:
                q_codes = dropout_codes(seed_ptr, b * heads + h, row, BLOCK_M, QUERIES)
                k_codes = dropout_codes(seed_ptr, b * heads + h, col, BLOCK_N, KEYS)
                dp *= kept(q_codes, k_codes, threshold) * gain
            acc += p * (dp - delta[:, None])

        if RESULT == "key":
            store_per_row(
                dmask_ptr, tl.sum(acc, 0), task // k_blocks, task % k_blocks * BLOCK_N, len_k
            )
        elif RESULT == "query":
            store_per_row(
                dmask_ptr, tl.sum(acc, 1), task // q_blocks, task % q_blocks * BLOCK_M, len_q
            )
        else:
            stripe = task // k_blocks
            top, left = stripe % q_blocks * BLOCK_M, task % k_blocks * BLOCK_N
            store_tile(dmask_ptr, acc, stripe // q_blocks, top, left, len_q, len_k)
