"""The walk that every attention kernel shares: pick a task, then place each of its tiles.

A task is a block of rows of one head, and a tile adds a range of columns. Rows are queries and
columns are keys, except in the kernel for dK and dV, where they change places.
"""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.memory import Rows, load_rows, store_per_row, store_rows
from ascend_attn.tiles.records import helper
from ascend_attn.tiles.schedule import visible_tiles
from ascend_attn.tiles.sequences import (
    ALIGNMENT,
    INNER,
    OUTER,
    Batch,
    find_sequence,
    first_row,
    pick_block,
    span_value,
)


class Walk(NamedTuple):
    """Which tasks there are, and which tiles each of them visits."""

    batch: Batch
    group: tl.int32
    """Query heads per K head."""
    cols: tl.int32
    position: tl.int32
    """The column at which row 0 sits."""
    first: tl.tensor
    last: tl.tensor
    """Row i sees the columns from i + first to i + last. `None` is unbounded."""
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    FROM_END: tl.constexpr
    """Whether tiles are laid backwards from the last visible column, so that all are whole."""
    BY_KEYS: tl.constexpr
    """Whether rows are keys. A task then visits the queries of each head of its group."""


class Task(NamedTuple):
    b: tl.tensor
    h: tl.tensor
    row: tl.tensor
    rows_at: tl.tensor
    """The batch index of the sequence's rows, which for packed sequences is its first token."""
    rows: tl.tensor
    cols_at: tl.tensor
    cols: tl.tensor
    diagonal: tl.tensor
    """`row`, moved by the alignment of a packed sequence."""
    origin: tl.tensor
    """Where the first tile starts."""
    end: tl.tensor
    """One past the last column that the task sees."""
    tiles: tl.tensor


class Tile(NamedTuple):
    h: tl.tensor
    """The query head."""
    source: tl.tensor
    """The head that the columns belong to."""
    col: tl.tensor
    count: tl.tensor
    """How many of its columns are valid."""


@helper
def make_task(walk: Walk, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> Task:
    """The task for the block at `row`."""
    rows_at, rows = find_sequence(walk.batch, b, walk.batch.length, OUTER)
    cols_at, cols = find_sequence(walk.batch, b, walk.cols, INNER)
    alignment = 0 if walk.batch.spans_ptr is None else span_value(walk.batch, b, ALIGNMENT)
    diagonal, height = row + alignment, tl.minimum(rows - row, walk.BLOCK_M)
    origin, tiles, end = visible_tiles(
        diagonal, height, cols, walk.first, walk.last, walk.BLOCK_N, walk.FROM_END
    )
    return Task(b, h, row, rows_at, rows, cols_at, cols, diagonal, origin, end, tiles)


@helper
def pick_task(walk: Walk, slot: tl.tensor, count: tl.tensor) -> Task:
    b, h, row = pick_block(walk.batch, slot, count, walk.BLOCK_M)
    return make_task(walk, b, h, row)


@helper
def tile_at(walk: Walk, task: Task, h: tl.tensor, start: tl.tensor) -> Tile:
    """The tile from column `start`, for query head `h`. One that starts before 0 moves up to it."""
    col = tl.maximum(start, 0)
    if not walk.FROM_END:  # This changes nothing, but NVIDIA then knows the alignment.
        col = col // walk.BLOCK_N * walk.BLOCK_N
    count = tl.minimum(start + walk.BLOCK_N, task.end) - col
    return Tile(h, h if walk.BY_KEYS else h // walk.group, col, count)


@helper
def place_tile(walk: Walk, task: Task, index: tl.tensor) -> Tile:
    """A task's tile number `index`. With BY_KEYS, the index counts through the group's heads.

    Everything follows from the index. Compiler 1.2.0 resets, on the cube core, any other scalar
    that a pipelined loop carries.
    """
    h = task.h
    if walk.BY_KEYS:
        h, index = task.h * walk.group + index // task.tiles, index % task.tiles
    return tile_at(walk, task, h, task.origin + index * walk.BLOCK_N)


@helper
def load_outer(x: Rows, walk: Walk, task: Task) -> tl.tensor:
    """The task's rows of a tensor."""
    return load_rows(x, task.rows_at, task.h, task.row, task.rows, walk.BLOCK_M)


@helper
def load_inner(x: Rows, walk: Walk, task: Task, tile: Tile) -> tl.tensor:
    """The rows of a tensor that are the tile's columns."""
    return load_rows(x, task.cols_at, tile.source, tile.col, task.cols, walk.BLOCK_N)


@helper
def store_outer(x: Rows, values: tl.tensor, task: Task) -> None:
    store_rows(x, values, task.rows_at, task.h, task.row, task.rows)


@helper
def head_vector(ptr: tl.tensor, walk: Walk, task: Task) -> tl.tensor:
    """Where the task's head starts in a tensor that is shaped like the LSE."""
    return ptr + first_row(walk.batch, task.rows_at, task.h)


@helper
def store_lse(ptr: tl.tensor, lse: tl.tensor, walk: Walk, task: Task) -> None:
    store_per_row(head_vector(ptr, walk, task), lse, task.row, task.rows)
