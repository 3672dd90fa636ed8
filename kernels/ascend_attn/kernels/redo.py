"""Finding the tasks that a softmax with no maximum left unfinished."""

import triton.language as tl

from ascend_attn.tiles.floats import smaller
from ascend_attn.tiles.memory import load_per_row
from ascend_attn.tiles.records import kernel
from ascend_attn.tiles.sequences import (
    OUTER,
    Batch,
    count_tasks,
    find_block,
    find_sequence,
    first_row,
    first_tile,
)


@kernel
def mark_done(lse_ptr: tl.tensor, done_ptr: tl.tensor, batch: Batch, BLOCK: tl.constexpr) -> None:
    """Write one mark per block of queries. It is 0 if the LSE of one of them is NaN."""
    for task in range(tl.program_id(0), count_tasks(batch), tl.num_programs(0)):
        b, h, row = find_block(batch, task, BLOCK, False)
        at, rows = find_sequence(batch, b, batch.length, OUTER)
        lse = load_per_row(lse_ptr + first_row(batch, at, h), row, rows, BLOCK, 0.0)
        done = tl.reduce(tl.where(lse == lse, 1.0, 0.0), 0, smaller)
        block = first_tile(batch, b, at, h, batch.heads, rows, BLOCK) + row // BLOCK
        tl.store(done_ptr + block, done)
