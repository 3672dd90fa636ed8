"""Launching `append_kv`."""

from collections.abc import Callable

import triton
from torch import Tensor

from ascend_attn.devices import Device, Run
from ascend_attn.kernels.append import append_tokens
from ascend_attn.launchers.cache import Cache, check_cache, dense_scale, scale_arguments, with_heads
from ascend_attn.launchers.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    LARGEST_INDEX,
    check_like,
    check_shape,
    exceeds,
)
from ascend_attn.launchers.plan import Tuned, planned
from ascend_attn.launchers.strides import has_dense_rows, stride_arguments, with_dense_rows
from ascend_attn.tuning.config import Config, Tunable

APPEND = Tunable(
    "append_kv", block_m=(1, 2, 4, 8, 16), head_dims=(512,), masks=("none",), lengths=(("any", 0),)
)


def _check_writable(name: str, tensor: Tensor, needs_dense_rows: bool) -> None:
    expanded = any(n > 1 and s == 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if (expanded and tensor.numel()) or (needs_dense_rows and not has_dense_rows(tensor)):
        rule = " and a dense last axis" if needs_dense_rows else ""
        raise ValueError(
            f"{name} has strides {tensor.stride()}; it is written in place, so it needs no "
            f"expanded axis{rule}"
        )


def check(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Cache:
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
        _check_writable(f"{name}_cache", stored, needs_dense_rows=True)
        if scale is not None and kind == "token":
            _check_writable(f"{name}_scale", scale, needs_dense_rows=False)
    rows = slots.numel() * cache.heads
    if exceeds(rows, LARGEST_INDEX):
        raise ValueError(f"k has {rows} rows over all tokens and heads; accepted: up to 2^30")
    return cache


@planned
def append_kv(
    device: Device,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Callable[..., None]:
    cache = check(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    if k.numel() == 0 or k_cache.numel() == 0:
        return lambda *tensors: None

    def as_bshd(x: Tensor) -> Tensor:
        x = with_dense_rows(x)
        return with_heads(x if slots.dim() == 2 else x[None])

    def width(dim: int) -> int:
        return dim if device.target.any_width else triton.next_power_of_2(dim)

    caches = {"k_cache": with_heads(k_cache), "v_cache": with_heads(v_cache)}
    arguments = {
        **stride_arguments("BSHD", k=as_bshd(k), v=as_bshd(v), **caches),
        **scale_arguments(k_scale=dense_scale(k_scale), v_scale=dense_scale(v_scale)),
        "length": slots.shape[-1],
        "kv_heads": cache.heads,
        "page_size": cache.page_size,
        "slots": cache.pages * cache.page_size,
        "D": cache.dim,
        "DV": cache.dim_v,
        "BLOCK_D": width(cache.dim),
        "BLOCK_DV": width(cache.dim_v),
        "K_SCALE": cache.k_scale,
        "V_SCALE": cache.v_scale,
        "TO_INT": device.target.to_int,
    }
    tokens = slots.numel()

    def bind(config: Config) -> Run:
        tasks = tokens * triton.cdiv(cache.heads, config.block_m)
        options = dict(config.options)
        return device.bind(
            append_tokens, "vector", options, **arguments, tasks=tasks, ROWS=config.block_m
        )

    launch = Tuned(device, APPEND.shape(k.dtype, max(cache.dim, cache.dim_v)), bind)

    def run(
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        new, scales = map(with_dense_rows, (k, v)), map(dense_scale, (k_scale, v_scale))
        launch(*new, k_cache, v_cache, slots.contiguous(), *scales)

    return run
