"""Merging attention over parts of the keys: a softmax over the parts, whose scores are their LSEs.

All tensors are dense: `outs` is [parts, rows, D] and `lses` [parts, rows]. A task is ROWS rows.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.floats import NEG_INF, exp
from ascend_attn.tiles.memory import load_per_row, load_rows, store_per_row, store_rows
from ascend_attn.tiles.softmax import softmax_finish, softmax_start, softmax_step


@triton.jit
def _load_out(
    ptr: tl.tensor,
    part: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    tile = load_rows(ptr, part, 0, row, rows.to(tl.int64), 0, 1, rows, ROWS, COLS, D, D)
    return tile.to(tl.float32)


@triton.jit
def _store_out(
    ptr: tl.tensor,
    tile: tl.tensor,
    part: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
) -> None:
    store_rows(ptr, tile, part, 0, row, rows.to(tl.int64), 0, 1, rows, D, D)


@triton.jit
def _load_lse(
    ptr: tl.tensor, part: tl.tensor, row: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    return load_per_row(ptr + part * rows.to(tl.int64), row, rows, ROWS, 0.0)


@triton.jit
def _add_parts(
    outs_ptr: tl.tensor,
    lses_ptr: tl.tensor,
    parts: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The softmax's numerator, maximum and sum over all parts."""
    row_max, row_sum = softmax_start(ROWS)
    acc = tl.full([ROWS, COLS], 0.0, tl.float32)
    # Decode merges many parts of few rows, where each load would wait for the one before.
    for part in tl.range(0, parts, num_stages=4):
        lse = _load_lse(lses_ptr, part, row, rows, ROWS)[:, None]
        out = _load_out(outs_ptr, part, row, rows, ROWS, COLS, D)
        weight, rescale, row_max, row_sum = softmax_step(lse, None, row_max, row_sum)
        acc = acc * rescale[:, None] + tl.where(lse == NEG_INF, 0.0, out) * weight
    return acc, row_max, row_sum


@kernel
def merge_forward(
    outs_ptr: tl.tensor,
    lses_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    tasks: tl.int32,
    parts: tl.int32,
    rows: tl.int32,
    D: tl.constexpr,
    COLS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A part whose LSE is -inf is ignored, whatever its output holds."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = task * ROWS
        acc, row_max, row_sum = _add_parts(outs_ptr, lses_ptr, parts, row, rows, ROWS, COLS, D)
        out, lse = softmax_finish(acc, None, row_max, row_sum, None)
        _store_out(out_ptr, out, 0, row, rows, D)
        if lse_ptr is not None:
            store_per_row(lse_ptr, lse, 0, row, rows)


@kernel
def merge_backward(
    outs_ptr: tl.tensor,
    lses_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    d_lse_ptr: tl.tensor,
    d_outs_ptr: tl.tensor,
    d_lses_ptr: tl.tensor,
    tasks: tl.int32,
    parts: tl.int32,
    rows: tl.int32,
    D: tl.constexpr,
    COLS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Merges again: the saved output is rounded, and an LSE of `finfo.min` has lost its sum."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = task * ROWS
        acc, row_max, row_sum = _add_parts(outs_ptr, lses_ptr, parts, row, rows, ROWS, COLS, D)
        share = 1.0 / tl.where(row_sum == 0, 1.0, row_sum)
        merged = acc * share[:, None]
        d_out = _load_out(d_out_ptr, 0, row, rows, ROWS, COLS, D)
        d_lse = _load_lse(d_lse_ptr, 0, row, rows, ROWS)
        for part in range(parts):
            lse = _load_lse(lses_ptr, part, row, rows, ROWS)
            out = _load_out(outs_ptr, part, row, rows, ROWS, COLS, D)
            weight = exp(lse - row_max) * share
            _store_out(d_outs_ptr, d_out * weight[:, None], part, row, rows, D)
            d_part = weight * (tl.sum(d_out * (out - merged), 1) + d_lse)
            store_per_row(d_lses_ptr, tl.where(lse == NEG_INF, 0.0, d_part), part, row, rows)
