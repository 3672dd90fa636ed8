"""Hopper's tensor descriptors, which a kernel takes in place of pointers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ascend_attn.tiles.nvidia import RAGGED_ROWS

Geometry = tuple[list[int], list[int]]
"""A descriptor's shape and strides."""


def geometry(
    x: Tensor, sizes: Sequence[int], strides: Sequence[int], packed: bool
) -> Geometry | None:
    """Of a tensor of BHSD `sizes`, or `None` if it is not aligned well enough for a descriptor."""
    live = [stride if size > 1 else 16 for size, stride in zip(sizes, strides, strict=False)]
    aligned = all(stride > 0 and stride * x.element_size() % 16 == 0 for stride in live)
    if not aligned or x.data_ptr() % 16 != 0 or sizes[3] > 256:
        return None
    if not packed:
        return list(sizes), [*live, 1]
    # As in `triton.tools.ragged_tma`: the second axis adds a sequence's end, and the first takes
    # RAGGED_ROWS rows off again, since addresses wrap at 2^64.
    rows, any_index = RAGGED_ROWS.value, 0x7FFF0000
    shape = [any_index, any_index, sizes[1], rows, sizes[3]]
    return shape, [2**64 // rows - live[2], live[2], live[1], live[2], 1]


def describe(x: Tensor, geometry: Geometry, rows: int, cols: int) -> Any:
    """A descriptor that loads tiles of [rows, cols]."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    shape, strides = geometry
    return TensorDescriptor(x, shape, strides, [*[1] * (len(shape) - 2), rows, cols])


def describe_blocks(buffer: Tensor, rows: int, cols: int) -> Any:
    """A descriptor of a dense buffer as a list of [rows, cols] blocks."""
    return describe(buffer, ([buffer.numel() // cols, cols], [cols, 1]), rows, cols)
