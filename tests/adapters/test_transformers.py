"""The transformers integration on tiny random models, against the eager implementation."""

import sys
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_attn.tools import reference
from support.attention import DEVICE
from support.calls import recorded

transformers = pytest.importorskip("transformers")

from support.models import assert_close, batch, gradients, pair  # noqa: E402


@torch.no_grad()
def check_forward(ours, eager, inputs, **extra):
    with recorded() as calls:
        got = ours(**inputs, **extra)[0]
    real = inputs["attention_mask"].bool()
    assert got.isfinite().all()
    assert_close(got[real], eager(**inputs, **extra)[0][real])
    return calls


def is_cheap(call):
    return call.mask is None or call.mask.shape[1:3] == (1, 1)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_decoders_match_without_a_dense_mask(kind, padding):
    calls = check_forward(*pair(kind), batch(padding))
    assert calls
    assert all(is_cheap(call) and call.options["causal"] for call in calls)
    assert all((call.mask is None) == (padding == "none") for call in calls)
    assert calls[0].options["window"] == (None if kind == "llama" else (2, None))
    assert ("softcap" in calls[0].options) == (kind == "gemma2")
    assert ("sinks" in calls[0].options) == (kind == "gpt_oss")


@pytest.mark.parametrize("padding", ["none", "right"])
def test_encoder_with_a_two_sided_window(padding):
    calls = check_forward(*pair("modernbert", auto="AutoModel"), batch(padding))
    assert [call.options["window"] for call in calls] == [(2, 2), None]
    assert all(is_cheap(call) for call in calls)


def test_chunks_are_not_taken_for_a_window():
    (call,) = check_forward(*pair("llama4_text"), batch("left"))
    assert not is_cheap(call)


def test_position_bias_and_cross_attention():
    inputs = batch("right")
    decoder = {"decoder_input_ids": inputs["input_ids"].flip(0)}
    assert len(check_forward(*pair("t5", auto="AutoModel"), inputs, **decoder)) == 3


def test_a_model_with_attention_of_its_own_gets_the_eager_mask():
    assert check_forward(*pair("bloom"), batch("left")) == []


@torch.no_grad()
def test_a_mask_that_the_model_edits():
    def see_the_last_key(module, args, kwargs):
        kwargs["attention_mask"][..., -1] = 0

    ours, eager = pair("llama")
    for model in (ours, eager):
        model.model.layers[0].register_forward_pre_hook(see_the_last_key, with_kwargs=True)
    check_forward(ours, eager, batch("left"))


def test_moving_the_mask_keeps_it_cheap():
    def move(module, args, kwargs):
        assert type(kwargs["attention_mask"].to("meta")) is type(kwargs["attention_mask"])
        return args, {**kwargs, "attention_mask": kwargs["attention_mask"].to(DEVICE)}

    ours, eager = pair("llama")
    ours.model.layers[0].register_forward_pre_hook(move, with_kwargs=True)
    assert all(map(is_cheap, check_forward(ours, eager, batch("left"))))


