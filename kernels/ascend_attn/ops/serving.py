"""The ops on KV caches."""

from typing import Any

import torch
from torch import Tensor

from ascend_attn.launchers import append, paged, requests
from ascend_attn.ops.registry import define, fake_attention, refuse_gradients

_REQUESTS = "Tensor cache_seqlens, Tensor? block_table=None, Tensor? cu_seqlens_q=None"
_OPTIONS = (
    "bool causal=True, SymInt? window_left=None, SymInt? window_right=None, "
    "float? softcap=None, int? num_splits=None"
)


def _written(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *scales: Tensor | None
) -> list[Tensor]:
    return [k_cache, v_cache, *(x for x in scales if x is not None and x.dim() == 3)]


def _append_kv(*tensors: Any) -> None:
    append.append_kv(*tensors)
    torch.autograd.graph.increment_version(_written(*tensors))


def _fake_append_kv(*tensors: Any) -> None:
    append.check(*tensors)
    for x in _written(*tensors):
        # Inductor (2.6 to 2.13) writes to offset 0 of a view, such as kv[1], whose offset it has to
        # compute from dynamic sizes. Asking for their values makes them static.
        offset: Any = x.storage_offset()
        if isinstance(offset, torch.SymInt) and not offset.node.expr.is_Atom:
            for size in (*x.shape, *x.stride(), offset):
                int(size)


paged_attention = define(
    f"paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, {_REQUESTS}, "
    "Tensor? k_scale=None, Tensor? v_scale=None, Tensor? alibi_slopes=None, Tensor? sinks=None, "
    f"*, float? scale=None, {_OPTIONS}) -> (Tensor, Tensor)",
    paged.paged_attention,
    fake_attention(requests.check_paged),
)
mla_attention = define(
    "mla_attention(Tensor q_nope, Tensor q_rope, Tensor latent_cache, Tensor rope_cache, "
    f"{_REQUESTS}, Tensor? sinks=None, *, float scale, {_OPTIONS}, str? p_format=None) "
    "-> (Tensor, Tensor)",
    paged.mla_attention,
    fake_attention(requests.check_mla),
)
append_kv = define(
    "append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
    "Tensor(c!)? k_scale=None, Tensor(d!)? v_scale=None) -> ()",
    _append_kv,
    _fake_append_kv,
)
for _op in (paged_attention, mla_attention):
    refuse_gradients(_op)
