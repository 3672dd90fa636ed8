"""The cache ops' signatures, their refusals, and their place among PyTorch's features."""

import inspect

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import ascend_attn
from ascend_attn import append_kv, mla_attention, paged_attention
from ascend_attn.tools.toolchain import check
from ascend_attn.tools.toolchain.parts import DEFAULT_PART, PARTS
from ascend_attn.tools.toolchain.standin import StandInNpu
from ascend_attn.tools.workloads.base import Size
from ascend_attn.tools.workloads.serving import Cached
from support.attention import DEVICE, assert_same_bits, randn
from support.serving import Batch, LatentBatch, indices

OPS = torch.ops.ascend_attn
SIGNATURES = {
    "paged_attention": "(q, k_cache, v_cache, cache_seqlens, block_table=None, *, "
    "cu_seqlens_q=None, k_scale=None, v_scale=None, causal=True, num_splits=None, scale=None, "
    "window=None, softcap=None, alibi_slopes=None, sinks=None, return_lse=False, out=None, "
    "batch_invariant=False)",
    "mla_attention": "(q_nope, q_rope, latent_cache, rope_cache, cache_seqlens, block_table=None, "
    "*, scale, cu_seqlens_q=None, causal=True, num_splits=None, window=None, softcap=None, "
    "sinks=None, p_format=None, return_lse=False, indices=None)",
    "append_kv": "(k, v, k_cache, v_cache, slots, *, k_scale=None, v_scale=None)",
}
SCHEMAS = {
    "paged_attention": "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor cache_seqlens, "
    "Tensor? block_table=None, Tensor? cu_seqlens_q=None, Tensor? k_scale=None, "
    "Tensor? v_scale=None, Tensor? alibi_slopes=None, Tensor? sinks=None, *, float? scale=None, "
    "bool causal=True, SymInt? window_left=None, SymInt? window_right=None, float? softcap=None, "
    "int? num_splits=None, bool batch_invariant=False) -> (Tensor, Tensor)",
    "mla_attention": "(Tensor q_nope, Tensor q_rope, Tensor latent_cache, Tensor rope_cache, "
    "Tensor cache_seqlens, Tensor? block_table=None, Tensor? cu_seqlens_q=None, "
    "Tensor? sinks=None, Tensor? indices=None, "
    "*, float scale, bool causal=True, SymInt? window_left=None, "
    "SymInt? window_right=None, float? softcap=None, int? num_splits=None, str? p_format=None) "
    "-> (Tensor, Tensor)",
    "append_kv": "(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
    "Tensor(c!)? k_scale=None, Tensor(d!)? v_scale=None) -> ()",
}
INTO = "(Tensor(a!) out, " + SCHEMAS["paged_attention"][1:].replace("(Tensor, Tensor)", "Tensor")


def without_nan(call):
    return {name: x if x is None else x.nan_to_num(1.0) for name, x in call.items()}


def paged(len_q=1, **sizes):
    return without_nan(Batch([20, 31], len_q, page=32, dim=32, kv_heads=1, **sizes).call)


def latent(len_q=1):
    return without_nan(LatentBatch([20, 31], len_q, dim=32, rope=16).arguments()) | {"scale": 0.2}


def appended(int8=None):
    call = {name: x for name, x in paged(int8=int8).items() if name[0] in "kv"}
    new = {name: randn(2, 1, 32, dtype=torch.float16) for name in "kv"}
    return call | new | {"slots": indices([3, 40])}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_and_schema(name):
    parameters = inspect.signature(getattr(ascend_attn, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]
    assert str(getattr(OPS, name).default._schema) == f"ascend_attn::{name}{SCHEMAS[name]}"


def test_the_schema_with_out():
    assert (
        str(OPS.paged_attention_into.default._schema) == f"ascend_attn::paged_attention_into{INTO}"
    )


def with_out(len_q=1):
    call = paged(len_q)
    return call | {"out": torch.zeros_like(call["q"])}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("paged_attention_into", lambda: with_out([1, 3])),
        ("paged_attention", lambda: paged(3) | {"num_splits": 2}),
        ("paged_attention", lambda: paged([1, 3], int8=("channel", "token"))),
        ("mla_attention", latent),
        ("mla_attention", lambda: latent() | {"indices": indices([[[3, -1]], [[30, 0]]])}),
        ("append_kv", appended),
        ("append_kv", lambda: appended(("channel", "token"))),
    ],
)
def test_opcheck(name, call):
    torch.library.opcheck(getattr(OPS, name).default, (), call())


