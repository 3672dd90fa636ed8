"""Attention over the top-k keys that a model's indexer picks."""

import pytest
import torch

from support.attention import DEVICE
from support.calls import recorded

transformers = pytest.importorskip("transformers")

from support.models import assert_close, batch, gradients, pair  # noqa: E402


def test_deepseek_trains_and_generates():
    ours, eager = pair("deepseek_v32")
    inputs = batch("right")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    with recorded() as calls:
        for model in (ours, eager):
            model(**inputs, labels=labels).loss.backward()
    assert calls[0].mask.isfinite().sum(-1).max() == 3
    assert_close(gradients(ours), gradients(eager))

    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options.update(batch("left"))
    assert_close(ours.generate(**options).logits, eager.generate(**options).logits)


@torch.no_grad()
def test_deepseek_with_packed_documents():
    ours, eager = pair("deepseek_v32")
    documents = [torch.randint(3, 50, (length,)).tolist() for length in (6, 5)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": ids} for ids in documents])
    inputs = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items()}
    want = [eager(torch.tensor([ids], device=DEVICE)).logits for ids in documents]
    assert_close(ours(**inputs, use_cache=False).logits, torch.cat(want, 1))


@torch.no_grad()
@pytest.mark.parametrize("form", ["padding", "position_ids", "cu_seq_lens", "per head"])
def test_indices_narrow_a_mask_that_does_not_hold_them(form):
    ours, eager = pair("llama")
    inputs = batch("right" if form == "padding" else "none")
    keys = torch.arange(7, device=DEVICE)
    visible = (keys <= keys[:, None]) & inputs["attention_mask"].bool()[:, None, None]
    shape = (2, 2, 7, 3) if form == "per head" else (2, 1, 7, 3)
    indices = torch.randint(-1, 9, shape, device=DEVICE)  # Some are out of range, at both ends.
    indices[..., 0] = keys.clamp(max=4)  # So that every query sees a key.
    if form in ("position_ids", "cu_seq_lens"):
        visible = visible & ((keys < 3) == (keys[:, None] < 3))
        del inputs["attention_mask"]
        cu = torch.tensor([0, 3, 7, 10, 14], device=DEVICE)
        positions = {"position_ids": torch.where(keys < 3, keys, keys - 3)[None]}
        inputs |= (
            positions if form == "position_ids" else {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu}
        )
    visible = visible & (indices[..., None] == keys).any(-2)
    bias = torch.where(visible, 0.0, -torch.inf)
    got = ours(**inputs, indices=indices.squeeze(1).int(), use_cache=False).logits
    assert_close(got, eager(inputs["input_ids"], attention_mask=bias).logits)
