"""Launching flash attention."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from ascend_attn.devices import Device, Target
from ascend_attn.devices.cuda import describe_tiles
from ascend_attn.kernels.flash import flash_forward
from ascend_attn.launchers import masks
from ascend_attn.launchers.plan import Tuned, planned
from ascend_attn.launchers.problem import (
    Problem,
    bhsd,
    check_keys,
    check_problem,
    check_score_options,
)
from ascend_attn.launchers.strides import has_dense_rows, stride_arguments
from ascend_attn.tuning.config import SMALLEST_TILE, Config, Tunable

Result = tuple[Tensor, Tensor]
_LARGEST_FAST_CAP = 256.0
FLASH = Tunable(
    "flash_attention", block_m=(16, 32, 64, 128, 256), block_n=(16, 32, 64, 128, 256, 512)
)


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    softcap: float | None = None,
    layout: str = "BHSD",
    **options: Any,
) -> Problem:
    keys = check_keys(k, v, layout, largest_dim=512)
    problem = check_problem(q, keys, attn_mask, layout=layout, **options)
    check_score_options(problem, softcap, alibi_slopes, sinks)
    return problem


def without_keys(problem: Problem, like: Tensor, sinks: Tensor | None = None) -> Result:
    """The result when there is no score to compute."""
    out, lse = problem.empty_outputs(like)
    return out.zero_(), lse.fill_(-math.inf) if sinks is None else lse.copy_(sinks[:, None])


def _tile_width(target: Target, dim: int) -> int:
    # Triton-Ascend 3.2.2 fails on loads that mask the head dimension, and needs none.
    return dim if target.any_width else max(triton.next_power_of_2(dim), SMALLEST_TILE)


def _scale_at(target: Target, problem: Problem, biased: bool) -> str:
    """The cheapest place to apply the scale that cannot overflow."""
    if target.is_ascend:
        return "query" if abs(problem.scale) <= 1 else "scores"
    exact = biased or problem.keys.dtype == torch.float32
    return "exponent" if 1e-20 < problem.scale < 1e20 and not exact else "scores"


def _descriptor_strides(tensor: Tensor, layout: str) -> list[int] | None:
    """A tensor's strides for a descriptor, if it is aligned well enough to have one."""
    sizes, strides = bhsd(tensor.shape, layout), bhsd(tensor.stride(), layout)
    live = [stride if size > 1 else 16 for size, stride in zip(sizes[:3], strides, strict=False)]
    aligned = all(stride > 0 and stride * tensor.element_size() % 16 == 0 for stride in live)
    return [*live, 1] if aligned and tensor.data_ptr() % 16 == 0 and sizes[3] <= 256 else None


@planned
def flash_attention(
    device: Device,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> Callable[..., Result]:
    problem = check(q, k, v, attn_mask, alibi_slopes, sinks, **options)
    if 0 in problem.scores_shape:
        return lambda q, k, v, mask=None, slopes=None, sinks=None: without_keys(problem, q, sinks)
    if not all(map(has_dense_rows, (q, k, v))):
        return lambda q, k, v, *rest: flash_attention(
            *(x if has_dense_rows(x) else x.contiguous() for x in (q, k, v)), *rest, **options
        )

    target, keys, layout = device.target, problem.keys, problem.layout
    softcap = options.get("softcap")
    mask = masks.without_data(attn_mask)
    biased = softcap is not None or alibi_slopes is not None
    kind = masks.mask_kind(problem, masks.mask_form(mask), biased)
    shape = FLASH.shape(keys.dtype, max(keys.dim, keys.dim_v), kind, keys.length)
    block_d, block_dv = _tile_width(target, keys.dim), _tile_width(target, keys.dim_v)
    out, _ = problem.empty_outputs(torch.empty(0, dtype=keys.dtype, device="meta"))
    arguments = stride_arguments(layout, q=q, k=k, v=v, out=out) | {
        "slopes_b": problem.heads if alibi_slopes is not None and alibi_slopes.dim() == 2 else 0,
        "position": problem.position,
        "scale": float(problem.scale),
        "softcap": softcap,
        "D": keys.dim,
        "DV": keys.dim_v,
        "BLOCK_D": block_d,
        "BLOCK_DV": block_dv,
        "SCALE_AT": _scale_at(
            target, problem, biased or (mask is not None and mask.is_floating_point())
        ),
        "PRECISE_CAP": softcap is not None
        and (keys.dtype == torch.float32 or softcap > _LARGEST_FAST_CAP),
    }
    by_dot = arguments["SCALE_AT"] == "exponent" and masks.mask_form(mask) == "key"
    k_shape, v_shape = list(bhsd(k.shape, layout)), list(bhsd(v.shape, layout))
    k_strides, v_strides = _descriptor_strides(k, layout), _descriptor_strides(v, layout)

    def bind(config: Config) -> Callable[..., Result]:
        if config.descriptors and target.descriptors and k_strides and v_strides:
            load = "descriptor"
        elif not target.is_ascend:
            load = "masked"
        else:
            inside = shape.length != "short" and keys.length >= config.block_n
            load = "whole" if inside else "staged"
        launch = device.bind(
            flash_forward,
            "cube",
            dict(config.options),
            **arguments,
            **problem.walk(config.block_m),
            **masks.mask_arguments(mask, problem, config, by_dot),
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            LOAD=load,
            BYPASS=config.bypass,
        )

        def run(
            q: Tensor,
            k: Any,
            v: Any,
            mask: Tensor | None = None,
            slopes: Tensor | None = None,
            sinks: Tensor | None = None,
        ) -> Result:
            out, lse = problem.empty_outputs(q)
            if load == "descriptor":
                k = describe_tiles(k, k_shape, k_strides, [1, 1, config.block_n, block_d])
                v = describe_tiles(v, v_shape, v_strides, [1, 1, config.block_n, block_dv])
            launch(
                q,
                k,
                v,
                out,
                lse,
                None if mask is None else masks.kernel_mask(mask, problem, config, by_dot),
                masks.edge_table(device, keys.device, config),
                None if slopes is None else slopes.float().contiguous(),
                None if sinks is None else sinks.float().contiguous(),
            )
            return out, lse

        return run

    return Tuned(device, shape, bind)
