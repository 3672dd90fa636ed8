"""Finding a task's sequence, in a dense batch or among packed sequences.

A packed tensor is read as a batch whose stride is one token, so a sequence's batch index is its
first token. `kernels.packing` writes the two tables; without them the batch is dense.

The outer side is the one that tasks divide (queries, in a forward pass). They loop over the inner.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.schedule import deal_task, fold_task, pick_task

SPAN = tl.constexpr(8)
"""Integers a record. Record 0 holds the number of blocks, and record b + 1 is about sequence b."""
FIRST_BLOCK = tl.constexpr(0)
OUTER = tl.constexpr(1)
INNER = tl.constexpr(3)


@triton.jit
def count_tasks(tasks: tl.tensor, spans_ptr: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The number of tasks. For packed sequences the host knows only a bound."""
    if spans_ptr is not None:
        tasks = tl.load(spans_ptr) * heads
    return tasks


@triton.jit
def find_sequence(
    spans_ptr: tl.tensor, b: tl.tensor, length: tl.tensor, SIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The batch index and the length of sequence `b`, on the OUTER or INNER side."""
    if spans_ptr is not None:
        record = spans_ptr + (b + 1) * SPAN + SIDE
        b, length = tl.load(record), tl.load(record + 1)
    return b, length


@triton.jit
def _find_owner(
    task: tl.tensor,
    spans_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    heads: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A task's packed sequence, its place among that one's tasks, and that one's blocks a head."""
    b = tl.load(owners_ptr + task // heads)
    record = spans_ptr + (b + 1) * SPAN
    blocks = tl.cdiv(tl.load(record + OUTER + 1), BLOCK)
    return b, task - tl.load(record + FIRST_BLOCK) * heads, blocks


@triton.jit
def pick_block(
    slot: tl.tensor,
    tasks: tl.tensor,
    spans_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence, head and first row behind `slot`.

    All tasks of a packed sequence are neighbours, so a long one is dealt out to every core.
    """
    if spans_ptr is None:
        head, block = pick_task(slot, tasks, tl.cdiv(length, BLOCK))
        b, h = head // heads, head % heads
    else:
        b, task, blocks = _find_owner(deal_task(slot, tasks), spans_ptr, owners_ptr, heads, BLOCK)
        h, block = fold_task(task, blocks)
    return b, h, block * BLOCK


@triton.jit
def pick_block_in_order(
    task: tl.tensor,
    spans_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`pick_block` for tasks that all cost the same."""
    if spans_ptr is None:
        blocks = tl.cdiv(length, BLOCK)
        head = task // blocks
        b, h = head // heads, head % heads
    else:
        b, task, blocks = _find_owner(task, spans_ptr, owners_ptr, heads, BLOCK)
        h = task // blocks
    return b, h, task % blocks * BLOCK


@triton.jit
def end_alignment(outer: tl.tensor, inner: tl.tensor, align_ends: tl.tensor) -> tl.tensor:
    """How far bottom-right alignment moves a packed sequence's rows. `align_ends` is 0 or 1."""
    return 0 if align_ends is None else (inner - outer) * align_ends


@triton.jit
def first_row(
    spans_ptr: tl.tensor, at: tl.tensor, h: tl.tensor, heads: tl.tensor, total: tl.tensor
) -> tl.tensor:
    """Where a head of the sequence `at` starts in a [B, H, total] or a packed [H, total] tensor."""
    if spans_ptr is None:
        start = tl.cast(at * heads + h, tl.int64) * total
    else:
        start = tl.cast(h, tl.int64) * total + at
    return start


@triton.jit
def first_tile(
    spans_ptr: tl.tensor,
    b: tl.tensor,
    at: tl.tensor,
    h: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Where a head starts in a buffer of ours, in which each head is padded to whole tiles."""
    if spans_ptr is None:
        start = (b * heads + h) * tl.cdiv(length, TILE)
    else:  # One spare tile a sequence leaves room for the padding, with no prefix sum.
        start = (at // TILE + b) * heads + h * tl.cdiv(length, TILE)
    return start
