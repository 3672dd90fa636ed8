"""Launching attention over a KV cache."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ascend_attn.devices import Device, Target
from ascend_attn.kernels.paged import paged_forward
from ascend_attn.launchers.cache import dense_scale, scale_arguments, with_heads
from ascend_attn.launchers.checks import LARGEST_INDEX
from ascend_attn.launchers.merge import merge_parts
from ascend_attn.launchers.operands import shallow_pipeline, tile_width
from ascend_attn.launchers.packing import Pass, bind_tables
from ascend_attn.launchers.plan import Tuned, planned
from ascend_attn.launchers.problem import Packing, Result
from ascend_attn.launchers.requests import MOST_SPLITS, Requests, check_mla, check_paged
from ascend_attn.launchers.scores import needs_precise_cap, per_head, slopes_stride, without_keys
from ascend_attn.launchers.strides import (
    round_up,
    stride_arguments,
    with_dense_rows,
)
from ascend_attn.tuning.config import Config, Tunable

# A call's "length" is its rows: the query tokens of a request times the heads of a group.
_CLASSES: dict[str, Any] = {"masks": ("causal",), "lengths": (("short", 0), ("long", 17))}
_ROWS, _KEYS = (16, 32, 64, 128), (16, 32, 64, 128, 256)
PAGED = Tunable("paged_attention", _ROWS, _KEYS, head_dims=(128, 256, 512), **_CLASSES)
PAGED_INT8 = Tunable("paged_attention_int8", _ROWS, _KEYS[1:], head_dims=(128, 256), **_CLASSES)
MLA = Tunable("mla_attention", _ROWS, _KEYS, head_dims=(512,), **_CLASSES)

_FEWEST_KEYS_A_SPLIT = 256
_BUSY_WARPS = 8  # On each multiprocessor of a GPU.
_MOST_PIECES = 4  # Each is unrolled, and Ascend's compile time grows steeply with them.


class Operands(NamedTuple):
    """The kernel's inputs in its order, and `cu_seqlens_q`."""

    q: Tensor
    k: Tensor
    v: Tensor | None
    q_rope: Tensor | None
    k_rope: Tensor | None
    lengths: Tensor
    table: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    slopes: Tensor | None
    sinks: Tensor | None
    starts: Tensor | None


