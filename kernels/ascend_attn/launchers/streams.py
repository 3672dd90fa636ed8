"""How a kernel reads the two float tensors that its inner loop streams: K and V, or Q and dO."""

from typing import Any

from torch import Tensor

from ascend_attn.config.shapes import Config
from ascend_attn.devices import Lowering
from ascend_attn.devices.descriptors import describe, geometry
from ascend_attn.launchers.sequences import Pass
from ascend_attn.launchers.strides import outer_strides
from ascend_attn.problems.attention import bhsd


class Streams:
    """Two tensors of a plan. It keeps their geometry, and not the tensors."""

    def __init__(self, lowering: Lowering, layout: str, first: Tensor, second: Tensor) -> None:
        self._lowering, self._packed = lowering, layout == "THD"
        self._widths = [lowering.tile_width(x.shape[-1]) for x in (first, second)]
        self._geometries: list[Any] = [None]
        if lowering.descriptors:
            self._geometries = [self._geometry(x, layout) for x in (first, second)]

    def _geometry(self, x: Tensor, layout: str) -> Any:
        sizes = bhsd((1, *x.shape), "BSHD") if self._packed else bhsd(x.shape, layout)
        return geometry(x, sizes, outer_strides(x, layout), self._packed)

    def load(self, config: Config, lengths: Pass) -> tuple[str, dict[str, Any]]:
        """The LOAD of their `Rows`, and the compile options that go with it."""
        options = dict(config.options)
        if self._lowering.on_cube:
            if lengths.least >= config.block_n:
                return "whole", options
            return "staged", self._lowering.unpipelined(options)
        if config.descriptors and all(self._geometries):
            return "ragged" if self._packed else "descriptor", options
        if config.descriptors:
            options.pop("maxnreg", None)  # Pointers take registers of their own.
        return "masked", options

    def pointers(self, load: str, config: Config, first: Tensor, second: Tensor) -> tuple[Any, Any]:
        """What the kernel takes for them."""
        if load not in ("descriptor", "ragged"):
            return first, second
        (one, other), (width, other_width) = self._geometries, self._widths
        rows = config.block_n
        return describe(first, one, rows, width), describe(second, other, rows, other_width)
