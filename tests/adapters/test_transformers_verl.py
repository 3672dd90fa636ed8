"""verl's own Ulysses patch and collectives on two gloo processes, against eager on one.

Install it with `pip install --no-deps --target FOLDER verl`, and put FOLDER on PYTHONPATH.
"""

import contextlib
import copy
import functools
import importlib.util
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support.calls import recorded
from support.ranks import Ranks

transformers = pytest.importorskip("transformers")
if importlib.util.find_spec("verl") is None:
    pytest.skip("needs verl", allow_module_level=True)
pytestmark = pytest.mark.cpu  # gloo takes CPU tensors.

from support.models import SMALL, assert_close, gradients, pair  # noqa: E402


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    started = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield started
    started.stop()


def on_each(ranks, function, *args):
    for result in ranks.run(function, *args):
        if isinstance(result, Exception):
            raise result


@functools.cache
def verl():
    """Its real modules, without the two `__init__` files that import Ray and the trainer."""
    for name in ("verl", "verl.utils"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    from verl.models.transformers import apply_monkey_patch
    from verl.utils import ulysses

    return apply_monkey_patch, ulysses


@contextlib.contextmanager
def sequence_parallel(model):
    """What verl's FSDP engine does around a forward and backward pass."""
    patch, ulysses = verl()
    patch(model, ulysses_sp_size=2)
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    try:
        yield ulysses
    finally:
        ulysses.set_ulysses_sequence_parallel_group(None)


def train(kind, lengths, changes):
    torch.manual_seed(0)
    ours, eager = pair(kind, **changes)
    ids = torch.randint(3, 50, (1, sum(lengths)))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    weights = torch.randn(sum(lengths), 50) / 10
    want = torch.cat([eager(document).logits[0] for document in ids.split(lengths, 1)])
    (want * weights).sum().backward()

    ours.train().gradient_checkpointing_enable()
    with sequence_parallel(ours) as ulysses:
        ids, positions, padding = ulysses.ulysses_pad_and_slice_inputs(ids, positions, 2)
        logits = ours(input_ids=ids, position_ids=positions, use_cache=False).logits[0]
        got = ulysses.gather_outputs_and_unpad(logits, 0, 0, padding, grad_scaler=False)
        (got * weights).sum().backward()
    for gradient in gradients(ours).values():
        dist.all_reduce(gradient)
    assert_close(got, want)
    assert_close(gradients(ours), gradients(eager))


@pytest.mark.parametrize(
    ("kind", "lengths", "changes"),
    [
        ("llama", [8], {}),
        ("llama", [1, 1], {}),
        ("mistral", [2, 7], {"num_attention_heads": 4, "num_key_value_heads": 2}),
        ("gpt_oss", [7, 3], {}),
    ],
    ids=["one document", "one token per rank", "window and padding", "sinks"],
)
def test_logits_and_gradients(ranks, kind, lengths, changes):
    on_each(ranks, train, kind, lengths, changes)


def refused(kind, extra):
    ours, _ = pair(kind)
    with sequence_parallel(ours):
        ours(torch.tensor([[3, 4, 5, 6]]), use_cache=False, **extra)


@pytest.mark.parametrize(
    ("kind", "extra", "cause"),
    [
        ("llama", {"attention_mask": torch.ones(1, 4)}, "attention_mask"),
        ("llama", {"cu_seq_lens_q": torch.tensor([0, 8])}, "cu_seq_lens_q"),
        ("llama", {"indices": torch.zeros(1, 4, 1).int()}, "indices"),
        ("llama4_text", {}, "pattern"),
    ],
)
def test_every_rank_refuses_by_name(ranks, kind, extra, cause):
    for error in ranks.run(refused, kind, extra):
        assert isinstance(error, ValueError)
        assert "verl's Ulysses" in str(error)
        assert cause in str(error)


@torch.no_grad()
def whole_images():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(**sizes, num_hidden_layers=1, image_size=32)
    eager = transformers.AutoModel.from_config(config, attn_implementation="eager")
    ours, pixels = copy.deepcopy(eager), torch.randn(1, 3, 32, 32)
    ours.set_attn_implementation("ascend_attn")
    with sequence_parallel(pair("llama")[0]), recorded() as calls:
        assert_close(ours(pixels)[0], eager(pixels)[0])
    assert [call.name for call in calls] == ["flash_attention"]


def test_a_vision_tower_is_not_exchanged(ranks):
    on_each(ranks, whole_images)


def masks_for_replaced_layers():
    from transformers.models.qwen2_vl import modeling_qwen2_vl as source

    verl()
    with (
        mock.patch.dict(sys.modules, {"verl.utils.device": mock.Mock(is_npu_available=False)}),
        # verl imports this class for a model's output, and transformers 5.27 no longer has it.
        mock.patch.object(source, "Qwen2VLCausalLMOutputWithPast", object, create=True),
    ):
        from verl.models.transformers.qwen2_vl import qwen2_vl_attn_forward

    config = transformers.Qwen2VLTextConfig(**SMALL, attn_implementation="ascend_attn")
    ask = functools.partial(
        transformers.masking_utils.create_causal_mask, config, torch.ones(1, 3, 8)
    )
    assert ask(None, None).dim() == 4
    with mock.patch.object(source.Qwen2VLAttention, "forward", qwen2_vl_attn_forward):
        assert ask(None, None) is None
        assert ask(torch.tensor([[0, 1, 1]]), None).tolist() == [[False, True, True]]


def test_layers_that_verl_replaces_get_flash_attentions_mask(ranks):
    on_each(ranks, masks_for_replaced_layers)
