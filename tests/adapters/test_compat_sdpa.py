"""The SDPA and SageAttention drop-ins, against PyTorch's own function in float64."""

import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from ascend_attn.compat import override_sdpa, sageattn, scaled_dot_product_attention
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.attention import INT8_TOLERANCE
from support.attention import DEVICE, qkv, randn
from support.calls import recorded

pytestmark = pytest.mark.short

ORIGINAL = F.scaled_dot_product_attention


def pytorch(*tensors, **options):
    wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in tensors]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return ORIGINAL(*wide, **options)


def assert_close(got, want):
    torch.testing.assert_close(got.cpu().double(), want.cpu().double(), rtol=1e-5, atol=1e-5)


LEADING_AXES = [  # query, key, value, mask, enable_gqa
    ((), (), (), (), False),
    ((2,), (2,), (2,), (2,), False),
    ((2, 2), (2, 2), (2, 2), (2, 1), False),
    ((2, 2), (), (2,), (), False),
    ((), (2, 1), (1, 2), (2, 1), False),
    ((1, 1), (2, 2), (2, 2), (2,), False),
    ((2, 2, 1), (1, 2, 1), (2, 1, 1), (2, 1, 1), False),
    ((2, 2, 2), (2, 2, 2), (2, 2, 2), (2, 1), False),
    ((1, 4), (1, 2), (1, 2), (4,), True),
    ((1, 6), (1, 2), (1, 3), (), True),
    ((0, 2), (0, 2), (0, 2), (), False),
]


def broadcast_inputs(axes):
    tails = (5, 16), (7, 16), (7, 32), (5, 7)
    return [randn(*lead, *tail) for lead, tail in zip(axes, tails, strict=False)]


@pytest.mark.parametrize("axes", LEADING_AXES, ids=str)
def test_broadcasts_as_pytorch_does(axes):
    inputs = broadcast_inputs(axes)
    got = scaled_dot_product_attention(*inputs, enable_gqa=axes[4])
    assert_close(got, pytorch(*inputs, enable_gqa=axes[4]))


@pytest.mark.parametrize("axes", [LEADING_AXES[6], LEADING_AXES[9]], ids=str)
def test_gradients_sum_over_broadcast_axes(axes):
    inputs = [x.requires_grad_() for x in broadcast_inputs(axes)]
    got, want = (
        torch.autograd.grad(function(*inputs, enable_gqa=axes[4]).square().sum(), inputs)
        for function in (scaled_dot_product_attention, pytorch)
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("len_q", "len_k"), [(3, 6), (6, 3)])
def test_causal_is_top_left(len_q, len_k):
    inputs, options = qkv(len_q, len_k, 16, dtype=torch.float32), {"is_causal": True, "scale": 0.7}
    assert_close(scaled_dot_product_attention(*inputs, **options), pytorch(*inputs, **options))


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 3)])
def test_causal_bias_objects(bias, diagonal):
    inputs = qkv(3, 6, 16, dtype=torch.float32)
    mask = torch.ones(3, 6, dtype=torch.bool).tril(diagonal)
    assert_close(scaled_dot_product_attention(*inputs, bias(3, 6)), pytorch(*inputs, mask))


def test_a_lower_right_bias_of_other_lengths_is_refused():
    with pytest.raises(ValueError, match="CausalBias of 3 queries and 7 keys"):
        scaled_dot_product_attention(*qkv(5, 9, 16), causal_lower_right(3, 7))


def test_a_tensor_with_no_axes_stands_for_a_number():
    inputs = qkv(3, 6, 16, dtype=torch.float32)
    options = {"scale": torch.tensor(0.25), "dropout_p": torch.tensor(0.0)}
    assert_close(scaled_dot_product_attention(*inputs, **options), pytorch(*inputs, **options))


def test_dropout_drops_and_rescales():
    q, v = torch.zeros(32, 32, device=DEVICE), torch.eye(32, device=DEVICE)
    weights = scaled_dot_product_attention(q, q, v, None, 0.5) * 32
    assert weights.round().unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (((1, 4), (1, 2), (1, 2), (), False), "enable_gqa"),
        (((1, 4), (1, 3), (1, 3), (), True), "enable_gqa"),
        (((2, 1), (3, 1), (3, 1), (), False), "query, key and value"),
        (((2,), (2,), (2,), (1, 2), False), "attn_mask"),
        (((2, 3, 1), (2, 3, 1), (2, 3, 1), (3, 2, 1), False), "attn_mask"),
    ],
)
def test_refuses_what_pytorch_refuses(axes, message):
    inputs = broadcast_inputs(axes)
    with pytest.raises(RuntimeError):
        pytorch(*inputs, enable_gqa=axes[4])
    with pytest.raises(ValueError, match=message):
        scaled_dot_product_attention(*inputs, enable_gqa=axes[4])


