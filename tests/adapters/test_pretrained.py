"""The transformers integration on real weights, against the eager implementation."""

import pytest
import torch

from ascend_attn.tools import reference
from support.attention import DEVICE
from support.calls import recorded

transformers = pytest.importorskip("transformers")

from ascend_attn.integrations.transformers import register  # noqa: E402

pytestmark = pytest.mark.models
register()

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["The capital of France is", "One, two,"]
GREEDY = {
    "max_new_tokens": 3,
    "do_sample": False,
    "disable_compile": True,
    "output_logits": True,
    "return_dict_in_generate": True,
}


def load(auto, name):
    options = {"attn_implementation": "ascend_attn", "dtype": torch.float32}
    return getattr(transformers, auto).from_pretrained(name, **options).to(DEVICE)


def tokens(name, side, texts=PROMPTS):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    return inputs, inputs["attention_mask"].bool()


@torch.no_grad()
def ours_and_eager(model, run):
    with recorded() as calls:
        got = run()
    assert calls
    assert all(call.mask is None or call.mask.shape[1:3] == (1, 1) for call in calls)
    model.set_attn_implementation("eager")
    with recorded() as calls:
        want = run()
    assert not calls
    return got, want


def assert_same_logits(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("auto", "name", "side"),
    [
        ("AutoModelForCausalLM", GPT2, "right"),
        slow("AutoModelForCausalLM", GPT2, "left"),
        slow("AutoModelForCausalLM", SMOLLM2, "right"),
        slow("AutoModelForCausalLM", SMOLLM2, "left"),
        slow("AutoModelForMaskedLM", "google-bert/bert-base-uncased", "right"),
        slow("AutoModelForMaskedLM", "google-bert/bert-base-uncased", "left"),
    ],
)
def test_padded_logits(auto, name, side):
    model, (inputs, real) = load(auto, name), tokens(name, side)
    assert not real.all()
    assert_same_logits(*ours_and_eager(model, lambda: model(**inputs).logits[real]))


@pytest.mark.parametrize(
    ("name", "cache"),
    [slow(name, cache) for name in (GPT2, SMOLLM2) for cache in ("dynamic", "static")],
)
def test_left_padded_generation(name, cache):
    model, (inputs, _) = load("AutoModelForCausalLM", name), tokens(name, "left")
    got, want = ours_and_eager(
        model, lambda: model.generate(**inputs, cache_implementation=cache, **GREEDY)
    )
    assert torch.equal(got.sequences, want.sequences)
    assert_same_logits(got.logits, want.logits)


@pytest.mark.slow
def test_int8_keeps_the_predictions():
    model, (inputs, _) = load("AutoModelForCausalLM", SMOLLM2), tokens(SMOLLM2, "left", PROMPTS[:1])
    model.set_attn_implementation("ascend_attn_int8")
    got, want = ours_and_eager(model, lambda: model(**inputs).logits[0].log_softmax(-1))
    assert torch.equal(got.argmax(-1), want.argmax(-1))
    assert 0 < reference.relative_error(got, want.double()) < 0.02


@pytest.mark.slow
def test_vit():
    model = load("AutoModelForImageClassification", "google/vit-base-patch16-224")
    image = torch.rand(1, 3, 224, 224).to(DEVICE)
    assert_same_logits(*ours_and_eager(model, lambda: model(image).logits))


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_whisper(cache):
    model = load("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny")
    time = torch.arange(16000) / 16000
    chirp = (2000 * time * time).sin().numpy()
    extract = transformers.WhisperFeatureExtractor()
    features = extract(chirp, sampling_rate=16000, return_tensors="pt").input_features.to(DEVICE)
    options = {"language": "en", "cache_implementation": cache, **GREEDY}
    got, want = ours_and_eager(model, lambda: model.generate(features, **options))
    assert torch.equal(got["sequences"], want["sequences"])
    assert_same_logits(got["logits"], want["logits"])
