"""Listing the blocks of packed sequences on the device, so that the host never waits."""

import triton
import triton.language as tl

from ascend_attn.tiles.entry import kernel
from ascend_attn.tiles.packing import FIRST_BLOCK, INNER, OUTER, SPAN
from ascend_attn.tiles.schedule import clamp

_CHUNK = tl.constexpr(128)


@triton.jit
def _load(ptr: tl.tensor, b: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(ptr + b) if valid is None else tl.load(ptr + b, mask=valid, other=0)


@triton.jit
def _extent(
    cu_ptr: tl.tensor, used_ptr: tl.tensor, b: tl.tensor, valid: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first token and the length, inside the tensor whatever the index tensors hold."""
    start = clamp(_load(cu_ptr, b, valid), 0, total)
    length = clamp(_load(cu_ptr + 1, b, valid), 0, total) - start
    if used_ptr is not None:
        length = tl.minimum(length, _load(used_ptr, b, valid))
    return start, tl.maximum(length, 0)


@triton.jit
def _blocks(
    outer: tl.tensor, inner: tl.tensor, least: tl.tensor, most: tl.tensor, log2_block: tl.tensor
) -> tl.tensor:
    # On Ascend, comparing or dividing integer vectors is a scalar loop.
    taken = clamp(tl.minimum(inner - least, most - inner) + 1, 0, 1)
    return ((outer + ((1 << log2_block) - 1)) >> log2_block) * taken


@kernel
def list_blocks(
    cu_outer_ptr: tl.tensor,
    used_outer_ptr: tl.tensor,
    cu_inner_ptr: tl.tensor,
    used_inner_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    tasks: tl.int32,
    total_outer: tl.int32,
    total_inner: tl.int32,
    least: tl.int32,
    most: tl.int32,
    log2_block: tl.int32,
    capacity: tl.int32,
) -> None:
    """A task is a sequence: write its record, and name it as the owner of each of its blocks.

    Only a sequence whose inner length is from `least` to `most` has blocks. A core takes a run of
    sequences, and first counts the blocks of all that come before.
    """
    lanes = tl.arange(0, _CHUNK)
    share = tl.cdiv(tasks, tl.num_programs(0))
    begin = tl.program_id(0) * share
    if begin < tasks:
        listed = 0
        for chunk in range(0, begin + 1, _CHUNK):
            valid = lanes < begin - chunk
            _, outers = _extent(cu_outer_ptr, used_outer_ptr, chunk + lanes, valid, total_outer)
            _, inners = _extent(cu_inner_ptr, used_inner_ptr, chunk + lanes, valid, total_inner)
            counts = _blocks(outers, inners, least, most, log2_block)
            listed = tl.minimum(listed + tl.sum(counts, 0), capacity)

        for b in range(begin, tl.minimum(begin + share, tasks)):
            outer_at, outer = _extent(cu_outer_ptr, used_outer_ptr, b, None, total_outer)
            inner_at, inner = _extent(cu_inner_ptr, used_inner_ptr, b, None, total_inner)
            record = spans_ptr + (b + 1) * SPAN
            tl.store(record + FIRST_BLOCK, listed)
            tl.store(record + OUTER, outer_at)
            tl.store(record + OUTER + 1, outer)
            tl.store(record + INNER, inner_at)
            tl.store(record + INNER + 1, inner)
            end = tl.minimum(listed + _blocks(outer, inner, least, most, log2_block), capacity)
            owner = tl.full([_CHUNK], b, tl.int32)
            for block in range(listed, end, _CHUNK):
                tl.store(owners_ptr + block + lanes, owner, mask=lanes < end - block)
            listed = end
        if begin + share >= tasks:
            tl.store(spans_ptr, listed)
