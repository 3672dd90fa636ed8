"""Grids of kept blocks, bool [B or 1, Hq or 1, query blocks, key blocks], from other forms.

Nothing here waits for the device. Scatters are along the last axis and on int8, because CANN runs
other scatters on the AI CPU.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_attn.api.arguments import is_integer, refuse
from ascend_attn.problems.attention import BLOCK_SIDES
from ascend_attn.problems.checks import shown


def checked_block_size(block_size: Any, name: str = "block_size") -> tuple[int, int]:
    is_pair = isinstance(block_size, (tuple, list)) and len(block_size) == 2
    if not is_pair or not (is_integer(block_size[0]) and is_integer(block_size[1])):
        raise refuse(name, block_size, "(queries, keys), a pair of integers")
    if block_size[0] not in BLOCK_SIDES or block_size[1] not in BLOCK_SIDES:
        raise ValueError(f"{name} is {shown(block_size)}; accepted sides: 64, 128, 256 or 512")
    return int(block_size[0]), int(block_size[1])


def count_blocks(length: int, side: int) -> int:
    return (length + side - 1) // side


def with_four_axes(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.dim())]


def listed_blocks(indices: Tensor, counts: Tensor, key_blocks: int) -> Tensor:
    """The blocks among the first `counts` entries of each list. A bad index names none."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    is_valid = is_listed & (indices >= 0) & (indices < key_blocks)
    # The entries that name no block go to a spare column.
    grid = indices.new_zeros((*indices.shape[:-1], key_blocks + 1), dtype=torch.int8)
    return grid.scatter_(-1, torch.where(is_valid, indices, key_blocks).long(), 1)[..., :-1] != 0


def visible_blocks(attn_mask: Tensor, block_size: tuple[int, int]) -> Tensor:
    """The blocks with any visible score. An expanded axis of the mask is read once."""
    mask = attn_mask.detach()
    shape = [count_blocks(n, side) for n, side in zip(mask.shape[2:], block_size, strict=True)]
    if mask.numel() == 0:
        return mask.new_zeros((*mask.shape[:2], *shape), dtype=torch.bool)
    for axis in range(4):
        if mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)
    largest = torch.any if mask.dtype == torch.bool else torch.amax
    mask = reduce_blocks(largest, reduce_blocks(largest, mask, 3, block_size[1]), 2, block_size[0])
    return (mask if mask.dtype == torch.bool else mask != -math.inf).expand(-1, -1, *shape)


def reduce_blocks(reduce: Callable[..., Tensor], x: Tensor, axis: int, side: int) -> Tensor:
    """Reduce each block along an axis that is not empty. The last may be short."""
    whole, rest = x.shape[axis] // side, x.shape[axis] % side
    if rest == 0:
        return reduce(x.unflatten(axis, (whole, side)), axis + 1)
    last = reduce(x.narrow(axis, whole * side, rest), axis, keepdim=True)
    if whole == 0:
        return last
    blocks = x.narrow(axis, 0, whole * side).unflatten(axis, (whole, side))
    return torch.cat([reduce(blocks, axis + 1), last], axis)
