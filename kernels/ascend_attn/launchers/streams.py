"""How a kernel reads the float tensors that feed its dots: K and V, or Q and dO."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ascend_attn.config.shapes import Config
from ascend_attn.devices import Lowering
from ascend_attn.devices.descriptors import describe, geometry
from ascend_attn.launchers.sequences import Pass
from ascend_attn.launchers.strides import outer_strides
from ascend_attn.problems.attention import bhsd

_DESCRIBED = ("descriptor", "ragged")


class Streams:
    """Tensors of a plan that are read alike. It keeps their geometry, and not the tensors."""

    def __init__(self, lowering: Lowering, layout: str, *tensors: Tensor) -> None:
        self._lowering, self._packed = lowering, layout == "THD"
        self._widths = [lowering.tile_width(x.shape[-1]) for x in tensors]
        self._geometries: list[Any] = [None]
        if lowering.descriptors:
            self._geometries = [self._geometry(x, layout) for x in tensors]

    def _geometry(self, x: Tensor, layout: str) -> Any:
        sizes = bhsd((1, *x.shape), "BSHD") if self._packed else bhsd(x.shape, layout)
        return geometry(x, sizes, outer_strides(x, layout), self._packed)

    def load(self, config: Config, lengths: Pass) -> tuple[str, dict[str, Any]]:
        """The LOAD of their `Rows`, and the compile options that go with it."""
        options = dict(config.options)
        if self._lowering.on_cube:
            if lengths.least < config.block_n:
                return "staged", self._lowering.unpipelined(options)
            is_aligned = all(width % 16 == 0 for width in self._widths)
            return "whole", options if is_aligned else self._lowering.unaligned(options)
        if config.descriptors and all(self._geometries):
            return "ragged" if self._packed else "descriptor", options
        if config.descriptors:
            options.pop("maxnreg", None)  # Pointers take registers of their own.
        return "masked", options

    def load_once(self, streamed: str) -> str:
        """Their LOAD as a task's own rows, beside the LOAD of what it streams.

        A descriptor frees the registers that their addresses would take.
        """
        return streamed if streamed in _DESCRIBED and all(self._geometries) else "masked"

    def pointers(self, load: str, rows: int, *tensors: Tensor) -> Sequence[Any]:
        """What the kernel takes for them, if it loads so many rows at a time."""
        if load not in _DESCRIBED:
            return tensors
        each = zip(tensors, self._geometries, self._widths, strict=True)
        return [describe(x, geometry, rows, width) for x, geometry, width in each]
