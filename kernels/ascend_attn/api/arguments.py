"""Checking the types of arguments, which the dispatcher would refuse with an obscure error."""

import numbers
from typing import Any, Literal

import torch
from torch import Tensor

from ascend_attn.problems.checks import check_scale, shown

Align = Literal["top_left", "bottom_right"] | int
Layout = Literal["BHSD", "BSHD", "BNSD", "BSND"]
Window = tuple[int | None, int | None]
PV = Literal["int8", "float"]
Precision = Literal["exact", "fast"]
PFormat = Literal["fp8_e4m3", "hif8"]


def refuse(name: str, value: Any, accepted: str) -> TypeError:
    given = f"a {type(value).__name__}" if isinstance(value, Tensor) else shown(value)
    return TypeError(f"{name} is {given}; accepted: {accepted}")


def check_tensors(required: int, **tensors: Any) -> None:
    for name, value in tensors.items():
        required -= 1
        if value is None and required < 0:
            continue
        if not isinstance(value, Tensor):
            raise refuse(name, value, "a tensor or None" if required < 0 else "a tensor")
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"{name} is sparse or nested; accepted: a strided tensor")


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def is_outside(value: Any, least: int, most: int) -> bool:
    """False for a symbolic integer, since comparing one would add a guard to the compiled graph."""
    is_symbolic = torch.compiler.is_compiling() or isinstance(value, torch.SymInt)
    return not is_symbolic and not least <= int(value) <= most


def integer(name: str, value: Any, accepted: str = "an integer or None") -> Any:
    """An integer that the dispatcher can carry. The op checks its own, narrower range."""
    if not is_integer(value):
        raise refuse(name, value, accepted)
    if is_outside(value, -(2**62), 2**63 - 1):
        raise ValueError(f"{name} has the integer {shown(value)}, which is out of range")
    return value


def number(name: str, value: Any, accepted: str = "a number or None") -> Any:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise refuse(name, value, accepted)
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def named_scale(name: str, value: Any) -> Any:
    """A scale that a drop-in takes under another name, which its errors must use."""
    if value is None:
        return None
    scale = number(name, value)
    if not torch.compiler.is_compiling():
        check_scale(name, scale)
    return scale


def on_host(value: Any) -> Any:
    """The number in a tensor with no axes, which other libraries take in place of a number."""
    return value.item() if isinstance(value, Tensor) and value.dim() == 0 else value


def typed(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise refuse(name, value, f"a {kind.__name__}")
    return value


def second_dot(pv: Any) -> Any:
    if pv is not None and not isinstance(pv, str):
        raise refuse("pv", pv, "'int8', 'float' or None")
    return pv


def geometry(causal: Any, align: Any, scale: Any, window: Any, layout: Any) -> dict[str, Any]:
    """The ops' keywords. Defaults are left out, since each keyword costs time in the dispatcher."""
    options: dict[str, Any] = {}
    if causal is not False:
        options["causal"] = typed("causal", causal, bool)
    if isinstance(align, str):
        if align != "top_left":
            options["align"] = align
    else:
        options["offset"] = integer("align", align, "'top_left', 'bottom_right' or an integer")
    if scale is not None:
        options["scale"] = scale if type(scale) is float else number("scale", scale)
    if window is not None:
        is_pair = isinstance(window, (tuple, list)) and len(window) == 2
        if not is_pair or not all(side is None or is_integer(side) for side in window):
            raise refuse("window", window, "(left, right), each an integer or None; or None")
        for name, side in zip(("window_left", "window_right"), window, strict=True):
            options[name] = None if side is None else integer("window", side)
    if layout != "BHSD":
        options["layout"] = typed("layout", layout, str)
    return options
