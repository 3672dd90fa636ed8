"""What the backends accept, in the terms that vLLM asks in."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend

LARGEST_HEAD = 512
PAGE_MULTIPLE = 16


class Support(AttentionBackend):
    """A feature that is not claimed here is refused, which is `AttentionBackend`'s default."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # It has to be a member of vLLM's enum.

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def refusals(cls, layer: Any) -> list[str]:
        """Why the layer that an `AttentionSelectorConfig` describes cannot be served."""
        reasons = []
        if layer.head_size > LARGEST_HEAD:
            reasons.append(f"the head size is {layer.head_size} (accepted: up to {LARGEST_HEAD})")
        if layer.block_size is not None and layer.block_size % PAGE_MULTIPLE:
            reasons.append(
                f"block_size is {layer.block_size} (accepted: a multiple of {PAGE_MULTIPLE})"
            )
        dtype = str(layer.dtype).removeprefix("torch.")
        if layer.kv_cache_dtype not in (None, "auto", dtype):
            reasons.append(
                f"kv_cache_dtype is {layer.kv_cache_dtype} (accepted: auto, or the model's {dtype})"
            )
        if get_current_vllm_config().speculative_config is not None:
            reasons.append("speculative decoding not supported")
        # vLLM's messages for the two that are checked above leave out the accepted values.
        rest = layer._replace(block_size=None, kv_cache_dtype=None)
        return reasons + cls.validate_configuration(device_capability=None, **rest._asdict())
