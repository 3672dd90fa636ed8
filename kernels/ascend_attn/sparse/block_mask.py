"""Which blocks of the scores an attention call computes."""

from dataclasses import dataclass

from torch import Tensor

from ascend_attn.launchers.blocks import list_blocks


@dataclass(frozen=True, eq=False)
class BlockMask:
    """The `block_mask` of `flash_attention` and `int8_attention`."""

    keep: Tensor
    block_size: tuple[int, int]
    lists: Tensor
    order: Tensor

    @staticmethod
    def from_blocks(keep: Tensor, block_size: tuple[int, int] = (128, 128)) -> "BlockMask":
        """From bool [B or 1, Hq or 1, query blocks, key blocks], where True keeps a block."""
        return BlockMask(keep, block_size, *list_blocks(keep))
