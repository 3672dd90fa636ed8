"""Workloads of top-k attention."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_attn.config.shapes import DTYPES, ShapeClass
from ascend_attn.launchers.gather import GATHER
from ascend_attn.launchers.paged import MLA
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.base import Size, Suite, Workload
from ascend_attn.tools.workloads.serving import Cached


@dataclass(frozen=True)
class TopK(Cached):
    """Each query picks `k` positions. With "junk", some lie before or behind its request."""

    k: int = 2048

    def __str__(self) -> str:
        return f"{super().__str__()} k={self.k}"

    @property
    def shape(self) -> ShapeClass:
        return GATHER.shape(DTYPES[self.dtype], self.size.dim)

    def inputs(self, device: torch.device, values: bool = True) -> dict[str, Any]:
        call, dice = super().inputs(device, values), torch.Generator().manual_seed(0)
        rows, spare = call["q"].shape[:-2], self.size.len_k // 8 * ("junk" in self.features)
        choices = max(self.size.len_k + 2 * spare, self.k)
        picks = [torch.randperm(choices, generator=dice)[: self.k] for _ in range(rows.numel())]
        dtype = torch.int64 if "int64" in self.features else torch.int32
        return call | {"indices": (torch.stack(picks) - spare).view(*rows, -1).to(device, dtype)}

    def seen(self, call: dict[str, Any], b: int) -> Tensor:
        picks = call["indices"].view(self.size.batch, self.size.len_q, -1)[b]
        return reference.picked(picks, int(call["cache_seqlens"][b]))

    def small(self) -> Cached:
        size = self.size._replace(batch=2, heads=16, len_q=1, len_k=397)
        return TopK(self.op, self.dtype, size, self.page, (*self.features, "uneven", "junk"), 70)


class GatherSuite(Suite):
    has_dot = False

    def workload(self, shape: ShapeClass, size: Size | None = None) -> Workload:
        return TopK(MLA.name, shape.dtype, size or Size(32, 16, 1, 1, 16384, shape.head_dim))

    def variants(self, shape: ShapeClass) -> Iterable[Workload]:
        size = Size(2, 16, 1, 2, 600, shape.head_dim)
        yield TopK(MLA.name, shape.dtype, size, 128, ("ragged", "int64"), 200)

    def cases(self) -> Iterator[Workload]:
        size = Size(2, 16, 1, 2, 600, 512)
        yield TopK(MLA.name, "bf16", size, 128, ("ragged", "int64", "uneven", "junk"), 200)


SUITES = [GatherSuite(GATHER)]
