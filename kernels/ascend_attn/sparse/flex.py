"""Reading FlexAttention's block mask, whose partial blocks hide scores by a Python function."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_attn.api.arguments import Window
from ascend_attn.sparse.grids import count_blocks, listed_blocks, with_four_axes

_SCORES_AT_ONCE = 2**22


def read_flex(flex: Any, block_size: tuple[int, int]) -> tuple[Tensor, Window | None]:
    """The kept blocks, and the window that hides the same scores in them as `mask_mod` does."""
    from torch.nn.attention.flex_attention import noop_mask

    key_blocks = count_blocks(flex.seq_lengths[1], block_size[1])
    partial = with_four_axes(listed_blocks(flex.kv_indices, flex.kv_num_blocks, key_blocks))
    full = torch.zeros_like(partial)
    if flex.full_kv_indices is not None:
        full = full | listed_blocks(flex.full_kv_indices, flex.full_kv_num_blocks, key_blocks)
    if flex.mask_mod is noop_mask:
        return partial | full, None
    return _with_mask_mod(flex, partial & ~full, full, block_size)


def _with_mask_mod(
    flex: Any, partial: Tensor, full: Tensor, block_size: tuple[int, int]
) -> tuple[Tensor, Window | None]:
    """A window fits if, on each side of the diagonal, all hidden scores lie beyond all seen."""
    keep, far = full.clone(), max(flex.seq_lengths)
    seen, hidden = [0, 0], [far, far]  # The farthest and the nearest, to the left and to the right.
    if full.any():
        queries, keys = _positions(flex, full.nonzero(), block_size, ends_only=True)
        ahead = keys[:, None] - queries[:, :, None]
        seen = [max(0, -int(ahead.min())), max(0, int(ahead.max()))]
    for blocks, ahead, visible in _evaluated(flex, partial.nonzero(), block_size):
        is_used = visible.flatten(1).any(1)
        keep[blocks[is_used].unbind(1)] = True
        is_hidden = ~visible & is_used[:, None, None]
        for side, distance in enumerate((-ahead, ahead)):
            seen[side] = max(seen[side], int(torch.where(visible, distance, 0).max()))
            nearest = torch.where(is_hidden & (distance >= 0), distance, far).min()
            hidden[side] = min(hidden[side], int(nearest))
        if seen[0] >= hidden[0] or seen[1] >= hidden[1]:
            raise ValueError(
                "block_mask has partial blocks in which its mask_mod is neither causal nor a "
                "window. Build the dense mask with FlexAttention's create_mask, and pass it both "
                "to BlockMask.from_mask and as attn_mask"
            )
    left, right = (None if nearest == far else nearest - 1 for nearest in hidden)
    return keep, None if left is None and right is None else (left, right)


def _positions(
    flex: Any, blocks: Tensor, block_size: tuple[int, int], ends_only: bool = False
) -> list[Tensor]:
    """The queries and the keys of each block. A short block repeats its last one."""
    found = []
    for axis, (side, length) in enumerate(zip(block_size, flex.seq_lengths, strict=True)):
        within = torch.arange(0, side, side - 1 if ends_only else 1, device=blocks.device)
        found.append((blocks[:, 2 + axis, None] * side + within).clamp(max=length - 1).int())
    return found


def _evaluated(
    flex: Any, blocks: Tensor, block_size: tuple[int, int]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some blocks at a time: their indices, each score's key minus its query, and `mask_mod`."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    # mask_mod is written for scalars. These are its axes: keys, queries, blocks.
    over_keys = torch.vmap(flex.mask_mod, (None, None, None, 0))
    evaluate = torch.vmap(torch.vmap(over_keys, (None, None, 0, None)))
    step = _SCORES_AT_ONCE // (block_size[0] * block_size[1])
    for start in range(0, len(blocks), step):
        some = blocks[start : start + step]
        queries, keys = _positions(flex, some, block_size)
        with TransformGetItemToIndex():  # As in create_mask: mask_mod may index a tensor.
            visible = evaluate(some[:, 0], some[:, 1], queries, keys)
        yield some, keys[:, None] - queries[:, :, None], visible
