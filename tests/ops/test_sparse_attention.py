"""`sparse_attention`: exact in the kept blocks, and an estimate of the others."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from ascend_attn import BlockMask, flash_attention, select_blocks, sparse_attention
from ascend_attn.api import sparse as api
from ascend_attn.sparse import select
from ascend_attn.sparse.clusters import cluster_keys
from ascend_attn.sparse.means import block_means
from ascend_attn.tools import reference
from support.ai_cpu import Recorder, on_the_ai_cpu
from support.attention import DEVICE, assert_same_bits, qkv, randn
from support.blocks import expanded, grid

SMALL = (64, 64)
both = pytest.mark.parametrize("causal", [False, True])


def attend(q, k, v, **options):
    budget = {} if "mass" in options else {"keep": 0.3}
    return sparse_attention(q, k, v, **{"block_size": SMALL} | budget | options)


def by_definition(q, k, v, **options):
    """Dense attention, in which a dropped score takes the mean key and value of the key's group."""
    causal, key_mask, side = options["causal"], options["key_mask"], options["block_size"][1]
    kept = expanded(select_blocks(q, k, **options), q.shape[2], k.shape[2])
    if causal:
        labels = (torch.arange(k.shape[2], device=DEVICE) // side).expand(k.shape[:3])
    else:
        weights = block_means(k, side, key_mask, causal).weights
        labels = cluster_keys(k, v, weights, key_mask, side).labels
    mates = ((labels[..., None] == labels[:, :, None]) & key_mask[:, None, None]).double()
    mates = mates / mates.sum(3, keepdim=True).clamp(min=1)
    k, v = (torch.cat([x.double(), mates @ x.double()], 2) for x in (k, v))
    seen = key_mask[:, None, None].expand_as(kept)
    seen = seen.tril() if causal else seen
    mask = torch.cat([seen & kept, seen & ~kept], 3)
    assert (seen & ~kept).any()
    runs = zip(q.split(512, 2), mask.split(512, 2), strict=True)  # All at once could take 20 GB.
    scale = options.get("scale")
    return torch.cat([reference.attention(x, k, v, own, scale=scale)[0] for x, own in runs], 2)


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((130, 200), {"causal": False, "keep": 0.3, "block_size": (128, 64), "scale": -0.3}),
        ((20, 330), {"causal": False, "mass": 0.5, "block_size": (64, 128)}),
        ((270, 270), {"causal": True, "keep": 0.1, "block_size": SMALL}),
    ],
    ids=["keep", "mass", "causal"],
)
def test_results_and_gradients(lengths, options):
    heads = 1 if options["causal"] else 2
    tensors = qkv(*lengths, 16, dim_v=24, heads=heads, kv_heads=1, dtype=torch.float32)
    options = options | {"key_mask": randn(1, lengths[1]) > -1.5}
    inferred = sparse_attention(*tensors, **options)
    tensors, d_out = [x.requires_grad_() for x in tensors], torch.randn_like(inferred)
    got, want = (
        [out.float(), *torch.autograd.grad(out, tensors, d_out.to(out))]
        for out in (sparse_attention(*tensors, **options), by_definition(*tensors, **options))
    )
    torch.testing.assert_close([inferred, *got], [want[0], *want], rtol=0, atol=2e-5)


def test_keys_of_a_few_kinds_lose_almost_nothing(backend):
    """The kinds are scattered, so every block has the same mean."""
    q, _, v = (x.transpose(1, 2) for x in qkv(70, 600, 64))
    kinds = torch.randint(5, (600,), device=DEVICE)
    k, v = randn(1, 5, 1, 64).half()[:, kinds], v[:, kinds]
    keys = randn(1, 600) > -1
    k[:, ~keys[0]] *= 3
    got = sparse_attention(q, k, v, keep=0.2, key_mask=keys, layout="BSND")
    want, _ = reference.attention(q, k, v, keys, layout="BSHD")
    assert got.is_contiguous() and reference.relative_error(got, want) < 0.002


def test_keeping_everything_is_flash_attention():
    tensors, everything = qkv(130, 200, 16), BlockMask.from_blocks(grid("xx", "xx"))
    assert_same_bits(sparse_attention(*tensors, keep=1.0), flash_attention(*tensors))
    want = flash_attention(*tensors, block_mask=everything)
    assert_same_bits(sparse_attention(*tensors, mass=1.0), want)


def test_no_token_affects_an_earlier_row():
    tensors = qkv(400, 400, 16, heads=2, kv_heads=1)
    want = attend(*tensors, causal=True)
    assert_same_bits(attend(tensors[0][:, 1:], *tensors[1:], causal=True), want[:, 1:])
    for start, junk in ((300, 1000.0), (384, math.nan)):
        for x in tensors:
            x[:, :, start:] = junk * torch.randn_like(x[:, :, start:])
        assert_same_bits(attend(*tensors, causal=True)[:, :, :300], want[:, :, :300])


@both
def test_blocks_of_padding_have_no_effect(causal):
    q, k, v = qkv(330, 330, 16, batch=2)
    keys = torch.arange(330, device=DEVICE) >= torch.tensor([[64], [330]], device=DEVICE)
    want = attend(q[:1, :, 64:], k[:1, :, 64:], v[:1, :, 64:], causal=causal, keep=0.2)
    k[:, :, :64], v[:, :, :64] = math.nan, math.inf
    got = attend(q, k, v, causal=causal, keep=0.2, key_mask=keys)
    assert reference.relative_error(got[:1, :, 64:], want.double()) < 0.002
    assert not got[1].any()


