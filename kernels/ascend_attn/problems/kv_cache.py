"""Checking a KV cache and its scales, which attention and `append_kv` both take."""

from typing import NamedTuple

import torch
from torch import Tensor

from ascend_attn.problems.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    LARGEST_DIM,
    LARGEST_INDEX,
    LARGEST_INT8_DIM,
    check_like,
    check_shape,
    exceeds,
    has_dense_rows,
)


class CacheSizes(NamedTuple):
    """The checked sizes of a pair of caches."""

    pages: int
    page_size: int
    heads: int
    dim: int
    dim_v: int
    k_scale: str | None
    """ "tensor", "channel" or "token" for an int8 cache."""
    v_scale: str | None

    @property
    def is_int8(self) -> bool:
        return self.k_scale is not None


def with_heads(cache: Tensor) -> Tensor:
    """A latent or rotary cache may leave out the axis of its one head."""
    return cache.unsqueeze(2) if cache.dim() == 3 else cache


def _scale_kind(name: str, scale: Tensor | None, cache: Tensor) -> str | None:
    if cache.dtype != torch.int8:
        if scale is not None:
            raise ValueError(
                f"{name} is given, but the cache is {cache.dtype}; scales are for int8"
            )
        return None
    shapes = {"channel": tuple(cache.shape[2:]), "token": tuple(cache.shape[:3])}
    accepted = (
        f"() or (1,) per tensor, {shapes['channel']} per channel, {shapes['token']} per token"
    )
    if scale is None:
        raise ValueError(f"{name} is None, but the cache is int8; accepted: {accepted}")
    check_like(name, scale, cache.device, *FLOAT_DTYPES)
    if tuple(scale.shape) in ((), (1,)):
        return "tensor"
    kind = "channel" if scale.dim() == 2 else "token"
    if tuple(scale.shape) != shapes[kind]:
        raise ValueError(f"{name} has shape {tuple(scale.shape)}; accepted: {accepted}")
    return kind


def check_cache(
    like: Tensor,
    k: Tensor,
    v: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    names: tuple[str, str] = ("k_cache", "v_cache"),
) -> CacheSizes:
    """Caches that serve float tensors such as `like`."""
    check_like(names[0], k, like.device, like.dtype, torch.int8)
    check_like(names[1], v, like.device, k.dtype)
    axes = "[pages, page_size, Hkv, D]"
    check_shape(names[0], k, axes, None, None, None, None)
    check_shape(names[1], v, axes, *k.shape[:3], None)
    largest = LARGEST_INT8_DIM if k.dtype == torch.int8 else LARGEST_DIM
    for name, cache in zip(names, (k, v), strict=True):
        if not 1 <= cache.shape[3] <= largest:
            raise ValueError(
                f"{name} has head size {cache.shape[3]}; accepted in {k.dtype}: 1 to {largest}"
            )
    kinds = _scale_kind("k_scale", k_scale, k), _scale_kind("v_scale", v_scale, v)
    return CacheSizes(k.shape[0], k.shape[1], k.shape[2], k.shape[3], v.shape[3], *kinds)


def check_writable(name: str, tensor: Tensor, needs_dense_rows: bool) -> None:
    expanded = any(n > 1 and s == 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if (expanded and tensor.numel()) or (needs_dense_rows and not has_dense_rows(tensor)):
        rule = " and a dense last axis" if needs_dense_rows else ""
        raise ValueError(
            f"{name} has strides {tensor.stride()}; it is written in place, so it needs no "
            f"expanded axis{rule}"
        )


def check_append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> CacheSizes:
    check_like("k", k, k.device, *FLOAT_DTYPES)
    check_like("v", v, k.device, k.dtype)
    check_like("slots", slots, k.device, *INDEX_DTYPES)
    if slots.dim() not in (1, 2):
        raise ValueError(f"slots has shape {tuple(slots.shape)}; accepted: [tokens] or [B, S]")
    cache = check_cache(k, with_heads(k_cache), with_heads(v_cache), k_scale, v_scale)
    for name, new, stored, scale, kind in (
        ("k", k, k_cache, k_scale, cache.k_scale),
        ("v", v, v_cache, v_scale, cache.v_scale),
    ):
        if cache.is_int8:
            check_shape(f"{name}_cache", stored, "in int8, [pages, page_size, Hkv, D]", *[None] * 4)
        axes = f"[*slots.shape, *{name}_cache.shape[2:]]"
        check_shape(name, new, axes, *slots.shape, *stored.shape[2:])
        check_writable(f"{name}_cache", stored, needs_dense_rows=True)
        if scale is not None and kind == "token":
            check_writable(f"{name}_scale", scale, needs_dense_rows=False)
    rows = slots.numel() * cache.heads
    if exceeds(rows, LARGEST_INDEX):
        raise ValueError(f"k has {rows} rows over all tokens and heads; accepted: up to 2^30")
    return cache
