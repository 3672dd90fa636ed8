"""A vision tower's windows and images take one packed call per layer."""

import copy
import inspect

import pytest
import torch

from support.attention import DEVICE
from support.calls import recorded

transformers = pytest.importorskip("transformers")

from support.models import SMALL, assert_close, gradients  # noqa: E402

TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "out_hidden_size": 32,
    "num_heads": 2,
    "patch_size": 2,
    "temporal_patch_size": 1,
    "initializer_range": 0.3,
}
TOWERS = {
    "qwen2_5_vl": {"window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_vl": {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}
IMAGE = 49


def models(kind):
    """Ours starts as eager, to be switched later."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config={**SMALL, "rope_parameters": rope},
        vision_config={**TOWER, **TOWERS[kind]},
        image_token_id=IMAGE,
    )
    eager = transformers.AutoModel.from_config(config, attn_implementation="eager").to(DEVICE)
    return copy.deepcopy(eager), eager


def two_images():
    ids = torch.tensor([[5, *[IMAGE] * 6, 6, IMAGE, 7]], device=DEVICE)
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE).int(),
        "pixel_values": torch.randn(28, 12, device=DEVICE),
        "image_grid_thw": torch.tensor([[1, 4, 6], [1, 2, 2]], device=DEVICE),
    }


@pytest.mark.parametrize(
    ("kind", "first"), [("qwen2_5_vl", [0, 16, 24, 28]), ("qwen3_vl", [0, 24, 28])]
)
def test_one_call_per_layer_forward_and_backward(kind, first, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # For the patch embedding.
    ours, eager = models(kind)
    ours.set_attn_implementation("ascend_attn")
    inputs, weights = two_images(), torch.randn(10, 32, device=DEVICE) / 10
    with recorded() as calls:
        got, want = (model(**inputs).last_hidden_state for model in (ours, eager))
    assert [call.name for call in calls] == ["flash_attention_varlen"] * 2 + ["flash_attention"]
    assert [call.args[3].tolist() for call in calls[:2]] == [first, [0, 24, 28]]
    assert_close(got, want)
    for out in (got, want):
        (out * weights).sum().backward()
    assert_close(gradients(ours), gradients(eager))


def test_the_text_model_is_not_taken_for_flash_attention():
    ours, _ = models("qwen2_5_vl")
    ours.set_attn_implementation("ascend_attn")
    is_flash = inspect.getmodule(ours).is_flash_attention_requested
    assert is_flash(ours.config.vision_config)
    assert not is_flash(ours.config.text_config)


@torch.no_grad()
def test_the_tower_alone_in_int8():
    ours, _ = models("qwen2_5_vl")
    ours.set_attn_implementation({"vision_config": "ascend_attn_int8"})
    with recorded() as calls:
        ours(**two_images())
    assert [call.name for call in calls] == ["int8_attention_varlen"] * 2


@torch.no_grad()
def test_pixtral_builds_no_dense_mask():
    pytest.importorskip("transformers", minversion="5.27")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
    config = transformers.PixtralVisionConfig(**TOWER, **sizes)
    ours, eager = (
        transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=name)
        for name in ("ascend_attn", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    inputs = torch.randn(2, 3, 8, 8, device=DEVICE), torch.tensor([[4, 8], [6, 2]])
    with recorded() as calls:
        got, want = (model.to(DEVICE)(*inputs).last_hidden_state for model in (ours, eager))
    assert [call.args[3].tolist() for call in calls] == [[0, 8, 11]]
    assert_close(got, want)
