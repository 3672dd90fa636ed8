"""The edges of a tile of scores: the key tail, the diagonal and both sides of a window.

Inside a tile, row i keeps the columns j < keys with i + first <= j <= i + last. The rest score
-inf. NVIDIA compares and selects. On Ascend that overflows the unified buffer, so the tile adds a
window cut from a constant table instead; `launchers.masks.edge_table` builds it.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.floats import NEG_INF
from ascend_attn.tiles.schedule import clamp


@triton.jit
def _add_tables(
    scores: tl.tensor, table_ptr: tl.tensor, keys: tl.tensor, first: tl.tensor, last: tl.tensor
) -> tl.tensor:
    M: tl.constexpr = scores.shape[0]
    N: tl.constexpr = scores.shape[1]
    PLANE: tl.constexpr = (2 * M + 2 * N) * 2 * N
    cols = tl.arange(0, N)[None, :]
    window = tl.arange(0, M)[:, None] * (2 * N) + cols
    # Planes 0 and 1 keep c <= r - M and c >= r - M, both for c < N only. So sliding along the
    # diagonal brings in the tail as well.
    slide = N - keys
    if last is not None:
        scores += tl.load(table_ptr + ((M + clamp(last, -M, N) + slide) * 2 * N + slide) + window)
    if first is not None:
        corner = (M + clamp(first, -M, N) + slide) * 2 * N + slide
        scores += tl.load(table_ptr + (PLANE + corner) + window)
    if first is None and last is None:
        # The cube adds a row for free. Followed by a window, that would idle one vector core.
        scores += tl.load(table_ptr + (PLANE - 2 * N + slide) + cols)
    return scores


@triton.jit
def _compare(scores: tl.tensor, keys: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    rows = tl.arange(0, scores.shape[0])[:, None]
    cols = tl.arange(0, scores.shape[1])[None, :]
    # Of a column's number, these two bits depend on the thread. The rest need no register.
    lane, step = cols & 6, cols & ~6
    keep = step < (keys if last is None else tl.minimum(rows + last + 1, keys)) - lane
    if first is not None:
        keep = keep & (step >= rows + first - lane)
    return tl.where(keep, scores, NEG_INF)


@triton.jit
def _is_crossed(
    keys: tl.tensor, first: tl.tensor, last: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    crossed = keys < N
    if last is not None:
        crossed = crossed | (last < N - 1)
    if first is not None:
        crossed = crossed | (first > 1 - M)
    return crossed


@triton.jit
def mask_edges(
    scores: tl.tensor,
    table_ptr: tl.tensor,
    lead: tl.tensor,
    keys: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    BYPASS: tl.constexpr,
) -> tl.tensor:
    """Mask a tile whose first row is `lead` past its first column.

    With BYPASS, a tile that no edge crosses skips the mask. On Ascend that branch stops the
    pipelining, so there a full tile adds zeros.
    """
    tile_first = None if first is None else first + lead
    tile_last = None if last is None else last + lead
    M: tl.constexpr = scores.shape[0]
    N: tl.constexpr = scores.shape[1]
    if _is_crossed(keys, tile_first, tile_last, M, N) if BYPASS else True:
        if table_ptr is None:
            scores = _compare(scores, keys, tile_first, tile_last)
        else:
            scores = _add_tables(scores, table_ptr, keys, tile_first, tile_last)
    return scores
