"""How a kernel reads the two float tensors that its inner loop streams: K and V, or Q and dO."""

from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor

from ascend_attn.devices import Target
from ascend_attn.devices.cuda import describe_tiles
from ascend_attn.launchers.packing import Pass
from ascend_attn.launchers.problem import bhsd
from ascend_attn.tiles.memory import RAGGED_ROWS
from ascend_attn.tuning.config import SMALLEST_TILE, Config, ShapeClass

_Geometry = tuple[list[int], list[int]]


def tile_width(target: Target, dim: int) -> int:
    # Triton-Ascend 3.2.2 fails on loads that mask the head dimension, and needs none.
    if target.any_width:
        return dim
    # On Hopper, Triton 3.6 and 3.7 can read outside shared memory when a dot is under 64 wide.
    return max(triton.next_power_of_2(dim), SMALLEST_TILE if target.is_ascend else 64)


def shallow_pipeline(target: Target, config: Config, handovers: int) -> dict[str, int]:
    """The options for a loop that hands so many tiles in a row from one kind of core to the other.

    The compiler counts them all on one flag, for as many trips as the pipeline is deep. A flag
    counts only to 15.
    """
    depth = dict((*target.options, *config.options)).get("set_workspace_multibuffer", 1)
    return {"set_workspace_multibuffer": 2} if depth * handovers > 15 else {}


def _geometry(tensor: Tensor, layout: str) -> _Geometry | None:
    """The shape and strides of a tensor's descriptor, if it is aligned well enough to have one."""
    packed = layout == "THD"
    view, order = (tensor[None], "BSHD") if packed else (tensor, layout)
    sizes, strides = list(bhsd(view.shape, order)), bhsd(view.stride(), order)
    live = [stride if size > 1 else 16 for size, stride in zip(sizes[:3], strides, strict=False)]
    aligned = all(stride > 0 and stride * tensor.element_size() % 16 == 0 for stride in live)
    if not aligned or tensor.data_ptr() % 16 != 0 or sizes[3] > 256:
        return None
    if not packed:
        return sizes, [*live, 1]
    # As in `triton.tools.ragged_tma`: the second axis adds a sequence's end, and the first takes
    # RAGGED_ROWS rows off again, since addresses wrap at 2^64.
    rows, any_index = RAGGED_ROWS.value, 0x7FFF0000
    shape = [any_index, any_index, sizes[1], rows, sizes[3]]
    return shape, [2**64 // rows - live[2], live[2], live[1], live[2], 1]


class Streamed:
    """Two tensors of a plan. It keeps their geometry, and not the tensors."""

    def __init__(self, target: Target, layout: str, first: Tensor, second: Tensor) -> None:
        self._target, self._packed = target, layout == "THD"
        self._widths = [tile_width(target, x.shape[-1]) for x in (first, second)]
        self._geometries = [g for x in (first, second) if (g := _geometry(x, layout))]

    def bind(
        self, shape: ShapeClass, config: Config, lengths: Pass
    ) -> tuple[str, Callable[[Tensor, Tensor], tuple[Any, Any]] | None]:
        """`load_rows`'s HOW, and what makes descriptors of the tensors, if it takes those."""
        if self._target.is_ascend:
            inside = shape.length != "short" and lengths.least >= config.block_n
            return "whole" if inside else "staged", None
        if not (config.descriptors and self._target.descriptors and len(self._geometries) == 2):
            return "masked", None
        one, other = (
            (sizes, strides, [*[1] * (len(sizes) - 2), config.block_n, width])
            for (sizes, strides), width in zip(self._geometries, self._widths, strict=True)
        )

        def describe(first: Tensor, second: Tensor) -> tuple[Any, Any]:
            return describe_tiles(first, *one), describe_tiles(second, *other)

        return "ragged" if self._packed else "descriptor", describe
