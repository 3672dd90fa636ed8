"""vllm-ascend's installed source, with CPU tensors and a mock of torch_npu."""

from types import SimpleNamespace

import pytest
import torch

from support.vllm_worker import require, worker

DRAFTS = SimpleNamespace(enable_adaptive_verification=False)


@pytest.fixture(scope="module")
def ascend(tmp_path_factory):
    require("vllm_ascend")
    folder = tmp_path_factory.mktemp("vllm_ascend")
    with worker(
        "support.vllm_npu", folder, VLLM_PLUGINS="ascend,ascend_attn", HOME=str(folder)
    ) as call:
        yield call


def eager(
    q, k, v, per_layer_sliding_window=None, logits_soft_cap=None, alibi_slopes=None, sinks=None
):
    """One request's [S, H, D], with vLLM's names for the options."""
    q, k, v = (x.double().repeat_interleave(4 // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if logits_soft_cap:
        scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
    behind = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    if alibi_slopes:
        scores -= torch.tensor(alibi_slopes)[:, None, None] * behind
    hidden = (behind < 0) | (behind >= (per_layer_sliding_window or q.shape[1]))
    weights = scores.masked_fill(hidden, -torch.inf).exp()
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights / total @ v).transpose(0, 1)


def test_the_platform_chooses_our_backend(ascend):
    assert ascend("start") == "ascend_attn.integrations.vllm.npu"


@pytest.mark.parametrize(
    ("head", "layout", "options"),
    [
        (128, "LBNHC", {}),
        (512, "LBHNC", {"logits_soft_cap": 1.5}),
        (256, "LBNHC", {"per_layer_sliding_window": 9, "sinks": torch.tensor([0.0, 1, 2, 3])}),
        (64, "LBHNC", {"alibi_slopes": [0.5, 0.25, 0.125, 0.0625]}),
    ],
    ids=["plain", "softcap", "window and sinks", "alibi"],
)
def test_steps_equal_eager(ascend, head, layout, options):
    q, k, v = (torch.randn(2, 132, heads, head).half() for heads in (4, 2, 2))
    # A first chunk; a second that crosses a page, beside a new prompt; a mixed batch; decodes.
    steps = [{0: 100}, {0: 30, 1: 5}, {0: 1, 1: 7}, {1: 1, 0: 1}]
    out, graphs = ascend("serve", q, k, v, steps, layout, **options)
    for r, length in enumerate((132, 13)):
        wanted = eager(q[r, :length], k[r, :length], v[r, :length], **options)
        torch.testing.assert_close(out[r, :length].double(), wanted, atol=2e-3, rtol=2e-3)
    assert graphs == "PIECEWISE"


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"use_mla": True}, "MLA not supported"),
        ({"use_sparse": True}, "sparse not supported"),
        ({"use_mm_prefix": True}, "multimodal token full attention not supported"),
        ({"attn_type": "encoder_only"}, "attention type encoder_only not supported"),
        ({"attn_type": "encoder_decoder"}, "attention type encoder_decoder not supported"),
    ],
)
def test_other_kinds_of_attention_are_refused(ascend, layer, reason):
    with pytest.raises(ValueError, match=reason):
        ascend("choose", **layer)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"kv_cache_dtype": "int8"}, "kv_cache_dtype is int8"),
        ({"replaced": {"quant_config": SimpleNamespace(enable_c8_quant=True)}}, "C8 KV cache"),
        ({"replaced": {"speculative_config": DRAFTS}}, "speculative decoding not supported"),
        ({"additional_config": {"xlite_graph_config": {"enabled": True}}}, "xlite_graph_config"),
        ({"layer": {"dual_chunk_attention_config": {}}}, "attention dual_chunk_attention_config"),
    ],
)
def test_other_features_are_refused(ascend, settings, reason):
    with pytest.raises(ValueError, match=reason):
        ascend("start", **settings)


def test_a_310p_is_refused(ascend):
    with pytest.raises(ValueError, match=r"vllm-ascend needs .*AscendAttentionBackend310 here"):
        ascend("start_on_310p")


def test_another_release_is_refused(ascend):
    with pytest.raises(RuntimeError, match=r"vllm-ascend is 0\.30\.0rc2; .* accepts 0\.35\.x"):
        ascend("install_with_release", "0.30.0rc2")
