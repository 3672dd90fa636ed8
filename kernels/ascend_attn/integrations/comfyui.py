"""A ComfyUI node that moves a diffusion model's attention to our kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from ascend_attn.compat.choice import Choice
from ascend_attn.compat.sdpa import attend
from ascend_attn.problems.checks import check_choice

__all__ = ["NODE_CLASS_MAPPINGS"]

_HOOK = "optimized_attention_override"
_KERNELS = {"flash": Choice(), "int8": Choice(int8=True, fallback=True)}


def _attention(
    choice: Choice,
    original: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    low_precision_attention: bool = True,
    **context: Any,
) -> Tensor:
    """ComfyUI's `attention_pytorch`. The hook puts the function that it replaces first."""
    if not skip_reshape:
        dim = q.shape[-1] // heads
        q, k, v = (x.unflatten(-1, (-1, dim)).transpose(1, 2) for x in (q, k, v))
    if mask is not None and mask.dim() == 3:  # Its first axis is the batch, not the heads.
        mask = mask[:, None]
    if attn_precision == torch.float32 or not low_precision_attention:
        choice = Choice()
    out = attend(choice, q, k, v, mask, 0.0, False, scale, enable_gqa)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


class AscendAttention:
    """Use ascend-attn in this model. On Ascend, choose flash."""

    CATEGORY = "model_patches"
    DESCRIPTION = __doc__
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "kernel": (list(_KERNELS),)}}

    def patch(self, model: Any, kernel: str) -> tuple[Any]:
        check_choice("kernel", kernel, *_KERNELS)
        model = model.clone()
        options = model.model_options.setdefault("transformer_options", {})
        if _HOOK in options and getattr(options[_HOOK], "func", None) is not _attention:
            raise ValueError(
                "another node has already replaced this model's attention, and AscendAttention "
                "would undo that; remove one of them, or put AscendAttention first"
            )
        options[_HOOK] = functools.partial(_attention, _KERNELS[kernel])
        return (model,)


NODE_CLASS_MAPPINGS = {"AscendAttention": AscendAttention}
