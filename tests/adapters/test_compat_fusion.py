"""The `npu_fusion_attention` drop-in, against the formula and masks that torch_npu documents."""

import itertools
import math

import pytest
import torch

from ascend_attn.compat import npu_fusion_attention
from support.attention import DEVICE, randn
from support.calls import recorded

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool, device=DEVICE).triu(1)
FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}
BANDS = [  # sparse_mode, pre_tockens, next_tockens
    (0, 99, 0),
    (0, 2, 1),
    (0, 4, -2),
    (0, -1, 3),
    (1, 0, 0),
    (2, 1, 1),
    (3, 1, 1),
    (4, 2, 1),
    (4, 3, -1),
    (4, -1, 2),
]


def formula(q, k, v, hidden=None, pse=0, scale=1.0, sink=None):
    """softmax(mask(scale * (pse + q k))) v, and the log-sum-exp, for [..., N, S, D]."""
    q, k, v = (x.cpu().double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = scale * (torch.as_tensor(pse).cpu() + q @ k.mT)
    if hidden is not None:
        scores = scores.masked_fill(hidden.cpu(), -math.inf)
    sink = torch.tensor([-math.inf]) if sink is None else sink.cpu()
    scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1).nan_to_num()[..., :-1] @ v, scores.logsumexp(-1)


def hidden_by(mode, before, after, mask, len_q, len_k):
    ahead = torch.arange(len_k) - torch.arange(len_q)[:, None] - (len_k - len_q) * (mode > 2)
    outside = (ahead > after) | (ahead < -before)
    own = mask[:len_q, :len_k].cpu().bool() if mode < 2 else None
    return {0: lambda: own | outside, 1: lambda: own, 4: lambda: outside}.get(
        mode, lambda: ahead > 0
    )()


def assert_close(got, want):
    torch.testing.assert_close(got.cpu().double(), want.cpu().double(), rtol=1e-4, atol=1e-4)


def bnsd(len_q=5, len_k=7):
    return randn(2, 2, len_q, 16), randn(2, 1, len_k, 16), randn(2, 1, len_k, 32)


@pytest.mark.parametrize("layout", FROM_BNSD)
def test_layouts_and_the_returned_tuple(layout):
    inputs, convert = bnsd(), FROM_BNSD[layout]
    out, maximum, total, unused, *numbers = npu_fusion_attention(*map(convert, inputs), 2, layout)
    want, lse = formula(*inputs)
    assert_close(out, convert(want))
    assert out.is_contiguous()
    assert maximum.dtype == total.dtype == torch.float32
    assert_close(maximum + total.log(), lse[..., None].expand(2, 2, 5, 8))
    assert (unused.shape, numbers) == ((0,), [0, 0, 2 * 2 * 5 * 7])


@pytest.mark.parametrize(("len_q", "len_k"), [(5, 8), (8, 5)])
@pytest.mark.parametrize(("mode", "before", "after"), BANDS)
def test_sparse_modes(mode, before, after, len_q, len_k):
    inputs = [x[:1] for x in bnsd(len_q, len_k)]
    mask = TRIANGLE if mode > 1 else (randn(len_q, len_k) > 1).byte()
    options = {"sparse_mode": mode, "pre_tockens": before, "next_tockens": after}
    with recorded() as calls:
        out = npu_fusion_attention(*inputs, 2, "BNSD", atten_mask=mask, **options)[0]
    assert_close(out, formula(*inputs, hidden_by(mode, before, after, mask, len_q, len_k))[0])
    assert (calls[0].mask is None) == (mode > 1)


def test_without_a_mask_the_mode_has_no_effect():
    inputs = bnsd()
    out = npu_fusion_attention(*inputs, 2, "BNSD", sparse_mode=4, pre_tockens=0, next_tockens=0)[0]
    assert_close(out, formula(*inputs)[0])


@pytest.mark.parametrize("pse_shape", [(2, 2, 5, 7), (2, 2, 1, 7), (1, 2, 5, 7)])
def test_pse_and_sink_forward_and_backward(pse_shape):
    leaves = [x.requires_grad_() for x in (*bnsd(), randn(*pse_shape), randn(2))]
    *inputs, pse, sink = leaves
    hidden, convert = randn(2, 1, 5, 7) > 1, FROM_BNSD["SBH"]
    got = npu_fusion_attention(*map(convert, inputs), 2, "SBH", pse, None, hidden, 0.3, sink=sink)[
        0
    ]
    want = convert(formula(*inputs, hidden, pse, 0.3, sink)[0])
    assert_close(got, want)
    grads = (torch.autograd.grad(out.square().sum(), leaves) for out in (got, want))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def packed_formula(q, k, v, ends_q, ends_k, hidden, sink):
    parts = []
    for (a, b), (c, d) in zip(
        *(itertools.pairwise([0, *e]) for e in (ends_q, ends_k)), strict=True
    ):
        heads_first = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
        parts.append(formula(*heads_first, hidden(b - a, d - c), sink=sink))
    outs, lses = zip(*parts, strict=True)
    return torch.cat(outs, 1).transpose(0, 1), torch.cat(lses, 1)


