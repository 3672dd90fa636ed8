"""A `BlockMask` as the ops take it."""

from typing import Any

from torch import Tensor

from ascend_attn.api.arguments import refuse
from ascend_attn.sparse.block_mask import BlockMask


def add_block_options(options: dict[str, Any], block_mask: Any) -> tuple[Tensor, ...]:
    """Add the ops' keywords for a block mask, and return its tensors."""
    if block_mask is None:
        return ()
    if not isinstance(block_mask, BlockMask):
        raise refuse("block_mask", block_mask, "an ascend_attn.BlockMask, or None")
    options["block_q"], options["block_k"] = block_mask.block_size
    return block_mask.lists, block_mask.order
