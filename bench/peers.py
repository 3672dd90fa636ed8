"""The kernels that ours are compared with. One that is not installed is left out."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import ascend_attn

Attend = Callable[[Tensor, Tensor, Tensor, bool], Tensor]
"""Takes Q, K and V in BHSD with equal head counts, and whether the call is causal."""


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


@functools.cache
def _flex_for(shape: torch.Size, causal: bool) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # Every shape gets a static kernel, however many came before.
    length = shape[2]
    mask = create_block_mask(lambda b, h, i, j: j <= i, 1, 1, length, length) if causal else None
    return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)


def _flex(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return _flex_for(q.shape, causal)(q, k, v)


def _comfy(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    import comfy_kitchen

    # It has no causal flag, so causal calls are compared for accuracy only.
    mask = (
        torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        if causal
        else None
    )
    return comfy_kitchen.int8_attention(q, k, v, attn_mask=mask)


def _sage(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    import sageattention

    # It subtracts K's mean in place. Timing leaves that alone, and checks pass a copy.
    return sageattention.sageattn(q, k, v, is_causal=causal)


def available() -> dict[str, Attend]:
    ours: dict[str, Attend] = {
        "flash": lambda q, k, v, causal: ascend_attn.flash_attention(q, k, v, causal=causal),
        "fast": lambda q, k, v, causal: ascend_attn.flash_attention(
            q, k, v, causal=causal, precision="fast"
        ),
        "int8, int8 PV": lambda q, k, v, causal: ascend_attn.int8_attention(
            q, k, v, causal=causal, pv="int8"
        ),
        "int8, float PV": lambda q, k, v, causal: ascend_attn.int8_attention(
            q, k, v, causal=causal, pv="float"
        ),
    }
    if not torch.cuda.is_available():
        return ours
    optional = {
        "comfy-kitchen": ("comfy_kitchen", _comfy),
        "SageAttention 1": ("sageattention", _sage),
    }
    return {
        **ours,
        "flash SDPA": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
        "cuDNN SDPA": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "FlexAttention": _flex,
        **{
            name: peer
            for name, (module, peer) in optional.items()
            if importlib.util.find_spec(module)
        },
    }
