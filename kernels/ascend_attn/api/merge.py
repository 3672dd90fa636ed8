"""Merging partial results."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ascend_attn.api.arguments import check_tensors, refuse, typed
from ascend_attn.ops import merge as ops


def _stacked(name: str, parts: Any) -> Tensor:
    if isinstance(parts, Tensor):
        check_tensors(1, **{name: parts})
        return parts
    if not isinstance(parts, (list, tuple)):
        raise refuse(name, parts, "a list or tuple of tensors, or those stacked on a first axis")
    if not parts:
        raise ValueError(f"{name} is empty; accepted: one part or more")
    check_tensors(len(parts), **{f"{name}[{index}]": part for index, part in enumerate(parts)})
    kinds = [(tuple(part.shape), part.dtype, part.device) for part in parts]
    for index, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ValueError(
                f"{name}[{index}] has shape, dtype and device {kind}, but {name}[0] has "
                f"{kinds[0]}; they must be equal"
            )
    return torch.stack(parts)


def merge_attention(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    layout: Literal["BHSD", "BSHD", "THD", "BNSD", "BSND", "TND"] = "BHSD",
) -> tuple[Tensor, Tensor]:
    """Combine attention of the same queries over disjoint sets of keys. Differentiable.

    A part whose LSE is -inf, or flash-attn's +inf, is ignored, whatever its output holds. A row
    that is empty in every part gives zeros and -inf. Give sinks to one part only.

    Args:
        outs: Each part's output. Parts that are already stacked on a first axis are not copied.
        lses: Each part's log-sum-exp in fp32: [B, H, S], or [H, tokens] with "THD".
        layout: The axes of one output. The heads may be written H or, as Ascend does, N.

    Returns:
        (out, lse) of attention over all the keys.
    """
    outs, lses = _stacked("outs", outs), _stacked("lses", lses)
    result: tuple[Tensor, Tensor] = ops.merge_attention(
        outs, lses, layout=typed("layout", layout, str)
    )
    return result