def decode_step(q, k, v, k_cache, v_cache, k_scale, v_scale, cache_seqlens, block_table):
    last = cache_seqlens[:, None].long() - 1
    slots = block_table.gather(1, last // k_cache.shape[1]) * k_cache.shape[1]
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    append_kv(k, v, k_cache, v_cache, slots + last % k_cache.shape[1], **scales)
    return paged_attention(q, k_cache, v_cache, cache_seqlens, block_table, **scales)


def step_inputs(lengths, len_q=1):
    new = {name: randn(len(lengths), 1, 2, 64, dtype=torch.float16) for name in "kv"}
    return without_nan(Batch(lengths, len_q, page=64, int8=("token", "token")).call) | new


@pytest.mark.parametrize(
    "backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_one_compiled_step_serves_every_batch(backend_name):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend_name)
    compiled = torch.compile(decode_step, backend=counter, fullgraph=True, dynamic=True)
    for lengths in ([5, 270, 9], [130, 1, 64, 7, 3]):
        call = step_inputs(lengths)
        copy = {name: x.clone() for name, x in call.items()}
        assert_same_bits(compiled(**call), decode_step(**copy))
        assert_same_bits(call, copy)
    assert counter.frame_count == 1


def test_inductor_writes_to_caches_that_are_sliced_inside_the_graph():
    def append(k, v, caches, scales, slots):
        append_kv(k, v, caches[0], caches[1], slots, k_scale=scales[0], v_scale=scales[1])

    torch.compiler.reset()
    k, v = randn(2, 5, 3, 8)
    got, want = (
        (torch.zeros(2, 4, 16, 3, 8, dtype=torch.int8, device=DEVICE), randn(2, 4, 16, 3) * 0)
        for _ in range(2)
    )
    torch.compile(append, fullgraph=True, dynamic=True)(k, v, *got, indices(range(5)))
    append(k, v, *want, indices(range(5)))
    assert all(x[1].any() for x in want)
    assert all(map(torch.equal, got, want))


def test_autograd_notices_that_a_cache_was_written():
    new, (k_cache, v_cache) = randn(1, 1, 8), (randn(1, 16, 1, 8) for _ in "kv")
    loss = (v_cache * randn(8).requires_grad_()).sum()
    append_kv(new, new, k_cache, v_cache, indices([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        append_kv(new, new, k_cache.clone(), v_cache.clone(), indices([0]))


def captured(call):
    module = torch.get_device_module(DEVICE)
    call()
    graph = module.CUDAGraph() if DEVICE.type == "cuda" else module.NPUGraph()
    with module.graph(graph):  # Capture fails on any synchronisation with the host.
        out = call()
    return graph, out


@pytest.mark.accelerator
def test_a_captured_step_replays_while_lengths_change():
    call = step_inputs([3000, 3000])
    graph, out = captured(lambda: decode_step(**call))
    for lengths in ([1, 2999], [700, 65]):
        for name, new in (step_inputs([3000, 3000]) | {"cache_seqlens": indices(lengths)}).items():
            call[name].copy_(new)
        copy = {name: x.clone() for name, x in call.items()}
        graph.replay()
        assert_same_bits(out, decode_step(**copy))


@pytest.mark.accelerator
def test_a_captured_ragged_batch_replays_with_other_queries():
    batch = Batch([900, 900, 900], [1, 1, 70])
    graph, out = captured(batch.attend)
    batch.call["cu_seqlens_q"].copy_(indices([0, 50, 51, 60]))
    batch.call["cache_seqlens"].copy_(indices([50, 899, 300]))
    graph.replay()
    assert_same_bits(out, batch.check())


@pytest.mark.ascend
def test_twenty_lengths_compile_one_kernel():
    npu = StandInNpu(PARTS[DEFAULT_PART])
    sizes = [Size(1 + n % 3, 8, 2, 1, 100 + 97 * n, 128) for n in range(20)]
    calls = [Cached("paged_attention", "bf16", size, features=("whole",)) for size in sizes]
    assert len({id(launch.source) for call in calls for launch in check.record(npu, call)}) == 1


@pytest.mark.parametrize(("op", "call"), [(paged_attention, paged), (mla_attention, latent)])
def test_a_gradient_is_a_clear_error(op, call):
    call = call() | ({"p_format": "hif8"} if op is mla_attention else {})
    next(iter(call.values())).requires_grad_()
    with pytest.raises(NotImplementedError, match=f"{op.__name__} has no backward pass"):
        op(**call).sum().backward()


def int8():
    return paged(int8=("token", "channel"))


@pytest.mark.parametrize(
    ("op", "call", "name", "change", "error"),
    [
        (paged_attention, paged, "q", lambda x: x[0], ValueError),
        (paged_attention, paged, "q", lambda x: x[..., :8], ValueError),
        (paged_attention, paged, "q", torch.Tensor.double, TypeError),
        (paged_attention, paged, "k_cache", torch.Tensor.float, TypeError),
        (paged_attention, paged, "v_cache", lambda x: x[1:], ValueError),
        (paged_attention, paged, "v_cache", lambda x: x.to(torch.int8), TypeError),
        (paged_attention, paged, "v_cache", lambda x: x.repeat(1, 1, 1, 17), ValueError),
        (paged_attention, paged, "cache_seqlens", lambda x: x.tolist(), TypeError),
        (paged_attention, paged, "cache_seqlens", torch.Tensor.float, TypeError),
        (paged_attention, paged, "cache_seqlens", lambda x: x[:1], ValueError),
        (paged_attention, paged, "block_table", lambda x: None, ValueError),
        (paged_attention, paged, "block_table", lambda x: x[:1], ValueError),
        (paged_attention, paged, "cu_seqlens_q", lambda x: indices([0, 1, 2]), ValueError),
        (paged_attention, lambda: paged([1, 2]), "cu_seqlens_q", lambda x: x[1:], ValueError),
        (paged_attention, paged, "k_scale", lambda x: randn(1, 32), ValueError),
        (paged_attention, int8, "k_scale", lambda x: None, ValueError),
        (paged_attention, int8, "k_scale", lambda x: x[:, :16], ValueError),
        (paged_attention, int8, "v_scale", torch.Tensor.double, TypeError),
        (paged_attention, int8, "v_scale", lambda x: randn(2), ValueError),
        (paged_attention, with_out, "out", torch.Tensor.float, TypeError),
        (paged_attention, with_out, "out", lambda x: x.tolist(), TypeError),
        (paged_attention, with_out, "out", lambda x: x[:1], ValueError),
        (paged_attention, with_out, "out", lambda x: x[:1].expand(x.shape), ValueError),
        (paged_attention, with_out, "q", torch.Tensor.requires_grad_, ValueError),
        (paged_attention, paged, "batch_invariant", lambda x: 1, TypeError),
        (paged_attention, paged, "num_splits", lambda x: 0, ValueError),
        (paged_attention, paged, "num_splits", lambda x: 2.0, TypeError),
        (paged_attention, paged, "window", lambda x: (-1, -1), ValueError),
        (paged_attention, paged, "softcap", lambda x: 0, ValueError),
        (paged_attention, paged, "causal", lambda x: 1, TypeError),
        (paged_attention, paged, "alibi_slopes", lambda x: randn(3, 4), ValueError),
        (mla_attention, latent, "scale", lambda x: None, TypeError),
        (mla_attention, latent, "p_format", lambda x: "fp8", ValueError),
        (mla_attention, latent, "indices", lambda x: randn(2, 1, 3), TypeError),
        (mla_attention, latent, "indices", lambda x: [[[0]], [[0]]], TypeError),
        (mla_attention, latent, "indices", lambda x: indices([[0], [0]]), ValueError),
        (mla_attention, latent, "q_rope", lambda x: x[..., :8], ValueError),
        (mla_attention, latent, "latent_cache", lambda x: x.to(torch.int8), TypeError),
        (mla_attention, latent, "latent_cache", lambda x: x.unflatten(2, (2, 16)), ValueError),
        (mla_attention, latent, "rope_cache", lambda x: x[:, :8], ValueError),
        (append_kv, appended, "k", lambda x: x[:1], ValueError),
        (append_kv, appended, "k", torch.Tensor.requires_grad_, ValueError),
        (append_kv, appended, "v", torch.Tensor.float, TypeError),
        (append_kv, appended, "slots", torch.Tensor.float, TypeError),
        (append_kv, appended, "slots", lambda x: x[None, None], ValueError),
        (append_kv, appended, "k_cache", lambda x: x[:1].expand(x.shape), ValueError),
        (append_kv, appended, "v_cache", lambda x: torch.stack([x, x], -1)[..., 0], ValueError),
    ],
)
def test_bad_input_is_refused_by_name(op, call, name, change, error):
    call = call()
    with pytest.raises(error, match=rf"\b{name}\b"):
        op(**call | {name: change(call.get(name))})


def test_a_page_size_that_is_no_multiple_of_16_is_refused():
    with pytest.raises(ValueError, match="page size 24; accepted: a multiple of 16"):
        Batch([20], page=24).attend()
