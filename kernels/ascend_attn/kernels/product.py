"""Normalising the rows of a matrix product."""

import triton
import triton.language as tl

from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.memory import load_rows
from ascend_attn.tiles.rows import add_tile, divide, no_values, normalize, store_values, terms_of


@triton.jit
def _product(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    x_s: tl.tensor,
    w_s: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """An [M, N] tile of `x @ weight.T`. The strides are in multiples of 16."""
    acc = tl.full([M, N], 0.0, tl.float32)
    for k in range(0, depth, K):
        x = load_rows(x_ptr + k, 0, 0, row, 0, 0, x_s, rows, M, K, K, 16)
        weight = load_rows(w_ptr + k, 0, 0, col, 0, 0, w_s, 0, N, K, K, 16, "whole")
        acc = tl.dot(x, tl.trans(weight), acc, input_precision="ieee")
    return acc


@kernel
def normalize_product(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_s: tl.int64,
    w_s: tl.int64,
    tasks: tl.int32,
    rows: tl.int32,
    width: tl.int32,
    depth: tl.int32,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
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
            y = _product(x_ptr, w_ptr, row, 0, x_s, w_s, rows, depth, BLOCK_M, BLOCK_N, BLOCK_K)
            store_values(out_ptr, normalize(y, 1, KIND), row, 0, rows, width, False)
        else:
            top, total = no_values(BLOCK_M, 1)
            for col in range(0, width, BLOCK_N):
                y = _product(
                    x_ptr, w_ptr, row, col, x_s, w_s, rows, depth, BLOCK_M, BLOCK_N, BLOCK_K
                )
                top, total = add_tile(y, top, total, KIND)
            for col in range(0, width, BLOCK_N):
                y = _product(
                    x_ptr, w_ptr, row, col, x_s, w_s, rows, depth, BLOCK_M, BLOCK_N, BLOCK_K
                )
                out = divide(terms_of(y, top, KIND), total, KIND)
                store_values(out_ptr, out, row, col, rows, width, False)
