"""Finding a task's sequence, in a dense batch or among packed sequences.

Packed sequences are read as a batch whose stride is one token, so a sequence's batch index is its
first token. `kernels.sequences` writes the two tables that describe them.

The outer side is the one that tasks divide: the queries, in a forward pass. A task loops over the
inner side.
"""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.records import helper
from ascend_attn.tiles.schedule import deal_task, fold_task

SPAN = tl.constexpr(8)
"""Integers per span. Span 0 holds the number of blocks, and span b + 1 describes sequence b."""
FIRST_BLOCK = tl.constexpr(0)
OUTER = tl.constexpr(1)
"""The first token of the outer side, and then its length."""
INNER = tl.constexpr(3)
ALIGNMENT = tl.constexpr(5)
"""How far the sequence's outer positions are moved, against those of its inner side."""
HIDDEN = tl.constexpr(6)
"""How many keys were left out at the start, because no query sees them."""


class Batch(NamedTuple):
    """The outer side of a launch."""

    tasks: tl.int32
    """For packed sequences, only an upper bound."""
    heads: tl.int32
    length: tl.int32
    """For packed sequences, the number of all tokens."""
    spans_ptr: tl.tensor = None
    """`None` for a dense batch."""
    owners_ptr: tl.tensor = None
    """The sequence of each block."""


@helper
def count_tasks(batch: Batch) -> tl.tensor:
    return batch.tasks if batch.spans_ptr is None else tl.load(batch.spans_ptr) * batch.heads


@helper
def span_value(batch: Batch, b: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(batch.spans_ptr + (b + 1) * SPAN + FIELD)


@helper
def find_sequence(
    batch: Batch, b: tl.tensor, length: tl.tensor, SIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The batch index and the length of sequence `b`, on the OUTER or INNER side."""
    if batch.spans_ptr is not None:
        b, length = span_value(batch, b, SIDE), span_value(batch, b, SIDE + 1)
    return b, length


@helper
def find_block(
    batch: Batch, task: tl.tensor, BLOCK: tl.constexpr, FOLDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A task's sequence, head and first row. A head's blocks are FOLDED, or else in order."""
    if batch.spans_ptr is None:
        blocks = tl.cdiv(batch.length, BLOCK)
    else:
        b = tl.load(batch.owners_ptr + task // batch.heads)
        blocks = tl.cdiv(span_value(batch, b, OUTER + 1), BLOCK)
        task -= span_value(batch, b, FIRST_BLOCK) * batch.heads
    if FOLDED:
        h, block = fold_task(task, blocks)
    else:
        h, block = task // blocks, task % blocks
    if batch.spans_ptr is None:
        b, h = h // batch.heads, h % batch.heads
    return b, h, block * BLOCK


@helper
def pick_block(
    batch: Batch, slot: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`find_block` for the task behind `slot`, where core c takes slots c, c + cores, and so on.

    After folding, any two neighbouring tasks cost the same under a causal mask, and a core takes
    them in pairs. Heads stay in order, which keeps the K and V in use within the cache.
    """
    return find_block(batch, deal_task(slot, count), BLOCK, True)


@helper
def first_row(batch: Batch, at: tl.tensor, h: tl.tensor) -> tl.tensor:
    """Where a head of the sequence `at` starts in a [B, H, length] or packed [H, length] tensor."""
    if batch.spans_ptr is None:
        start = tl.cast(at * batch.heads + h, tl.int64) * batch.length
    else:
        start = tl.cast(h, tl.int64) * batch.length + at
    return start


@helper
def first_tile(
    batch: Batch,
    b: tl.tensor,
    at: tl.tensor,
    h: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Where a head starts in a buffer of ours, in which each head is padded to whole tiles."""
    if batch.spans_ptr is None:
        start = (b * heads + h) * tl.cdiv(length, TILE)
    else:  # One spare tile per sequence leaves room for the padding, with no prefix sum.
        start = (at // TILE + b) * heads + h * tl.cdiv(length, TILE)
    return start