@torch.no_grad()
def test_a_four_axis_mask_replaces_causality():
    ours, eager = pair("llama")
    ids, bias = batch("none")["input_ids"], torch.randn(2, 1, 7, 7, device=DEVICE)
    assert_close(ours(ids, attention_mask=bias).logits, eager(ids, attention_mask=bias).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("kind", "padding"), [("llama", "none"), ("mistral", "left"), ("gpt_oss", "left")]
)
def test_generation(kind, padding, cache):
    ours, eager = pair(kind)
    options = {
        **batch(padding, length=5),
        "max_new_tokens": 3,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with recorded() as calls:
        got = ours.generate(**options)
    assert_close(got.logits, eager.generate(**options).logits)
    assert all(map(is_cheap, calls))
    assert {call.name for call in calls} == {"flash_attention"}
    assert all(call.mask is None or call.mask.dtype == torch.bool for call in calls)
    # Mistral's padding has left the window, and so the dynamic cache.
    assert (calls[-1].mask is None) == (kind != "gpt_oss" and cache == "dynamic")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_model_with_attention_of_its_own_decodes_with_the_eager_mask(cache):
    ours, eager = pair("bloom")
    options = {**batch("left"), "max_new_tokens": 3, "cache_implementation": cache}
    options.update(disable_compile=True, output_logits=True, return_dict_in_generate=True)
    assert_close(ours.generate(**options).logits, eager.generate(**options).logits)


@torch.no_grad()
@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_decoding_step_adds_one_view_per_layer(padding, monkeypatch):
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, q = [], torch.ones(2, 2, 1, 16, device=DEVICE)
    sizes = {"batch_size": 2, "q_length": 1, "kv_length": 7, "q_offset": 6, "device": DEVICE}
    mask = transformers.AttentionMaskInterface()["ascend_attn"](
        **sizes, attention_mask=batch(padding)["attention_mask"].bool(), allow_is_causal_skip=True
    )
    monkeypatch.setattr("ascend_attn.flash_attention", lambda q, *args, **options: q)
    cached = q.expand(2, 2, 7, 16)
    with Operations():
        transformers.AttentionInterface()["ascend_attn"](None, q, cached, cached, mask)
    assert seen == [torch.ops.aten.transpose.int]


@torch.no_grad()
def test_a_decoding_step_keeps_to_the_window_in_a_cache_that_does_not():
    ours, eager = pair("mistral")
    ids, past = batch("none")["input_ids"], transformers.DynamicCache()
    ours(ids[:, :3], None, None, past)
    with recorded() as calls:
        got = ours(ids[:, 3:4], None, None, past).logits
    assert_close(got, eager(ids).logits[:, 3:4])
    assert calls[0].mask.tolist() == [[[[False, True, True, True]]]] * 2


@torch.no_grad()
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_prefill_in_two_chunks(kind, cache):
    ours, eager = pair(kind)
    inputs = batch("left")
    ids, mask = inputs.values()
    size = {"max_cache_len": 12} if cache == "StaticCache" else {}
    past = getattr(transformers, cache)(config=ours.config, **size)
    with recorded() as calls:
        ours(ids[:, :4], mask[:, :4], None, past)
        got = ours(ids[:, 4:], mask, None, past).logits
    assert_close(got, eager(**inputs).logits[:, 4:])
    assert all(is_cheap(call) and call.args[1].shape[1] <= 7 for call in calls)


def test_padded_training_reaches_the_sinks():
    ours, eager = pair("gpt_oss")
    inputs = batch("right")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for model in (ours, eager):
        model.train()(**inputs, labels=labels).loss.backward()
    assert ours.model.layers[0].self_attn.sinks.grad.any()
    assert_close(gradients(ours), gradients(eager))


@pytest.mark.parametrize(
    ("kind", "reentrant", "with_lengths"),
    [("llama", False, False), ("mistral", True, False), ("gemma2", False, True)],
)
def test_packed_training_matches_each_document_alone(kind, reentrant, with_lengths):
    ours, eager = pair(kind)
    documents = [torch.randint(3, 50, (length,)).tolist() for length in (5, 2, 6)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_lengths)
    inputs = collate([{"input_ids": ids} for ids in documents])
    inputs = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items()}
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    with recorded() as calls:
        loss = ours(**inputs).loss
        loss.backward()

    alone = [torch.tensor([ids], device=DEVICE) for ids in documents]
    want = sum(eager(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in alone) / 10
    want.backward()
    assert [call.name for call in calls] == ["flash_attention_varlen"] * 2 * len(ours.model.layers)
    assert_close(loss, want)
    assert_close(gradients(ours), gradients(eager))


@torch.no_grad()
@pytest.mark.parametrize("implementation", ["ascend_attn", "ascend_attn_int8"])
def test_several_packed_rows(implementation):
    ours, eager = pair("llama", implementation)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5, 6]], device=DEVICE)
    inputs = {"input_ids": batch("none")["input_ids"], "position_ids": positions}
    with recorded() as calls:
        got = ours(**inputs, use_cache=False).logits
    is_int8 = implementation.endswith("int8")
    assert [call.name for call in calls] == [f"{'int8' if is_int8 else 'flash'}_attention_varlen"]
    assert calls[0].args[3].tolist() == [0, 3, 7, 14]
    error = reference.relative_error(got, eager(**inputs, use_cache=False).logits.double())
    assert error < (0.03 if is_int8 else 1e-5)


def flattened(*lengths):
    documents = [torch.randint(3, 50, (1, length), device=DEVICE) for length in lengths]
    inputs = transformers.DataCollatorWithFlattening()([{"input_ids": x[0]} for x in documents])
    return documents, {name: inputs[name].to(DEVICE) for name in ("input_ids", "position_ids")}


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *((kind, "plain") for kind in ("llama", "gemma2", "llama4_text", "eurobert")),
        ("llama", "mask_of_ones"),
        ("llama", "compiled"),
        ("llama4_text", "compiled"),
    ],
)
def test_documents_stay_apart_under_the_default_settings(kind, how):
    ours, eager = pair(kind, auto="AutoModel")
    documents, inputs = flattened(4, 1, 5)
    if how == "mask_of_ones":
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if how == "compiled":
        ours = torch.compile(ours, fullgraph=True, backend="eager")
    assert_close(ours(**inputs)[0], torch.cat([eager(ids)[0] for ids in documents], 1))


