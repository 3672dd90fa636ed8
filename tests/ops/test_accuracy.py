"""Inputs on which a kernel can pass the usual rule, and still be less accurate than a fused one."""

import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F

import ascend_attn
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.attention import INT8_TOLERANCE
from ascend_attn.tools.workloads.serving import INT8_CACHE_TOLERANCE
from support.attention import DEVICE, LOWEST, assert_same_bits, qkv, randn
from support.gradients import offsets, results
from support.process import ROOT
from support.serving import indices

BF16, FP16 = torch.bfloat16, torch.float16
PV = pytest.mark.parametrize("pv", ["int8", "float"])


def packed(x):
    """One batch entry as [tokens, H, D]."""
    return x[0].transpose(0, 1)


def as_packed(function, q, k, v, **options):
    """A varlen function on one sequence, with the layout of the dense one."""
    lengths = offsets([q.shape[2]]), offsets([k.shape[2]])
    return function(*map(packed, (q, k, v)), *lengths, **options).transpose(0, 1)[None]


def as_paged(q, k, v):
    rows = (x.transpose(1, 2) for x in (q, k, v))
    return ascend_attn.paged_attention(*rows, indices([k.shape[2]]), causal=False).transpose(1, 2)


EXACT = {
    "dense": ascend_attn.flash_attention,
    "packed": functools.partial(as_packed, ascend_attn.flash_attention_varlen),
    "paged": as_paged,
}
INT8 = {
    "dense": ascend_attn.int8_attention,
    "packed": functools.partial(as_packed, ascend_attn.int8_attention_varlen),
}


