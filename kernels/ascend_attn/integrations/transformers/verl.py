"""Following what verl does to a model. Nothing here imports verl."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_attn.integrations.transformers.documents import boundaries


def _ulysses() -> Any:
    """The key has to be a literal, or torch.compile would compile again after every import."""
    return sys.modules.get("verl.utils.ulysses")


def splits_sequences() -> bool:
    """Whether this rank holds only a slice of each sequence.

    verl puts its all-to-all into transformers' flash attention wrapper, which we do not call.
    """
    ulysses = _ulysses()
    return ulysses is not None and ulysses.get_ulysses_sequence_parallel_world_size() > 1


def replaced_attention(config: Any) -> bool:
    """Whether the model's layers call flash attention by themselves, as verl makes Qwen2-VL's."""
    if _ulysses() is None or getattr(config, "base_config_key", "") == "vision_config":
        return False
    source = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    return any(
        name.endswith("Attention") and isinstance(x, type) and _is_from_verl(x)
        for name, x in getattr(source, "__dict__", {}).items()
    )


def _is_from_verl(layer: Any) -> bool:
    return issubclass(layer, torch.nn.Module) and layer.forward.__module__.startswith("verl.")


def ulysses_attention(
    attend: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """Trade tokens for heads, run `attend` on whole documents, and trade back. All are BSHD."""
    ulysses = _ulysses()
    group = ulysses.get_ulysses_sequence_parallel_group()
    size, heads, kv_heads = group.size(), q.shape[2], k.shape[2]
    if heads % size or (kv_heads % size and size % kv_heads):
        raise ValueError(
            f"verl's Ulysses size of {size} does not divide {heads} query heads and {kv_heads} "
            "key heads evenly"
        )
    if kv_heads < size:
        k, v = (x.repeat_interleave(size // kv_heads, 2) for x in (k, v))
    if "sinks" in options:
        options = {**options, "sinks": options["sinks"].chunk(size)[group.rank()]}

    positions = positions.expand(q.shape[:2]).contiguous()
    slices = [torch.empty_like(positions) for _ in range(size)]
    dist.all_gather(slices, positions, group=group)
    positions = torch.cat(slices, 1)
    # A document starts wherever a position is not one more than the last, as in transformers.
    cu_seqlens = boundaries(positions.diff(prepend=positions[:, :1]) != 1)

    q, k, v = (ulysses.gather_seq_scatter_heads(x, seq_dim=1, head_dim=2) for x in (q, k, v))
    out = attend(q, k, v, cu_seqlens, cu_seqlens, options)
    return ulysses.gather_heads_scatter_seq(out, seq_dim=1, head_dim=2)
