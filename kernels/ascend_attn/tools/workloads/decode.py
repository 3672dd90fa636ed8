"""Workloads of the hand-scheduled decode kernel."""

from collections.abc import Iterator
from dataclasses import replace

from ascend_attn.config.shapes import DTYPES, ShapeClass
from ascend_attn.launchers.portable.paged import PAGED, PAGED_INT8
from ascend_attn.launchers.scheduled.decode import DECODE, TOKENS
from ascend_attn.tools.workloads.base import Size, Suite, Workload
from ascend_attn.tools.workloads.serving import ROUGH, Cached

_HEAVY = ("packed", "window", "softcap", "alibi", "sinks")


class Decode(Cached):
    """`op` only says whether the cache is float or int8."""

    def __str__(self) -> str:
        return f"{super().__str__()} scheduled"

    @property
    def shape(self) -> ShapeClass:
        tokens = TOKENS[-1] if "invariant" in self.features else self.size.len_q
        return DECODE.shape(DTYPES[self.dtype], self.size.dim, "causal", tokens)

    def small(self) -> "Decode":
        size = self.size._replace(batch=2, len_k=1421)
        return replace(self, size=size, features=(*self.features, *ROUGH))


def _call(dtype: str, length: str, batch: int, len_k: int, *features: str) -> Decode:
    """Each class has one call, so that its cases and its variants share their kernels."""
    op, heads, len_q, page, own = {
        ("bf16", "short"): (PAGED_INT8, (16, 4), 1, 128, ()),
        ("bf16", "long"): (PAGED, (8, 2), 19, 128, ("invariant",)),
        ("fp16", "short"): (PAGED_INT8, (14, 2), 1, 0, ("static", "narrow_scales")),
        ("fp16", "long"): (PAGED, (8, 2), 7, 16, _HEAVY),
    }[dtype, length]
    size = Size(batch, *heads, len_q, len_k, 128)
    return Decode(op.name, dtype, size, page, (*own, *ROUGH, *features))


class DecodeSuite(Suite):
    reads_cache = True

    def workload(self, shape: ShapeClass, size: Size | None = None) -> Workload:
        typical = Size(32, 32, 8, 1 if shape.length == "short" else 4, 4096, 128)
        return Decode(PAGED.name, shape.dtype, size or typical)

    def variants(self, shape: ShapeClass) -> Iterator[Workload]:
        yield _call(shape.dtype, shape.length, 2, 600)

    def cases(self) -> Iterator[Workload]:
        for shape in self.tunable.shapes():
            yield _call(shape.dtype, shape.length, 3, 1100)
        yield _call("bf16", "short", 2, 4300, "whole")  # More steps than a ring has slots.
        yield _call("bf16", "short", 50, 200)  # Several tasks for each core.
        yield _call("bf16", "long", 1, 4100)
        yield _call("fp16", "long", 2, 1025, "split")


SUITES = [DecodeSuite(DECODE)]
