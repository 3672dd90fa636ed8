"""The backend for vLLM's own platforms, whose cache is [pages, Hkv, page_size, K and V]."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from ascend_attn import append_kv
from ascend_attn.integrations.vllm.attention import Batch, Layer
from ascend_attn.integrations.vllm.support import PAGE_MULTIPLE, Support


class Builder(AttentionMetadataBuilder):
    """It claims no support for full graphs, so vLLM runs attention between piecewise ones."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # Abstract in the base class.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        return Batch.of(common_attn_metadata, common_attn_metadata.max_seq_len)


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extra: Any,
    ) -> None:
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype
        self.layer = Layer(
            scale,
            alibi_slopes,
            sliding_window,
            logits_soft_cap,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **extra,
        )

    def caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        by_token = kv_cache.transpose(1, 2)
        return by_token[..., : self.head_size], by_token[..., self.head_size :]

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = len(slot_mapping)  # The keys may be padded.
        append_kv(key[:tokens], value[:tokens], *self.caches(kv_cache), slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """vLLM passes no output scales, since `fused_output_quant_supported` is false."""
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        return self.layer.attend(query, *self.caches(kv_cache), attn_metadata, output)


class AscendAttnBackend(Support):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(PAGE_MULTIPLE)]
