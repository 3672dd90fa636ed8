"""Copying the keys that each query has picked from a latent cache, for top-k attention.

A query's copy is a small cache of its own. A dropped pick leaves zeros there, and a bias of -inf.
"""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.floats import NEG_INF
from ascend_attn.tiles.memory import Rows, load_rows, store_rows, vector_at
from ascend_attn.tiles.paging import Paging
from ascend_attn.tiles.records import Indices, helper, kernel
from ascend_attn.tiles.schedule import clamp
from ascend_attn.tiles.vendor import ascend


class Picks(NamedTuple):
    """The positions that each query sees, and what may hide them."""

    b: tl.int64
    s: tl.int64
    count: tl.int32
    """For each query."""
    requests: tl.int32
    halvings: tl.int32
    """The steps of a binary search among the requests."""
    length: tl.int32
    """The queries of a request, or all those of a ragged batch."""
    left: tl.int32
    right: tl.int32
    """The sides of the window."""
    ptr: Indices = None
    starts_ptr: Indices = None


class Query(NamedTuple):
    request: tl.tensor
    at: tl.tensor
    """Where its picks start."""
    low: tl.tensor
    end: tl.tensor
    """It may see the positions from `low` up to `end`."""


@helper
def _start(picks: Picks, request: tl.tensor) -> tl.tensor:
    return clamp(tl.load(picks.starts_ptr + request), 0, picks.length).to(tl.int32)


@helper
def _find_query(picks: Picks, paging: Paging, token: tl.tensor) -> Query:
    if picks.starts_ptr is None:
        request, row = token // picks.length, token % picks.length
        at, later, is_owned = request * picks.b + row * picks.s, picks.length - 1 - row, 1
    else:
        request, span = 0, picks.requests
        for _ in range(picks.halvings):
            half = span // 2
            request += half * (_start(picks, request + half) <= token).to(tl.int32)
            span -= half
        at, later = token * picks.s, _start(picks, request + 1) - 1 - token
        is_owned = ((_start(picks, request) <= token) & (later >= 0)).to(tl.int32)
    keys = clamp(tl.load(paging.lengths_ptr + request), 0, paging.capacity).to(tl.int32)
    position = keys - 1 - later
    end = tl.minimum(position + picks.right + 1, keys) * is_owned
    return Query(request, at, tl.maximum(position - picks.left, 0), end)


@helper
def _find_keys(
    paging: Paging, query: Query, picked: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The page and the row of one pick or of many, and whether they are kept."""
    is_kept = (picked >= query.low) & (picked < query.end)
    row = clamp(picked, 0, paging.capacity - 1).to(tl.int32)
    if paging.table_ptr is None:
        page = query.request
    else:
        page = tl.load(paging.table_ptr + query.request * paging.table_b + row // paging.PAGE)
        is_kept = is_kept & (page >= 0) & (page < paging.pages)
        page, row = clamp(page, 0, paging.pages - 1), row % paging.PAGE
    return page, row, is_kept


@helper
def _load_keys(x: Rows, page: tl.tensor, row: tl.tensor, is_kept: tl.tensor) -> tl.tensor:
    cols = tl.arange(0, x.COLS)[None, :]
    where = x.ptr + (page * x.b + row * x.s) * x.UNIT + cols
    return tl.load(where, is_kept & (cols < x.WIDTH), 0.0)


@helper
def _put_key(
    tile: tl.tensor, place: tl.tensor, x: Rows, page: tl.tensor, row: tl.tensor
) -> tl.tensor:
    key = load_rows(x, page, 0, row, row + 1, 1)
    return ascend.insert_slice(tile, key, [place, 0], [1, x.COLS], [1, 1])


@kernel
def gather_keys(
    latent: Rows,
    rope: Rows,
    latent_copy: Rows,
    rope_copy: Rows,
    bias_ptr: tl.tensor,
    picks: Picks,
    paging: Paging,
    first: tl.int32,
    tokens: tl.int32,
    blocks: tl.int32,
    ROWS: tl.constexpr,
    BY_ROW: tl.constexpr,
) -> None:
    """A task is ROWS picks of one of `tokens` queries from `first` on. A copy has `blocks` of them.

    A program's tasks are neighbours, so that a request's table stays in its cache. With BY_ROW each
    key is a transfer of its own, since Ascend would take a tile of addresses element by element.
    """
    each = tl.cdiv(tokens * blocks, tl.num_programs(0))
    start = tl.program_id(0) * each
    for task in range(start, tl.minimum(start + each, tokens * blocks)):
        token, col = task // blocks, task % blocks * ROWS
        query: Query = _find_query(picks, paging, first + token)
        source, lanes = picks.ptr + query.at + col, tl.arange(0, ROWS)
        if BY_ROW:
            latents = tl.zeros([ROWS, latent_copy.COLS], latent.ptr.dtype.element_ty)
            ropes = tl.zeros([ROWS, rope_copy.COLS], rope.ptr.dtype.element_ty)
            bias = tl.full([ROWS], NEG_INF, tl.float32)
            for place in range(tl.minimum(picks.count - col, ROWS)):
                page, row, is_kept = _find_keys(paging, query, tl.load(source + place))
                if is_kept:
                    latents = _put_key(latents, place, latent, page, row)
                    ropes = _put_key(ropes, place, rope, page, row)
                    bias = ascend.insert_slice(bias, tl.zeros([1], tl.float32), [place], [1], [1])
        else:
            picked = tl.load(source + lanes, lanes < picks.count - col, -1)
            page, row, is_kept = _find_keys(paging, query, picked[:, None])
            latents = _load_keys(latent, page, row, is_kept)
            ropes = _load_keys(rope, page, row, is_kept)
            bias = tl.reshape(tl.where(is_kept, 0.0, NEG_INF), (ROWS,))
        store_rows(latent_copy, latents, token, 0, col, col + ROWS)
        store_rows(rope_copy, ropes, token, 0, col, col + ROWS)
        tl.store(vector_at(bias_ptr, task, ROWS), bias)
