"""Normalising the rows of a matrix product."""

import triton.language as tl

from ascend_attn.tiles.memory import Rows, load_rows
from ascend_attn.tiles.records import helper, kernel
from ascend_attn.tiles.rows import add_tile, divide, no_values, normalize, store_values, terms_of


@helper
def _product(
    x: Rows,
    weight: Rows,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """An [M, N] tile of `x @ weight.T`. A "head" of either tensor is one step of the depth."""
    acc = tl.full([M, N], 0.0, tl.float32)
    for step in range(depth // x.COLS):
        left, right = load_rows(x, 0, step, row, rows, M), load_rows(weight, 0, step, col, 0, N)
        acc = tl.dot(left, tl.trans(right), acc, input_precision="ieee")
    return acc


@kernel
def normalize_product(
    x: Rows,
    weight: Rows,
    out_ptr: tl.tensor,
    tasks: tl.int32,
    rows: tl.int32,
    width: tl.int32,
    depth: tl.int32,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNIT: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    """A task is BLOCK_M rows of `x @ weight.T`, which never reaches memory before it is normalised.

    Rows wider than a tile are computed twice. The weight is padded with zeros to whole tiles.
    """
    width = width * UNIT
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = task * BLOCK_M
        if FITS:
            y = _product(x, weight, row, 0, rows, depth, BLOCK_M, BLOCK_N)
            store_values(out_ptr, normalize(y, 1, KIND), row, 0, rows, width, False)
        else:
            top, total = no_values(BLOCK_M, 1)
            for col in range(0, width, BLOCK_N):
                y = _product(x, weight, row, col, rows, depth, BLOCK_M, BLOCK_N)
                top, total = add_tile(y, top, total, KIND)
            for col in range(0, width, BLOCK_N):
                y = _product(x, weight, row, col, rows, depth, BLOCK_M, BLOCK_N)
                out = divide(terms_of(y, top, KIND), total, KIND)
                store_values(out_ptr, out, row, col, rows, width, False)
