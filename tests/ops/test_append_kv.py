"""`append_kv`, and the format of an int8 cache."""

import math

import pytest
import torch
from safetensors.torch import load_file

from ascend_attn import append_kv, paged_attention
from ascend_attn.tools import reference
from support.attention import DEVICE, DTYPES, assert_same_bits, randn
from support.process import ROOT
from support.serving import indices


def junk(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(DEVICE)


def written(cache, slots, rows):
    want = cache.clone().flatten(0, 1)
    want[slots.long()] = rows
    return want.view(cache.shape)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_float_cache_takes_the_same_bits(backend, dtype):
    k, v = randn(5, 11, 59 + 40, dtype=dtype).split([59, 40], -1)
    caches = [randn(3, 16, 11, dim, dtype=dtype) for dim in (59, 40)]
    slots = indices([47, 0, 16, 15, 30])
    want = [written(cache, slots, new) for cache, new in zip(caches, (k, v), strict=True)]
    append_kv(k, v, *caches, slots)
    assert_same_bits(caches, want)


def test_a_batch_of_views_into_a_cache_with_heads_first():
    k, v = randn(2, 3, 2, 8, 2).unbind(-1)
    caches = list(randn(4, 2, 2, 5, 8).transpose(2, 3).unbind(1))
    slots = indices([[3, 19], [4, 0], [5, 11]], torch.int64).T
    want = [written(c, slots, new) for c, new in zip(caches, (k, v), strict=True)]
    append_kv(k, v, *caches, slots)
    assert_same_bits(caches, want)


def test_latent_and_rotary_caches(backend):
    new, cache, slots = randn(3, 576), randn(2, 16, 576), indices([31, 2, 17])
    want = written(cache, slots, new)
    append_kv(*new.split([512, 64], -1), *cache.split([512, 64], -1), slots)
    assert_same_bits(cache, want)


def test_the_format_with_a_scale_per_token(backend):
    """Users store these bytes: a change here breaks their caches."""
    rows = [[254, -127.5, 0.9, 3.1, 4.9, -4.9, 0, 0], [-63.5, 63.5, 0.2, 0.8, 10, 0, 0, 0], [0] * 8]
    new = torch.tensor([rows], dtype=torch.float16, device=DEVICE)
    caches, scales = junk(2, 2, 16, 3, 8), randn(2, 2, 16, 3)
    append_kv(new, -new, *caches, indices([21]), k_scale=scales[0], v_scale=scales[1])
    want = [[127, -64, 0, 2, 2, -2, 0, 0], [-127, 127, 0, 2, 20, 0, 0, 0], [0] * 8]
    assert caches[0, 1, 5].tolist() == (-caches[1, 1, 5]).tolist() == want
    steps = torch.tensor([2, 0.5, 1e-30 / 127], device=DEVICE).expand(2, 3)
    torch.testing.assert_close(scales[:, 1, 5], steps, rtol=2**-22, atol=0)


def test_the_format_with_a_scale_per_channel(backend):
    new = torch.tensor([[[1, 3, 0.375, 1000, -1000, -math.inf, 7, 0]]], device=DEVICE)
    scale = torch.tensor([[2, 2, 0.25, 1, 1, 1, 0, 0]], device=DEVICE)
    caches, before = junk(2, 2, 16, 1, 8), scale.clone()
    append_kv(new, new, *caches, indices([21]), k_scale=scale, v_scale=scale)
    assert caches[:, 1, 5, 0].tolist() == [[0, 2, 2, 127, -127, -127, 0, 0]] * 2
    assert_same_bits(scale, before)


STORED = {
    commit: load_file(ROOT / "tests" / "data" / f"caches_{commit}.safetensors")
    for commit in ("b59f7e9", "23bb116")
}
"""The caches that those commits' `append_kv` wrote for one request of 21 tokens, with each kind of
scale that they knew, and the output of their `paged_attention`. The files never change."""
ON_GPU = load_file(ROOT / "tests" / "data" / "outputs_on_gpu.safetensors")
"""The same commits' outputs on an H100, where the weights are rounded to bf16."""


@pytest.mark.parametrize(
    ("commit", "kind"),
    [(commit, x[:-4]) for commit in STORED for x in sorted(STORED[commit]) if x.endswith(".out")],
)
def test_a_stored_cache_is_read_and_extended_as_its_release_did(backend, commit, kind):
    file = {name: x.to(DEVICE) for name, x in STORED[commit].items()}
    stored = {x: file[f"{kind}.{x}"] for x in ("k_cache", "v_cache", "k_scale", "v_scale")}
    request = {"cache_seqlens": indices([21]), "block_table": file["block_table"]}
    out = paged_attention(file["q"], **stored, **request)
    want = ON_GPU[f"{commit}.{kind}"] if DEVICE.type == "cuda" else STORED[commit][f"{kind}.out"]
    assert reference.relative_error(out, want.double()) <= torch.finfo(out.dtype).eps

    cache, (k, v, slots) = {}, (file[name][13:] for name in ("k", "v", "slots"))
    for name, x in stored.items():  # As it was after 13 tokens. The others cross a page.
        cache[name] = x.clone()
        if x.dim() > 2:
            cache[name].flatten(0, 1)[slots.long()] = 0
    append_kv(k, v, slots=slots, **cache)
    torch.testing.assert_close(cache, stored, rtol=2**-22, atol=0)


def test_a_stored_value_is_its_int8_times_its_scale():
    cache = torch.tensor([-128, -1, 0, 127], dtype=torch.int8, device=DEVICE).view(1, 1, 1, 4)
    per_token, per_channel = indices([[[3]]]).float(), indices([[1, 2, 3, 4]]).float()
    for scale, want in ((per_token, [-384, -3, 0, 381]), (per_channel, [-128, -2, 0, 508])):
        q = randn(1, 1, 1, 4, dtype=torch.float16)
        out = paged_attention(q, cache, cache, indices([1]), k_scale=scale, v_scale=scale)
        assert out.flatten().tolist() == want


def test_quantising_is_within_half_a_step(backend):
    k, v = randn(2, 7, 11, 80, dtype=torch.bfloat16)
    caches, slots = junk(2, 1, 16, 11, 80), indices(range(3, 10))
    k_scale, v_scale = randn(11, 80).abs() / 8 + 0.05, randn(11, 1, 16).permute(1, 2, 0)
    append_kv(k, v, *caches, slots, k_scale=k_scale, v_scale=v_scale)
    torch.testing.assert_close(v_scale[0, 3:10], v.float().abs().amax(-1) / 127)
    for new, cache, scale in ((k, caches[0], k_scale), (v, caches[1], v_scale[0, 3:10, :, None])):
        assert (cache[0, 3:10] - new / scale).abs().max() <= 0.5001


@pytest.mark.parametrize("is_int8", [False, True], ids=["float", "int8"])
def test_a_slot_out_of_range_writes_nothing(backend, is_int8):
    # The caches and scales are the middle pages of their memory, so a write beside them shows.
    memory = [junk(2, 4, 16, 3, 8), randn(2, 4, 16, 3)] if is_int8 else [randn(2, 4, 16, 3, 8)]
    before = [x.clone() for x in memory]
    scales = dict(zip(("k_scale", "v_scale"), memory[1][:, 1:3], strict=True)) if is_int8 else {}
    slots = indices([-1, 32, 20, 2**32 + 3, -(2**40), 2**63 - 1], torch.int64)
    append_kv(*randn(2, 6, 3, 8), *memory[0][:, 1:3], slots, **scales)
    for now, old in zip(memory, before, strict=True):
        assert (now != old).flatten(3).any(-1).nonzero().tolist() == [[0, 2, 4], [1, 2, 4]]


def test_no_tokens():
    caches = randn(2, 1, 16, 1, 8)
    before = caches.clone()
    append_kv(*randn(2, 0, 1, 8), *caches, indices([]))
    assert_same_bits(caches, before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_scale_for_the_tensor_is_that_scale_in_every_channel(backend, dtype, shape):
    k, v = randn(2, 5, 3, 40)
    scale, got = torch.full(shape, 0.013, dtype=dtype, device=DEVICE), junk(2, 1, 16, 3, 40)
    want, each = got.clone(), scale.float().expand(3, 40)
    append_kv(k, v, *got, indices(range(5)), k_scale=scale, v_scale=each.to(dtype))
    append_kv(k, v, *want, indices(range(5)), k_scale=each, v_scale=each)
    assert_same_bits(got, want)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_values_are_quantised_with_the_16_bit_scale_that_is_stored(backend, dtype):
    sizes = torch.tensor([0, 1e-7, 3e-6, 1e-3, 1, 77, 1e5], device=DEVICE)
    new = randn(7, 3, 80) * sizes[:, None, None]
    caches, scales = junk(2, 1, 16, 3, 80), randn(2, 1, 16, 3, dtype=dtype)
    append_kv(new, new, *caches, indices(range(7)), k_scale=scales[0], v_scale=scales[1])
    least = 2.0**-24 if dtype == torch.float16 else 1e-30
    want = (new.abs().amax(-1) / 127 + least).to(dtype)
    torch.testing.assert_close(scales[:, 0, :7], want.expand(2, 7, 3))
    assert (caches[:, 0, :7] - new / scales[:, 0, :7, :, None]).abs().max() <= 0.5001
