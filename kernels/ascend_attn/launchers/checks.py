"""The limits, and the checks of single arguments, that all launchers share.

Sizes may be symbolic here, since the ops' fake implementations run the same checks.
"""

from typing import Any

import torch
from torch import Tensor

from ascend_attn.tiles.formats import P_FORMATS
from ascend_attn.tuning.config import DTYPES

FLOAT_DTYPES = tuple(DTYPES.values())
INDEX_DTYPES = (torch.int32, torch.int64)
LARGEST_DIM = 512
LARGEST_INT8_DIM = 256
LARGEST_INDEX = 2**30
"""Positions, rows and task numbers are int32, and the kernels add two of them."""
MOST_TOKENS = 2**27
"""Where an index tensor gives the lengths: whatever it holds, counts of blocks then fit int32."""


def exceeds(size: Any, limit: int) -> bool:
    """False for a symbolic size, since comparing one would add a guard to the compiled graph."""
    return isinstance(size, int) and size > limit


def check_choice(name: str, value: Any, *accepted: str) -> None:
    if value not in accepted:
        raise ValueError(f"{name} is {value!r}; accepted: {' or '.join(map(repr, accepted))}")


def check_like(name: str, tensor: Tensor, device: torch.device, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        accepted = ", ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {tensor.dtype}; accepted here: {accepted}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {device} like the rest")


def check_shape(name: str, tensor: Tensor, axes: str, *sizes: Any) -> None:
    """A size of `None` accepts any."""
    pairs = zip(tensor.shape, sizes, strict=False)
    if tensor.dim() != len(sizes) or any(want is not None and have != want for have, want in pairs):
        shown = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; accepted: {axes} = [{shown}]")


def check_broadcasts(name: str, tensor: Tensor, shape: tuple[int, ...], axes: str) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(have != 1 and have != want for have, want in pairs):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to "
            f"{axes} = {tuple(shape)}"
        )


def check_pv(pv: str) -> None:
    check_choice("pv", pv, "int8", "float")


def check_p_format(p_format: str | None) -> None:
    if p_format is not None:
        check_choice("p_format", p_format, *P_FORMATS)
