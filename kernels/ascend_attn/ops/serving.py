"""The ops on KV caches."""

from typing import Any

from ascend_attn.launchers import append, paged, requests
from ascend_attn.ops.registry import define, fake_attention, refuse_gradients

_REQUESTS = "Tensor cache_seqlens, Tensor? block_table=None, Tensor? cu_seqlens_q=None"
_OPTIONS = (
    "bool causal=True, SymInt? window_left=None, SymInt? window_right=None, "
    "float? softcap=None, int? num_splits=None"
)


def _fake_append_kv(*tensors: Any) -> None:
    append.check(*tensors)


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
    append.append_kv,
    _fake_append_kv,
)
for _op in (paged_attention, mla_attention):
    refuse_gradients(_op)