def test_override_nests_and_restores_after_an_error(monkeypatch):
    importer = types.ModuleType("importer")
    importer.scaled_dot_product_attention = ORIGINAL
    monkeypatch.setitem(sys.modules, "importer", importer)
    q, k, v = qkv(4, 4)
    with recorded() as calls, override_sdpa():
        importer.scaled_dot_product_attention(query=q, key=k, value=v)
        with pytest.raises(ValueError, match="dropout_p"), override_sdpa(int8=True):
            F.scaled_dot_product_attention(q, k, v)
            F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)
        F.scaled_dot_product_attention(q, k, v)
    assert [call.name for call in calls] == ["flash_attention", "int8_attention", "flash_attention"]
    assert F.scaled_dot_product_attention is importer.scaled_dot_product_attention is ORIGINAL
    assert torch.backends.mha.get_fastpath_enabled()


def test_overrides_that_end_out_of_order_as_in_two_threads():
    first, second = override_sdpa(), override_sdpa(int8=True)
    first.__enter__()
    with recorded() as calls, second:
        first.__exit__(None, None, None)
        F.scaled_dot_product_attention(*qkv(4, 4))
    assert [call.name for call in calls] == ["int8_attention"]
    assert F.scaled_dot_product_attention is ORIGINAL
    assert torch.backends.mha.get_fastpath_enabled()


@torch.no_grad()
def test_override_reaches_a_transformer_layer_in_inference():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).to(DEVICE).eval()
    x, padding = randn(2, 5, 32), torch.arange(10, device=DEVICE).view(2, 5) > 7
    with recorded() as calls, override_sdpa():
        got = layer(x, src_key_padding_mask=padding)
    assert len(calls) == 1
    assert_close(got, layer(x, src_key_padding_mask=padding))


def test_a_compiled_function_follows_the_override():
    ours = []

    def backend(graph, example):
        ours.append("ascend_attn" in graph.code)
        return graph

    @torch.compile(backend=backend, fullgraph=True)
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = [randn(2, 5, 16) for _ in range(3)]
    with override_sdpa():
        got = attend(*inputs)
    assert_close(got, attend(*inputs))
    assert ours == [True, False]


@torch.no_grad()
def test_a_diffusers_transformer_runs_on_int8():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(16, 24, 24),
    ).to(DEVICE)
    inputs = {
        "hidden_states": randn(1, 36, 4),
        "encoder_hidden_states": randn(1, 5, 16),
        "pooled_projections": randn(1, 16),
        "timestep": randn(1).sigmoid(),
        "img_ids": randn(36, 3),
        "txt_ids": randn(5, 3),
    }
    with recorded() as calls, override_sdpa(int8=True):
        got = model(**inputs).sample
    assert [call.name for call in calls] == ["int8_attention"] * 2
    assert 0 < reference.relative_error(got, model(**inputs).sample.double()) < 1e-3


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_sageattn(layout):
    inputs = qkv(20, 20, heads=2, kv_heads=1)
    exact, exact_lse = reference.attention(*inputs, causal=True, scale=0.2)
    swap = (lambda x: x) if layout == "HND" else (lambda x: x.transpose(1, 2))
    out, lse = sageattn(*map(swap, inputs), layout, True, 0.2, True)
    assert reference.relative_error(swap(out), exact) < INT8_TOLERANCE
    assert reference.relative_error(lse, exact_lse) < INT8_TOLERANCE


def test_sageattn_applies_or_refuses_the_keywords_that_the_original_drops():
    inputs, mask = qkv(9, 20), randn(9, 20) > 0
    out = sageattn(*inputs, attn_mask=mask, dropout_p=0.0, scale=0.2)
    assert reference.relative_error(out, pytorch(*inputs, mask, scale=0.2)) < INT8_TOLERANCE
    for name, value in [("dropout_p", 0.1), ("scale", 1), ("tensor_layout", "x"), ("smooth_k", 0)]:
        with pytest.raises((ValueError, TypeError), match=name):
            sageattn(*inputs, sm_scale=0.2, **{name: value})