@torch.no_grad()
def test_a_gap_in_the_positions_starts_no_document():
    ours, eager = pair("llama")
    inputs = flattened(6)[1] | {"position_ids": torch.tensor([[2, 3, 9, 9, 7, 8]], device=DEVICE)}
    assert_close(ours(**inputs).logits, eager(**inputs).logits)


def test_a_static_cache_refuses_documents():
    ours, _ = pair("llama")
    ids, positions = flattened(3, 2)[1].values()
    with pytest.raises(ValueError, match="several documents"):
        # By position: releases name the cache differently, and ignore a keyword that they lack.
        ours(ids, None, positions, transformers.StaticCache(ours.config, 9))


@torch.no_grad()
def test_explicit_lengths_separate_documents_with_a_cache_too():
    ours, eager = pair("llama")
    ids, cu = batch("none")["input_ids"][:1], torch.tensor([0, 3, 7], device=DEVICE)
    got = ours(ids, cu_seq_lens_q=cu, cu_seq_lens_k=cu, use_cache=True).logits
    assert_close(got[:, 3:], eager(ids[:, 3:]).logits)


def test_autocast_trains_and_decodes_with_mixed_dtypes():
    ours, eager = pair("llama")
    ids = batch("none")["input_ids"]
    with torch.autocast(DEVICE.type, torch.float16):  # Rotary leaves q and k in fp32, and v not.
        for model in (ours, eager):
            model(ids, labels=ids).loss.backward()
        got, want = (model.generate(ids, max_new_tokens=2) for model in (ours, eager))
    assert torch.equal(got, want)
    torch.testing.assert_close(gradients(ours), gradients(eager), rtol=0.02, atol=0.01)


def test_dropout_applies_in_training_only():
    ours, eager = pair("llama", attention_dropout=0.5)
    inputs = batch("none")
    check_forward(ours, eager, inputs)
    with recorded() as calls:
        ours.train()(**inputs)
    assert calls[0].options["dropout_p"] == 0.5


@torch.no_grad()
def test_int8_prefills_in_int8_and_decodes_in_float():
    ours, eager = pair("mistral", "ascend_attn_int8")
    inputs = batch("left")
    real = inputs["attention_mask"].bool()
    exact = eager(**inputs).logits[real].double()
    assert 1e-4 < reference.relative_error(ours(**inputs).logits[real], exact) < 0.03
    with recorded() as calls:
        ours.generate(**inputs, max_new_tokens=2, do_sample=False)
    assert [call.name for call in calls] == ["int8_attention", "flash_attention"]


@torch.no_grad()
@pytest.mark.parametrize("whole", [True, False], ids=["model", "layer"])
def test_compiles_to_one_graph_without_a_dense_mask(whole):
    ours, eager = pair("mistral")
    masks = []

    def backend(graph, example):
        for node in graph.graph.nodes:
            if "ascend_attn" in str(node.target):
                masks.append(node.args[3].meta["example_value"].shape)
        return graph

    torch.compiler.reset()
    (ours if whole else ours.model.layers[0]).compile(backend=backend, fullgraph=True)
    inputs = batch("right")
    assert_close(ours(**inputs, use_cache=False).logits[1], eager(**inputs).logits[1])
    assert masks == [(2, 1, 1, 7)]


def test_compiled_decoding_on_a_static_cache(monkeypatch):
    ours, eager = pair("llama")
    options = {**batch("left"), "max_new_tokens": 3, "cache_implementation": "static"}
    graphs = []

    def backend(graph, example):
        def run(*inputs):  # A first launch imports modules, which must not cost a new graph.
            monkeypatch.setitem(sys.modules, "imported_late", types.ModuleType("imported_late"))
            return graph(*inputs)

        graphs.append(graph.code)
        return run

    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True  # generate() would not compile on a CPU.
    torch.compiler.reset()
    got = ours.generate(**options, compile_config=config)
    assert torch.equal(got, eager.generate(**options, disable_compile=True))
    assert ["ascend_attn" in code for code in graphs] == [True]


@pytest.mark.parametrize(
    ("kind", "implementation", "extra", "message"),
    [
        ("gemma2", "ascend_attn_int8", {}, "softcap"),
        ("gpt_oss", "ascend_attn_int8", {}, "sinks"),
        ("llama", "ascend_attn", {"output_attentions": True}, "output_attentions"),
        ("llama", "ascend_attn", {"indices": torch.zeros(1)}, "indices must be integers"),
        ("llama", "ascend_attn", {"block_indices": torch.zeros(1)}, "block_indices.*sdpa"),
        ("llama", "ascend_attn", {"cu_seq_lens_q": torch.tensor([0, 14])}, "cu_seq_lens_k"),
    ],
)
def test_refuses_by_name(kind, implementation, extra, message):
    ours, _ = pair(kind, implementation)
    with pytest.raises(ValueError, match=message):
        ours(**batch("left"), **extra)
