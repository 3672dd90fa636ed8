"""Real diffusers models with random weights, against the same models on PyTorch's SDPA.

The ranks are gloo processes, so those tests always run on the CPU.
"""

import contextlib
import functools
import re
import socket
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from ascend_attn.compat import override_sdpa
from ascend_attn.compat.sdpa import sparsity
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.attention import INT8_TOLERANCE
from support.attention import DEVICE
from support.calls import recorded
from support.process import ROOT, python
from support.ranks import Ranks

diffusers = pytest.importorskip("diffusers")


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=8,
        freq_dim=8,
        ffn_dim=8,
        num_layers=1,
    )
    return model, {
        "hidden_states": torch.randn(1, 4, 2, 2, 6),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(1, 3, 8),
    }


def qwen_image():
    """Its prompts are padded, and each rank gets another shard of the mask."""
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=4,
        out_channels=1,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=1,
        joint_attention_dim=8,
        axes_dims_rope=(8, 4, 4),
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 4),
        "timestep": torch.rand(2),
        "encoder_hidden_states": torch.randn(2, 6, 8),
        "encoder_hidden_states_mask": torch.arange(6) < torch.tensor([[5], [2]]),
        "img_shapes": [(1, 2, 2)] * 2,
    }


@torch.no_grad()
def test_a_whole_pipeline_can_be_wrapped():
    """Wan's VAE has one head, of 384 channels in the released models."""
    vae = diffusers.AutoencoderKLWan(
        base_dim=8,
        decoder_base_dim=264,
        z_dim=4,
        dim_mult=[1],
        num_res_blocks=0,
        temperal_downsample=[],
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(None, None, vae, scheduler, wan()[0]).to(DEVICE)
    pipe.set_progress_bar_config(disable=True)
    options = {"height": 16, "width": 32, "num_frames": 1, "num_inference_steps": 1}
    options.update(prompt_embeds=torch.randn(1, 3, 8, device=DEVICE), guidance_scale=1.0)

    def generate():
        return pipe(**options, generator=torch.Generator().manual_seed(0), output_type="pt").frames

    with pytest.raises(ValueError, match="256"), override_sdpa(int8=True):
        generate()
    with recorded() as calls, override_sdpa(int8=True, fallback=True):
        got = generate()
    assert [call.name for call in calls] == ["int8_attention"] * 2 + ["flash_attention"]
    assert 0 < reference.relative_error(got, generate().double()) < 1e-2


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    started = {}

    def run(size, function, *args):
        if size not in started:
            started[size] = Ranks(size, tmp_path_factory.mktemp("ranks"))
        for result in started[size].run(function, *args):
            if isinstance(result, Exception):
                raise result

    yield run
    for group in started.values():
        group.stop()


@functools.cache
def mesh(ring, ulysses):
    return init_device_mesh("cpu", (ring, ulysses), mesh_dim_names=("ring", "ulysses"))


def parallel(ring, ulysses=1, **options):
    from ascend_attn.integrations.diffusers import register

    register()
    return diffusers.ContextParallelConfig(ring, ulysses, mesh=mesh(ring, ulysses), **options)


def model_on_ranks(make, ring, ulysses, kernels):
    torch.manual_seed(0)
    model, inputs = make()
    with torch.no_grad():
        want = model(**inputs, return_dict=False)
        # diffusers divides the rank by the number of accelerators.
        with mock.patch("torch.accelerator.device_count", return_value=1):
            model.enable_parallelism(config=parallel(ring, ulysses))
        with recorded() as calls, override_sdpa():
            got = model(**inputs, return_dict=False)
    assert len(calls) == kernels
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "ring", "ulysses", "kernels"),
    [
        (wan, 2, 1, 3),
        (wan, 1, 2, 2),
        (qwen_image, 2, 1, 1),
    ],
    ids=["ring", "ulysses", "masked"],
)
def test_a_model_on_two_ranks(ranks, make, ring, ulysses, kernels):
    ranks(2, model_on_ranks, make, ring, ulysses, kernels)


def sparsified_on_ranks():
    from ascend_attn.integrations.diffusers import sparsify

    torch.manual_seed(0)
    model, inputs = wan()
    inputs["hidden_states"] = torch.randn(1, 4, 2, 16, 16)
    with torch.no_grad(), sparsify(model, 0.5, dense_steps=0, block_size=(64, 64)):
        want = model(**inputs, return_dict=False)
        with mock.patch("torch.accelerator.device_count", return_value=1):
            model.enable_parallelism(config=parallel(1, 2))
        with recorded() as calls:
            torch.testing.assert_close(model(**inputs, return_dict=False), want)
        assert not calls[0].options["block_mask"].keep.all()
        model._parallel_config.context_parallel_config.ring_degree = 2
        with pytest.raises(ValueError, match="ring"):
            model(**inputs)


def test_sparsify_under_ulysses(ranks):
    ranks(2, sparsified_on_ranks)


def prompt_on_ranks():
    """Each rank has 256 tokens of text and then 2,048 of the image, as in Flux."""
    attend, _ = attention(1, 2)
    spy = mock.patch.object(sparsity, "attend_sparsely", side_effect=lambda _, q, *x, **y: q)
    with override_sdpa(sparse=0.1), spy as sparse:
        attend(*torch.randn(3, 1, 2304, 2, 16))
    kept = sparse.call_args.kwargs["always"][0, 0, 10].nonzero()[:, 0].tolist()
    assert kept == [0, 1, 2, 3, 18, 19, 32, 33, 34, 35]


def test_the_override_keeps_each_ranks_shard_of_the_prompt(ranks):
    ranks(2, prompt_on_ranks)


