"""The records that the attention kernels take, built from a checked problem."""

import struct
from typing import Any

import torch
from torch import Tensor

from ascend_attn.config.shapes import Config
from ascend_attn.devices import Lowering
from ascend_attn.launchers import masks
from ascend_attn.launchers.blocks import blocks_record
from ascend_attn.problems.attention import Problem
from ascend_attn.problems.options import Inputs
from ascend_attn.tiles.edges import Edges
from ascend_attn.tiles.scoring import Scoring, Shaping
from ascend_attn.tiles.sequences import Batch
from ascend_attn.tiles.softmax import Exponent
from ascend_attn.tiles.walk import Walk
from ascend_attn.tiles.weighting import Weighting

_LARGEST_FAST_CAP = 256.0


def query_batch(problem: Problem, block: int) -> Batch:
    tasks = problem.heads * problem.blocks(problem.len_q, block)
    return Batch(tasks, problem.heads, problem.len_q)


def walk(problem: Problem, config: Config, grain: int, by_keys: bool = False) -> Walk:
    """`grain` is the step at which the kernel's loads can start."""
    keys, (first, last), position = problem.keys, problem.bounds, problem.position
    batch, cols = query_batch(problem, config.block_m), keys.length
    if by_keys:  # Key j is seen by the queries from j - last to j - first.
        tasks = keys.heads * problem.blocks(keys.length, config.block_m)
        batch, cols, position = Batch(tasks, keys.heads, keys.length), problem.len_q, -position
        first, last = (None if bound is None else -bound for bound in (last, first))
    tile = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n}
    group = problem.heads // keys.heads
    blocks = blocks_record(problem, by_keys)
    if problem.mask_blocks is not None:
        parts = blocks.rows * blocks.HEIGHT // config.block_m
        batch, grain = batch._replace(tasks=keys.batch * batch.heads * parts), config.block_n
    return Walk(
        batch, blocks, group, cols, position, first, last, **tile, GRAIN=grain, BY_KEYS=by_keys
    )


def shaping(problem: Problem, slopes: Tensor | None) -> Shaping:
    cap = problem.options.softcap
    precise = cap is not None and (problem.keys.dtype == torch.float32 or cap > _LARGEST_FAST_CAP)
    slopes_b = slopes.shape[1] if slopes is not None and slopes.dim() == 2 else 0
    return Shaping(float(problem.scale), cap, slopes_b, PRECISE_CAP=precise)


def has_bias(problem: Problem, x: Inputs) -> bool:
    """Whether anything but -inf comes between the scale and the softmax."""
    is_added = x.attn_mask is not None and x.attn_mask.is_floating_point()
    return is_added or x.alibi_slopes is not None or problem.options.softcap is not None


def scales_late(lowering: Lowering, problem: Problem, x: Inputs) -> bool:
    """Whether the exponential applies the scale."""
    exact = has_bias(problem, x) or problem.keys.dtype == torch.float32
    return lowering.scales_in_exponent and 1e-20 < problem.scale < 1e20 and not exact


def scoring(
    lowering: Lowering, problem: Problem, x: Inputs, config: Config, by_keys: bool = False
) -> Scoring:
    """What defines the weights. A backward pass has to share it with the forward pass."""
    mask = masks.mask_record(x.attn_mask, problem, config, by_keys)
    return Scoring(
        shaping(problem, x.alibi_slopes),
        mask._replace(AHEAD=lowering.loads_ahead),
        Edges("crossed" if config.bypass else "all"),
        Exponent(SCALES=scales_late(lowering, problem, x)),
    )


def in_phases(lowering: Lowering, walk: Walk, scoring: Scoring, joined: int) -> dict[str, Any]:
    """A forward kernel's two records. A branch stops Ascend's pipelining, but two loops do not."""
    if lowering.on_cube and scoring.edges.WHEN == "crossed":
        if walk.blocks.WIDTH is None or walk.blocks.WIDTH >= walk.BLOCK_N:
            walk = walk._replace(PHASES=2, JOINED=joined)
        scoring = scoring._replace(edges=Edges("all"))
    return {"walk": walk, "scoring": scoring}


def narrowing_early(
    lowering: Lowering, config: Config, scoring: Scoring, dtype: torch.dtype
) -> Scoring:
    """For weights that go straight to a dot with V of `dtype`. It takes a tile more of memory."""
    if lowering.on_cube and config.bypass:
        name = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype)
        return scoring._replace(exponent=scoring.exponent._replace(WEIGHTS=name))
    return scoring


def weighting(problem: Problem) -> Weighting:
    dropout_p, p_format = problem.options.dropout_p, problem.options.p_format
    if dropout_p == 0:
        return Weighting(None, None, problem.hidden, p_format)
    # The random numbers are signed and have 32 bits.
    (threshold,) = struct.unpack("f", struct.pack("f", round((dropout_p - 0.5) * 2**32)))
    gain = 0.0 if dropout_p == 1 else 1 / (1 - dropout_p)
    return Weighting(threshold, gain, problem.hidden, p_format)
