"""Checking the partial results that are to be merged."""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_attn.problems.checks import (
    FLOAT_DTYPES,
    LARGEST_DIM,
    LARGEST_INDEX,
    check_choice,
    check_like,
    exceeds,
)


def _lse_shape(out_shape: Any, layout: str) -> tuple[int, ...]:
    """An LSE has the heads before the tokens, whatever the layout."""
    *lead, outer, inner, _ = out_shape
    return (*lead, outer, inner) if layout == "BHSD" else (*lead, inner, outer)


def check_merge(outs: Tensor, lses: Tensor, layout: str) -> None:
    check_choice("layout", layout, "BHSD", "BSHD", "THD")
    check_like("outs", outs, outs.device, *FLOAT_DTYPES)
    check_like("lses", lses, outs.device, torch.float32)
    if outs.dim() != len(layout) + 1 or outs.shape[0] == 0:
        raise ValueError(
            f"outs stacks to shape {tuple(outs.shape)}; accepted: one part or more, each with "
            f"{len(layout)} axes ({layout})"
        )
    if not 1 <= outs.shape[-1] <= LARGEST_DIM:
        raise ValueError(f"outs has head size {outs.shape[-1]}; accepted: 1 to {LARGEST_DIM}")
    if tuple(lses.shape) != _lse_shape(outs.shape, layout):
        raise ValueError(
            f"lses stacks to shape {tuple(lses.shape)}; with outs of {tuple(outs.shape)} and "
            f"layout={layout!r} it must be {_lse_shape(outs.shape, layout)}"
        )
    rows = math.prod(lses.shape[1:])
    if exceeds(rows, LARGEST_INDEX):
        raise ValueError(f"outs has {rows} rows a part; accepted: up to 2^30")
