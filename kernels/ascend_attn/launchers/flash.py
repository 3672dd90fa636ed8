"""Launching flash attention's forward pass, on a dense batch or on packed sequences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_attn.devices import Device
from ascend_attn.kernels.flash import flash_forward
from ascend_attn.launchers import masks, packing
from ascend_attn.launchers.checks import LARGEST_DIM, check_p_format
from ascend_attn.launchers.dropout import check_dropout
from ascend_attn.launchers.operands import Streamed
from ascend_attn.launchers.plan import Tuned, planned
from ascend_attn.launchers.problem import (
    Problem,
    Result,
    check_keys,
    check_problem,
    check_score_options,
)
from ascend_attn.launchers.scores import per_head, score_arguments, without_keys
from ascend_attn.launchers.strides import (
    has_dense_rows,
    stride_arguments,
    with_dense_rows,
    without_data,
)
from ascend_attn.tuning.config import Config, Tunable

FLASH = Tunable(
    "flash_attention", block_m=(16, 32, 64, 128, 256), block_n=(16, 32, 64, 128, 256, 512)
)
# For dropout and `p_format`, whose work on the weights needs smaller tiles.
DROPOUT = Tunable(
    "flash_attention_dropout",
    block_m=(16, 32, 64, 128),
    block_n=(16, 32, 64, 128),
    head_dims=(128, 256, 512),
    masks=("dense",),
    lengths=(("short", 0), ("long", 128)),
)


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    seed: Tensor | None = None,
    *index: Tensor | None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    p_format: str | None = None,
    layout: str = "BHSD",
    **options: Any,
) -> Problem:
    if index:
        problem = packing.check_packed(q, k, v, index, LARGEST_DIM, **options)
    else:
        keys = check_keys(k, v, layout, LARGEST_DIM)
        problem = check_problem(q, keys, attn_mask, layout=layout, **options)
    check_score_options(problem, softcap, alibi_slopes, sinks)
    check_dropout(dropout_p, seed, problem.keys.device)
    check_p_format(p_format)
    return problem


@planned
def flash_attention(
    device: Device,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    seed: Tensor | None = None,
    *index: Tensor | None,
    **options: Any,
) -> Callable[..., Result]:
    problem = check(q, k, v, attn_mask, alibi_slopes, sinks, seed, *index, **options)
    if 0 in problem.scores_shape:
        return lambda q, k, v, mask=None, slopes=None, sinks=None, *_: without_keys(
            problem.empty_outputs(q), sinks
        )
    if not all(map(has_dense_rows, (q, k, v))):
        return lambda q, k, v, *rest: flash_attention(
            *map(with_dense_rows, (q, k, v)), *rest, **options
        )

    target, keys, p_format = device.target, problem.keys, options.get("p_format")
    mask = without_data(attn_mask)
    if seed is None and p_format is None:
        biased = options.get("softcap") is not None or alibi_slopes is not None
        tunable, kind = FLASH, masks.mask_kind(problem, masks.mask_form(mask), biased)
    else:
        tunable, kind = DROPOUT, "dense"
    out, _ = problem.empty_outputs(torch.empty(0, dtype=keys.dtype, device="meta"))
    arguments = stride_arguments(problem.layout, q=q, k=k, v=v, out=out)
    arguments |= score_arguments(target, problem, mask, alibi_slopes, options)
    by_key = masks.mask_form(mask) == "key"
    direct = by_key and arguments["SCALE_AT"] == "exponent" and target.assembly
    # A key mask's padding removes the tail, but not the keys that Ascend's first tile repeats.
    edges = target.is_ascend or not by_key or (problem.left, problem.right) != (None, None)
    wide_weights = keys.dtype == torch.bfloat16 and p_format is None
    fused = wide_weights and arguments["SCALE_AT"] == "scores" and not target.is_ascend
    streamed = Streamed(target, problem.layout, k, v)

    def plan_pass(lengths: packing.Pass) -> Callable[..., Result]:
        shape = tunable.shape(keys.dtype, max(keys.dim, keys.dim_v), kind, lengths.typical)

        def bind(config: Config) -> Callable[..., Result]:
            load, describe = streamed.bind(shape, config, lengths)
            tables = packing.bind_tables(device, problem, config.block_m, lengths)
            compile_options = dict(config.options)
            if config.descriptors and describe is None:
                compile_options.pop("maxnreg", None)  # Pointers take registers of their own.
            launch = device.bind(
                flash_forward,
                "cube",
                compile_options,
                **arguments,
                **problem.walk(config.block_m),
                **masks.mask_arguments(mask, problem, config, direct),
                BLOCK_M=config.block_m,
                BLOCK_N=config.block_n,
                LOAD=load,
                FUSED=fused,
                EDGES=edges,
                BYPASS=config.bypass,
                P_FORMAT=p_format,
            )

            def run(
                q: Tensor,
                k: Any,
                v: Any,
                mask: Tensor | None = None,
                slopes: Tensor | None = None,
                sinks: Tensor | None = None,
                seed: Tensor | None = None,
                index: packing.Index = (),
                result: Result | None = None,
            ) -> Result:
                out, lse = result or problem.empty_outputs(q)
                if describe is not None:
                    k, v = describe(k, v)
                spans, owners = tables(index) if index else (None, None)
                launch(
                    q,
                    k,
                    v,
                    out,
                    lse,
                    None if mask is None else masks.kernel_mask(mask, problem, config),
                    masks.edge_table(device, keys.device, config),
                    per_head(slopes),
                    per_head(sinks),
                    None if seed is None else seed.contiguous(),
                    spans,
                    owners,
                )
                return out, lse

            return run

        return Tuned(device, shape, bind)

    launches = [plan_pass(lengths) for lengths in packing.passes(target, tunable, problem)]
    if problem.packing is None:
        return launches[0]

    def run_packed(*tensors: Any) -> Result:
        q, k, v, _, slopes, sinks, seed, *index = tensors
        result = without_keys(problem.empty_outputs(q), sinks)  # No task takes an unused token.
        for launch in launches:
            launch(q, k, v, None, slopes, sinks, seed, index, result)
        return result

    return run_packed
