"""`mla_attention`."""

import pytest
import torch

from ascend_attn import mla_attention
from support.attention import assert_same_bits, randn
from support.formats import round_by_table
from support.serving import LatentBatch

SCALE = 192**-0.5


@pytest.mark.tails
def test_decode_at_deepseeks_sizes(backend):
    LatentBatch([0, 10, 193], page=64, heads=16, dtype=torch.bfloat16).check(1, scale=SCALE)


@pytest.mark.tails
@pytest.mark.parametrize(("heads", "page"), [(128, 64), (20, 16), (1, None)])
def test_heads_and_pages(heads, page):
    LatentBatch([130], page=page, heads=heads).check(2, scale=SCALE)


def test_a_ragged_batch_with_every_option(backend):
    batch = LatentBatch([5, 200], [1, 7], page=128, dim=80, rope=24)
    batch.check(2, scale=-0.1, window=(90, 1), causal=False, softcap=4.0, sinks=randn(4))


def test_fp32_with_a_page_out_of_range():
    batch = LatentBatch([48], 2, dtype=torch.float32)
    batch.table[0, 1] = 99
    batch.check(scale=SCALE)


def test_the_caches_may_keep_their_head_axis():
    call = LatentBatch([20], dim=32, rope=16).arguments()
    with_axis = {name: call[name].unsqueeze(2) for name in ("latent_cache", "rope_cache")}
    assert_same_bits(mla_attention(**call | with_axis, scale=1), mla_attention(**call, scale=1))


@pytest.mark.parametrize("p_format", ["fp8_e4m3", "hif8"])
def test_p_is_rounded_and_its_sum_is_not(backend, p_format):
    """With the identity as the latent, the output is P itself over the row sum."""
    batch = LatentBatch([16], page=None, heads=16, dim=16, rope=16, dtype=torch.float32)
    call = batch.arguments()
    call["latent_cache"][0, :16] = torch.eye(16)
    out, lse = mla_attention(**call, scale=0.7, p_format=p_format, return_lse=True)

    scores = (batch.call["q"][0, 0].double() @ batch.call["k_cache"][0, :16, 0].double().T).cpu()
    p = (0.7 * (scores - scores.amax(-1, keepdim=True))).exp()
    want = round_by_table(p, p_format) / p.sum(-1, keepdim=True)
    torch.testing.assert_close(out[0, 0].cpu().double(), want.double(), rtol=1e-5, atol=0)
    torch.testing.assert_close(lse[0, :, 0].cpu(), (0.7 * scores).logsumexp(-1).float())
    assert (want.sum(-1) - 1).abs().max() > 1e-3  # So a sum of the rounded P would show.
