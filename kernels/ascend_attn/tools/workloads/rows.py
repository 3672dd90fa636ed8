"""Workloads of the row ops."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_attn.api.rows import normalize_rows, quantize_absmax, softmax
from ascend_attn.config.shapes import DTYPES, ShapeClass
from ascend_attn.launchers.product import PRODUCT
from ascend_attn.launchers.rows import NARROW, TUNABLE_OF_KIND
from ascend_attn.problems.checks import LARGEST_INDEX
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.base import Size, Suite, Workload, seeded_normal

_CHECKED_ROWS = 300  # At each end of the matrix.


def rows_by_definition(x: Tensor, kind: str, weight: Tensor | None = None) -> Tensor:
    """Softmax or normalisation in plain PyTorch, in the dtype of `x`."""
    if weight is not None:
        wide = torch.promote_types(x.dtype, torch.float32)  # 16-bit products are slow on a CPU.
        x = (x.to(wide) @ weight.to(wide).T).to(x.dtype)
    if kind == "softmax":
        return x.softmax(-1).masked_fill((x == -math.inf).all(-1, keepdim=True), 0)
    size = x.norm(dim=-1, keepdim=True) if kind == "l2" else x.sum(-1, keepdim=True)
    return (x / size).masked_fill(size == 0, 0)


def absmax_error(x: Tensor, values: Tensor, scale: Tensor) -> float:
    """Of one scale a row, as a share of what is allowed: half a step, and a right scale."""
    x, step = x.double(), scale.double()[..., None]
    exact = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    errors = (values - x / step).abs() / (0.5 + 1e-4), (step / exact - 1).abs() / 1e-6
    return reference.worst(float(error.max()) for error in errors)


@dataclass(frozen=True)
class Rows(Workload):
    """With `depth`, the rows are those of a product over that many channels."""

    kind: str
    dtype: str
    rows: int
    width: int
    depth: int = 0

    def __str__(self) -> str:
        size = f"{self.rows}x{self.width}" + (f"x{self.depth}" if self.depth else "")
        return f"{self.shape.op} {self.dtype} {size} {self.kind}"

    @property
    def shape(self) -> ShapeClass:
        tunable = PRODUCT if self.depth else TUNABLE_OF_KIND[self.kind]
        return tunable.shape(DTYPES[self.dtype], self.width)

    def inputs(self, device: torch.device, values: bool = True) -> tuple[Tensor, Tensor | None]:
        draw = seeded_normal(device, values)

        def normal(*shape: int) -> Tensor:
            x = draw(*shape)
            if self.kind == "sum":  # The mean keeps a sum from cancelling.
                x += 0.5
            return x.to(DTYPES[self.dtype])

        if self.depth:
            return normal(self.rows, self.depth), normal(self.width, self.depth) / self.depth
        return normal(self.rows, self.width), None

    def _call(self, x: Tensor, weight: Tensor | None) -> Any:
        if self.kind in ("l2", "sum"):
            return normalize_rows(x, self.kind, weight)  # type: ignore[arg-type]
        return softmax(x) if self.kind == "softmax" else quantize_absmax(x)

    def prepare(self, device: torch.device, values: bool = True) -> Callable[[], Any]:
        inputs = self.inputs(device, values)
        return lambda: self._call(*inputs)

    def error(self, device: torch.device) -> float:
        def ends(x: Tensor) -> Tensor:
            count = min(_CHECKED_ROWS, max(2**20 // self.width, 1))
            return torch.cat([x[:count], x[-count:]]).cpu()

        x, weight = self.inputs(device)
        out = self._call(x, weight)
        if self.kind == "absmax":
            return absmax_error(ends(x), *map(ends, out))
        weight = None if weight is None else weight.cpu()
        plain = rows_by_definition(ends(x), self.kind, weight)
        exact = rows_by_definition(ends(x).double(), self.kind, weight)
        return reference.error_share(ends(out), plain, exact)

    def small(self) -> "Rows":
        return replace(self, rows=min(131, 2**17 // self.width + 2), width=max(self.width - 3, 1))

    def peer(self, device: torch.device) -> tuple[str, Callable[[], Any]]:
        x, weight = self.inputs(device)

        def call() -> Any:
            y = x if weight is None else F.linear(x, weight)
            if self.kind == "absmax":
                scale = y.abs().amax(-1, keepdim=True).float() / 127
                return (y / scale).round().to(torch.int8), scale
            if self.kind == "softmax":
                return y.softmax(-1)
            return F.normalize(y, dim=-1) if self.kind == "l2" else y / y.sum(-1, keepdim=True)

        return "PyTorch", call


class RowSuite(Suite):
    """The first of `kinds` is the one that is tuned."""

    def __init__(self, *kinds: str, depth: int = 0) -> None:
        super().__init__(PRODUCT if depth else TUNABLE_OF_KIND[kinds[0]])
        self.has_dot, self._kinds, self._depth = bool(depth), kinds, depth

    def _width(self, shape: ShapeClass) -> int:
        if shape.head_dim == LARGEST_INDEX:
            return 2048 if self._depth else 2**17
        return shape.head_dim

    def workload(self, shape: ShapeClass, size: Size | None = None) -> Workload:
        width = size.dim if size else self._width(shape)
        rows = size.batch * size.heads * size.len_q if size else 2**26 // width
        return Rows(self._kinds[0], shape.dtype, rows, width, self._depth)

    def variants(self, shape: ShapeClass) -> Iterator[Workload]:
        # Of the tiles of one size, the tallest has the most vectors of a value a row.
        width = NARROW + 1 if shape.head_dim == 4096 else self._width(shape)
        for kind in self._kinds:
            yield Rows(kind, shape.dtype, 3, width, self._depth)

    def cases(self) -> Iterator[Workload]:
        sizes = ((700, 3), (131, 100), (70, 700)) + (() if self._depth else ((3, 40001),))
        for index, (rows, width) in enumerate(sizes):
            for kind in self._kinds:
                yield Rows(kind, [*DTYPES][index % 3], rows, width, self._depth)


SUITES = [
    RowSuite("softmax"),
    RowSuite("l2", "sum"),
    RowSuite("absmax"),
    RowSuite("l2", "sum", depth=256),
]
