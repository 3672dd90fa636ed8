"""Launching flash attention's forward pass, on a dense batch or on packed sequences."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_attn.config.shapes import Config, Tunable
from ascend_attn.devices import Device
from ascend_attn.kernels.flash import flash_forward
from ascend_attn.launchers import masks, records
from ascend_attn.launchers.blocks import within_blocks
from ascend_attn.launchers.inputs import (
    Run,
    shapes_of,
    with_rows_dense,
    with_seen_keys,
    with_whole_blocks,
    without_keys,
)
from ascend_attn.launchers.plan import Tuned
from ascend_attn.launchers.redo import Launch, has_light_scores, with_redo
from ascend_attn.launchers.sequences import Pass, bind_tables, passes
from ascend_attn.launchers.streams import Streams
from ascend_attn.launchers.strides import per_head, rows_records
from ascend_attn.problems.attention import Problem
from ascend_attn.problems.options import Inputs, Result
from ascend_attn.tiles.edges import Edges
from ascend_attn.tiles.scoring import Scoring
from ascend_attn.tiles.softmax import Exponent

FLASH = Tunable(
    "flash_attention", block_m=(16, 32, 64, 128, 256), block_n=(16, 32, 64, 128, 256, 512)
)
SPARSE = Tunable(
    "flash_attention_sparse",
    block_m=FLASH.block_m,
    block_n=FLASH.block_n,
    masks=("none", "causal", "dense"),
    lengths=(("any", 0),),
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
_FEWEST_FAST_KEYS = 1024


def _as_bf16(v: Tensor) -> Tensor:
    """Weights with no maximum are bf16, and V has to match."""
    if v.dtype == torch.bfloat16:
        return v
    return v.to(torch.bfloat16, memory_format=torch.contiguous_format)


class _Flash:
    """The plan for a call that has scores and dense rows."""

    def __init__(self, device: Device, problem: Problem, x: Inputs) -> None:
        self._device, self._problem, self._like = device, problem, shapes_of(x)
        self._streams = Streams(device.lowering, problem.layout, x.k, x.v)
        self._queries = Streams(device.lowering, problem.layout, x.q)
        tunable, kind = FLASH, masks.mask_kind(problem, x.attn_mask, x.alibi_slopes is not None)
        if x.seed is not None or problem.options.p_format is not None:
            tunable, kind = DROPOUT, "dense"
        elif problem.mask_blocks is not None:
            tunable, kind = SPARSE, kind if kind in SPARSE.masks else "dense"
        wants_speed = problem.options.precision == "fast" and x.q.dtype != torch.float32
        self._fast = wants_speed and has_light_scores(problem, x)
        self._fast_streams = self._streams
        if self._fast and x.v.dtype == torch.float16:
            copy = _as_bf16(self._like.v)
            self._fast_streams = Streams(device.lowering, problem.layout, x.k, copy)
        self._drops = tunable is DROPOUT
        self._passes = []
        for lengths in passes(device.lowering, tunable, problem):
            shape = tunable.shape(x.q.dtype, problem.keys.widest, kind, lengths.typical)
            self._passes.append(Tuned(device, shape, functools.partial(self._bind, lengths)))

    def _masks_by_dot(self, lengths: Pass, config: Config) -> bool:
        """Whether the cube can mask the tail, before the scale. One loop then takes all tiles."""
        problem = self._problem
        only_tail = problem.bounds == (None, None) and problem.mask_blocks is None
        keeps_inf = problem.options.softcap is None and 1e-20 < problem.scale < 1e20
        is_whole = self._streams.load(config, lengths)[0] == "whole"
        return config.bypass and is_whole and only_tail and keeps_inf

    def _scoring(self, config: Config, by_dot: bool) -> Scoring:
        """The shared scoring, with the short cuts that only the forward pass takes."""
        lowering, problem, mask = self._device.lowering, self._problem, self._like.attn_mask
        scoring = records.scoring(lowering, problem, self._like, config)
        if by_dot:
            scoring = scoring._replace(edges=Edges("dot"))
            if scoring.mask.KIND == "columns" and mask is not None and mask.dtype == torch.bool:
                scoring = scoring._replace(mask=scoring.mask._replace(KIND="dot"))
        if scoring.mask.KIND == "columns" and scoring.exponent.SCALES and lowering.assembly:
            scoring = scoring._replace(mask=scoring.mask._replace(KIND="direct"))
        # A key mask's padding removes the tail, but not the keys that Ascend's first tile repeats,
        # or that a block mask's last block does.
        by_key = scoring.mask.KIND in ("columns", "direct") and problem.mask_blocks is None
        if by_key and problem.bounds == (None, None) and not lowering.on_cube:
            scoring = scoring._replace(edges=Edges("none"))
        wide_weights = problem.keys.dtype == torch.bfloat16 and problem.options.p_format is None
        if wide_weights and lowering.scales_in_exponent and not scoring.exponent.SCALES:
            scoring = scoring._replace(exponent=Exponent(SHIFT="fused"))
        return scoring

    def _bind(self, lengths: Pass, config: Config) -> Callable[..., None]:
        device, problem, like = self._device, self._problem, self._like
        config, lowering = within_blocks(problem, config), device.lowering
        by_dot = self._masks_by_dot(lengths, config)
        # Half-width tiles at the edges waste less work, and leave room for their masks.
        in_two_loops = lowering.on_cube and config.bypass and not by_dot
        joined = 1 + (in_two_loops and config.block_n > 64 and not self._drops)
        config = dataclasses.replace(config, block_n=config.block_n // joined)
        out, _ = problem.empty_outputs(like.q)

        def bind(scoring: Scoring, streams: Streams, v: Tensor) -> Launch:
            load, options = streams.load(config, lengths)
            loads = {"q": self._queries.load_once(load), "k": load, "v": load}
            if not self._drops:
                scoring = records.narrowing_early(lowering, config, scoring, v.dtype)
            walk = records.walk(problem, config, 1 if load == "whole" else config.block_n)
            launch = device.bind(
                flash_forward,
                "cube",
                lowering.with_rows(options, config.block_m),
                **rows_records(lowering, problem.layout, loads, q=like.q, k=like.k, v=v, out=out),
                **records.in_phases(lowering, walk, scoring, joined),
                weighting=records.weighting(problem),
            )

            def with_streams(q: Tensor, k: Tensor, v: Tensor, **pointers: Any) -> None:
                (q,) = self._queries.pointers(loads["q"], config.block_m, q)
                k, v = streams.pointers(load, config.block_n, k, v)
                launch(q=q, k=k, v=v, **pointers)

            return with_streams

        scoring = self._scoring(config, by_dot)
        launch = bind(scoring, self._streams, like.v)
        if self._fast and lengths.typical >= _FEWEST_FAST_KEYS:
            # At such a scale, a product that overflows fp16 downwards has no weight, and one that
            # underflows has the weight of 0.
            half = lowering.on_cube and 0.01 <= problem.scale <= 100
            unshifted = scoring._replace(
                exponent=scoring.exponent._replace(SHIFT="none"), HALF=half
            )
            quick = bind(unshifted, self._fast_streams, _as_bf16(like.v))
            launch = with_redo(
                device, problem, config, lambda v, **rest: quick(v=_as_bf16(v), **rest), launch
            )
        tables = bind_tables(device, problem, config.block_m, lengths)

        def run(x: Inputs, result: Result) -> None:
            launch(
                q=x.q,
                k=x.k,
                v=x.v,
                out=result[0],
                lse=result[1],
                sinks=per_head(x.sinks),
                seed=None if x.seed is None else x.seed.contiguous(),
                **masks.bias_pointers(device, problem, x, config, scoring=scoring),
                **tables(x),
            )

        return run

    def __call__(self, x: Inputs) -> Result:
        result = self._problem.empty_outputs(x.q)
        if self._problem.packed:  # No task takes an unused token.
            without_keys(result, x.sinks)
        for launch in self._passes:
            launch(x, result)
        return result


def plan_flash(device: Device, problem: Problem, x: Inputs) -> Run[Result]:
    def plan(seen: Problem, x: Inputs) -> Run[Result]:
        if 0 in seen.scores_shape:
            return lambda x: without_keys(seen.empty_outputs(x.q), x.sinks)
        dense = functools.partial(with_rows_dense, plan=functools.partial(_Flash, device, seen))
        return with_whole_blocks(seen, x, dense) if device.lowering.on_cube else dense(x)

    return with_seen_keys(problem, x, plan)
