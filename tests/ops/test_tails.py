"""Lengths that do not fill their tiles, causal edges and windows, for every op."""

import pytest
import torch

from ascend_attn import flash_attention, int8_attention
from ascend_attn.config import lookup
from ascend_attn.config.shapes import Config
from support.attention import (
    assert_same_bits,
    check_flash,
    check_int8,
    check_int8_float_pv,
    qkv,
    randn,
    with_config,
)

pytestmark = pytest.mark.tails
both_ops = pytest.mark.parametrize("check", [check_flash, check_int8], ids=["flash", "int8"])
SHIPPED_TILES = sorted(
    {
        (entry.config.block_m, entry.config.block_n)
        for entry in lookup.shipped().entries
        if entry.selectors["op"] == ("flash_attention",)
    }
)


def very_negative(q, k, depth=60.0):
    """Push every real score down, so that a key padded with zeros would win the maximum."""
    q, k = q.clone(), k.clone()
    q[..., 0], k[..., 0] = 1.0, -depth * q.shape[-1] ** 0.5
    return q, k


@both_ops
@pytest.mark.parametrize(
    "len_k", [1, 10, 127, 128, 138, 192, 193, 224, 255, 256, 266, 320, 321, 352, 383, 512]
)
def test_key_tail(backend, check, len_k):
    check(*qkv(33, len_k))


@both_ops
@pytest.mark.parametrize("len_k", [10, 193, 266, 321, 383])
def test_key_tail_with_very_negative_scores(backend, check, len_k):
    q, k, v = qkv(33, len_k)
    check(*very_negative(q, k), v)


@both_ops
@pytest.mark.parametrize("len_q", [1, 63, 64, 65, 127, 128, 129, 257])
def test_query_tail(backend, check, len_q):
    check(*qkv(len_q, 256, heads=2))


@both_ops
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(
    ("len_q", "len_k"), [(256, 256), (257, 257), (100, 100), (130, 400), (400, 130), (390, 270)]
)
def test_causal(backend, check, len_q, len_k, align):
    check(*qkv(len_q, len_k, heads=2, kv_heads=1), causal=True, align=align)


@both_ops
@pytest.mark.parametrize("align", [-1000, -129, -1, 5, 128, 299, 2**30])
def test_causal_at_an_integer_position(backend, check, align):
    check(*qkv(140, 300), causal=True, align=align)


@both_ops
@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((0, 0), {}),
        ((100, 7), {}),
        ((127, 129), {"align": "bottom_right"}),
        ((256, 50), {"causal": True, "align": "bottom_right"}),
        ((30, None), {}),
        ((None, 30), {}),
        ((10, 10), {"align": 400}),
        ((10, 10), {"align": -200}),
        ((2**40, 2**40), {}),
    ],
)
def test_window(backend, check, window, options):
    check(*qkv(270, 530), window=window, **options)


@pytest.mark.parametrize("check", [check_flash, check_int8, check_int8_float_pv])
def test_bf16_at_head_size_128(backend, check):
    check(*qkv(129, 321, 128, dtype=torch.bfloat16), causal=True, align="bottom_right")


@pytest.mark.parametrize("tile", SHIPPED_TILES, ids=str)
def test_the_edges_of_every_shipped_tile_size(tile):
    m, n = tile
    with with_config("flash_attention", Config(m, n, options=(("num_stages", 1),))):
        for len_q, spare in zip(
            (m, m + 1, m // 2 - 1, m // 2, m // 2 + 1, m - 1),
            (0, 10, n // 2, n // 2 + 1, 3 * n // 4, n - 1),
            strict=True,
        ):
            q, k, v = qkv(len_q, 256 + spare, 16)
            check_flash(*very_negative(q, k), v)
            check_flash(q, k, v, causal=True, align="bottom_right")


@pytest.mark.parametrize("op", [flash_attention, int8_attention])
def test_bottom_right_with_more_queries_than_keys_starts_with_zeros(backend, op):
    out, lse = op(*qkv(4, 2), causal=True, align="bottom_right", return_lse=True)
    assert not out[:, :, :2].any()
    assert out[:, :, 2:].any(-1).all()
    assert lse[0, 0].isinf().tolist() == [True, True, False, False]


def test_a_task_that_sees_nothing_ignores_even_nan_values(backend):
    q, k, v = qkv(300, 260)
    out = flash_attention(q, k, v * torch.nan, causal=True, align=-300)
    assert_same_bits(out, torch.zeros_like(out))


def test_later_keys_never_reach_a_causal_query(backend):
    q, k, v = qkv(300, 300)
    before = flash_attention(q, k, v, causal=True)
    k[:, :, 170:], v[:, :, 170:] = 100 * randn(130, 64), 1000 * randn(130, 64)
    assert_same_bits(flash_attention(q, k, v, causal=True)[:, :, :170], before[:, :, :170])
