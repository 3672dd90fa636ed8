"""The flash attention op."""

from ascend_attn.launchers import flash
from ascend_attn.ops.registry import GEOMETRY, define, fake_attention, refuse_gradients

flash_attention = define(
    "flash_attention(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, "
    f"Tensor? alibi_slopes=None, Tensor? sinks=None, *, {GEOMETRY}, float? softcap=None) "
    "-> (Tensor, Tensor)",
    flash.flash_attention,
    fake_attention(flash.check),
    autocast=3,
)
refuse_gradients(flash_attention)
