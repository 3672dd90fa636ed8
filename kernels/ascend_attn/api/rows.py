"""The row ops. Each takes fp16, bf16 or fp32, works in fp32, and has no backward pass."""

from typing import Literal

from torch import Tensor

from ascend_attn.api.arguments import check_tensors, integer, typed
from ascend_attn.ops import rows as ops


def softmax(x: Tensor) -> Tensor:
    """Softmax over the last axis, of any length. A row that is all -inf gives zeros."""
    check_tensors(1, x=x)
    return ops.softmax(x)


def normalize_rows(
    x: Tensor, kind: Literal["l2", "sum"] = "l2", weight: Tensor | None = None
) -> Tensor:
    """Divide each row by its Euclidean norm or its sum. Where that is zero, the row gives zeros.

    With `weight`, of shape [N, K], the rows are those of `x @ weight.T`, which is never stored.
    """
    check_tensors(1, x=x, weight=weight)
    return ops.normalize_rows(x, weight, kind=typed("kind", kind, str))


def quantize_absmax(x: Tensor, block: int | None = None) -> tuple[Tensor, Tensor]:
    """Symmetric int8 values and fp32 scales, such that `x` is about `values * scale`.

    There is one scale a row, in shape `x.shape[:-1]`. With `block` there is one for each `block`
    columns, on a further axis; the last block may be short.
    """
    check_tensors(1, x=x)
    if block is not None:
        integer("block", block, "a positive integer or None")
    return ops.quantize_absmax(x, block=block)
