"""Listing the blocks of packed sequences on the device, so that the host never waits."""

from typing import NamedTuple

import triton.language as tl

from ascend_attn.tiles.records import Indices, helper, kernel
from ascend_attn.tiles.schedule import clamp
from ascend_attn.tiles.sequences import ALIGNMENT, FIRST_BLOCK, HIDDEN, INNER, OUTER, SPAN

_CHUNK = tl.constexpr(128)


class Side(NamedTuple):
    """The queries or the keys of packed sequences."""

    total: tl.int32
    starts_ptr: Indices = None
    """`None` for the keys of a cache, which count from 0 in each sequence and are not cut there."""
    used_ptr: Indices = None


class Listing(NamedTuple):
    """Which keys and sequences are listed, and in what blocks."""

    align_ends: tl.int32
    """1 for bottom-right alignment, or else 0."""
    first: tl.int32
    last: tl.int32
    """Query i sees the keys from i + first to i + last. Keys that no query sees are left out."""
    least: tl.int32
    most: tl.int32
    """Only a sequence whose inner length is within these has blocks."""
    log2_block: tl.int32
    BY_KEYS: tl.constexpr
    """Whether the keys are the outer side."""


class Span(NamedTuple):
    outer_at: tl.tensor
    outer: tl.tensor
    inner_at: tl.tensor
    inner: tl.tensor
    alignment: tl.tensor
    hidden: tl.tensor
    blocks: tl.tensor


@helper
def _load(ptr: tl.tensor, b: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(ptr + b) if valid is None else tl.load(ptr + b, mask=valid, other=0)


@helper
def _extent(side: Side, b: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first token and the length, inside the tensor whatever the index tensors hold."""
    if side.starts_ptr is None:
        start, length = b * 0, side.total
    else:
        start = clamp(_load(side.starts_ptr, b, valid), 0, side.total)
        length = clamp(_load(side.starts_ptr + 1, b, valid), 0, side.total) - start
    if side.used_ptr is not None:
        length = tl.minimum(length, _load(side.used_ptr, b, valid))
    return start, tl.maximum(length, 0)


@helper
def _measure(q: Side, k: Side, listing: Listing, b: tl.tensor, valid: tl.tensor) -> Span:
    """Of one sequence, or of a vector of them. Ascend compares and divides only scalars fast."""
    q_at, queries = _extent(q, b, valid)
    k_at, keys = _extent(k, b, valid)
    alignment = (keys - queries) * listing.align_ends
    hidden = k_at if k.starts_ptr is None else clamp(alignment + listing.first, 0, keys)
    keys = clamp(alignment + queries + listing.last, hidden, keys) - hidden
    k_at, alignment = k_at + hidden, alignment - hidden
    if listing.BY_KEYS:
        outer_at, outer, inner_at, inner, alignment = k_at, keys, q_at, queries, -alignment
    else:
        outer_at, outer, inner_at, inner = q_at, queries, k_at, keys
    taken = clamp(tl.minimum(inner - listing.least, listing.most - inner) + 1, 0, 1)
    blocks = ((outer + ((1 << listing.log2_block) - 1)) >> listing.log2_block) * taken
    return Span(outer_at, outer, inner_at, inner, alignment, hidden, blocks)


@kernel
def list_blocks(
    q: Side,
    k: Side,
    listing: Listing,
    spans_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    sequences: tl.int32,
    capacity: tl.int32,
) -> None:
    """Write each sequence's span, and name it as the owner of each of its blocks.

    A core takes a run of sequences, and first counts the blocks of all that come before.
    """
    lanes = tl.arange(0, _CHUNK)
    share = tl.cdiv(sequences, tl.num_programs(0))
    begin = tl.program_id(0) * share
    if begin < sequences:
        listed = 0
        for chunk in range(0, begin + 1, _CHUNK):
            before: Span = _measure(q, k, listing, chunk + lanes, lanes < begin - chunk)
            listed = tl.minimum(listed + tl.sum(before.blocks, 0), capacity)

        for b in range(begin, tl.minimum(begin + share, sequences)):
            span: Span = _measure(q, k, listing, b, None)
            own = spans_ptr + (b + 1) * SPAN
            tl.store(own + FIRST_BLOCK, listed)
            tl.store(own + OUTER, span.outer_at)
            tl.store(own + OUTER + 1, span.outer)
            tl.store(own + INNER, span.inner_at)
            tl.store(own + INNER + 1, span.inner)
            tl.store(own + ALIGNMENT, span.alignment)
            tl.store(own + HIDDEN, span.hidden)
            end = tl.minimum(listed + span.blocks, capacity)
            owner = tl.full([_CHUNK], b, tl.int32)
            for block in range(listed, end, _CHUNK):
                tl.store(owners_ptr + block + lanes, owner, mask=lanes < end - block)
            listed = end
        if begin + share >= sequences:
            tl.store(spans_ptr, listed)