@pytest.mark.parametrize(("mode", "before", "after"), [BANDS[i] for i in (1, 4, 5, 6, 7, 8)])
def test_tnd_forward_and_backward(mode, before, after):
    leaves = [x.requires_grad_() for x in (randn(10, 2, 16), randn(13, 1, 16), randn(13, 1, 16))]
    ends_q, ends_k, sink = [3, 3, 8], [6, 7, 11], randn(2)
    mask = TRIANGLE if mode > 1 else randn(5, 6) > 1
    with recorded() as calls:
        got = npu_fusion_attention(
            *leaves,
            2,
            "TND",
            atten_mask=mask,
            pre_tockens=before,
            next_tockens=after,
            actual_seq_qlen=[*ends_q, 0],
            actual_seq_kvlen=[*ends_k, 0],
            sparse_mode=mode,
            sink=sink,
        )[0]
    want, _ = packed_formula(
        *leaves, ends_q, ends_k, lambda *size: hidden_by(mode, before, after, mask, *size), sink
    )
    assert_close(got, torch.cat([want, want.new_zeros(2, 2, 16)]))
    assert (len(calls) == 1) == (mode > 1 and after >= 0)
    grads = (torch.autograd.grad(out.square().sum(), leaves) for out in (got, want))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_tnd_statistics(softmax_layout):
    x, ends = randn(7, 2, 16), [3, 7]
    lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    result = npu_fusion_attention(x, x, x, 2, "TND", softmax_layout=softmax_layout, **lengths)
    got = result[1] + result[2].log()
    assert (got.shape, result[6]) == ((7, 2, 8), 2 * (9 + 16))
    got = got.transpose(0, 1) if softmax_layout else got.view(2, 7, 8)
    assert_close(got[..., 3], packed_formula(x, x, x, ends, ends, lambda *_: None, None)[1])


def test_keep_prob_is_the_share_kept():
    q, v = torch.zeros(1, 32, 32, device=DEVICE), torch.eye(32, device=DEVICE)[None]
    weights = npu_fusion_attention(q, q, v, 1, "BSH", keep_prob=0.75)[0]
    assert float((weights > 0).float().mean()) == pytest.approx(0.75, abs=0.05)


TND = {"input_layout": "TND", "actual_seq_kvlen": [2, 5]}


@pytest.mark.parametrize(
    ("name", "value", "others"),
    [
        ("input_layout", "NTD", {}),
        ("head_num", 3, {}),
        ("head_num", 3, TND),
        ("sparse_mode", 5, {}),
        ("pre_tockens", None, {}),
        ("next_tockens", 2.5, {}),
        ("prefix", [1], {}),
        ("padding_mask", TRIANGLE, {}),
        ("dropout_mask", TRIANGLE, {}),
        ("seed", 1, {}),
        ("offset", 1, {}),
        ("keep_prob", 0.0, {}),
        ("inner_precise", 7, {}),
        ("softmax_layout", "TND", {}),
        ("atten_mask", TRIANGLE, {}),
        ("atten_mask", TRIANGLE[:2, :2], {"sparse_mode": 3}),
        ("atten_mask", TRIANGLE[:2, :2].float(), {}),
        ("atten_mask", TRIANGLE[:2, :2], {**TND, "actual_seq_qlen": [2, 5]}),
        ("pre_tockens", -3, {"next_tockens": 2, "sparse_mode": 4, "atten_mask": TRIANGLE}),
        ("pse", TRIANGLE[:3, :2].float(), {}),
        ("pse", TRIANGLE[:2, :2].float(), TND),
        ("actual_seq_qlen", [2], {}),
        ("actual_seq_qlen", None, TND),
        ("actual_seq_qlen", [3, 2], TND),
        ("actual_seq_qlen", [2, 6], TND),
    ],
)
def test_refuses_by_name(name, value, others):
    x = randn(5, 2, 16)
    with pytest.raises((ValueError, TypeError), match=name):
        npu_fusion_attention(
            x, x, x, **{"head_num": 2, "input_layout": "BSH", **others, name: value}
        )
