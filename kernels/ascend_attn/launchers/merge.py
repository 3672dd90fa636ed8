"""Launching the merge of partial attention results."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from ascend_attn.devices import Device, Run
from ascend_attn.kernels.merge import merge_backward, merge_forward
from ascend_attn.launchers.checks import (
    FLOAT_DTYPES,
    LARGEST_DIM,
    LARGEST_INDEX,
    check_choice,
    check_like,
    check_shape,
    exceeds,
)
from ascend_attn.launchers.operands import tile_width
from ascend_attn.launchers.plan import Tuned, planned
from ascend_attn.launchers.problem import Result
from ascend_attn.tuning.config import Config, Tunable

MERGE = Tunable(
    "merge_attention",
    block_m=(1, 2, 4, 8, 16, 32, 64),
    head_dims=(128, 512),
    masks=("none",),
    lengths=(("short", 0), ("long", 2048)),  # Rows: few of them need small tasks to fill the cores.
)


def _lse_shape(out_shape: Any, layout: str) -> tuple[int, ...]:
    """An LSE has the heads before the tokens, whatever the layout."""
    *lead, outer, inner, _ = out_shape
    return (*lead, outer, inner) if layout == "BHSD" else (*lead, inner, outer)


def check(outs: Tensor, lses: Tensor, layout: str) -> None:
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


def _plan(device: Device, kernel: Any, outs: Tensor) -> Callable[..., object]:
    parts, rows, dim = outs.shape[0], math.prod(outs.shape[1:-1]), outs.shape[-1]
    if rows == 0:
        return lambda *tensors: None

    def bind(config: Config) -> Run:
        return device.bind(
            kernel,
            "vector",
            dict(config.options),
            tasks=triton.cdiv(rows, config.block_m),
            parts=parts,
            rows=rows,
            D=dim,
            COLS=tile_width(device.target, dim),
            ROWS=config.block_m,
        )

    return Tuned(device, MERGE.shape(outs.dtype, dim, length=rows), bind)


@planned
def merge_parts(
    device: Device, outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor | None
) -> Callable[..., object]:
    """Merge [parts, *rows, D] and [parts, *rows] into `out` and `lse`. All four are dense."""
    return _plan(device, merge_forward, outs)


@planned
def _gradients(device: Device, outs: Tensor, *others: Tensor) -> Callable[..., object]:
    return _plan(device, merge_backward, outs)


def _reorder(lse: Tensor, layout: str) -> Tensor:
    """A dense LSE in the row order of its output; or back."""
    return (lse if layout == "BHSD" else lse.mT).contiguous()


def merge_attention(outs: Tensor, lses: Tensor, *, layout: str = "BHSD") -> Result:
    check(outs, lses, layout)
    out, lse = outs.new_empty(outs.shape[1:]), lses.new_empty(outs.shape[1:-1])
    merge_parts(outs.contiguous(), _reorder(lses, layout), out, lse)
    return out, _reorder(lse, layout)


def merge_attention_backward(
    outs: Tensor, lses: Tensor, d_out: Tensor, d_lse: Tensor, *, layout: str = "BHSD"
) -> tuple[Tensor, Tensor]:
    check(outs, lses, layout)
    for name, given, parts in (("d_out", d_out, outs), ("d_lse", d_lse, lses)):
        check_like(name, given, outs.device, parts.dtype)
        check_shape(name, given, "that of one part", *parts.shape[1:])
    d_outs, d_lses = outs.new_empty(outs.shape), lses.new_empty(outs.shape[:-1])
    inputs = outs.contiguous(), _reorder(lses, layout), d_out.contiguous(), _reorder(d_lse, layout)
    _gradients(*inputs, d_outs, d_lses)
    return d_outs, _reorder(d_lses, layout)