def test_an_outsized_key_joins_no_cluster():
    _, k, v = qkv(1, 640, 16)
    k[:, :, 333, 0] = 1e4
    labels = cluster_keys(k, v, block_means(k, 64, None, False).weights, None, 64).labels
    assert (labels < 0).nonzero()[:, 2].tolist() == [333]


def test_a_long_call_goes_by_parts(monkeypatch):
    q, k, v = (x.transpose(1, 2) for x in qkv(70, 200, 16, heads=4, kv_heads=2))
    always = randn(4, 2, 4) > 0.5

    def results():
        lists = select_blocks(k, k, keep=0.3, causal=True, block_size=SMALL, layout="BSHD").lists
        return lists, attend(q, k, v, layout="BSHD", always=always)

    want = results()
    for module in (api, select):
        monkeypatch.setattr(module, "SCORES_AT_ONCE", 8)
    assert_same_bits(results(), want)


@pytest.mark.parametrize("has_always", [False, True])
def test_no_temporary_is_as_large_as_the_blocks_of_all_heads(has_always):
    q = torch.empty(1, 8, 327680, 128, dtype=torch.bfloat16, device="meta")
    always = q.new_empty(2560, 2560, dtype=torch.bool) if has_always else None
    with Recorder(opened=()) as recorder:
        sparse_attention(q, q, q, keep=0.1, always=always)
    made = [x for *_, result in recorder.calls for x in torch.utils._pytree.tree_leaves(result)]
    assert sorted(x.nbytes for x in made if x is not None)[-2:] == [q.nbytes // 8, q.nbytes]
    assert select_blocks(q, q, keep=0.1).nbytes < 9 * 8 * 2560 * 256


@both
@pytest.mark.parametrize("shape", [(1, 0, 70), (1, 70, 0), (0, 70, 70), (1, 3, 1)], ids=str)
def test_tiny_and_empty_calls(shape, causal):
    tensors = qkv(*shape[1:], 16, batch=shape[0])
    want = flash_attention(*tensors, causal=causal)
    torch.testing.assert_close(sparse_attention(*tensors, keep=0.5, causal=causal), want)


def test_autocast_chooses_the_dtype():
    q, k, v = qkv(5, 200, 16, dtype=torch.bfloat16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = attend(q.float(), k.float(), v)
    assert_same_bits(got, attend(q, k, v))


def test_fast_precision_refuses_gradients():
    q, k, v = qkv(5, 200, 16)
    with pytest.raises(NotImplementedError, match="fast"):
        attend(q.requires_grad_(), k, v, precision="fast").sum().backward()


@both
def test_it_stays_on_the_device_and_off_the_ai_cpu(causal):
    tensors = *qkv(5, 130, 16), randn(1, 130) > -1

    def call(q, k, v, keys):
        return attend(q, k, v, causal=causal, key_mask=keys)

    assert on_the_ai_cpu(lambda: call(*tensors)) == []
    with FakeTensorMode() as mode:  # A fake tensor has no values to read.
        call(*map(mode.from_tensor, tensors))


def test_it_exports_with_dynamic_lengths():
    class Model(torch.nn.Module):
        def forward(self, q, k):
            return attend(q, k, k)

    len_q, len_k = torch.export.dims("len_q", "len_k", min=2, max=2**20)
    example = randn(1, 2, 130, 16), randn(1, 1, 300, 16)
    shapes = {2: len_q}, {2: len_k}
    exported = torch.export.export(Model(), example, dynamic_shapes=shapes, strict=False)
    given = randn(1, 2, 5, 16), randn(1, 1, 200, 16)
    assert_same_bits(exported.module()(*given), Model()(*given))


@pytest.mark.accelerator
@both
@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (200, torch.float16)], ids=str)
def test_a_captured_call_of_many_tasks(dim, dtype, causal):
    tensors = qkv(5000, 5000, dim, batch=2, heads=4, kv_heads=2, dtype=dtype)
    options = {"keep": 0.2, "causal": causal, "block_size": (128, 128)}
    options["key_mask"] = randn(2, 5000) > -1.5
    sparse_attention(*tensors, **options)
    module = torch.get_device_module(DEVICE)
    graph = module.CUDAGraph() if DEVICE.type == "cuda" else module.NPUGraph()
    with module.graph(graph):
        out = sparse_attention(*tensors, **options)
    for x in tensors:
        x.copy_(torch.randn_like(x))
    graph.replay()
    assert reference.relative_error(out, by_definition(*tensors, **options)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("is_trained", [False, True])
def test_inductor_gives_the_same_results(is_trained):
    tensors = [x.requires_grad_(is_trained) for x in qkv(1000, 1000, heads=2, dtype=torch.float32)]
    got, want = (
        [out, *(torch.autograd.grad(out.square().sum(), tensors) if is_trained else ())]
        for out in (torch.compile(attend, fullgraph=True)(*tensors), attend(*tensors))
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"v": None}, TypeError, "v is"),
        ({"v": lambda: randn(1, 1, 69, 16).half()}, ValueError, "v has shape"),
        ({"v": lambda: randn(1, 1, 70, 16)}, TypeError, "dtype"),
        ({"keep": None}, ValueError, "exactly one"),
        ({"precision": "low"}, ValueError, "precision"),
        ({"key_mask": lambda: randn(70) > 0}, ValueError, "key_mask has shape"),
    ],
)
def test_errors(change, error, text):
    arguments = dict(zip("qkv", qkv(5, 70, 16), strict=True), keep=0.5)
    with pytest.raises(error, match=text):
        sparse_attention(**arguments | {n: x() if callable(x) else x for n, x in change.items()})
