"""Inputs, and checks of an op's result against the float64 reference."""

import math

import torch

import ascend_attn
from ascend_attn import devices
from ascend_attn.config import lookup
from ascend_attn.config.store import Entry
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.attention import INT8_TOLERANCE

DEVICE = devices.best()
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LOWEST = torch.finfo(torch.float32).min


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).to(DEVICE)


def qkv(len_q, len_k, dim=64, *, batch=1, heads=1, kv_heads=None, dim_v=None, dtype=torch.float16):
    """Gaussian inputs. NaN follows the last row of each head, so a read past it shows."""

    def operand(heads, length, dim):
        whole = randn(batch, heads, length + 1, dim, dtype=dtype)
        whole[:, :, -1] = math.nan
        return whole[:, :, :-1]

    kv_heads = kv_heads or heads
    return (
        operand(heads, len_q, dim),
        operand(kv_heads, len_k, dim),
        operand(kv_heads, len_k, dim_v or dim),
    )


def with_config(op, config, fallback=False):
    """A context in which `op` takes `config` on any device."""
    own = [Entry(family, {"op": (op,)}, config) for family in ("ascend", "cuda")]
    return lookup.using(lookup.Table([*own, *lookup.shipped().entries], fallback))


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_as_good_as_plain(got, plain, exact):
    """The accuracy rule: twice the error of plain PyTorch, plus one rounding."""
    assert got.shape == exact.shape
    assert got.dtype == plain.dtype
    if got.numel():
        error = float((got.to(exact.device).double() - exact).abs().max())
        allowed = reference.float_tolerance(plain, exact)
        assert error <= allowed, f"error {error:.3g}, allowed {allowed:.3g}"


def _assert_lse(out, lse, exact, allowed, layout):
    lse, empty = lse.to(exact.device), exact == -math.inf
    assert lse.dtype == torch.float32
    assert torch.equal(lse == -math.inf, empty)
    rows = out.transpose(1, 2) if layout == "BSHD" else out
    assert not rows.to(exact.device)[empty].any()
    error = (lse - exact).abs() - 4 * torch.finfo(torch.float32).eps * exact.abs()
    assert (error[~empty] <= allowed).all(), (
        f"LSE error {error[~empty].max():.3g}, allowed {allowed:.3g}"
    )


def _score_size(q, k, scale=None, **_):
    """The spread of a score's rounding error, per unit of relative error in its terms."""
    if not q.numel() or not k.numel():
        return 0.0
    norms = [float(x.float().norm(dim=-1).nan_to_num(0, 0, 0).max()) for x in (q, k)]
    return (
        math.prod(norms) * abs(q.shape[-1] ** -0.5 if scale is None else scale) / q.shape[-1] ** 0.5
    )


def check_flash(q, k, v, attn_mask=None, **options):
    out, lse = ascend_attn.flash_attention(q, k, v, attn_mask, return_lse=True, **options)
    exact, exact_lse = reference.attention(q, k, v, attn_mask, **options)
    plain, _ = reference.attention(q, k, v, attn_mask, **options, dtype=q.dtype)
    assert_as_good_as_plain(out, plain, exact)
    allowed = 2 * torch.finfo(q.dtype).eps * _score_size(q, k, **options) + 2e-5
    _assert_lse(out, lse, exact_lse, allowed, options.get("layout"))
    return out, lse


def check_int8(q, k, v, attn_mask=None, *, pv="int8", tolerance=INT8_TOLERANCE, **options):
    out, lse = ascend_attn.int8_attention(q, k, v, attn_mask, pv=pv, return_lse=True, **options)
    exact, exact_lse = reference.attention(q, k, v, attn_mask, **options)
    assert (out.shape, out.dtype) == (exact.shape, q.dtype)
    error = reference.relative_error(out, exact)
    assert error <= tolerance, f"relative error {error:.3g}, allowed {tolerance}"
    _assert_lse(
        out, lse, exact_lse, 4 / 127 * _score_size(q, k, **options) + 2e-5, options.get("layout")
    )
    return out, lse


def check_int8_float_pv(*args, **options):
    return check_int8(*args, pv="float", **options)
