"""The caller's mask, and the other things that change a score."""

import math

import pytest
import torch

from ascend_attn import flash_attention, int8_attention
from ascend_attn.tools import reference
from support.attention import (
    DEVICE,
    DTYPES,
    LOWEST,
    assert_same_bits,
    check_flash,
    check_int8,
    qkv,
    randn,
)

both_ops = pytest.mark.parametrize("check", [check_flash, check_int8], ids=["flash", "int8"])


def keep(*shape):
    return randn(*shape) > -0.5


def as_bias(mask, off=-math.inf):
    return torch.zeros(mask.shape, device=DEVICE).masked_fill(~mask, off)


@both_ops
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 600),
        (1, 2, 1, 600),
        (2, 1, 1, 600),
        (600,),
        (35, 600),
        (2, 2, 35, 600),
        (2, 1, 35, 1),
        (),
    ],
    ids=str,
)
def test_a_bool_mask_broadcasts(backend, check, shape):
    check(*qkv(35, 600, batch=2, heads=2, kv_heads=1), keep(*shape))


@both_ops
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 130])
def test_a_float_mask_is_added(check, dtype, rows):
    check(*qkv(130, 300), randn(rows, 300, dtype=dtype))


@both_ops
@pytest.mark.parametrize("len_k", [77, 300])
@pytest.mark.parametrize("rows", [1, 130])
def test_a_mask_combines_with_causal_and_window(backend, check, rows, len_k):
    mask = as_bias(keep(rows, len_k)) + randn(rows, len_k)
    check(*qkv(130, len_k), mask, causal=True, window=(90, None), align="bottom_right")


@both_ops
@pytest.mark.parametrize("rows", [1, 70])
def test_bool_and_minus_infinity_agree(check, rows):
    inputs, mask = qkv(70, 300), keep(rows, 300)
    by_bool, by_bias = check(*inputs, mask), check(*inputs, as_bias(mask))
    if DEVICE.type != "cuda":  # There a float bias takes the natural exponent, and a bool base 2.
        assert_same_bits(by_bool, by_bias)


@both_ops
@pytest.mark.parametrize("form", [torch.clone, as_bias])
def test_a_wholly_masked_row_is_zero(backend, check, form):
    mask = keep(130, 300)
    mask[[0, 64, 129]] = False
    out, lse = check(*qkv(130, 300), form(mask))
    assert not out[0, 0, 64].any()
    assert lse[0, 0, 64] == -math.inf


@both_ops
def test_a_key_mask_that_removes_everything(backend, check):
    mask = keep(2, 1, 1, 300)
    mask[1] = False
    assert not check(*qkv(20, 300, batch=2), mask)[0][1].any()


@both_ops
@pytest.mark.parametrize("rows", [1, 20])
def test_a_row_of_finfo_min_is_the_mean_of_v(backend, check, rows):
    q, k, v = qkv(20, 300)
    out, _ = check(q, k, v, torch.full((rows, 300), LOWEST, device=DEVICE))
    assert reference.relative_error(out[0, 0, 7], v[0, 0].double().mean(0).cpu()) < 0.01


@both_ops
@pytest.mark.parametrize("off", [LOWEST, -math.inf])
@pytest.mark.parametrize("rows", [1, 20])
def test_a_masked_first_tile_is_ignored(backend, check, off, rows):
    check(*qkv(20, 441), as_bias(torch.arange(441, device=DEVICE).repeat(rows, 1) >= 128, off))


