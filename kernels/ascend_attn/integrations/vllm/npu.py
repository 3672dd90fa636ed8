"""The backend for vllm-ascend, which keeps its cache, its cache writer and its metadata.

Only `forward_impl` is replaced, as in vllm-ascend's own flash-attn 3 backend.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.attention.attention_v1 import (
    AscendAttentionBackend,
    AscendAttentionBackendImpl,
    AscendAttentionMetadataBuilder,
    AscendMetadata,
    attention_transfer_window,
)

from ascend_attn.integrations.vllm.attention import Batch, Layer
from ascend_attn.integrations.vllm.support import Support


@dataclass
class Metadata(AscendMetadata):
    batch: Batch | None = None


class Builder(AscendAttentionMetadataBuilder):
    metadata_cls = Metadata

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        return AttentionCGSupport.NEVER

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        # vllm-ascend sets `max_seq_len` to `max_model_len`, but has the lengths on the host.
        metadata.batch = Batch.of(common_attn_metadata, max(metadata.seq_lens_list, default=0))
        return metadata


class Impl(AscendAttentionBackendImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **extra: Any,
    ) -> None:
        self.layer = Layer(
            scale,
            alibi_slopes,
            sliding_window,
            logits_soft_cap,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **extra,
        )
        super().__init__(
            num_heads,
            head_size,
            scale,
            num_kv_heads,
            None,  # The slopes are already in `self.layer`.
            sliding_window,
            kv_cache_dtype,
            logits_soft_cap,
            attn_type,
            kv_sharing_target_layer_name,
            **extra,
        )

    def forward_impl(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: tuple[Tensor, Tensor],
        attn_metadata: Any,
        output: Tensor,
    ) -> Tensor:
        k_cache, v_cache = kv_cache[0], kv_cache[1]
        if self.use_bnsd_kv_cache:
            k_cache, v_cache = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
        with attention_transfer_window():  # KV connectors wait for this to start their loads.
            return self.layer.attend(query, k_cache, v_cache, attn_metadata.batch, output)


class AscendAttnNpuBackend(Support):
    """Not derived from `AscendAttentionBackend`, whose claims, such as KV cache dtypes, differ."""

    get_kv_cache_shape = staticmethod(AscendAttentionBackend.get_kv_cache_shape)
    get_runtime_shapes_and_dtypes = AscendAttentionBackend.get_runtime_shapes_and_dtypes
    get_supported_kernel_block_sizes = staticmethod(
        AscendAttentionBackend.get_supported_kernel_block_sizes
    )

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def refusals(cls, layer: Any) -> list[str]:
        reasons = super().refusals(layer)
        # The first of these replaces the layer's implementation, and the second the model.
        if getattr(get_current_vllm_config().quant_config, "enable_c8_quant", False):
            reasons.append("a checkpoint with a C8 KV cache not supported")
        if get_ascend_config().xlite_graph_config.enabled:
            reasons.append("xlite_graph_config not supported")
        if reasons:
            return reasons
        # Another backend means another cache or other promises: a 310P, or training consistency.
        replaced = current_platform._select_attn_backend_cls(layer)
        if replaced != ".".join(AscendAttentionBackend.full_cls_name()):
            return [f"vllm-ascend needs {replaced} here, and only its default can be replaced"]
        return []
