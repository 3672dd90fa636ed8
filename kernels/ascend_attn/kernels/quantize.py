"""The vector kernels that prepare Q, K and V for int8 attention.

K loses its mean over the keys, which moves every score of a row alike. Q and K are rotated, then
get a scale per token. A channel of V is divided by its mean magnitude, where that is above the
average channel's, and then V gets a scale per token.

`weight_ptr` holds each key's share in those means. A key of weight 0 is read as zeros.
Each packed sequence has statistics of its own, and is padded to whole tiles.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.floats import larger
from ascend_attn.tiles.memory import block_at, load_rows, vector_at
from ascend_attn.tiles.packing import (
    OUTER,
    count_tasks,
    find_sequence,
    first_tile,
    pick_block_in_order,
)
from ascend_attn.tiles.quantize import TINY, interleave_keys, quantize_rows, rotate


@triton.jit
def _drop_removed(x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    if weight is not None:
        x = tl.where(weight[:, None] > 0, x, 0.0)  # A product would keep NaN.
    return x


@triton.jit
def _add_parts(
    ptr: tl.tensor, head: tl.tensor, parts: tl.tensor, PARTS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    written = tl.arange(0, PARTS)[:, None] < parts
    return tl.sum(tl.load(block_at(ptr, head, PARTS, COLS), mask=written, other=0.0), 0)


@kernel
def channel_means(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    k_parts_ptr: tl.tensor,
    v_parts_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    k_b: tl.int64,
    k_h: tl.int64,
    k_s: tl.int64,
    v_b: tl.int64,
    v_h: tl.int64,
    v_s: tl.int64,
    tasks: tl.int32,
    heads: tl.int32,
    length: tl.int32,
    parts: tl.int32,
    D: tl.constexpr,
    DV: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A task is one part of a head's means of K and |V|. They are added later, in order."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        head, part = task // parts, task % parts
        b, h = head // heads, head % heads
        at, keys = find_sequence(spans_ptr, b, length, OUTER)
        k_sum = tl.full([ROWS, D], 0.0, tl.float32)
        v_sum = tl.full([ROWS, DV], 0.0, tl.float32)
        for row in range(part * ROWS, keys, parts * ROWS):
            if weight_ptr is None:
                weight = None
                share = 1.0 / keys.to(tl.float32)
            else:
                index = head * (tl.cdiv(length, TILE) * (TILE // ROWS)) + row // ROWS
                weight = tl.load(vector_at(weight_ptr, index, ROWS))
                share = weight[:, None]
            k = load_rows(k_ptr, at, h, row, k_b, k_h, k_s, keys, ROWS, D, D, UNIT)
            k_sum += _drop_removed(k, weight) * share
            if v_parts_ptr is not None:
                v = load_rows(v_ptr, at, h, row, v_b, v_h, v_s, keys, ROWS, DV, DV, UNIT)
                v_sum += tl.abs(_drop_removed(v, weight)) * share
        tl.store(vector_at(k_parts_ptr, head * PARTS + part, D), tl.sum(k_sum, 0))
        if v_parts_ptr is not None:
            tl.store(vector_at(v_parts_ptr, head * PARTS + part, DV), tl.sum(v_sum, 0))


@kernel
def quantize_keys_values(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    k_parts_ptr: tl.tensor,
    v_parts_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    k_mean_ptr: tl.tensor,
    v_out_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    v_sums_ptr: tl.tensor,
    v_size_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    k_b: tl.int64,
    k_h: tl.int64,
    k_s: tl.int64,
    v_b: tl.int64,
    v_h: tl.int64,
    v_s: tl.int64,
    tasks: tl.int32,
    heads: tl.int32,
    length: tl.int32,
    parts: tl.int32,
    D: tl.constexpr,
    DV: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
    TO_INT: tl.constexpr,
    UNROLL: tl.constexpr,
    V_TRANSPOSED: tl.constexpr,
) -> None:
    """A task is one tile of keys, taken ROWS at a time. Without `v_parts_ptr`, V stays float."""
    for task in range(tl.program_id(0), count_tasks(tasks, spans_ptr, heads), tl.num_programs(0)):
        b, h, start = pick_block_in_order(task, spans_ptr, owners_ptr, heads, length, TILE)
        at, keys = find_sequence(spans_ptr, b, length, OUTER)
        head = b * heads + h
        tile = first_tile(spans_ptr, b, at, h, heads, keys, TILE) + start // TILE
        summed = tl.minimum(parts, tl.cdiv(keys, ROWS))  # A short sequence has fewer parts.
        k_mean = _add_parts(k_parts_ptr, head, summed, PARTS, D)
        if v_parts_ptr is not None:
            v_size = _add_parts(v_parts_ptr, head, summed, PARTS, DV)
            v_size = larger(v_size, larger(tl.sum(v_size, 0) / DV, TINY))
        v_sums = tl.full([DV], 0.0, tl.float32)

        for step in range(TILE // ROWS):
            row, index = start + step * ROWS, tile * (TILE // ROWS) + step
            weight = None if weight_ptr is None else tl.load(vector_at(weight_ptr, index, ROWS))

            k = load_rows(k_ptr, at, h, row, k_b, k_h, k_s, keys, ROWS, D, D, UNIT)
            k = rotate(_drop_removed(k, weight) - k_mean[None, :], UNROLL)
            k, k_scale = quantize_rows(k, TO_INT)
            tl.store(block_at(k_out_ptr, index, ROWS, D), k)
            tl.store(vector_at(k_scale_ptr, index, ROWS), k_scale)

            v = load_rows(v_ptr, at, h, row, v_b, v_h, v_s, keys, ROWS, DV, DV, UNIT)
            v = _drop_removed(v, weight)
            if v_parts_ptr is not None:
                v, v_scale = quantize_rows(v * (1.0 / v_size)[None, :], TO_INT)
                tl.store(vector_at(v_scale_ptr, index, ROWS), v_scale)
                v_sums += tl.sum(v.to(tl.float32), 0)
            if V_TRANSPOSED:
                columns = tl.arange(0, DV)[:, None] * TILE + tl.arange(0, ROWS)[None, :]
                corner = v_out_ptr + (tl.cast(tile, tl.int64) * (DV * TILE) + step * ROWS)
                tl.store(corner + columns, interleave_keys(tl.trans(v)))
            else:
                tl.store(block_at(v_out_ptr, index, ROWS, DV), v.to(v_out_ptr.dtype.element_ty))

        if v_parts_ptr is not None:
            tl.store(vector_at(v_sums_ptr, tile, DV), (v_sums * 128.0).to(tl.int32))
        if start == 0:
            tl.store(vector_at(k_mean_ptr, head, D), k_mean)
            if v_parts_ptr is not None:
                tl.store(vector_at(v_size_ptr, head, DV), v_size)


@kernel
def quantize_queries(
    q_ptr: tl.tensor,
    k_mean_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    q_shift_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    q_b: tl.int64,
    q_h: tl.int64,
    q_s: tl.int64,
    tasks: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    length: tl.int32,
    scale: tl.float32,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
    TO_INT: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A task is ROWS queries. `q_shift` is what centring K takes from each row's scores."""
    padded = tl.cdiv(length, TILE) * TILE
    for task in range(tl.program_id(0), count_tasks(tasks, spans_ptr, heads), tl.num_programs(0)):
        b, h, row = pick_block_in_order(task, spans_ptr, owners_ptr, heads, padded, ROWS)
        at, queries = find_sequence(spans_ptr, b, length, OUTER)
        head = b * heads + h
        index = first_tile(spans_ptr, b, at, h, heads, queries, TILE) * (TILE // ROWS) + row // ROWS
        q = load_rows(q_ptr, at, h, row, q_b, q_h, q_s, queries, ROWS, D, D, UNIT)
        q = q.to(tl.float32) * scale
        k_mean = tl.load(vector_at(k_mean_ptr, head // group, D))
        tl.store(vector_at(q_shift_ptr, index, ROWS), tl.sum(q * k_mean[None, :], 1))
        q, q_scale = quantize_rows(rotate(q, UNROLL), TO_INT)
        tl.store(block_at(q_out_ptr, index, ROWS, D), q)
        tl.store(vector_at(q_scale_ptr, index, ROWS), q_scale)
