"""Flash attention and int8 attention for Ascend NPUs, in Triton."""

from ascend_attn.api.flash import flash_attention
from ascend_attn.api.int8 import (
    QuantizedKV,
    int8_attention,
    int8_attention_prequantized,
    quantize_kv,
)
from ascend_attn.api.merge import *  # noqa: F403
from ascend_attn.api.rows import *  # noqa: F403
from ascend_attn.api.serving import *  # noqa: F403
from ascend_attn.api.varlen import *  # noqa: F403
from ascend_attn.api.warmup import warmup

__all__ = [
    "QuantizedKV",
    "flash_attention",
    "int8_attention",
    "int8_attention_prequantized",
    "quantize_kv",
    "warmup",
]
