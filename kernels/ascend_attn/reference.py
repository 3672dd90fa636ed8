"""Attention from its definition, in plain PyTorch. For checking; no op calls it."""

import math

import torch
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    causal: bool = False,
    align: str | int = "top_left",
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    layout: str = "BHSD",
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """(out, lse) with both dots in `dtype`, and the softmax in that or fp32, whichever is wider."""
    home = q.device
    where = torch.device("cpu") if home.type == "npu" else home  # An NPU has no float64.
    wide = torch.promote_types(dtype, torch.float32)
    q, k, v = (x.to(where).to(dtype) for x in (q, k, v))
    if layout == "BSHD":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1) for x in (k, v))
    len_q, len_k = q.shape[2], k.shape[2]

    scores = (_matmul(q, k.mT) * (q.shape[3] ** -0.5 if scale is None else scale)).to(wide)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    shift = (
        align if isinstance(align, int) else {"top_left": 0, "bottom_right": len_k - len_q}[align]
    )
    ahead = torch.arange(len_k, device=where) - (torch.arange(len_q, device=where)[:, None] + shift)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(where).to(wide)[..., None, None] * ahead.abs()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask.to(where), -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask.to(where).to(wide)
    left, right = window or (None, None)
    if causal or right is not None:
        scores = scores.masked_fill(ahead > (0 if causal or right is None else right), -math.inf)
    if left is not None:
        scores = scores.masked_fill(ahead < -left, -math.inf)

    sink = torch.full((*scores.shape[:3], 1), -math.inf, dtype=wide, device=where)
    if sinks is not None:
        sink[:] = sinks.to(where)[:, None, None]
    scores = torch.cat([scores, sink], -1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :-1]
    out = _matmul(weights.to(dtype), v)
    return (out.transpose(1, 2) if layout == "BSHD" else out), scores.logsumexp(-1)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """The same rounding as a 16-bit product, which is very slow on many CPUs."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


def relative_error(out: Tensor, exact: Tensor) -> float:
    """‖out - exact‖ / ‖exact‖."""
    difference = out.to(exact.device).double() - exact
    return float(difference.norm() / exact.norm().clamp(min=1e-300))


def float_tolerance(plain: Tensor, exact: Tensor) -> float:
    """The largest error allowed: twice that of plain PyTorch, plus one rounding of the output."""
    if exact.numel() == 0:
        return 0.0
    info = torch.finfo(plain.dtype)
    rounding = info.eps * max(float(exact.abs().max()), info.tiny)
    return 2 * float((plain.double() - exact).abs().max()) + rounding