@both_ops
@pytest.mark.parametrize("rows", [1, 300])
def test_causal_left_padding_by_finfo_min_leaks_no_later_key(backend, check, rows):
    q, k, v = qkv(300, 300)
    padding = as_bias(torch.arange(300, device=DEVICE).repeat(rows, 1) >= 140, LOWEST)
    out, _ = check(q, k, v, padding, causal=True)
    assert reference.relative_error(out[0, 0, 9], v[0, 0, :10].double().mean(0).cpu()) < 0.02


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("size", [-1e4, -1e6, -1e7, 3e7, -5e8, -1e9, -1e12, 1e30])
def test_small_steps_on_a_large_bias_keep_their_weights(backend, dtype, size):
    """With no Q the scores are exact, and the maximum grows from tile to tile."""
    q, k, v = qkv(3, 600, dtype=dtype)
    keys = torch.arange(600, device=DEVICE)
    check_flash(q * 0, k, v, size + 2.0 * (keys % 2 + keys // 250), sinks=randn(1) - 1e38)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_maximum_may_cross_2_to_the_29_between_tiles(backend, sign):
    """There NVIDIA changes how it takes the exponent."""
    q, k, v = qkv(3, 600, dtype=torch.bfloat16)
    bias = torch.full((600,), sign * 2.0**29 - 64, device=DEVICE)
    bias[550:] += 128
    check_flash(q * 0, k, v, bias)


@pytest.mark.tails
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("len_k", [256, 257])
def test_a_float_key_mask_may_start_and_end_anywhere(backend, dtype, len_k):
    """Whole tiles are read in place. A key past the end would score 0, far above the others."""
    bias = (randn(2 * len_k + 1) - 30)[1:].view(2, 1, 1, len_k)
    check_flash(*qkv(20, len_k, batch=2, dtype=dtype), bias)


def test_two_huge_biases_are_told_apart(backend):
    q, k, v = qkv(3, 300)
    bias = torch.full((300,), LOWEST, device=DEVICE)
    bias[200] = 0.9 * LOWEST
    assert_same_bits(flash_attention(q, k, v, bias), v[:, :, [200] * 3])


@pytest.mark.parametrize("op", [flash_attention, int8_attention])
def test_a_strided_or_expanded_mask_gives_the_same_bits(op):
    inputs, mask = qkv(70, 300, heads=2), keep(70, 300)
    want = op(*inputs, mask)
    for view in (mask.T.contiguous().T, mask.repeat(2, 2)[:70, :300], mask.expand(1, 2, 70, 300)):
        assert_same_bits(op(*inputs, view), want)
    assert_same_bits(op(*inputs, mask[:1].expand(70, 300)), op(*inputs, mask[:1]))


@both_ops
@pytest.mark.parametrize("scale", [0.0, -0.088, 1e-30, 0.05])
def test_scale(backend, check, scale):
    check(*qkv(40, 300), scale=scale)


@both_ops
def test_causal_with_scale_zero_is_the_running_mean(backend, check):
    q, k, v = qkv(270, 270)
    out, _ = check(q, k, v, causal=True, scale=0.0)
    running = v.cpu().double().cumsum(2) / torch.arange(1, 271)[:, None]
    assert reference.relative_error(out, running) < 0.01


def test_a_large_scale_does_not_overflow_fp16(backend):
    q, k, v = qkv(40, 300)
    out = flash_attention(q * 4096, k / 4096, v, scale=64.0)
    assert (
        reference.relative_error(out, reference.attention(q * 4096, k / 4096, v, scale=64.0)[0])
        < 1e-3
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e6])
def test_softcap(dtype, softcap):
    q, k, v = qkv(40, 300, dtype=dtype)
    check_flash(3 * q, k, v, softcap=softcap)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
@pytest.mark.parametrize("align", ["top_left", "bottom_right", 17])
def test_alibi(shape, align):
    inputs = qkv(130, 270, batch=2, heads=4, kv_heads=2)
    check_flash(*inputs, alibi_slopes=randn(*shape).abs() / 20, align=align)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sinks_join_the_denominator_and_are_the_lse_of_an_empty_row(backend, dtype):
    sinks = torch.tensor([5.0, -3.0, -math.inf, 200.0], dtype=dtype, device=DEVICE)
    _, lse = check_flash(*qkv(20, 10, heads=4), sinks=sinks, causal=True, align="bottom_right")
    assert_same_bits(lse[0, :, 0], sinks.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_softcap_then_alibi_then_the_mask(backend, dtype):
    options = {"softcap": 2.0, "alibi_slopes": randn(2).abs() / 20, "sinks": randn(2)}
    check_flash(*qkv(130, 300, heads=2, dtype=dtype), 3 * randn(130, 300), causal=True, **options)
