"""Attention implementations for Hugging Face transformers 5."""

from transformers import AttentionInterface, AttentionMaskInterface

from ascend_attn.integrations.transformers.attention import float_forward, int8_forward
from ascend_attn.integrations.transformers.masks import make_mask

__all__ = ["register"]


def register() -> None:
    """Add `attn_implementation="ascend_attn"` and `"ascend_attn_int8"`."""
    for name, forward in (("ascend_attn", float_forward), ("ascend_attn_int8", int8_forward)):
        AttentionInterface.register(name, forward)
        # With no mask function of the same name, transformers drops the padding.
        AttentionMaskInterface.register(name, make_mask)