def choose_splits(tasks: int, keys: int, slots: int) -> int:
    """The fewest splits that keep `slots` programs nearly as busy as any number of them would."""

    def busy(splits: int) -> float:
        return tasks * splits / round_up(tasks * splits, slots)

    choices = range(1, max(min(keys // _FEWEST_KEYS_A_SPLIT, slots, MOST_SPLITS), 1) + 1)
    enough = 0.95 * max(map(busy, choices))
    return next(splits for splits in choices if busy(splits) >= enough)


def _tile_width(target: Target, dim: int, is_int8: bool) -> int:
    return max(tile_width(target, dim), 32 if is_int8 else 16)


def _made_ready(x: Operands) -> Operands:
    """Each operand itself if the kernel can read it, or else a copy."""
    how = {"slopes": per_head, "sinks": per_head, "k_scale": dense_scale, "v_scale": dense_scale}
    return Operands._make(how.get(name, with_dense_rows)(t) for name, t in x._asdict().items())


def _slots(target: Target, config: Config) -> int:
    """How many programs it takes to keep the memory busy."""
    if target.is_ascend:
        return target.cube_cores
    return target.cube_cores * max(_BUSY_WARPS // dict(config.options).get("num_warps", 4), 1)


def _by_group(q: Tensor, requests: Requests, heads: int) -> Tensor:
    """Q as [B, blocks of heads, tokens, `heads`, D], with each group padded to whole blocks."""
    groups = (q[None] if requests.ragged else q).unflatten(2, (requests.cache.heads, -1))
    if spare := -groups.shape[3] % heads:
        groups = torch.nn.functional.pad(groups, (0, 0, 0, spare))
    return groups.flatten(2, 3).unflatten(2, (-1, heads)).transpose(1, 2).contiguous()


def _by_token(x: Tensor, requests: Requests) -> Tensor:
    """Undo `_by_group`, for an output or its LSE."""
    kv_heads = requests.cache.heads
    groups = x.transpose(1, 2).unflatten(2, (kv_heads, -1)).flatten(3, 4)
    heads = groups[:, :, :, : requests.problem.heads // kv_heads].contiguous()
    return heads.view(*requests.rows, *x.shape[4:])


def _arguments(target: Target, requests: Requests, x: Operands, **options: Any) -> dict[str, Any]:
    """The kernel's scalars and constexprs that no config changes."""
    problem, cache, softcap = requests.problem, requests.cache, options.get("softcap")
    capacity, tokens = problem.keys.length, problem.len_q

    def batched(q: Tensor) -> Tensor:
        return q[None] if requests.ragged else q

    strides = stride_arguments(
        "BSHD",
        q=batched(x.q),
        k=with_heads(x.k),
        v=with_heads(x.k if x.v is None else x.v),
        q_rope=batched(x.q if x.q_rope is None else x.q_rope),
        rope=with_heads(x.k if x.k_rope is None else x.k_rope),
    )
    del strides["rope_h"]
    sizes = [cache.dim, cache.dim_v, *(n * strides["UNIT"] for n in strides.values())]
    if cache.is_int8 and all(n % 16 == 0 for n in sizes):  # For loads of 16 bytes.
        strides = {name: n // 2 for name, n in strides.items()} | {"UNIT": 16}
    sees_the_end = problem.right is None or tokens == 1 or problem.right >= tokens
    return {
        **strides,
        **scale_arguments(k_scale=x.k_scale, v_scale=x.v_scale),
        "table_b": 0 if x.table is None else x.table.stride(0),
        "slopes_b": slopes_stride(x.slopes),
        "batch": problem.keys.batch,
        "kv_heads": cache.heads,
        "group": problem.heads // cache.heads,
        "tokens": tokens,
        "pages": cache.pages,
        "capacity": capacity,
        "left": None if problem.left is None else min(problem.left, capacity),
        "right": None if sees_the_end else problem.right,
        "scale": float(problem.scale),
        "softcap": softcap,
        "D": cache.dim,
        "DV": cache.dim_v,
        "DR": requests.dim_rope,
        "BLOCK_D": _tile_width(target, cache.dim, cache.is_int8),
        "BLOCK_DV": _tile_width(target, cache.dim_v, cache.is_int8),
        "BLOCK_DR": _tile_width(target, requests.dim_rope, False),
        "PAGE": None if x.table is None else cache.page_size,
        "K_SCALE": cache.k_scale,
        "V_SCALE": cache.v_scale,
        "PRECISE_CAP": needs_precise_cap(softcap, x.q.dtype),
        "P_FORMAT": options.get("p_format"),
        "ON_CUBE": target.is_ascend,
        # With the magic conversion, Triton 3.6 on Hopper gave Q only 8 bits under channel scales.
        "TO_INT": target.to_int if target.is_ascend else "native",
    }


def _plan(
    device: Device, tunable: Tunable, requests: Requests, x: Operands, **options: Any
) -> Callable[[Operands], Result]:
    problem, cache, target = requests.problem, requests.cache, device.target
    if 0 in (*problem.scores_shape, requests.batch, cache.pages):
        return lambda x: without_keys(requests.empty_outputs(x.q), x.sinks)
    if any(map(operator.is_not, x, copies := _made_ready(x))):
        ready = _plan(device, tunable, requests, copies, **options)
        return lambda x: ready(_made_ready(x))

    arguments = _arguments(target, requests, x, **options)
    group, page, ragged = arguments["group"], arguments["PAGE"], requests.ragged
    mean_tokens = triton.cdiv(problem.len_q, requests.batch if ragged else 1)
    shape = tunable.shape(x.q.dtype, max(cache.dim, cache.dim_v), "causal", group * mean_tokens)
    seen = problem.keys.length
    if problem.left is not None:
        seen = min(seen, problem.left + mean_tokens)

    terms = 2 if cache.is_int8 else 1
    pv = "integer" if cache.is_int8 else "float"
    if arguments["UNIT"] == 16 and target.assembly and x.v is not None:
        pv = "pairs" if x.v.data_ptr() % 2 == 0 else pv
    one_token = problem.len_q <= (requests.batch if ragged else 1)
    walk = problem
    if ragged:
        keys = problem.keys._replace(batch=requests.batch, length=problem.len_q)
        walk = problem._replace(keys=keys, packing=Packing(False, None, None))

    def bind(config: Config) -> Callable[[Operands], Result]:
        block_m, block_n = config.block_m, config.block_n
        heads = block_m if one_token else min(triton.next_power_of_2(group), block_m)
        tokens, piece = block_m // heads, block_n
        if target.is_ascend and page is not None:
            piece = math.gcd(page, block_n)
            block_n = min(block_n, _MOST_PIECES // terms * piece)

        compile_options = dict(config.options)
        if target.is_ascend:
            compile_options |= shallow_pipeline(target, config, terms * block_n // piece)
        if page is not None and page % piece and "num_stages" in compile_options:
            # Triton shares the stages between the gathered page numbers and the keys.
            compile_options["num_stages"] = 2 * compile_options["num_stages"] - 1

        groups = cache.heads * triton.cdiv(group, heads)
        splits = options.get("num_splits") or choose_splits(
            groups * requests.batch * triton.cdiv(mean_tokens, tokens), seen, _slots(target, config)
        )
        tasks = splits * groups * walk.blocks(problem.len_q, tokens)
        if tasks > LARGEST_INDEX:
            raise ValueError(f"num_splits is {splits}, which makes over 2^30 tasks; use fewer")
        tables = bind_tables(device, walk, tokens, Pass(0, problem.len_q, problem.len_q))
        by_group = target.is_ascend and tokens > 1
        launch = device.bind(
            paged_forward,
            "cube",
            compile_options,
            **arguments,
            tasks=tasks,
            splits=splits,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            TOKENS=tokens,
            PIECE=piece,
            PV=pv,
            Q_BY_GROUP=by_group,
        )
        rows = (problem.keys.batch, groups, problem.len_q, heads) if by_group else requests.rows

        def run(x: Operands) -> Result:
            out = outs = x.q.new_empty((*rows, cache.dim_v))
            lse = lses = x.q.new_empty(rows, dtype=torch.float32)
            if splits > 1:
                outs, lses = lse.new_empty((splits, *out.shape)), lse.new_empty((splits, *rows))
            if ragged:  # No task writes the tokens that belong to no request.
                lses.fill_(-math.inf)
                if splits == 1:
                    out.zero_()
            if by_group:
                q_rope = None if x.q_rope is None else _by_group(x.q_rope, requests, heads)
                x = x._replace(q=_by_group(x.q, requests, heads), q_rope=q_rope)
            launch(*x[:-1], *tables((x.starts, x.starts, None, None)), outs, lses)
            if splits > 1:
                merge_parts(outs, lses, out, lse)
            if by_group:
                out, lse = _by_token(out, requests), _by_token(lse, requests)
            return out, lse.mT

        return run

    return Tuned(device, shape, bind)


@planned
def paged_attention(device: Device, *tensors: Any, **options: Any) -> Callable[..., Result]:
    def operands(*tensors: Any) -> Operands:
        q, k, v, lengths, table, starts, *rest = tensors + (None,) * (10 - len(tensors))
        return Operands._make([q, k, v, None, None, lengths, table, *rest, starts])

    requests = check_paged(*tensors, **options)
    tunable = PAGED_INT8 if requests.cache.is_int8 else PAGED
    run = _plan(device, tunable, requests, operands(*tensors), **options)
    return lambda *tensors: run(operands(*tensors))


@planned
def mla_attention(device: Device, *tensors: Any, **options: Any) -> Callable[..., Result]:
    def operands(
        q_nope: Tensor,
        q_rope: Tensor,
        latent: Tensor,
        rope: Tensor,
        lengths: Tensor,
        table: Tensor | None = None,
        starts: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Operands:
        # Ascend loads the latent again as the values: holding it for both dots fits only 32 keys.
        values = latent if device.target.is_ascend else None
        return Operands(
            q_nope, latent, values, q_rope, rope, lengths, table, None, None, None, sinks, starts
        )

    run = _plan(device, MLA, check_mla(*tensors, **options), operands(*tensors), **options)
    return lambda *tensors: run(operands(*tensors))
