"""The attention functions that transformers calls in each layer."""

import math
from typing import Any

import torch
from torch import Tensor

import ascend_attn
from ascend_attn.integrations.transformers.masks import LazyMask, Pattern

# What a model can ask of its attention function that these kernels do not compute.
_UNSUPPORTED = ("indices", "block_indices", "head_mask")


def float_forward(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _attend(False, *args, **kwargs), None


def int8_forward(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _attend(True, *args, **kwargs), None


def _attend(
    int8: bool,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """[B, Sq, H, Dv] from [B, H, S, D] inputs. `kwargs` also holds the model's own keywords."""
    options = {"scale": scaling, **_score_options(int8, dropout, kwargs)}
    if len(query) != len(key):  # Learned queries come with a batch of one.
        query = query.expand(len(key), -1, -1, -1)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    pattern, mask = _visibility(module, attention_mask, q.shape[1], kwargs)
    options.update(causal=pattern.causal, window=pattern.window)
    if kwargs.get("position_bias") is not None:
        mask = _with_bias(mask, kwargs["position_bias"])

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if mask is not None or cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise ValueError(
                "cu_seq_lens_q and cu_seq_lens_k go together, and with no padding, 4-D mask or "
                "position bias; to combine them, mark the documents by position_ids alone"
            )
        return _packed(int8, q, k, v, cu_seq_lens_q, cu_seq_lens_k, options)
    if pattern.cu_seqlens is not None:
        return _packed(int8, q, k, v, pattern.cu_seqlens, pattern.cu_seqlens, options)

    if q.shape[1] == 1 and not pattern.causal and pattern.window is None:
        return _decode(q, k, v, mask, options)
    if pattern.causal and (used := pattern.position + q.shape[1]) < k.shape[1]:
        # The unwritten part of a static cache would enter int8's scales.
        k, v, mask = k[:, :used], v[:, :used], None if mask is None else mask[..., :used]
    attention = ascend_attn.int8_attention if int8 else ascend_attn.flash_attention
    return attention(q, k, v, mask, align=pattern.position, layout="BSHD", **options)


def _score_options(int8: bool, dropout: float, kwargs: dict[str, Any]) -> dict[str, Any]:
    refused = [name for name in _UNSUPPORTED if kwargs.get(name) is not None]
    if refused or kwargs.get("output_attentions"):
        name = refused[0] if refused else "output_attentions"
        raise ValueError(f"{name} is given; it needs attn_implementation='eager'")
    options = {
        "dropout_p": dropout or None,
        "softcap": kwargs.get("softcap"),
        "sinks": kwargs.get("sinks") if kwargs.get("s_aux") is None else kwargs["s_aux"],
    }
    options = {name: value for name, value in options.items() if value is not None}
    if int8 and options:
        raise ValueError(
            f"this model passes {' and '.join(options)}, which int8 attention does not take; "
            "use attn_implementation='ascend_attn'"
        )
    return options


def _visibility(
    module: torch.nn.Module, mask: Tensor | None, len_q: int, kwargs: dict[str, Any]
) -> tuple[Pattern, Tensor | None]:
    """The kernel's options and its mask. A mask says everything, as it does in eager attention."""
    if isinstance(mask, LazyMask):
        is_packed = mask.pattern.cu_seqlens is not None
        if mask.built is None and not (is_packed and kwargs.get("position_bias") is not None):
            return mask.pattern, mask.pattern.key_mask
        return Pattern(), mask.dense()
    if mask is not None or len_q == 1:
        return Pattern(), mask
    causal = kwargs.get("is_causal")
    causal = bool(getattr(module, "is_causal", False) if causal is None else causal)
    size = kwargs.get("sliding_window") or 0
    return Pattern(causal, (size - 1, size - 1) if size > 0 else None), None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def _packed(
    int8: bool, q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, options: dict[str, Any]
) -> Tensor:
    attention = ascend_attn.int8_attention_varlen if int8 else ascend_attn.flash_attention_varlen
    batch_and_length = q.shape[:2]
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    cu_q, cu_k = cu_q.to(q.device), cu_k.to(q.device)
    out = attention(q, k, v, cu_q, cu_k, align="bottom_right", **options)
    return out.unflatten(0, batch_and_length)


def _decode(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """One query, always in float: quantising a cache costs more than reading it once."""
    batch, _, heads, _ = q.shape
    is_inference = "dropout_p" not in options and not torch.is_grad_enabled()
    if is_inference and mask is None and not torch.is_autocast_enabled(q.device.type):
        lengths = torch.full((batch,), k.shape[1], dtype=torch.int32, device=q.device)
        return ascend_attn.paged_attention(q, k, v, lengths, **options)  # Splits a long cache.
    if "sinks" in options or (mask is not None and mask.dim() > 2 and mask.shape[-3] > 1):
        return ascend_attn.flash_attention(q, k, v, mask, layout="BSHD", **options)
    # The heads of a group become the rows of one tile, which reads K and V once for them all.
    rows = q[:, 0].unflatten(1, (k.shape[2], -1))
    out = ascend_attn.flash_attention(rows, k.transpose(1, 2), v.transpose(1, 2), mask, **options)
    return out.view(batch, 1, heads, v.shape[3])