def attention(ring, ulysses=1, **options):
    """diffusers' attention function on this rank, and a function that takes this rank's tokens."""
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    rank, size = torch.distributed.get_rank(), ring * ulysses
    config = diffusers.ParallelConfig(context_parallel_config=parallel(ring, ulysses, **options))
    config.setup(rank, size, torch.device("cpu"), mesh=mesh(ring, ulysses))
    torch.manual_seed(0)
    attend = functools.partial(dispatch_attention_fn, parallel_config=config)
    return attend, lambda x: x.chunk(size, 1)[rank]


def gradients_on_ranks(ring, ulysses, mask_form, dtype):
    attend, own = attention(ring, ulysses)
    *whole, d_out = (x.requires_grad_() for x in torch.randn(4, 2, 12, 2, 16))
    # One sequence has no key on the first rank, and the other none on the last.
    keep = torch.stack([torch.arange(12) > 6, torch.arange(12) < 5])
    mask = {None: None, "own": own(keep), "whole": keep.log()[:, None, None]}[mask_form]
    seen = keep[:, None, None] if mask_form else None
    want, _ = reference.attention(*whole, seen, scale=0.3, layout="BSHD")
    wanted = [want, want, *torch.autograd.grad(want, whole, d_out.double())]

    shards = [own(x).detach().contiguous().requires_grad_() for x in whole]
    is_mixed = dtype != torch.float32
    with torch.autocast("cpu", dtype) if is_mixed else contextlib.nullcontext():
        out = attend(*shards, mask, scale=0.3)
        with torch.no_grad():
            inferred = attend(*shards, mask, scale=0.3)
    assert out.dtype == inferred.dtype == dtype
    results = [inferred, out, *torch.autograd.grad(out, shards, own(d_out).to(dtype))]
    for got, exact in zip(results, map(own, wanted), strict=True):
        error = reference.relative_error(got.detach(), exact.detach().double())
        assert error < (2e-3 if is_mixed else 1e-5), error


@pytest.mark.parametrize(
    ("ring", "ulysses", "mask_form", "dtype"),
    [
        (2, 1, None, torch.float32),
        (2, 1, None, torch.float16),
        (2, 1, "own", torch.float32),
        (2, 1, "whole", torch.float32),
        # Two ranks cannot tell one direction round the ring from the other.
        pytest.param(4, 1, None, torch.float32, marks=pytest.mark.slow),
        pytest.param(2, 2, None, torch.float32, marks=pytest.mark.slow),
        pytest.param(2, 2, "own", torch.float32, marks=pytest.mark.slow),
    ],
)
def test_results_and_gradients(ranks, ring, ulysses, mask_form, dtype):
    ranks(ring * ulysses, gradients_on_ranks, ring, ulysses, mask_form, dtype)


def uneven_on_ranks():
    attend, own = attention(2, ring_anything=True)
    whole = torch.randn(3, 1, 7, 2, 16)
    want, _ = reference.attention(*whole, layout="BSHD")
    assert reference.relative_error(attend(*map(own, whole)), own(want)) < 1e-5
    with pytest.raises(NotImplementedError, match="Backward"):
        attend(*map(own, whole.requires_grad_())).sum().backward()


def test_ranks_may_hold_different_lengths(ranks):
    ranks(2, uneven_on_ranks)


def int8_on_ranks():
    attend, own = attention(2)
    whole = torch.randn(3, 1, 16, 1, 32)
    q, k, v = map(own, whole)
    with recorded() as calls:
        with override_sdpa(int8=True, fallback=True):
            out = attend(q, k, v)
            attend(q.requires_grad_(), k, v)
        with pytest.raises(NotImplementedError, match="no backward"), override_sdpa(int8=True):
            attend(q, k, v).sum().backward()
    assert [call.name for call in calls[:3]] == ["int8_attention"] * 2 + ["flash_attention"]
    want, _ = reference.attention(*whole, layout="BSHD")
    assert reference.relative_error(out, own(want)) < INT8_TOLERANCE


def test_the_ring_follows_override_sdpa(ranks):
    ranks(2, int8_on_ranks)


def refusals_on_ranks():
    x, keep = torch.zeros(1, 4, 1, 16), torch.ones(1, 1, 4, 4, dtype=torch.bool)
    for name, config, options in [
        ("dropout_p", {}, {"dropout_p": 0.1}),
        ("Causal", {}, {"is_causal": True, "attn_mask": keep[:, :, :1]}),
        ("return_lse", {}, {"attention_kwargs": {"return_lse": True}}),
        ("attn_mask", {}, {"attn_mask": keep}),
        ("attn_mask", {}, {"attn_mask": keep[:, :, :1, :3]}),
        ("attn_mask", {"ring_anything": True}, {"attn_mask": keep[:, :, :1]}),
    ]:
        with pytest.raises(ValueError, match=name):
            attention(2, **config)[0](x, x, x, **options)
    with pytest.raises(ValueError, match="sparse"), override_sdpa(sparse=0.5):
        attention(2)[0](x, x, x)


def test_the_ring_refuses_by_name(ranks):
    ranks(2, refusals_on_ranks)


@pytest.mark.slow
@pytest.mark.cpu  # The example would need a device for each rank.
def test_the_manuals_example_runs_under_torchrun(tmp_path):
    page = (ROOT / "docs/diffusion.md").read_text("utf-8")
    example = re.search(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
    script = tmp_path / "example.py"
    script.write_text(f"import torch\ntorch.accelerator.device_count = lambda: 1\n{example}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    command = "-m", "torch.distributed.run", "--nproc-per-node=2", *where, script
    python(*command, GLOO_SOCKET_IFNAME="lo")
