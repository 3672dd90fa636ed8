"""Which blocks of the scores an attention call computes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_attn.api.arguments import Window, check_tensors, integer, is_integer, refuse
from ascend_attn.launchers.blocks import list_blocks
from ascend_attn.ops.registry import define
from ascend_attn.problems.checks import FLOAT_DTYPES, INDEX_DTYPES, check_like, check_shape, shown
from ascend_attn.sparse.flex import read_flex
from ascend_attn.sparse.grids import (
    checked_block_size,
    checked_grid,
    count_blocks,
    grid_of_mask,
    listed_blocks,
    unguarded,
    visible_blocks,
    with_four_axes,
)


@dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """The `block_mask` of `flash_attention` and `int8_attention`. Make one with a `from_` method.

    Blocks start at query 0 and key 0, and the last may be short. A mask serves any number of calls.

    Attributes:
        keep: Bool [B or 1, Hq or 1, query blocks, key blocks]. Writing to it changes no call.
        block_size: (queries, keys).
        lists: With `order`, the tables that the kernels read. Their format is internal.
        lengths: The (Sq, Sk) that a call must have, or None for any that give these blocks.
        window: A window that calls apply within the kept blocks. Only `from_flex` sets it.
    """

    keep: Tensor
    block_size: tuple[int, int]
    lists: Tensor
    order: Tensor
    lengths: tuple[int, int] | None = None
    window: Window | None = None

    @staticmethod
    def from_blocks(
        keep: Tensor,
        block_size: tuple[int, int] = (128, 128),
        lengths: tuple[int, int] | None = None,
    ) -> "BlockMask":
        """From bool [B or 1, Hq or 1, query blocks, key blocks], where True keeps a block.

        Args:
            block_size: (queries, keys), each 64, 128, 256 or 512.
            lengths: (Sq, Sk). With it, a call with any other lengths is an error. Without it, only
                the numbers of blocks are checked.
        """
        check_tensors(1, keep=keep)
        check_like("keep", keep, keep.device, torch.bool)
        block_size, lengths = checked_block_size(block_size), _checked_lengths(lengths)
        axes = "[B or 1, Hq or 1, query blocks, key blocks]" + _for_lengths(lengths)
        check_shape("keep", keep, axes, None, None, *_blocks_of(lengths, block_size))
        checked_grid("keep", keep.shape[:2], _spanned(keep, block_size), block_size)
        lists, order = unguarded(_list_blocks, keep)
        return BlockMask(keep, block_size, lists, order, lengths)

    @staticmethod
    def from_indices(
        indices: Tensor,
        counts: Tensor,
        block_size: tuple[int, int] = (128, 128),
        lengths: tuple[int, int] | None = None,
    ) -> "BlockMask":
        """From a list of key blocks per query block, in any order.

        A repeated index counts once. A negative index, or one past the last block, is dropped.

        Args:
            indices: int32 or int64 [B or 1, Hq or 1, query blocks, width].
            counts: [B or 1, Hq or 1, query blocks]. How many entries of each list are in use.
            lengths: (Sq, Sk). Without it, the number of key blocks is taken to be `width`.
        """
        check_tensors(2, indices=indices, counts=counts)
        check_like("indices", indices, indices.device, *INDEX_DTYPES)
        check_like("counts", counts, indices.device, *INDEX_DTYPES)
        block_size, lengths = checked_block_size(block_size), _checked_lengths(lengths)
        checked_grid("lengths", (1, 1), lengths or (0, 0), block_size)
        rows, _ = _blocks_of(lengths, block_size)
        axes = "B or 1, Hq or 1, query blocks"
        check_shape(
            "indices", indices, f"[{axes}, width]{_for_lengths(lengths)}", None, None, rows, None
        )
        check_shape("counts", counts, f"[{axes}]", *indices.shape[:3])
        source = "indices" if lengths is None else "lengths"
        spanned = lengths or _spanned(indices, block_size)
        columns = checked_grid(source, indices.shape[:2], spanned, block_size)[3]
        return BlockMask.from_blocks(listed_blocks(indices, counts, columns), block_size, lengths)

    @staticmethod
    def from_mask(attn_mask: Tensor, block_size: tuple[int, int] = (128, 128)) -> "BlockMask":
        """Keep each block with a visible score. Pass `attn_mask` to the attention call too.

        Args:
            attn_mask: [..., Sq, Sk], with up to four axes. False or -inf hides a score. Expand a
                key-only mask to Sq rows first, which costs nothing.
        """
        check_tensors(1, attn_mask=attn_mask)
        check_like("attn_mask", attn_mask, attn_mask.device, torch.bool, *FLOAT_DTYPES)
        if not 2 <= attn_mask.dim() <= 4:
            raise ValueError(
                f"attn_mask has shape {tuple(attn_mask.shape)}; accepted: [..., Sq, Sk], with two "
                "to four axes"
            )
        block_size = checked_block_size(block_size)
        lengths = attn_mask.shape[-2], attn_mask.shape[-1]
        keep = unguarded(_visible_blocks, with_four_axes(attn_mask).detach(), *block_size)
        return BlockMask.from_blocks(keep, block_size, lengths)

    @staticmethod
    def from_flex(block_mask: Any) -> "BlockMask":
        """From FlexAttention's `BlockMask`, with the same visible scores.

        Its `mask_mod`, if it has one, is evaluated on the partial blocks, which waits for the
        device. What it hides there must be causal or a window. Anything else is an error.
        """
        from torch.nn.attention import flex_attention

        if not isinstance(block_mask, flex_attention.BlockMask):
            raise refuse("block_mask", block_mask, "FlexAttention's BlockMask")
        block_size = checked_block_size(block_mask.BLOCK_SIZE, "block_mask.BLOCK_SIZE")
        keep, window = read_flex(block_mask, block_size)
        mask = BlockMask.from_blocks(keep, block_size, block_mask.seq_lengths)
        return BlockMask(keep, block_size, mask.lists, mask.order, mask.lengths, window)

    def __repr__(self) -> str:
        return (
            f"BlockMask(blocks={tuple(self.keep.shape)}, block_size={self.block_size}, "
            f"lengths={self.lengths}, window={self.window}, device={self.keep.device})"
        )


def _empty_tables(keep: Tensor) -> tuple[Tensor, Tensor]:
    batches, heads, rows, columns = keep.shape
    lists = keep.new_empty((batches, heads, rows, 2 * columns + 1), dtype=torch.int32)
    return lists, lists.new_empty(batches * heads * rows + 1)


# These are ops, so that a traced graph holds no condition on the lengths.
_list_blocks = define(
    "_list_blocks(Tensor keep) -> (Tensor, Tensor)",
    lambda keep: list_blocks(keep.contiguous()),
    _empty_tables,
)
_visible_blocks = define(
    "_visible_blocks(Tensor attn_mask, int block_q, int block_k) -> Tensor",
    visible_blocks,
    lambda mask, *block_size: mask.new_empty(grid_of_mask(mask, *block_size), dtype=torch.bool),
)


def _checked_lengths(lengths: Any) -> tuple[int, int] | None:
    if lengths is None:
        return None
    is_pair = isinstance(lengths, (tuple, list)) and len(lengths) == 2
    if not is_pair or not (is_integer(lengths[0]) and is_integer(lengths[1])):
        raise refuse("lengths", lengths, "(Sq, Sk), a pair of integers; or None")
    if lengths[0] < 0 or lengths[1] < 0:
        raise ValueError(f"lengths is {shown(lengths)}; neither may be negative")
    return integer("lengths", lengths[0]), integer("lengths", lengths[1])


def _spanned(blocks: Tensor, block_size: tuple[int, int]) -> tuple[int, int]:
    """The lengths that fill the blocks of the last two axes."""
    return blocks.shape[2] * block_size[0], blocks.shape[3] * block_size[1]


def _for_lengths(lengths: tuple[int, int] | None) -> str:
    return "" if lengths is None else " for these lengths"


def _blocks_of(lengths: tuple[int, int] | None, block_size: tuple[int, int]) -> tuple[Any, Any]:
    if lengths is None:
        return None, None
    return count_blocks(lengths[0], block_size[0]), count_blocks(lengths[1], block_size[1])
