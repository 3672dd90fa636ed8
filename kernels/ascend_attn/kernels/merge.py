"""Merging attention over parts of the keys: a softmax over the parts, whose scores are their LSEs.

All tensors are dense: `outs` is [parts, rows, D] and `lses` is [parts, rows]. A task is ROWS rows.
"""

import triton.language as tl

from ascend_attn.tiles.floats import NEG_INF, exp
from ascend_attn.tiles.memory import Rows, load_per_row, load_rows, store_per_row, store_rows
from ascend_attn.tiles.records import helper, kernel
from ascend_attn.tiles.softmax import Exponent, Softmax, softmax_finish, softmax_start, softmax_step


@helper
def _load_part(
    outs: Rows,
    lses_ptr: tl.tensor,
    part: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    lse = load_per_row(lses_ptr + part * rows.to(tl.int64), row, rows, ROWS, 0.0)
    return load_rows(outs, part, 0, row, rows, ROWS).to(tl.float32), lse


@helper
def _apply_gains(weight: tl.tensor, gain: tl.tensor, state: Softmax) -> tuple[tl.tensor, Softmax]:
    """Multiply weights that the state has already taken in."""
    state.total += tl.sum(weight * (gain - 1.0), 1)  # type: ignore[misc]
    return weight * gain, state


@helper
def _add_parts(
    outs: Rows,
    lses_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    parts: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[Softmax, tl.tensor]:
    """The softmax's state and numerator over all parts."""
    state: Softmax = softmax_start(ROWS, 1.0)
    acc = tl.full([ROWS, outs.COLS], 0.0, tl.float32)
    # Decode merges many parts of few rows, where each load would wait for the one before.
    for part in tl.range(0, parts, num_stages=4):
        out, lse = _load_part(outs, lses_ptr, part, row, rows, ROWS)
        weight, rescale, state = softmax_step(state, lse[:, None], Exponent())
        if gains_ptr is not None:
            gain = load_per_row(gains_ptr + part * rows.to(tl.int64), row, rows, ROWS, 0.0)
            weight, state = _apply_gains(
                weight, tl.where(lse == NEG_INF, 0.0, gain)[:, None], state
            )
        acc = acc * rescale[:, None] + tl.where(lse[:, None] == NEG_INF, 0.0, out) * weight
    return state, acc


@helper
def _add_parts_of_row(
    outs: Rows,
    lses_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    parts: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
) -> tuple[Softmax, tl.tensor]:
    """`_add_parts` for one row, whose tile is PARTS parts. Their loads then wait only once."""
    state: Softmax = softmax_start(1, 1.0)
    acc = tl.full([1, outs.COLS], 0.0, tl.float32)
    for part in range(0, parts, PARTS):
        each = part + tl.arange(0, PARTS)
        places = each * rows.to(tl.int64) + row
        lse = tl.load(lses_ptr + places, each < parts, NEG_INF)
        out = load_rows(
            Rows(outs.s, 0, outs.b, outs.WIDTH, outs.COLS, outs.UNIT, ptr=outs.ptr),
            row,
            0,
            part,
            parts,
            PARTS,
        )
        weight, rescale, state = softmax_step(state, lse[None, :], Exponent())
        if gains_ptr is not None:
            gain = tl.load(gains_ptr + places, lse != NEG_INF, 0.0)
            weight, state = _apply_gains(weight, gain[None, :], state)
        weighed = tl.where(lse[:, None] == NEG_INF, 0.0, out) * tl.reshape(weight, (PARTS, 1))
        acc = acc * rescale[:, None] + tl.sum(weighed, 0)[None, :]
    return state, acc


@kernel
def merge_forward(
    outs: Rows,
    out: Rows,
    lses_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    parts: tl.int32,
    rows: tl.int32,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A part whose LSE is -inf is ignored, whatever its output holds.

    `gains` multiply the parts' weights. They restore the sum that an LSE near `finfo.min` has lost.
    """
    for task in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = task * ROWS
        state: Softmax
        if PARTS > 1:
            state, acc = _add_parts_of_row(outs, lses_ptr, gains_ptr, parts, row, rows, PARTS)
        else:
            state, acc = _add_parts(outs, lses_ptr, gains_ptr, parts, row, rows, ROWS)
        result, lse = softmax_finish(state, acc, None, Exponent())
        store_rows(out, result, 0, 0, row, rows)
        if lse_ptr is not None:
            store_per_row(lse_ptr, lse, row, rows)


@kernel
def merge_backward(
    outs: Rows,
    d_out: Rows,
    d_outs: Rows,
    lses_ptr: tl.tensor,
    d_lse_ptr: tl.tensor,
    d_lses_ptr: tl.tensor,
    parts: tl.int32,
    rows: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """Merges again: the saved output is rounded, and an LSE of `finfo.min` has lost its sum."""
    for task in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = task * ROWS
        state: Softmax
        state, acc = _add_parts(outs, lses_ptr, None, parts, row, rows, ROWS)
        share = 1.0 / tl.where(state.total == 0, 1.0, state.total)
        merged = acc * share[:, None]
        d_result, d_lse = _load_part(d_out, d_lse_ptr, 0, row, rows, ROWS)
        for part in range(parts):
            out, lse = _load_part(outs, lses_ptr, part, row, rows, ROWS)
            weight = exp(lse - state.top) * share
            store_rows(d_outs, d_result * weight[:, None], part, 0, row, rows)
            d_part = weight * (tl.sum(d_result * (out - merged), 1) + d_lse)
            d_part = tl.where(lse == NEG_INF, 0.0, d_part)
            store_per_row(d_lses_ptr + part * rows.to(tl.int64), d_part, row, rows)