def fused(q, k, v):
    """PyTorch's fused kernel for CPUs, so that the bar is the same on every machine."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q.cpu(), k.cpu(), v.cpu())


def scaled(dtype, dim, q_size, k_size):
    q, k, v = randn(3, 1, 2, 300, dim)
    return [x.to(dtype) for x in (q[:, :, :100] * q_size, k * k_size, v)]


def uniform():
    return [(torch.rand(1, 2, n, 128) * 10 - 5).to(DEVICE, BF16) for n in (100, 300, 300)]


LARGE = {
    "uniform": uniform,
    "large logits": functools.partial(scaled, BF16, 128, 6, 6),
    "tiny Q and huge K": functools.partial(scaled, FP16, 64, 1e-4, 1e4),
}


@pytest.mark.parametrize("inputs", LARGE)
@pytest.mark.parametrize("call", EXACT)
def test_the_error_is_at_most_one_and_a_half_times_that_of_fused_sdpa(backend, call, inputs):
    tensors = LARGE[inputs]()
    out, exact = EXACT[call](*tensors), reference.attention(*tensors)[0]
    bar = reference.relative_error(fused(*tensors), exact)
    assert reference.relative_error(out, exact) <= 1.5 * bar
    if inputs == "uniform":
        torch.testing.assert_close(out.to(exact.device).double(), exact, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("inputs", ["uniform", "large logits"])
def test_the_gradients_meet_the_same_bar(backend, inputs):
    tensors = LARGE[inputs]()
    d_out = randn(*tensors[0].shape, dtype=BF16)
    ours = functools.partial(ascend_attn.flash_attention, return_lse=True)
    got = results(ours, tensors, {}, d_out, None)
    exact = results(reference.attention, tensors, {}, d_out, None, torch.float64)
    bar = results(lambda **named: (fused(**named), None), tensors, {}, d_out, None)
    for name in "qkv":
        errors = [reference.relative_error(x[name], exact[name]) for x in (got, bar)]
        assert errors[0] <= 1.5 * errors[1], name


def hot_key(keys, lead, spread):
    """Key 5 scores `lead` above all others, and V is 1 plus Gaussian noise of size `spread`."""
    q, k = torch.zeros(1, 1, 16, 64, device=DEVICE), torch.zeros(1, 1, keys, 64, device=DEVICE)
    q[..., 0], k[:, :, 5, 0] = 8, lead
    return [x.to(BF16) for x in (q, k, 1 + spread * randn(1, 1, keys, 64))]


HOT = pytest.mark.parametrize(
    ("keys", "lead", "spread"), [(128, 6.5, 0), (128, 5.7, 0.1), (500, 7, 0.02), (500, 12, 0.1)]
)


@HOT
@PV
@pytest.mark.parametrize("call", INT8)
def test_int8_keeps_the_small_weights_beside_a_hot_key(backend, call, pv, keys, lead, spread):
    tensors = hot_key(keys, lead, spread)
    out, exact = INT8[call](*tensors, pv=pv), reference.attention(*tensors)[0]
    assert reference.relative_error(out, exact) <= (0.01 if spread else 0.001)


@HOT
@pytest.mark.parametrize("scales", ["token", "channel"])
def test_an_int8_cache_keeps_them_too(backend, scales, keys, lead, spread):
    q, k, v = (x.transpose(1, 2) for x in hot_key(keys, lead, spread))
    stored, held = {}, []
    for name, x in (("k", k.float()), ("v", v.float())):
        step = x.abs().amax(3 if scales == "token" else 1, keepdim=True).clamp(min=1e-3) / 127
        stored[f"{name}_cache"] = (x / step).round().to(torch.int8)
        stored[f"{name}_scale"] = step[..., 0] if scales == "token" else step[0, 0]
        held.append(stored[f"{name}_cache"] * step)
    out = ascend_attn.paged_attention(q[:, :1], cache_seqlens=indices([keys]), **stored)
    exact, _ = reference.attention(q[:, :1], *held, layout="BSHD")
    assert reference.relative_error(out, exact) <= INT8_CACHE_TOLERANCE


# Options for 100 queries and 600 keys, and the keys that some query then sees.
HIDING = {
    "causal": ({"causal": True}, slice(0, 100)),
    "window": ({"window": (150, 0), "align": "bottom_right"}, slice(350, 600)),
    "both sides": ({"window": (170, 30), "align": 300}, slice(130, 430)),
    "length": ({}, slice(0, 270)),
}
HIDDEN = [(call, how) for how in HIDING for call in INT8 if (call, how) != ("dense", "length")]
JUNK = (math.nan, 6e4)


def hiding_options(hiding):
    options, seen = HIDING[hiding]
    return options | ({"seqused_k": indices([seen.stop])} if hiding == "length" else {}), seen


def with_hidden(x, seen, value):
    result = torch.full_like(x, value)
    result[:, :, seen] = x[:, :, seen]
    return result


def attend_to_seen(q, k, v, hiding, **keywords):
    """The reference, on the visible keys alone."""
    options, seen = HIDING[hiding]
    shift = {"bottom_right": 500}.get(align := options.get("align", 0), align)
    options = options | {"align": shift - seen.start} | keywords
    return reference.attention(q, k[:, :, seen], v[:, :, seen], **options)


@pytest.mark.parametrize(("call", "hiding"), HIDDEN)
def test_hidden_keys_change_no_output_or_gradient(backend, call, hiding):
    (q, k, v), (options, seen) = qkv(100, 600), hiding_options(hiding)
    d_out = randn(*q.shape, dtype=q.dtype)

    def run(value):
        tensors = q, with_hidden(k, seen, value), with_hidden(v, seen, value)
        return results(
            lambda q, k, v: (EXACT[call](q, k, v, **options), None), tensors, {}, d_out, None
        )

    clean, by_definition = run(0), functools.partial(attend_to_seen, hiding=hiding)
    exact = results(by_definition, (q, k, v), {}, d_out, None, torch.float64)
    assert all(reference.relative_error(clean[name], exact[name]) < 1e-3 for name in exact)
    for value in JUNK:
        assert_same_bits(run(value), clean)


@PV
@pytest.mark.parametrize(("call", "hiding"), HIDDEN)
def test_hidden_keys_set_no_scale_or_mean(backend, call, hiding, pv):
    (q, k, v), (options, seen) = qkv(100, 600), hiding_options(hiding)
    k[..., :4] += 200  # Zeros are far from these keys.

    def run(value):
        return INT8[call](q, *(with_hidden(x, seen, value) for x in (k, v)), pv=pv, **options)

    clean = run(0)
    assert reference.relative_error(clean, attend_to_seen(q, k, v, hiding)[0]) <= INT8_TOLERANCE
    for value in JUNK:
        assert_same_bits(run(value), clean)


def masked_cases():
    """Masks for 200 queries, 500 keys and two heads, which hide whole keys alone or together."""
    i, j = torch.arange(200, device=DEVICE)[:, None], torch.arange(500, device=DEVICE)
    real, some = (j > 70) & (j < 260), (i + j) % 7 > 0
    by_head = torch.stack([real, j < 100])[:, None] & some
    corners = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]], dtype=torch.bool, device=DEVICE)
    everything = torch.ones_like(corners)
    narrow = torch.arange(32, device=DEVICE).view(4, 8) % 4 == 1
    yield "dense", real & some, None, {}
    yield "float", (real & some).float().log().half(), None, {}
    yield "by head", by_head, None, {}
    yield "one query", (i == 131) & real, None, {}
    yield "dense and causal", (j < 60) | (i < 30), None, {"causal": True}
    yield "dense and window", (j > 120) | (i > 150), None, {"window": (20, 300)}
    yield "queries and causal", i < 90, None, {"causal": True}
    yield "blocks", None, corners, {}
    yield "narrow blocks", None, narrow, {}
    yield "blocks and causal", None, corners, {"causal": True, "align": 70}
    yield "blocks and window", None, everything, {"window": (100, 0), "align": "bottom_right"}
    yield "blocks and keys", real, corners, {}
    yield "blocks and dense", (i < 128) == (j > 200), corners, {}


MASKED = {name: case for name, *case in masked_cases()}


@pytest.mark.parametrize(
    ("case", "pv"), [*((name, "float") for name in MASKED), ("dense", "int8"), ("blocks", "int8")]
)
def test_keys_that_any_mask_hides_set_no_scale_or_mean(backend, case, pv):
    (q, k, v), (mask, keep, options) = qkv(200, 500, heads=2, kv_heads=1), MASKED[case]
    k += 30  # Zeros are far from these keys.
    whole, blocks = mask, None
    if keep is not None:
        side = 512 // keep.shape[1]
        blocks = ascend_attn.BlockMask.from_blocks(keep[None, None], (side, side))
        whole = keep.repeat_interleave(side, 0).repeat_interleave(side, 1)[:200, :500]
        whole = whole if mask is None else whole & mask
    exact, _ = reference.attention(q, k, v, whole, **options)
    weights, _ = reference.attention(q * 0, k, torch.eye(500).to(k)[None, None], whole, **options)
    hidden = (weights.sum((0, 1, 2)) == 0).to(DEVICE)[:, None]

    def run(value):
        junk = (x.masked_fill(hidden, value) for x in (k, v))
        return ascend_attn.int8_attention(q, *junk, mask, pv=pv, block_mask=blocks, **options)

    clean = run(0)
    assert reference.relative_error(clean, exact) <= INT8_TOLERANCE
    assert_same_bits(run(math.nan), clean)


@PV
@pytest.mark.parametrize("keys", [2, 5, 129, 300])
@pytest.mark.parametrize("outsized", ["k", "v"])
def test_an_outsized_last_token_spoils_no_other_row(backend, outsized, keys, pv):
    tensors = dict(zip("qkv", qkv(keys, keys, heads=4, dtype=BF16), strict=True))
    tensors[outsized][:, :, -1] *= 1e4
    tensors[outsized][:, :, -1, 3] *= 100
    out = ascend_attn.int8_attention(**tensors, causal=True, pv=pv)
    exact, _ = reference.attention(**tensors, causal=True)
    assert reference.relative_error(out[:, :, :-1], exact[:, :, :-1]) <= INT8_TOLERANCE


@pytest.mark.parametrize("real", [slice(None), slice(5030, 5100)], ids=["all", "few"])
def test_the_sample_for_a_long_mean_finds_the_real_keys(backend, real):
    q, k, v = qkv(16, 6200, dtype=BF16)
    mask = torch.zeros(6200, dtype=torch.bool, device=DEVICE)
    mask[real] = True
    k += 30 * mask[:, None]
    out = ascend_attn.int8_attention(q, k, v, mask)
    assert reference.relative_error(out, reference.attention(q, k, v, mask)[0]) <= INT8_TOLERANCE


@pytest.mark.parametrize("first", [0, 1e4], ids=["zeros", "outsized"])
def test_a_lone_first_key_does_not_become_the_mean(backend, first):
    """It is the only key of its tile that the mask leaves, and it scores far below the others."""
    q, k, v = qkv(20, 300, dtype=BF16)
    k += 30
    q += 0.5
    k[:, :, 127] *= -first
    mask = torch.arange(300, device=DEVICE) >= 127
    out = ascend_attn.int8_attention(q, k, v, mask)
    assert reference.relative_error(out, reference.attention(q, k, v, mask)[0]) <= INT8_TOLERANCE


@PV
@pytest.mark.parametrize("rows", [1, 100], ids=["key mask", "dense mask"])
@pytest.mark.parametrize("lowest", [LOWEST, torch.finfo(FP16).min, -1e4], ids=str)
def test_keys_padded_with_a_finite_bias_set_no_scale(backend, pv, lowest, rows):
    q, k, v = qkv(100, 300, batch=2)
    mask = torch.zeros(2, 1, rows, 300, device=DEVICE, dtype=FP16 if lowest > LOWEST else None)
    mask[0, ..., :70] = mask[1, ..., 200:] = lowest
    padding = (mask[:, :, 0] < 0)[..., None]
    k, v = (torch.where(padding, x * 100 + 50, x) for x in (k, v))
    out = ascend_attn.int8_attention(q, k, v, mask, pv=pv)
    assert reference.relative_error(out, reference.attention(q, k, v, mask)[0]) <= INT8_TOLERANCE


@PV
def test_keys_that_are_all_padded_with_finfo_min_give_the_mean(backend, pv):
    q, k, v = qkv(20, 300)
    mask = torch.full((1, 1, 1, 300), LOWEST, device=DEVICE)
    out = ascend_attn.int8_attention(q, k, v, mask, pv=pv)
    assert reference.relative_error(out, reference.attention(q, k, v, mask)[0]) <= INT8_TOLERANCE


def tied_gradient(call, dtype, score, tokens=100):
    """dV of identical tokens, whose scores are all near `score`. The answer is 1."""
    token = randn(32)
    token *= math.sqrt(score * math.sqrt(32)) / token.norm()
    # Some CPUs sum equal rows of one product in different orders. An exact sum keeps the ties.
    step = 2.0 ** math.ceil(math.log2(token.abs().max() / 256))
    token = (token / step).round() * step
    q, k = (token.to(dtype).expand(1, 1, tokens, 32).clone() for _ in "qk")
    v = randn(1, 1, tokens, 32, dtype=dtype).requires_grad_()
    EXACT[call](q, k, v).sum().backward()
    return v.grad


@pytest.mark.parametrize("score", [1e3, 7e5, 3e6, 1e7])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("call", ["dense", "packed"])
def test_huge_tied_scores_give_the_right_gradient(backend, call, dtype, score):
    dv = tied_gradient(call, dtype, score)
    torch.testing.assert_close(dv, torch.ones_like(dv), atol=torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize(("spread", "column"), [(1, 0), (8, 3), (90, 6)])
def test_int8_has_the_documented_error_for_a_spread_of_the_logits(spread, column):
    page = (ROOT / "docs" / "figures.md").read_text("utf-8")
    q, k, v = randn(3, 1, 4, 512, 128)
    q, k, v = (x.to(BF16) for x in (q[:, :, :256] * spread**0.5, k * spread**0.5, v))
    exact, _ = reference.attention(q, k, v)
    for pv in ("int8", "float"):
        [row] = re.findall(rf'Error with `pv="{pv}"` (.*)', page)
        error = reference.relative_error(ascend_attn.int8_attention(q, k, v, pv=pv), exact)
        assert 100 * error == pytest.approx(float(re.findall(r"[\d.]+", row)[column]), rel=0.1)
