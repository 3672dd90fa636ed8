"""Reading a block mask: in which order tasks are taken, and which blocks each of them keeps.

`launchers.blocks` builds both tables. A caller of the raw op can pass any integers, so every value
that is read from them is clamped.
"""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.records import helper
from ascend_attn.tiles.schedule import clamp, deal_sorted
from ascend_attn.tiles.sequences import Batch


class Blocks(NamedTuple):
    """A mask of [batches, heads, rows, cols] blocks. Its batches and heads may be 1."""

    batches: tl.int32
    heads: tl.int32
    rows: tl.int32
    cols: tl.int32
    skipped: tl.int32
    """How many blocks of columns were left out at the start, because no row sees them."""
    HEIGHT: tl.constexpr
    WIDTH: tl.constexpr
    lists_ptr: tl.tensor = None
    """Per row of blocks, how many it keeps before each of `cols + 1` places, and then which."""
    order_ptr: tl.tensor = None
    """How many rows of blocks are heavy. Then those rows, and then the others head by head."""


@helper
def pick_listed(
    batch: Batch, blocks: Blocks, slot: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence, head and first row of the task behind `slot`. The heaviest come first."""
    PARTS: tl.constexpr = blocks.HEIGHT // BLOCK
    listed = blocks.batches * blocks.heads * blocks.rows
    task = deal_sorted(slot, batch.tasks)
    part, task = task % PARTS, task // PARTS
    # A mask that is broadcast has several copies. The heavy rows of all copies come together.
    copies, heavy = batch.tasks // PARTS // listed, clamp(tl.load(blocks.order_ptr), 0, listed)
    rest, light = task - heavy * copies, tl.maximum(listed - heavy, 1)
    copy = tl.where(rest < 0, task % copies, rest // light)
    place = tl.where(rest < 0, task // copies, heavy + rest % light)
    entry = clamp(tl.load(blocks.order_ptr + 1 + place), 0, listed - 1)
    head, shared = entry // blocks.rows, batch.heads // blocks.heads
    b, h = head // blocks.heads + copy // shared, head % blocks.heads + copy % shared
    return b, h, entry % blocks.rows * blocks.HEIGHT + part * BLOCK


@helper
def _list_of(blocks: Blocks, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> tl.tensor:
    head = b % blocks.batches * blocks.heads + h % blocks.heads
    entry = tl.cast(head * blocks.rows + row // blocks.HEIGHT, tl.int64)
    return blocks.lists_ptr + entry * (2 * blocks.cols + 1)


@helper
def kept_between(
    blocks: Blocks, b: tl.tensor, h: tl.tensor, row: tl.tensor, start: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of the blocks from `start` up to `end`: the first one's place in the list, and how many."""
    counts = _list_of(blocks, b, h, row) + blocks.skipped
    first = clamp(tl.load(counts + start), 0, blocks.cols)
    return first, clamp(tl.load(counts + end), first, blocks.cols) - first


@helper
def kept_block(
    blocks: Blocks, b: tl.tensor, h: tl.tensor, row: tl.tensor, place: tl.tensor
) -> tl.tensor:
    """The block at a place in a row's list."""
    block = tl.load(_list_of(blocks, b, h, row) + (blocks.cols + 1 + place))
    return clamp(block, blocks.skipped, blocks.cols - 1) - blocks.skipped
