"""Checking the arguments of the row ops, and allocating their results."""

import math

import torch
from torch import Tensor

from ascend_attn.problems.checks import (
    FLOAT_DTYPES,
    LARGEST_INDEX,
    check_choice,
    check_like,
    exceeds,
)


def _check_matrix(name: str, x: Tensor) -> None:
    if x.dim() == 0:
        raise ValueError(f"{name} has no axes; accepted: one or more, of which the last is a row")
    for size in (math.prod(x.shape[:-1]), x.shape[-1]):
        if exceeds(size, LARGEST_INDEX):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; accepted: up to 2^30 rows of up to 2^30 values"
            )


def _check_input(x: Tensor) -> None:
    check_like("x", x, x.device, *FLOAT_DTYPES)
    _check_matrix("x", x)


def softmax_output(x: Tensor) -> Tensor:
    _check_input(x)
    return x.new_empty(x.shape)


def normalize_output(x: Tensor, weight: Tensor | None = None, *, kind: str = "l2") -> Tensor:
    check_choice("kind", kind, "l2", "sum")
    _check_input(x)
    if weight is None:
        return x.new_empty(x.shape)
    check_like("weight", weight, x.device, x.dtype)
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; with x of {tuple(x.shape)} it must be "
            f"[N, {x.shape[-1]}]"
        )
    _check_matrix("weight", weight)
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def absmax_outputs(x: Tensor, *, block: int | None = None) -> tuple[Tensor, Tensor]:
    _check_input(x)
    if block is not None and block < 1:
        raise ValueError(f"block is {block}; accepted: a positive integer, or None for whole rows")
    blocks = () if block is None else ((x.shape[-1] + block - 1) // block,)
    scale = x.new_empty((*x.shape[:-1], *blocks), dtype=torch.float32)
    if exceeds(scale.numel(), LARGEST_INDEX):
        raise ValueError(f"block is {block}, which makes {scale.numel()} blocks; accepted: 2^30")
    return x.new_empty(x.shape, dtype=torch.int8), scale
