"""Workloads of top-k attention, and of hand-scheduled MLA."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ascend_attn.config.shapes import DTYPES, ShapeClass
from ascend_attn.launchers.portable.paged import MLA
from ascend_attn.launchers.scheduled.latent import LATENT, latent_shape
from ascend_attn.launchers.top_k import GATHER
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.base import Size, Suite, Workload
from ascend_attn.tools.workloads.serving import ROUGH, Cached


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
        return replace(self, size=size, features=(*self.features, *ROUGH), k=70)


class Latent(Cached):
    """A call for the hand-scheduled kernel."""

    @property
    def shape(self) -> ShapeClass:
        return latent_shape(DTYPES[self.dtype], self.size.batch, self.size.len_q * self.size.heads)

    def small(self) -> Cached:
        """A split has two steps, and the second is ragged."""
        size = self.size._replace(batch=min(self.size.batch, 2), len_k=1421)
        return replace(self, size=size, features=(*self.features, *ROUGH, "whole"))


class LatentTopK(TopK):
    """Top-k attention on the hand-scheduled kernel, to which each query is a request."""

    @property
    def shape(self) -> ShapeClass:
        return latent_shape(DTYPES[self.dtype], self.size.batch * self.size.len_q, self.size.heads)


class GatherSuite(Suite):
    has_dot = False
    reads_cache = True

    def workload(self, shape: ShapeClass, size: Size | None = None) -> Workload:
        return TopK(MLA.name, shape.dtype, size or Size(32, 16, 1, 1, 16384, shape.head_dim))

    def variants(self, shape: ShapeClass) -> Iterator[Workload]:
        size = Size(2, 16, 1, 2, 600, shape.head_dim)
        yield TopK(MLA.name, shape.dtype, size, 128, ("packed", "int64"), 200)

    def cases(self) -> Iterator[Workload]:
        size = Size(2, 16, 1, 2, 600, 512)
        yield TopK(MLA.name, "bf16", size, 128, ("packed", "int64", *ROUGH), 200)


_HEADS = {"tiny": 16, "short": 32, "medium": 64, "long": 128}


class LatentSuite(Suite):
    reads_cache = True

    def workload(self, shape: ShapeClass, size: Size | None = None) -> Workload:
        size = size or Size(32, _HEADS[shape.length], 1, 1, 4096, shape.head_dim)
        return Latent(MLA.name, shape.dtype, size)

    def variants(self, shape: ShapeClass) -> Iterator[Workload]:
        """Top-k is the heaviest, since it adds a bias. The dtype changes no buffer."""
        size = Size(2, _HEADS[shape.length], 1, 1, 600, shape.head_dim)
        if shape.dtype == "bf16":
            yield LatentTopK(MLA.name, shape.dtype, size, 128, ("packed", "int64"), 200)

    def cases(self) -> Iterator[Workload]:
        def case(batch: int, heads: int, len_q: int, len_k: int, *features: str) -> Workload:
            size = Size(batch, heads, 1, len_q, len_k, 512)
            return Latent(MLA.name, "bf16", size, 128, (*ROUGH, *features))

        # These share a kernel. They have steps of one tile, long splits, and many splits.
        yield case(2, 128, 1, 129)
        yield case(2, 16, 5, 4100, "whole")
        yield case(3, 48, 3, 1100)
        size = Size(3, 8, 1, 2, 1300, 512)
        yield Latent(MLA.name, "fp16", size, 16, (*ROUGH, "packed", "sinks", "split"))
        size = Size(2, 64, 1, 2, 1500, 512)
        yield LatentTopK(MLA.name, "bf16", size, 128, (*ROUGH, "packed", "int64", "whole"), 1100)


SUITES = [GatherSuite(GATHER), LatentSuite(LATENT)]
