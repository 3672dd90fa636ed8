"""Checking a KV cache and its scales, which attention and `append_kv` both take."""

from typing import NamedTuple

import torch
from torch import Tensor

from ascend_attn.launchers.checks import LARGEST_DIM, LARGEST_INT8_DIM, check_like, check_shape
from ascend_attn.launchers.strides import live_strides, with_dense_rows


class Cache(NamedTuple):
    """The checked sizes of a pair of caches."""

    pages: int
    page_size: int
    heads: int
    dim: int
    dim_v: int
    k_scale: str | None
    """ "channel" or "token" for an int8 cache."""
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
    accepted = f"fp32 {shapes['channel']} per channel, or {shapes['token']} per token"
    if scale is None:
        raise ValueError(f"{name} is None, but the cache is int8; accepted: {accepted}")
    check_like(name, scale, cache.device, torch.float32)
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
) -> Cache:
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
    return Cache(k.shape[0], k.shape[1], k.shape[2], k.shape[3], v.shape[3], *kinds)


def dense_scale(scale: Tensor | None) -> Tensor | None:
    """Scales per channel are read as rows. Those per token may have any strides."""
    return scale if scale is None or scale.dim() == 3 else with_dense_rows(scale)


def scale_arguments(**scales: Tensor | None) -> dict[str, int]:
    """The page, row and head strides of each tensor of scales, in elements."""
    arguments: dict[str, int] = {}
    for name, scale in scales.items():
        strides = (0, 0, 0) if scale is None else live_strides(scale)
        if len(strides) == 2:
            strides = (0, 0, strides[0])
        arguments |= {f"{name}_{axis}": n for axis, n in zip("bsh", strides, strict=True)}
    return arguments
