"""SageAttention's `sageattn`."""

from typing import Any

from torch import Tensor

import ascend_attn
from ascend_attn.api.arguments import PV, Layout, named_scale, typed
from ascend_attn.problems.checks import shown

_LAYOUTS: dict[str, Layout] = {"HND": "BHSD", "NHD": "BSHD"}


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    pv: PV = "int8",
) -> Any:
    """`sageattention.sageattn` on `int8_attention`.

    The original takes any further keyword and drops it. Callers often pass SDPA's, so `attn_mask`
    and `scale` are applied here, and `dropout_p` must be 0.
    """
    if tensor_layout not in _LAYOUTS:
        raise ValueError(f"tensor_layout is {shown(tensor_layout)}; accepted: 'HND' or 'NHD'")
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {shown(dropout_p)}; int8 attention accepts only 0")
    if scale is not None and sm_scale is not None:
        raise ValueError(
            f"sm_scale is {shown(sm_scale)} and scale is {shown(scale)}; give only one of them"
        )
    return ascend_attn.int8_attention(
        q,
        k,
        v,
        attn_mask,
        causal=typed("is_causal", is_causal, bool),
        scale=scale if sm_scale is None else named_scale("sm_scale", sm_scale),
        pv=pv,
        layout=_LAYOUTS[tensor_layout],
        return_lse=return_lse,
    )
