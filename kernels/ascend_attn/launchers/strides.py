"""Strided tensors as kernel arguments."""

import math
from typing import TypeVar

import torch

from ascend_attn.devices import Target
from ascend_attn.launchers.problem import bhsd

MaybeTensor = TypeVar("MaybeTensor", torch.Tensor, None, torch.Tensor | None)


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def live_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides, with 0 on each axis of size 1, where any value is legal."""
    return tuple(s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def has_dense_rows(tensor: torch.Tensor) -> bool:
    return tensor.shape[-1] <= 1 or tensor.stride(-1) == 1


def with_dense_rows(tensor: MaybeTensor) -> MaybeTensor:
    """The tensor itself, or a copy if its last axis is strided."""
    return tensor if tensor is None or has_dense_rows(tensor) else tensor.contiguous()


def without_data(tensor: MaybeTensor) -> MaybeTensor:
    """A tensor's shape, strides and dtype, which a plan can keep and compute with for free."""
    if tensor is None:
        return None
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def row_unit(target: Target, *sizes: int) -> int:
    """The alignment to promise: NVIDIA widens its accesses by it, and Ascend has no use for it."""
    return 1 if target.is_ascend else math.gcd(16, *sizes)


def _outer_strides(tensor: torch.Tensor, layout: str) -> tuple[int, ...]:
    strides = live_strides(tensor)
    # A packed sequence's batch index is its first token.
    return (*strides[:2], strides[0]) if layout == "THD" else bhsd(strides, layout)[:3]


def stride_arguments(layout: str, **tensors: torch.Tensor) -> dict[str, int]:
    """`UNIT`, and the batch, head and sequence strides of each tensor in multiples of it."""
    strides = {name: _outer_strides(t, layout) for name, t in tensors.items()}
    sizes = [n for name, t in tensors.items() for n in (*strides[name], t.shape[-1])]
    unit = 8 if all(n % 8 == 0 for n in sizes) else 1
    return {"UNIT": unit} | {
        f"{name}_{axis}": stride // unit
        for name in tensors
        for axis, stride in zip("bhs", strides[name], strict=True)
    }
