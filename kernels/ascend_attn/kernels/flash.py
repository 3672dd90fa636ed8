"""Flash attention, forward. docs/kernels.md walks through this kernel line by line."""

import triton.language as tl

from ascend_attn.tiles.memory import Rows
from ascend_attn.tiles.records import kernel
from ascend_attn.tiles.scoring import Scoring, multiply, score
from ascend_attn.tiles.sequences import count_tasks
from ascend_attn.tiles.softmax import (
    Softmax,
    add_values,
    softmax_finish,
    softmax_start,
    softmax_step,
    within_range,
)
from ascend_attn.tiles.walk import (
    Task,
    Tile,
    Walk,
    accumulator,
    count_phase,
    first_slot,
    load_inner,
    load_outer,
    phase_tile,
    pick_task,
    store_lse,
    store_outer,
)
from ascend_attn.tiles.weighting import Weighting, round_and_drop


@kernel
def flash_forward(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    lse_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    walk: Walk,
    scoring: Scoring,
    weighting: Weighting,
) -> None:
    """A task is BLOCK_M queries of one head."""
    count = count_tasks(walk.batch)
    for slot in range(first_slot(walk, count), count, tl.num_programs(0)):
        task: Task = pick_task(walk, slot, count)
        queries = load_outer(q, walk, task)
        state: Softmax = softmax_start(walk.BLOCK_M, scoring.shaping.scale)
        acc = accumulator(walk, task, v.COLS)

        for PHASE in tl.static_range(walk.PHASES):
            for index in range(count_phase(walk, task, PHASE)):
                tile: Tile = phase_tile(walk, task, PHASE, index)
                keys = load_inner(k, walk, task, tile, PHASE)
                products = multiply(queries, keys, scoring, task, tile)
                scores = score(products, scoring, walk, task, tile, PHASE)
                values = load_inner(v, walk, task, tile, PHASE)
                weights, rescale, state = softmax_step(state, scores, scoring.exponent)
                weights = round_and_drop(weights, weighting, walk, task, tile)
                acc = add_values(acc, rescale, weights, values, scoring.exponent)

        if weighting.seed_ptr is not None:
            acc *= weighting.gain
        sink = None if sinks_ptr is None else tl.load(sinks_ptr + task.h)
        result, lse = softmax_finish(state, acc, sink, scoring.exponent)
        store_outer(out, within_range(result, out.ptr.dtype.element_ty, scoring.exponent), task)
        store_lse(lse_ptr, lse, walk, task)
