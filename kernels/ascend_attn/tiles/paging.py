"""Finding a request's keys in a paged cache, and joining the pages of a tile.

NVIDIA gathers a whole tile, with an address for each key. On Ascend a gather is a scalar loop, and
joining pages of K costs a vector core and the pipelining. So there a tile is cut into pieces that
each lie in one page, every piece loads as a block and has its own dot, and the scores are joined.
"""

import triton
import triton.language as tl

from ascend_attn.tiles.schedule import clamp
from ascend_attn.tiles.vendor import ascend


@triton.jit
def find_keys(
    table_ptr: tl.tensor,
    request: tl.tensor,
    pages: tl.tensor,
    col: tl.tensor,
    low: tl.tensor,
    end: tl.tensor,
    lanes: tl.tensor,
    PAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(page, row, count): key `col + i` is at `row + i` of `page`, and is read if `i < count`.

    `lanes` holds each i. The results are scalars if the keys lie in one page, or else like it.
    Keys in a page that does not exist, that ends before `low` or from `end` on are not read, and
    their page is still one of the cache's. Without a table, each request has one page of its own.
    """
    KEYS: tl.constexpr = lanes.shape[0]
    count = clamp(end - col, 0, KEYS)
    if table_ptr is None:
        page, row = request, col
    else:
        key = col if PAGE // KEYS * KEYS == PAGE else col + lanes
        index = clamp(key, 0, end - 1) // PAGE
        page = tl.load(table_ptr + index)
        row = col - key // PAGE * PAGE
        exists = (page >= 0) & (page < pages)
        if low is not None:
            exists = exists & (index * PAGE + PAGE > low)
        count = tl.where(exists, count, 0)
        page = clamp(page, 0, pages - 1).to(tl.int32)
    return page, row, count


@triton.jit
def load_scales(
    corner: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    KEYS: tl.constexpr,
    AS_BLOCK: tl.constexpr,
) -> tl.tensor:
    """The scales of the keys that `find_keys` found, as a row, with 0 for those not read."""
    lanes = tl.arange(0, KEYS)
    if AS_BLOCK:
        # In ascendnpu-ir 1.2.0 a strided row costs a vector core, and a strided vector overflows
        # the unified buffer. The first column of a block of 32-byte rows does neither.
        cols = tl.arange(0, 8)[None, :]
        valid = (lanes[:, None] < count) & (cols < 1)
        scales = tl.sum(tl.load(corner + lanes[:, None] * stride + cols, valid, 0.0), 1)
    else:
        scales = tl.load(corner + lanes * stride, lanes < count, 0.0)
    return scales[None, :]


@triton.jit
def put_columns(tile: tl.tensor, piece: tl.tensor, START: tl.constexpr) -> tl.tensor:
    """A tile or a vector with `piece` in its columns from START."""
    if piece.shape[-1] == tile.shape[-1]:
        tile = piece
    elif len(tile.shape) == 1:  # As a tile of one row, it would cost a vector core.
        tile = ascend.insert_slice(tile, piece, [START], piece.shape, [1])
    else:
        tile = ascend.insert_slice(tile, piece, [0, START], piece.shape, [1, 1])
    return tile


@triton.jit
def take_columns(tile: tl.tensor, START: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """COLS columns of `tile` from START."""
    if tile.shape[1] > COLS:
        tile = ascend.extract_slice(tile, [0, START], [tile.shape[0], COLS], [1, 1])
    return tile


@triton.jit
def split_tiles(
    origin: tl.tensor,
    tiles: tl.tensor,
    end: tl.tensor,
    len_k: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The share of `visible_tiles`'s result that falls to `split`.

    A share with no keys still has one tile, of which nothing is read.
    """
    each, spare = tiles // splits, tiles % splits
    skipped = split * each + tl.minimum(split, spare)
    tiles = each + (split < spare).to(tl.int32)
    idle = (tiles == 0) | (len_k == 0)
    origin = tl.where(idle, 0, origin + skipped * BLOCK_N)
    return origin, tl.where(idle, 1, tiles), tl.where(idle, 0, end)
