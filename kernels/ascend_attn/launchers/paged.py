"""Launching attention over a KV cache."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ascend_attn.devices import Device, Target
from ascend_attn.kernels.paged import paged_forward
from ascend_attn.launchers import masks
from ascend_attn.launchers.cache import scale_arguments, with_heads
from ascend_attn.launchers.flash import _LARGEST_FAST_CAP, Result
from ascend_attn.launchers.merge import merge_parts
from ascend_attn.launchers.plan import Tuned, planned
from ascend_attn.launchers.requests import MOST_SPLITS, Requests, check_mla, check_paged
from ascend_attn.launchers.strides import has_dense_rows, round_up, stride_arguments
from ascend_attn.tuning.config import Config, Tunable

# A call's "length" is its rows: the query tokens of a request times the heads of a group.
_CLASSES: dict[str, Any] = {"masks": ("causal",), "lengths": (("short", 0), ("long", 17))}
_ROWS, _KEYS = (16, 32, 64, 128), (16, 32, 64, 128, 256)
PAGED = Tunable("paged_attention", _ROWS, _KEYS, head_dims=(128, 256, 512), **_CLASSES)
PAGED_INT8 = Tunable("paged_attention_int8", _ROWS, _KEYS[1:], head_dims=(128, 256), **_CLASSES)
MLA = Tunable("mla_attention", _ROWS, _KEYS, head_dims=(512,), **_CLASSES)

_FEWEST_KEYS_A_SPLIT = 256
_MOST_PIECES = 8
_MOST_TASKS = 2**30


class Operands(NamedTuple):
    """The kernel's inputs, in its order."""

    q: Tensor
    k: Tensor
    v: Tensor | None
    q_rope: Tensor | None
    k_rope: Tensor | None
    lengths: Tensor
    table: Tensor | None
    starts: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    slopes: Tensor | None
    sinks: Tensor | None


