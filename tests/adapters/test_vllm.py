"""vLLM's own engine, on the CPU, against eager attention in transformers."""

import pytest

from support.vllm_worker import require, worker

SHARED = list(range(20, 60))
# The first round needs several chunks, and decodes beside them. The second finds a cached prefix.
ROUNDS = [[list(range(5, 12)), [*SHARED, 7, 8, 9, 10, 11]], [[*SHARED, 3, 4]]]


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    require("vllm")
    with worker(
        "support.vllm_cpu",
        tmp_path_factory.mktemp("vllm"),
        VLLM_PLUGINS="ascend_attn",  # Not vllm-ascend's, which need an NPU.
        VLLM_TARGET_DEVICE="cpu",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_CPU_CI_ENV="1",
    ) as call:
        yield call


@pytest.mark.parametrize(
    ("model", "heads"),
    [
        ("plain", {32}),
        ("window and softcap", {32}),
        ("window and sinks", {32}),
        ("heads of 256 and 512, shared caches", {256, 512}),
        ("local chunks", {32}),
        ("alibi", {32}),
    ],
)
def test_greedy_tokens_equal_eager(vllm, model, heads):
    run = vllm("generate", model, ROUNDS, 3)
    assert run["tokens"] == run["eager"]
    assert run["error"] < 1e-4

    calls = run["calls"]
    assert {call["head"] for call in calls} == heads
    assert not any(call["batch_invariant"] for call in calls)
    assert run["cached"] == [0, 0, 32]
    assert any(call["queries"] == [1, 20] and call["keys"] == [8, 45] for call in calls), (
        "a decode shares a step with the second chunk of a prompt"
    )
    assert all(call["capacity"] <= max(2 * max(call["keys"]), 32) for call in calls)


def test_bfloat16_with_large_pages(vllm):
    run = vllm("generate", "plain", ROUNDS[:1], 1, dtype="bfloat16", block_size=128)
    assert run["error"] < 0.05


def test_batch_invariance_reaches_the_kernel(vllm):
    run = vllm("generate", "plain", ROUNDS[:1], 2, variables={"VLLM_BATCH_INVARIANT": "1"})
    assert run["tokens"] == run["eager"]
    assert {call["batch_invariant"] for call in run["calls"]} == {True}


def test_compiled_and_heads_first(vllm):
    """Dynamo traces the model around attention, whose backend is in the compile cache's key."""
    layout = {"VLLM_KV_CACHE_LAYOUT": "LBHNC"}
    run = vllm("generate", "plain", ROUNDS[:1], 2, variables=layout, enforce_eager=False)
    assert run["tokens"] == run["eager"]
    assert run["error"] < 1e-4
    assert all(call["heads_first"] for call in run["calls"])
    assert run["graphs"] > 0
    assert "VLLM_USE_ASCEND_ATTN" in run["compile_key"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"changes": {"head_dim": 640}}, r"the head size is 640 \(accepted: up to 512\)"),
        ({"block_size": 8}, r"block_size is 8 \(accepted: a multiple of 16\)"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype is fp8"),
        ({"attention_config": {"use_non_causal": True}}, "non-causal attention not supported"),
    ],
    ids=["head size", "block size", "fp8", "non-causal"],
)
def test_refused_at_start_up(vllm, settings, reason):
    with pytest.raises(ValueError, match=f"{reason}.*Unset VLLM_USE_ASCEND_ATTN"):
        vllm("start", **settings)
