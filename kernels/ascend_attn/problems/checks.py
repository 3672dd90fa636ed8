"""The limits, and the checks of single arguments, that all launchers share.

Sizes may be symbolic here, since the ops' fake implementations run the same checks.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_attn.config.shapes import DTYPES
from ascend_attn.tiles.formats import P_FORMATS

FLOAT_DTYPES = tuple(DTYPES.values())
INDEX_DTYPES = (torch.int32, torch.int64)
LARGEST_DIM = 512
LARGEST_INT8_DIM = 256
LARGEST_INDEX = 2**30
"""Positions, rows and task numbers are int32, and the kernels add two of them."""
MOST_TOKENS = 2**27
"""Where an index tensor gives the lengths: whatever it holds, counts of blocks then fit int32."""
_ASCEND_LAYOUTS = {"BNSD": "BHSD", "BSND": "BSHD", "TND": "THD"}
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def own_layout(layout: Any) -> Any:
    """Our spelling of a layout. Ascend writes N for the heads. Anything else is left as it is."""
    return _ASCEND_LAYOUTS.get(layout, layout) if isinstance(layout, str) else layout


def shown(value: Any) -> str:
    """A caller's value, short enough for an error message."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to print an integer of more than 4,300 digits.
        return "too long to print"
    return text if len(text) <= 80 else f"{text[:77]}..."


def exceeds(size: Any, limit: int) -> bool:
    """False for a symbolic size, since comparing one would add a guard to the compiled graph."""
    return isinstance(size, int) and size > limit


def has_dense_rows(tensor: Tensor) -> bool:
    return tensor.shape[-1] <= 1 or tensor.stride(-1) == 1


def check_choice(name: str, value: Any, *accepted: str | int | None) -> None:
    if value not in accepted:
        raise ValueError(f"{name} is {shown(value)}; accepted: {' or '.join(map(repr, accepted))}")


def check_scale(name: str, scale: float | None) -> None:
    if scale is not None and not abs(scale) <= _LARGEST_FLOAT:
        raise ValueError(f"{name} is {scale}; accepted: a finite float32 number, or None")


def check_softcap(softcap: float | None) -> None:
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(
            f"softcap is {softcap}; it must be positive and finite, or None for no cap"
        )
    if softcap is not None and not 1e-30 <= softcap <= 1e30:
        raise ValueError(f"softcap is {softcap}; accepted: 1e-30 to 1e30, or None for no cap")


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
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; accepted: {axes} = [{wanted}]")


def check_broadcasts(name: str, tensor: Tensor, shape: tuple[int, ...], axes: str) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(have != 1 and have != want for have, want in pairs):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to "
            f"{axes} = {tuple(shape)}"
        )


def check_p_format(p_format: str | None) -> None:
    if p_format is not None:
        check_choice("p_format", p_format, *P_FORMATS)
