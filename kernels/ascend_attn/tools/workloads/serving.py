"""Workloads of attention over a KV cache, and of `append_kv`."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ascend_attn
from ascend_attn.config.shapes import DTYPES, TUNABLES, ShapeClass
from ascend_attn.launchers.append import APPEND
from ascend_attn.launchers.portable.paged import LONG_ROWS, MLA, PAGED, PAGED_INT8
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.base import Floor, Size, Suite, Workload, seeded_normal

ROPE = 64
INT8_CACHE_TOLERANCE = 0.004
"""The relative error allowed against the values that an int8 cache holds: two roundings to bf16."""
ROUGH = ("uneven", "junk")
"""The requests differ in length, and NaN follows each of them."""
_CHECKED_REQUESTS = 3


def _dequantized(cache: Tensor, scale: Tensor | None) -> Tensor:
    if scale is None:
        return cache
    return cache * (scale[..., None] if scale.dim() == 3 else scale).float()


@dataclass(frozen=True)
class Cached(Workload):
    """Requests over shuffled pages, or with a `page` of 0 over a contiguous cache."""

    op: str
    dtype: str
    size: Size
    page: int = 128
    features: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.op, self.dtype, str(self.size), f"page={self.page}", *self.features])

    @property
    def shape(self) -> ShapeClass:
        group = self.size.heads // (1 if self.op == MLA.name else self.size.kv_heads)
        rows = LONG_ROWS if "invariant" in self.features else self.size.len_q * group
        return TUNABLES[self.op].shape(DTYPES[self.dtype], self.size.dim, "causal", rows)

    @property
    def causal(self) -> bool:
        return True

    def inputs(self, device: torch.device, values: bool = True) -> dict[str, Any]:
        """The keywords of `paged_attention`. For MLA, q and k end in the rotary channels."""
        batch, heads, kv_heads, len_q, len_k, dim = self.size
        normal = seeded_normal(device, values)
        dtype, is_mla = DTYPES[self.dtype], self.op == MLA.name
        width = -(-len_k // self.page) if self.page else 1
        slots = batch * width, self.page or len_k, 1 if is_mla else kv_heads
        shorter = torch.arange(batch) * (len_k // (batch + 1)) * ("uneven" in self.features)
        call: dict[str, Any] = {
            "q": normal(batch, len_q, heads, dim + ROPE * is_mla, dtype=dtype),
            "k_cache": normal(*slots, dim + ROPE * is_mla, dtype=dtype),
            "cache_seqlens": (len_k - shorter).int().to(device),
        }
        call["v_cache"] = call["k_cache"][..., :dim] if is_mla else normal(*slots, dim, dtype=dtype)
        if self.page:
            order = torch.randperm(slots[0], generator=torch.Generator().manual_seed(0))
            call["block_table"] = order.view(batch, width).int().to(device)
        if self.op == PAGED_INT8.name:
            for name in "kv":
                cache = call[f"{name}_cache"]
                call[f"{name}_cache"] = (cache * 32).clamp(-127, 127).to(torch.int8)
                call[f"{name}_scale"] = self._scales(normal, slots)
        elif "junk" in self.features:  # In every slot past a length.
            unused = torch.arange(width * slots[1]) >= (len_k - shorter)[:, None]
            junk = torch.zeros(slots[:2], dtype=torch.bool)
            junk[order if self.page else slice(None)] = unused.view(slots[:2])
            for name in ("k_cache", "v_cache"):
                call[name].masked_fill_(junk.to(device)[..., None, None], math.nan)
        if "packed" in self.features:
            call["q"] = call["q"].flatten(0, 1)
            call["cu_seqlens_q"] = torch.arange(batch + 1, dtype=torch.int32, device=device) * len_q
        options: dict[str, dict[str, Any]] = {
            "window": {"window": (len_k // 3, 0)},
            "softcap": {"softcap": 30.0},
            "alibi": {"alibi_slopes": normal(heads).abs() / 16},
            "sinks": {"sinks": normal(heads)},
            "whole": {"num_splits": 1},
            "split": {"num_splits": 3},
            "hif8": {"p_format": "hif8"},
            "invariant": {"batch_invariant": True},
        }
        for feature in self.features:
            call |= options.get(feature, {})
        return call

    def _scales(self, normal: Callable[..., Tensor], slots: tuple[int, ...]) -> Tensor:
        """Of an int8 cache: per token, per channel if "static", or "per_tensor"."""
        channels = self.size.kv_heads, self.size.dim
        scales = normal(*(channels if "static" in self.features else slots))
        scales = normal(1) if "per_tensor" in self.features else scales
        stored = self.dtype if "narrow_scales" in self.features else "fp32"
        return ((scales.abs() + 1) / 64).to(DTYPES[stored])

    def seen(self, call: dict[str, Any], b: int) -> Tensor | None:
        """The mask of request `b`, if the call has one."""
        return None

    def _bound(self, call: dict[str, Any]) -> Callable[[], Tensor]:
        if self.op != MLA.name:
            return functools.partial(ascend_attn.paged_attention, **call)
        rest = {name: x for name, x in call.items() if name not in ("q", "k_cache", "v_cache")}
        halves = [y for x in ("q", "k_cache") for y in call[x].split([self.size.dim, ROPE], -1)]
        scale = (self.size.dim + ROPE) ** -0.5
        return functools.partial(ascend_attn.mla_attention, *halves, scale=scale, **rest)

    def prepare(self, device: torch.device, values: bool = True) -> Callable[[], Any]:
        return self._bound(self.inputs(device, values))

    def error(self, device: torch.device) -> float:
        call = self.inputs(device)
        rows = self.size.batch, self.size.len_q, self.size.heads, -1
        out, q = self._bound(call)().view(rows), call["q"].view(rows)
        shared = call.keys() & {"window", "softcap", "alibi_slopes", "sinks"}
        options = {name: call[name] for name in shared}
        options |= {"causal": True, "align": "bottom_right", "layout": "BSHD"}

        def keys(name: str, b: int) -> Tensor:
            pages = call["block_table"][b].long() if self.page else slice(b, b + 1)
            scale = call.get(f"{name}_scale")
            scale = scale if scale is None or scale.dim() != 3 else scale[pages]
            x = _dequantized(call[f"{name}_cache"][pages], scale)
            return x.flatten(0, 1)[None, : int(call["cache_seqlens"][b])]

        def error_of(b: int) -> float:
            tensors = q[b : b + 1], keys("k", b), keys("v", b), self.seen(call, b)
            exact, _ = reference.attention(*tensors, **options)
            if self.op == PAGED_INT8.name:
                return reference.relative_error(out[b], exact) / INT8_CACHE_TOLERANCE
            plain, _ = reference.attention(*tensors, **options, dtype=out.dtype)
            return reference.error_share(out[b], plain, exact)

        return reference.worst(map(error_of, range(self.size.batch)[-_CHECKED_REQUESTS:]))

    def small(self) -> "Cached":
        _, heads, kv_heads, len_q, _, dim = self.size
        size = Size(2, heads // kv_heads, 1, min(len_q, 19), 397, dim)
        return replace(self, size=size, features=(*self.features, "uneven"))

    def peer(self, device: torch.device) -> tuple[str, Callable[[], Any]] | None:
        if self.op != PAGED.name or self.features or self.size.len_q > 1 or device.type == "npu":
            return None
        call = replace(self, page=0).inputs(device)
        q, k, v = (call[name].transpose(1, 2) for name in ("q", "k_cache", "v_cache"))
        return "SDPA", lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


class CachedSuite(Suite):
    reads_cache = True

    def _call(self, shape: ShapeClass, len_q: int, page: int, *features: str) -> Cached:
        heads = 4 if shape.op != MLA.name else 16 // len_q if shape.length == "short" else 128
        size = Size(2, heads, 1, len_q, 600, shape.head_dim)
        return Cached(shape.op, shape.dtype, size, page, features)

    def workload(self, shape: ShapeClass, size: Size | None = None) -> Workload:
        if shape.op == MLA.name:
            typical = Size(32, 16 if shape.length == "short" else 128, 1, 1, 4096, shape.head_dim)
        else:
            batch, len_q = (32, 1) if shape.length == "short" else (2, 512)
            typical = Size(batch, 32, 8, len_q, 4096, shape.head_dim)
        return Cached(shape.op, shape.dtype, size or typical)

    def variants(self, shape: ShapeClass) -> Iterator[Workload]:
        is_short = shape.length == "short"
        extra = "hif8" if shape.op == MLA.name else "alibi"
        heaviest = ("packed", "window", "softcap", "sinks", "split", extra)
        len_q = 2 if is_short else 9
        # Each page of a tile is unrolled, so small pages are slow to compile.
        is_common = shape.dtype == "bf16" and shape.head_dim == self.tunable.head_dims[0]
        if shape.dtype == "fp16":
            yield self._call(shape, len_q, 0, "static", *heaviest)
        else:
            yield self._call(shape, len_q, 128, *heaviest)
        if is_common:
            yield self._call(shape, 1 if is_short else len_q, 128, "whole")
        if is_common and is_short:
            yield self._call(shape, 1, 16, "split")

    def cases(self) -> Iterator[Workload]:
        op = self.tunable.name
        dim, kv_heads = (512, 1) if op == MLA.name else (128, 2)

        def case(len_q: int, page: int, *features: str, dtype: str = "bf16") -> Cached:
            size = Size(2, 8, kv_heads, len_q, 333, dim)
            return Cached(op, dtype, size, page, (*features, *ROUGH))

        yield case(1, 128, "whole")
        yield case(1, 16, "split", dtype="fp16")
        yield case(3, 0, "static", "window", "sinks")
        yield case(21, 64, "packed", "softcap", *(() if op == MLA.name else ("alibi",)))
        if op == PAGED.name:
            yield case(1, 128, "packed", "invariant")
        if op == PAGED_INT8.name:
            yield case(1, 128, "narrow_scales")
            yield case(2, 128, "per_tensor", "narrow_scales", dtype="fp16")

    def floor(self, shape: ShapeClass) -> Floor:
        return Floor() if shape.dtype == "fp32" else Floor(True, True, True)


@dataclass(frozen=True)
class Append(Workload):
    """`size.len_q` new tokens a request. `scales` is "float", "token", "channel" or "tensor"."""

    dtype: str
    size: Size
    scales: str = "float"
    scale_dtype: str = "fp32"

    def __str__(self) -> str:
        narrow = "" if self.scale_dtype == "fp32" else f" in {self.scale_dtype}"
        return f"{APPEND.name} {self.dtype} {self.size} {self.scales}{narrow}"

    @property
    def shape(self) -> ShapeClass:
        return APPEND.shape(DTYPES[self.dtype], self.size.dim)

    def inputs(self, device: torch.device, values: bool = True) -> dict[str, Any]:
        normal, dtype = seeded_normal(device, values), DTYPES[self.dtype]
        tokens, row = self.size.batch * self.size.len_q, (self.size.kv_heads, self.size.dim)
        pages = tokens // 8 + 1, 16
        order = torch.randperm(math.prod(pages), generator=torch.Generator().manual_seed(0))
        call = {"slots": order[:tokens].to(device)}
        for name in "kv":
            call[name] = normal(tokens, *row, dtype=dtype)
            stored = dtype if self.scales == "float" else torch.int8
            call[f"{name}_cache"] = torch.zeros((*pages, *row), dtype=stored, device=device)
            if self.scales != "float":
                sizes = {"tensor": (1,), "channel": row, "token": (*pages, row[0])}[self.scales]
                scales = (normal(*sizes).abs() + 1) / 16
                call[f"{name}_scale"] = scales.to(DTYPES[self.scale_dtype])
        return call

    def prepare(self, device: torch.device, values: bool = True) -> Callable[[], Any]:
        return functools.partial(ascend_attn.append_kv, **self.inputs(device, values))

    def error(self, device: torch.device) -> float:
        call = self.inputs(device)
        ascend_attn.append_kv(**call)
        errors = []
        for name in "kv":
            scale, new = call.get(f"{name}_scale"), call[name].float()
            want = torch.zeros(call[f"{name}_cache"].shape, device=device).flatten(0, 1)
            want[call["slots"]] = new
            got = _dequantized(call[f"{name}_cache"], scale).flatten(0, 1)
            step = new.abs().max() / 127 if scale is None or scale.dim() == 3 else scale.float()
            # A 16-bit scale per token is rounded too.
            rounding = 1 + torch.finfo(DTYPES[self.scale_dtype]).eps
            allowed = 1e-30 if scale is None else 0.501 * step * rounding
            errors.append(float(((got - want).abs() / allowed).max()))
        return reference.worst(errors)

    def small(self) -> "Append":
        return replace(self, size=self.size._replace(batch=1, len_q=5))


class AppendSuite(Suite):
    has_dot = False

    def workload(self, shape: ShapeClass, size: Size | None = None) -> Workload:
        return Append(shape.dtype, size or Size(8, 8, 8, 1024, 1024, 128), "token")

    def variants(self, shape: ShapeClass) -> Iterator[Workload]:
        for scales, dim in (("float", 512), ("token", 256), ("channel", 256)):
            yield Append(shape.dtype, Size(1, 3, 3, 5, 5, dim), scales)

    def cases(self) -> Iterator[Workload]:
        for scales in ("float", "token", "channel"):
            yield Append("bf16", Size(2, 3, 3, 7, 7, 128), scales)
        for scales, dtype in (("token", "fp16"), ("token", "bf16"), ("tensor", "bf16")):
            yield Append("bf16", Size(2, 3, 3, 7, 7, 128), scales, dtype)


SUITES = [*map(CachedSuite, (PAGED, PAGED_INT8, MLA)), AppendSuite(APPEND)]
