"""Checks of a differentiable call against the float64 reference, dense or packed."""

import functools
import itertools
import math

import torch

import ascend_attn
from ascend_attn.api.flash import draw_seed
from ascend_attn.tools import reference
from support.attention import DEVICE, assert_as_good_as_plain, randn

_LEARNED = ("attn_mask", "sinks")


def offsets(lengths, start=0):
    ends = itertools.accumulate(lengths, initial=start)
    return torch.tensor(list(ends), dtype=torch.int32, device=DEVICE)


def packed_qkv(tokens_q, tokens_k, dim=64, *, heads=2, kv_heads=1, dim_v=None, dtype=torch.float16):
    shapes = (tokens_q, heads, dim), (tokens_k, kv_heads, dim), (tokens_k, kv_heads, dim_v or dim)
    return [randn(*shape, dtype=dtype) for shape in shapes]


def results(function, tensors, options, d_out, d_lse, dtype=None):
    """The output and every gradient, by name. With `dtype`, the inputs are converted first."""
    named = dict(zip("qkv", tensors, strict=True))
    named |= {name: x for name in _LEARNED if (x := options.get(name)) is not None}
    where = torch.device("cpu") if dtype == torch.float64 and DEVICE.type == "npu" else DEVICE
    leaves = {
        name: x.detach().to(where).to(dtype or x.dtype).requires_grad_()
        for name, x in named.items()
        if name != "attn_mask" or x.requires_grad
    }
    out, lse = function(**options | leaves)
    outputs, grads = [out], [d_out.to(out)]
    if d_lse is not None:
        outputs, grads = [out, lse], [*grads, d_lse.to(lse)]
    found = torch.autograd.grad(outputs, list(leaves.values()), grads)
    return {"out": out.detach()} | dict(zip(leaves, found, strict=True))


def _check(ours, plain, tensors, options, d_out, d_lse):
    state = torch.get_device_module(DEVICE) if DEVICE.type != "cpu" else torch
    before, extra = state.get_rng_state(), {}
    if options.get("dropout_p"):
        extra["seed"] = draw_seed(DEVICE)
        state.set_rng_state(before)
    got = results(functools.partial(ours, return_lse=True), tensors, options, d_out, d_lse)
    plain = functools.partial(plain, **extra)
    exact = results(plain, tensors, options, d_out, d_lse, torch.float64)
    rounded = results(functools.partial(plain, dtype=d_out.dtype), tensors, options, d_out, d_lse)
    failures = []
    for name in exact:
        try:
            assert_as_good_as_plain(got[name], rounded[name], exact[name])
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    assert not failures, "; ".join(failures)
    return got


def check_gradients(q, k, v, attn_mask=None, *, through_lse=False, **options):
    d_out = randn(*q.shape[:3], v.shape[3], dtype=q.dtype)
    rows = d_out.transpose(1, 2) if options.get("layout") == "BSHD" else d_out
    d_lse = randn(*rows.shape[:3]) if through_lse else None
    options["attn_mask"] = attn_mask
    return _check(
        ascend_attn.flash_attention, reference.attention, (q, k, v), options, d_out, d_lse
    )


def check_packed(q, k, v, cu_q, cu_k, *, through_lse=False, **options):
    d_out = randn(*q.shape[:2], v.shape[2], dtype=q.dtype)
    d_lse = randn(q.shape[1], q.shape[0]) if through_lse else None
    options |= {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
    ours = ascend_attn.flash_attention_varlen
    return _check(ours, reference.packed_attention, (q, k, v), options, d_out, d_lse)


def poison_unused(x, cu, used=None):
    """Put NaN in every token that belongs to no sequence."""
    unused = torch.ones(len(x), dtype=torch.bool)
    for tokens in reference.token_ranges(cu, used):
        unused[tokens] = False
    x[unused.to(x.device)] = math.nan
    return unused.to(x.device)
