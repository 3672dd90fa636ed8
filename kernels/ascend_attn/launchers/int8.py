"""Launching int8 attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_attn.devices import Device
from ascend_attn.devices.cuda import describe_blocks
from ascend_attn.kernels.int8 import int8_forward
from ascend_attn.launchers import masks, packing, quantize
from ascend_attn.launchers.checks import LARGEST_INT8_DIM, check_pv
from ascend_attn.launchers.plan import Tuned, planned
from ascend_attn.launchers.problem import Problem, Result, check_problem
from ascend_attn.launchers.quantize import HEAD_DIMS, INT8_KEY_TILE, Packed, padded_dim
from ascend_attn.launchers.scores import without_keys
from ascend_attn.launchers.strides import stride_arguments, without_data
from ascend_attn.tuning.config import MASKS, Config, Tunable

INT8 = {
    pv: Tunable(
        name,
        block_m=(16, 32, 64, 128, 256),
        block_n=(INT8_KEY_TILE,),
        head_dims=HEAD_DIMS,
        masks=tuple(kind for kind in MASKS if kind != "bias"),
    )
    for pv, name in {"int8": "int8_attention", "float": "int8_attention_float_pv"}.items()
}


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    pv: str = "int8",
    layout: str = "BHSD",
    **options: Any,
) -> Problem:
    keys = quantize.check(k, v, pv=pv, layout=layout)
    return check_problem(q, keys, attn_mask, layout=layout, **options)


def check_varlen(
    q: Tensor, k: Tensor, v: Tensor, *index: Tensor | None, pv: str = "int8", **options: Any
) -> Problem:
    check_pv(pv)
    return packing.check_packed(q, k, v, (*index, None, None)[:4], LARGEST_INT8_DIM, **options)


def check_prequantized(
    q: Tensor, kv: Sequence[Tensor], attn_mask: Tensor | None = None, **options: Any
) -> Problem:
    """The kernel trusts the sizes of `kv`, so they have to be what `quantize_kv` gives."""
    if len(kv) == len(Packed._fields) and kv[0].dim() == 6:
        packed = Packed(*kv)
        key_mask = packed.key_bias if packed.has_key_mask else None
        expected = Packed.empty(torch.empty(0, device="meta"), packed.keys, packed.pv, key_mask)
        if all(
            have.shape == want.shape
            and have.dtype == want.dtype
            and have.device == kv[0].device
            and have.is_contiguous()
            for have, want in zip(kv, expected, strict=True)
        ):
            return check_problem(q, packed.keys, attn_mask, **options)
    raise ValueError("kv is not what quantize_kv returned; pass its result unchanged")


def _kept_keys(mask: Tensor, kv_heads: int) -> Tensor:
    """The keys that a key mask leaves to at least one query head of their group."""
    mask = masks.compact(mask)
    kept = mask if mask.dtype == torch.bool else mask != -math.inf
    return kept if kept.shape[1] == 1 else kept.unflatten(1, (kv_heads, -1)).any(2)


@planned
def int8_attention(
    device: Device,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    pv: str = "int8",
    **options: Any,
) -> Callable[..., Result]:
    problem = check(q, k, v, attn_mask, pv=pv, **options)
    if 0 in problem.scores_shape:
        return lambda q, *_: without_keys(problem.empty_outputs(q))
    removes_keys = masks.mask_form(attn_mask) == "key"
    # The mask itself goes to the kernel, so the bias that `quantize_kv` keeps is not needed.
    attend = _plan_attention(device, problem, q, pv, attn_mask, key_bias=False)

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Result:
        kept = _kept_keys(mask, problem.keys.heads) if mask is not None and removes_keys else None
        return attend(q, quantize.quantize_kv(k, v, kept, pv=pv, layout=problem.layout), mask)

    return run


@planned
def int8_attention_varlen(
    device: Device,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *index: Tensor | None,
    pv: str = "int8",
    **options: Any,
) -> Callable[..., Result]:
    problem = check_varlen(q, k, v, *index, pv=pv, **options)
    if 0 in problem.scores_shape:
        return lambda q, *_: without_keys(problem.empty_outputs(q))
    quantize_kv = quantize.plan_kv(device, problem.keys, k, v, pv, "THD", False, problem)
    attend = _plan_attention(device, problem, q, pv, None, key_bias=False)

    def run(q: Tensor, k: Tensor, v: Tensor, *index: Tensor | None) -> Result:
        index = (*index, None, None)[:4]  # The dispatcher leaves out trailing defaults.
        return attend(q, quantize_kv(k, v, None, index), None, index)

    return run


@planned
def _prequantized(
    device: Device, q: Tensor, attn_mask: Tensor | None, *kv: Tensor, **options: Any
) -> Callable[..., Result]:
    problem = check_prequantized(q, kv, attn_mask, **options)
    if 0 in problem.scores_shape:
        return lambda q, *_: without_keys(problem.empty_outputs(q))
    packed = Packed(*kv)
    attend = _plan_attention(device, problem, q, packed.pv, attn_mask, packed.has_key_mask)
    return lambda q, mask, *kv: attend(q, Packed(*kv), mask)


def int8_attention_prequantized(
    q: Tensor, kv: Sequence[Tensor], attn_mask: Tensor | None = None, **options: Any
) -> Result:
    return _prequantized(q, attn_mask, *kv, **options)


def _plan_attention(
    device: Device, problem: Problem, q: Tensor, pv: str, attn_mask: Tensor | None, key_bias: bool
) -> Callable[..., Result]:
    target, keys, integer = device.target, problem.keys, pv == "int8"
    mask = without_data(attn_mask)
    form = masks.mask_form(mask)
    kind = masks.mask_kind(problem, form or ("key" if key_bias else None))
    dim, dim_v = padded_dim(keys.dim), padded_dim(keys.dim_v)
    longest = None if problem.packing is None else problem.packing.longest_k
    lengths = packing.Pass(1, keys.length, keys.length if longest is None else longest)
    shape = INT8[pv].shape(keys.dtype, max(dim, dim_v), kind, lengths.typical)
    q_rows = quantize.Rows(target, q)
    biased = mask is not None and mask.is_floating_point()
    v_transposed = integer and not target.is_ascend
    v_tile = [dim_v, INT8_KEY_TILE] if v_transposed else [INT8_KEY_TILE, dim_v]
    out, _ = problem.empty_outputs(torch.empty(0, dtype=keys.dtype, device="meta"))

    def bind(config: Config) -> Callable[..., Result]:
        load = "descriptor" if config.descriptors and target.descriptors else "whole"
        # Whole blocks for this kernel and for the quantiser, whose blocks divide a key tile.
        q_tile = max(config.block_m, INT8_KEY_TILE)
        tables = packing.bind_tables(device, problem, config.block_m, lengths)
        launch = device.bind(
            int8_forward,
            "cube",
            dict(config.options),
            **stride_arguments(problem.layout, out=out),
            **problem.walk(config.block_m),
            **masks.mask_arguments(mask, problem, config),
            DV=keys.dim_v,
            BLOCK_D=dim,
            BLOCK_DV=dim_v,
            BLOCK_M=config.block_m,
            BLOCK_N=INT8_KEY_TILE,
            Q_TILE=q_tile,
            LOAD=load,
            SCALE_AT="scores" if target.is_ascend or biased else "exponent",
            BYPASS=config.bypass,
            TO_FLOAT=target.to_float,
            TO_INT=target.to_int,
            V_TRANSPOSED=v_transposed,
        )

        quantize_q = quantize.plan_q(device, problem, q_rows, q_tile)

        def blocks(buffer: Tensor, rows: int, cols: int) -> Any:
            return describe_blocks(buffer, rows, cols) if load == "descriptor" else buffer

        def run(q: Tensor, kv: Packed, mask: Tensor | None, index: packing.Index = ()) -> Result:
            out, lse = problem.empty_outputs(q)
            if index:  # No task takes an unused token.
                without_keys((out, lse))
            launch(
                *quantize_q(q, kv.k_mean, index),
                blocks(kv.k, INT8_KEY_TILE, dim),
                kv.k_scale,
                blocks(kv.v, *v_tile),
                *((kv.v_scale, kv.v_sums, kv.v_size) if integer else (None, None, None)),
                out,
                lse,
                kv.key_bias if key_bias else None,
                None if mask is None else masks.kernel_mask(mask, problem, config),
                masks.edge_table(device, keys.device, config),
                *tables(index),
            )
            return out, lse

        return run

    return Tuned(device, shape, bind)
