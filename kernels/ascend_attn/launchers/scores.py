"""What defines the scores, as the forward, backward and paged kernels all take it."""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_attn.devices import Target
from ascend_attn.launchers.dropout import dropout_arguments
from ascend_attn.launchers.operands import tile_width
from ascend_attn.launchers.problem import Problem, Result

_LARGEST_FAST_CAP = 256.0


def without_keys(empty: Result, sinks: Tensor | None = None) -> Result:
    """Fill in the result of queries that have no score."""
    out, lse = empty
    return out.zero_(), lse.fill_(-math.inf) if sinks is None else lse.copy_(sinks[:, None])


def per_head(values: Tensor | None) -> Tensor | None:
    """ALiBi slopes or sinks as a kernel reads them."""
    return None if values is None else values.float().contiguous()


def slopes_stride(slopes: Tensor | None) -> int:
    """From one batch entry's `per_head` slopes to the next one's."""
    return slopes.shape[1] if slopes is not None and slopes.dim() == 2 else 0


def needs_precise_cap(softcap: float | None, dtype: torch.dtype) -> bool:
    return softcap is not None and (dtype == torch.float32 or softcap > _LARGEST_FAST_CAP)


def _scale_at(target: Target, problem: Problem, biased: bool) -> str:
    """The cheapest place to apply the scale that cannot overflow."""
    exact = target.is_ascend or biased or problem.keys.dtype == torch.float32
    return "exponent" if 1e-20 < problem.scale < 1e20 and not exact else "scores"


def score_arguments(
    target: Target,
    problem: Problem,
    mask: Tensor | None,
    slopes: Tensor | None,
    options: dict[str, Any],
) -> dict[str, Any]:
    """The kernel arguments that define the weights, which a backward pass has to share."""
    keys, softcap = problem.keys, options.get("softcap")
    biased = softcap is not None or slopes is not None
    return dropout_arguments(options.get("dropout_p", 0.0)) | {
        "slopes_b": slopes_stride(slopes),
        "position": problem.position,
        "scale": float(problem.scale),
        "softcap": softcap,
        "D": keys.dim,
        "DV": keys.dim_v,
        "BLOCK_D": tile_width(target, keys.dim),
        "BLOCK_DV": tile_width(target, keys.dim_v),
        "SCALE_AT": _scale_at(
            target, problem, biased or (mask is not None and mask.is_floating_point())
        ),
        "PRECISE_CAP": needs_precise_cap(softcap, keys.dtype),
    }
