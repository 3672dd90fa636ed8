"""What happens to the weights between the softmax and V: rounding to 8 bits, and dropout.

Dropout uses a counter-based generator that stays vectorised on Ascend, where `tl.rand` does not.
Each query and each key of a head gets an odd 32-bit code, which is a hash of the seed, the head and
its index. A weight's random number is the product of its two codes, modulo 2^32. This takes one
multiplication per score, and is the same under any tiling. `tools.reference.keep_mask` is the same
function in PyTorch.
"""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.floats import clip
from ascend_attn.tiles.formats import round_to_format
from ascend_attn.tiles.records import helper
from ascend_attn.tiles.sequences import HIDDEN, span_value
from ascend_attn.tiles.walk import Task, Tile, Walk

_QUERIES = tl.constexpr(0)
_KEYS = tl.constexpr(2)


class Weighting(NamedTuple):
    threshold: tl.tensor
    """Dropout keeps a weight whose random number is above this whole number."""
    gain: tl.tensor
    """The factor for the weights that dropout keeps."""
    hidden: tl.int32
    """How many keys of a dense batch were left out at the start. They still count for the codes."""
    FORMAT: tl.constexpr
    seed_ptr: tl.tensor = None
    """Four int32."""


@helper
def _mix(x: tl.tensor) -> tl.tensor:
    """Chris Wellons's public-domain "lowbias32" hash. Ascend has no unsigned shift."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D
    x = (x ^ ((x >> 15) & 0x1FFFF)) * -0x7B935975
    return x ^ ((x >> 16) & 0xFFFF)


@helper
def _codes(seed_ptr: tl.tensor, head: tl.tensor, start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    step = _mix(tl.load(seed_ptr) + head) | 1
    origin = _mix(tl.load(seed_ptr + 1) + head) + start * step
    return _mix(tl.arange(0, SIZE) * step + origin) | 1


@helper
def kept(weighting: Weighting, walk: Walk, task: Task, tile: Tile) -> tl.tensor:
    """1.0 where dropout keeps a weight of the tile, and 0.0 elsewhere."""
    hidden = weighting.hidden
    if walk.batch.spans_ptr is not None:
        hidden = span_value(walk.batch, task.b, HIDDEN)
    if walk.BY_KEYS:
        head = task.b * walk.batch.heads * walk.group + tile.h
        rows = _codes(weighting.seed_ptr + _KEYS, head, hidden + task.row, walk.BLOCK_M)
        cols = _codes(weighting.seed_ptr + _QUERIES, head, tile.col, walk.BLOCK_N)
    else:
        head = task.b * walk.batch.heads + tile.h
        rows = _codes(weighting.seed_ptr + _QUERIES, head, task.row, walk.BLOCK_M)
        cols = _codes(weighting.seed_ptr + _KEYS, head, hidden + tile.col, walk.BLOCK_N)
    # On Ascend, a select would take several more tiles of memory.
    return clip((rows[:, None] * cols[None, :]).to(tl.float32) - weighting.threshold, 0.0, 1.0)


@helper
def round_and_drop(
    weights: tl.tensor, weighting: Weighting, walk: Walk, task: Task, tile: Tile
) -> tl.tensor:
    """The weights that meet V, but for dropout's gain."""
    weights = round_to_format(weights, weighting.FORMAT)
    if weighting.seed_ptr is not None:
        weights *= kept(weighting, walk, task, tile)
    return weights