def choose_splits(tasks: int, keys: int, slots: int) -> int:
    """The fewest splits that keep `slots` programs nearly as busy as any number of them would."""

    def busy(splits: int) -> float:
        return tasks * splits / round_up(tasks * splits, slots)

    choices = range(1, max(min(keys // _FEWEST_KEYS_A_SPLIT, slots, MOST_SPLITS), 1) + 1)
    enough = 0.9 * max(map(busy, choices))
    return next(splits for splits in choices if busy(splits) >= enough)


def _tile_width(target: Target, dim: int, is_int8: bool) -> int:
    return max(dim if target.any_width else triton.next_power_of_2(dim), 32 if is_int8 else 16)


def _is_ready(name: str, x: Tensor | None) -> bool:
    """Whether the kernel can read an operand as it is."""
    if x is None or (name.endswith("_scale") and x.dim() == 3):
        return True
    if name in ("slopes", "sinks"):
        return x.dtype == torch.float32 and x.is_contiguous()
    return has_dense_rows(x)


def _made_ready(name: str, x: Any) -> Any:
    if _is_ready(name, x):
        return x
    return (x.float() if name in ("slopes", "sinks") else x).contiguous()


def _without_keys(requests: Requests, x: Operands) -> Result:
    out, lse = requests.empty_outputs(x.q)
    return out.zero_(), lse.fill_(-math.inf) if x.sinks is None else lse.copy_(x.sinks[:, None])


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
        k_rope=with_heads(x.k if x.k_rope is None else x.k_rope),
        # With two rows, since splits lie along the batch axis.
        out=torch.empty((2, tokens, problem.heads, cache.dim_v), device="meta"),
    )
    del strides["k_rope_h"]
    sizes = [cache.dim, cache.dim_v, *(n * strides["UNIT"] for n in strides.values())]
    if cache.is_int8 and all(n % 16 == 0 for n in sizes):  # For loads of 16 bytes.
        strides = {name: n // 2 for name, n in strides.items()} | {"UNIT": 16}
    sees_the_end = problem.right is None or tokens == 1 or problem.right >= tokens
    return {
        **strides,
        **scale_arguments(k_scale=x.k_scale, v_scale=x.v_scale),
        "table_b": 0 if x.table is None else x.table.stride(0),
        "slopes_b": problem.heads if x.slopes is not None and x.slopes.dim() == 2 else 0,
        "requests": requests.count,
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
        "SEARCH_STEPS": round_up(requests.count.bit_length(), 8) if requests.ragged else 0,
        "K_SCALE": cache.k_scale,
        "V_SCALE": cache.v_scale,
        "INTEGER_PV": cache.is_int8 and target.is_ascend,
        "PRECISE_CAP": softcap is not None
        and (x.q.dtype == torch.float32 or softcap > _LARGEST_FAST_CAP),
        "P_FORMAT": options.get("p_format"),
        "ON_CUBE": target.is_ascend,
        "TO_INT": target.to_int,
    }


def _plan(
    device: Device, tunable: Tunable, requests: Requests, x: Operands, **options: Any
) -> Callable[[Operands], Result]:
    problem, cache, target = requests.problem, requests.cache, device.target
    if 0 in (*problem.scores_shape, requests.count, cache.pages):
        return lambda x: _without_keys(requests, x)
    if not all(map(_is_ready, Operands._fields, x)):
        meta = map(_made_ready, Operands._fields, map(masks.without_data, x))
        ready = _plan(device, tunable, requests, Operands(*meta), **options)
        return lambda x: ready(Operands(*map(_made_ready, Operands._fields, x)))

    arguments = _arguments(target, requests, x, **options)
    group, page, ragged = arguments["group"], arguments["PAGE"], requests.ragged
    mean_tokens = triton.cdiv(problem.len_q, requests.count if ragged else 1)
    shape = tunable.shape(x.q.dtype, max(cache.dim, cache.dim_v), "causal", group * mean_tokens)
    seen = problem.keys.length
    if problem.left is not None:
        seen = min(seen, problem.left + mean_tokens)

    def bind(config: Config) -> Callable[[Operands], Result]:
        block_m, block_n = config.block_m, config.block_n
        one_token = problem.len_q == 1 or (ragged and problem.len_q <= requests.count)
        heads = block_m if one_token else min(triton.next_power_of_2(group), block_m)
        tokens, piece = block_m // heads, block_n
        if target.is_ascend and page is not None:
            piece = math.gcd(page, block_n)
            block_n = min(block_n, _MOST_PIECES * piece)

        blocks = triton.cdiv(problem.len_q, tokens)
        if ragged:
            blocks = problem.len_q // tokens + requests.count
        per_block = problem.keys.batch * cache.heads * triton.cdiv(group, heads)
        working = max(triton.cdiv(problem.len_q, tokens), requests.count if ragged else 1)
        slots = target.cube_cores * (1 if target.is_ascend else 2)
        splits = options.get("num_splits") or choose_splits(per_block * working, seen, slots)
        if per_block * blocks * splits > _MOST_TASKS:
            raise ValueError(f"num_splits is {splits}, which makes over 2^30 tasks; use fewer")
        launch = device.bind(
            paged_forward,
            "cube",
            dict(config.options),
            **arguments,
            tasks=per_block * blocks * splits,
            blocks=blocks,
            splits=splits,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            TOKENS=tokens,
            PIECE=piece,
        )
        has_edges = arguments["left"] is not None or arguments["right"] is not None
        edge_tile, rows = Config(tokens, block_n), (splits, *requests.rows)

        def run(x: Operands) -> Result:
            edges = masks.edge_table(device, x.q.device, edge_tile) if has_edges else None
            out, lse = requests.empty_outputs(x.q)
            outs, lses = out, lse
            if splits > 1:
                outs = x.q.new_empty((*rows, cache.dim_v), dtype=torch.float32)
                lses = x.q.new_empty(rows, dtype=torch.float32)
            if ragged:  # No task writes the tokens that belong to no request.
                lses.fill_(-math.inf)
                if splits == 1:
                    out.zero_()
            launch(*x, edges, outs, lses)
            if splits > 1:
                merge_parts(outs, lses, out, lse.mT)
            return out, lse

        return run

    return Tuned(device, shape, bind)


@planned
def paged_attention(device: Device, *tensors: Any, **options: Any) -> Callable[..., Result]:
    def operands(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Operands:
        return Operands(q, k, v, None, None, *rest, *[None] * (7 - len(rest)))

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
        indices = lengths, table, starts
        return Operands(q_nope, latent, values, q_rope, rope, *indices, None, None, None, sinks)

    run = _plan(device, MLA, check_mla(*tensors, **options), operands(*tensors), **options)
    return lambda *tensors: run(operands(*tensors))
