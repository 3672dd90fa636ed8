"""What int8 Q and K add to the hand-scheduled kernel: finding their rows, and their scales.

Their buffers are those of `kernels.quantize`. There a head is named by its first row.
"""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.kernels.scheduled.rings import load_next_meanwhile
from ascend_attn.tiles.quantize import KEY_TILE
from ascend_attn.tiles.records import helper
from ascend_attn.tiles.scoring import Scoring, add_biases, score
from ascend_attn.tiles.sequences import first_tile
from ascend_attn.tiles.walk import Task, Tile, Walk

_NAN = tl.constexpr(float("nan"))


class Scales(NamedTuple):
    """Of each query and each key. All are `None` if Q and K are floats."""

    SHARED: tl.constexpr = False
    """Whether a task gives all its queries the first one's scale, which saves a multiplication."""
    queries_ptr: tl.tensor = None
    shift_ptr: tl.tensor = None
    keys_ptr: tl.tensor = None
    bias_ptr: tl.tensor = None


@helper
def head_of_queries(walk: Walk, task: Task, scales: Scales) -> tl.tensor:
    h, heads = task.h, walk.batch.heads
    if scales.queries_ptr is not None:
        h = first_tile(walk.batch, task.b, task.rows_at, h, heads, task.rows, KEY_TILE) * KEY_TILE
    return h


@helper
def head_of_keys(walk: Walk, task: Task, h: tl.tensor, scales: Scales) -> tl.tensor:
    if scales.keys_ptr is not None:
        heads = walk.batch.heads // walk.group
        h = first_tile(walk.batch, task.b, task.cols_at, h, heads, task.cols, KEY_TILE) * KEY_TILE
    return h


@helper
def _per_key(ptr: tl.tensor, tile: Tile, N: tl.constexpr, PHASE: tl.constexpr) -> tl.tensor:
    where = ptr + (tile.source + tile.col) + tl.arange(0, N)
    return tl.load(where) if PHASE == 0 else tl.load(where, tl.arange(0, N) < tile.valid, 0.0)


@helper
def _per_query(
    ptr: tl.tensor, walk: Walk, task: Task, scales: Scales, M: tl.constexpr
) -> tl.tensor:
    """The buffers are padded. A masked load here would leave only one vector core."""
    return tl.load(ptr + (head_of_queries(walk, task, scales) + task.row) + tl.arange(0, M))


@helper
def _of_first_query(walk: Walk, task: Task, scales: Scales) -> tl.tensor:
    return tl.load(scales.queries_ptr + (head_of_queries(walk, task, scales) + task.row))


@helper
def scale_and_score(
    products: tl.tensor,
    scales: Scales,
    scoring: Scoring,
    walk: Walk,
    task: Task,
    tile: Tile,
    PHASE: tl.constexpr,
) -> tl.tensor:
    """`score`, for products of either kind."""
    M: tl.constexpr = products.shape[0]
    N: tl.constexpr = products.shape[1]
    if scales.keys_ptr is None:
        scores = score(products, scoring, walk, task, tile, PHASE)
    else:
        per_key = _per_key(scales.keys_ptr, tile, N, PHASE)
        gain = per_key * _of_first_query(walk, task, scales) if scales.SHARED else per_key
        scores = products.to(tl.float32) * gain[None, :]
        if PHASE == 0:
            load_next_meanwhile(per_key)
        if not scales.SHARED:
            scores *= _per_query(scales.queries_ptr, walk, task, scales, M)[:, None]
        if scales.bias_ptr is not None:
            scores += _per_key(scales.bias_ptr, tile, N, PHASE)[None, :]
        scores = add_biases(scores, scoring, walk, task, tile, PHASE)
    return scores


@helper
def true_lse(lse: tl.tensor, scales: Scales, walk: Walk, task: Task) -> tl.tensor:
    """Give back what centring K took. A query that was given a wrong scale asks for a redo."""
    if scales.shift_ptr is not None:
        lse += _per_query(scales.shift_ptr, walk, task, scales, walk.BLOCK_M)
        if scales.SHARED:
            own = _per_query(scales.queries_ptr, walk, task, scales, walk.BLOCK_M)
            lse = tl.where(own == _of_first_query(walk, task, scales), lse, _NAN)
    return lse
