"""Flash attention with few queries, on the paged kernel.

That kernel reads K and V once for a whole group of heads, and splits the keys among the cores.
A model's cache grows at each step, so these plans hold for any number of keys, any strides of K, V
and the mask, and any offset.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_attn import devices
from ascend_attn.config import lookup
from ascend_attn.devices import Device
from ascend_attn.devices.releases import OLDEST
from ascend_attn.launchers.paged import Paged
from ascend_attn.launchers.plan import Plans, kind_of
from ascend_attn.launchers.strides import per_head
from ascend_attn.problems.attention import Problem
from ascend_attn.problems.checks import MOST_TOKENS
from ascend_attn.problems.flash import check_flash
from ascend_attn.problems.kv_cache import CacheSizes
from ascend_attn.problems.options import CacheInputs, Inputs, Options, Result
from ascend_attn.problems.requests import Requests
from ascend_attn.tiles.groups import KeyMask

MOST_QUERIES = 16
FEWEST_KEYS = 256
"""For several queries. One query takes this path with any number of keys."""


def _key_mask(mask: Tensor, len_q: int, len_k: int) -> tuple[tuple[int, ...], int, int] | None:
    """The outer sizes and the strides of batch and heads, if the kernel can read this mask."""
    shape = tuple(mask.shape)
    if not 1 <= len(shape) <= 4:
        return None
    batch, heads, queries, keys = (1, 1, 1, *shape)[-4:]
    b, h, row, column = (0, 0, 0, *mask.stride())[-4:]
    if keys != len_k or (column != 1 and keys > 1) or (row and queries > 1):
        return None
    b, h = b if batch > 1 else 0, h if heads > 1 else 0
    return None if h and len_q > 1 else (shape[:-1], b, h)


class _Decode:
    """The plan for calls that differ only in what changes as a cache grows."""

    def __init__(
        self, device: Device, problem: Problem, x: Inputs, mask_heads: bool, aligned: bool
    ) -> None:
        keys, self._problem = problem.keys, problem
        self._is_bhsd = problem.layout == "BHSD"
        self._from_end = problem.options.align == "bottom_right"
        q, k, v = (t.transpose(1, 2) if self._is_bhsd else t for t in (x.q, x.k, x.v))
        cache = CacheSizes(keys.batch, keys.length, keys.heads, keys.dim, keys.dim_v, None, None)
        by_token = problem._replace(layout="BSHD")
        requests = Requests(by_token, cache, keys.batch, ragged=False, full=True)
        mask = KeyMask(0, 0, PER_HEAD=mask_heads and problem.heads > keys.heads)
        inputs = CacheInputs(q, k, v, alibi_slopes=x.alibi_slopes)
        paged = Paged(device, requests, inputs, mask, aligned)
        self._run, self._unit = paged.run, paged.rows["k"].UNIT
        self._shapes = (*requests.rows, keys.dim_v), requests.rows
        if problem.len_q == 1:  # Then the kernel's order of rows is also the caller's.
            self._shapes = (*x.q.shape[:3], keys.dim_v), (keys.batch, problem.heads, 1)

    def __call__(
        self, arguments: dict[str, Any], len_k: int, offset: int, strides: tuple[int, ...]
    ) -> Result:
        """`arguments` has the kernel's tensors, and `strides` those of K and then of V."""
        problem, unit, q = self._problem, self._unit, arguments["q"]
        if self._is_bhsd:
            k_b, k_h, k_s, _, v_b, v_h, v_s, _ = strides
            if problem.len_q > 1:
                arguments["q"] = q.transpose(1, 2)
        else:
            k_b, k_s, k_h, _, v_b, v_s, v_h, _ = strides
        overhang = offset if self._from_end else offset + problem.len_q - len_k
        seen = len_k if problem.right is None else max(len_k + min(overhang + problem.right, 0), 0)
        arguments["cache_paging_capacity"], arguments["grouping_overhang"] = len_k, overhang
        arguments["cache_k_b"], arguments["cache_v_b"] = k_b // unit, v_b // unit
        arguments["cache_k_h"], arguments["cache_v_h"] = k_h // unit, v_h // unit
        arguments["cache_k_s"], arguments["cache_v_s"] = k_s // unit, v_s // unit
        out_shape, lse_shape = self._shapes  # PyTorch parses sizes faster than a tuple of them.
        out, lse = q.new_empty(*out_shape), q.new_empty(*lse_shape, dtype=torch.float32)
        self._run(arguments, out, lse, seen)
        if problem.len_q == 1:
            return out, lse
        return out.transpose(1, 2).contiguous() if self._is_bhsd else out, lse.mT.contiguous()


_plans: Plans[_Decode] = Plans()


def _decode(
    options: dict[str, Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    seed: Tensor | None = None,
    block_lists: Tensor | None = None,
    block_order: Tensor | None = None,
) -> Result | None:
    """`None` for a call that the flash kernel has to take, or that its checks will refuse."""
    axis = 1 if options.get("layout") == "BSHD" else 2
    q_shape = q.shape
    if len(q_shape) != 4 or (len_q := q_shape[axis]) > MOST_QUERIES or 0 in q_shape:
        return None
    k_shape, v_shape, offset = k.shape, v.shape, options.get("offset", 0)
    if len(k_shape) != 4 or len(v_shape) != 4 or (len_k := k_shape[axis]) != v_shape[axis]:
        return None
    if not (1 if len_q == 1 else FEWEST_KEYS) <= len_k <= MOST_TOKENS - abs(offset):
        return None
    if not (options.get("p_format") is seed is block_lists is block_order is None):
        return None
    place = q.device
    device, q_strides, strides = devices.of(place), q.stride(), k.stride() + v.stride()
    if device.target.compiler == OLDEST or not q_strides[3] == strides[3] == strides[7] == 1:
        return None
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v}
    mask_kind, mask_h = None, 0
    if mask is not None:
        if (found := _key_mask(mask, len_q, len_k)) is None:
            return None
        outer, mask_b, mask_h = found
        mask_kind = outer, mask_h == 0, mask.dtype, mask.device, mask.data_ptr() & 15 == 0
        arguments["mask"] = mask.view(torch.int8) if mask.dtype is torch.bool else mask
        arguments["mask_b"], arguments["mask_h"] = mask_b, mask_h

    aligned = (strides[0] | strides[1] | strides[2] | strides[4] | strides[5] | strides[6]) & 7 == 0
    key = (
        device,
        lookup.current(),
        tuple((options | {"offset": 0} if offset else options).items()),
        aligned,
        (q_shape, q_strides, q.dtype, place, q.data_ptr() & 15 == 0),
        (k_shape[0], k_shape[3 - axis], k_shape[3], k.dtype, k.device, k.data_ptr() & 15 == 0),
        (v_shape[0], v_shape[3 - axis], v_shape[3], v.dtype, v.device, v.data_ptr() & 15 == 0),
        mask_kind,
        slopes if slopes is None else kind_of(slopes),
        sinks if sinks is None else kind_of(sinks),
    )
    plan = _plans.get(key)
    if plan is None:
        x = Inputs(q, k, v, mask, slopes, sinks)
        problem = check_flash(x, Options(**options))
        plan = _plans.keep(key, _Decode(device, problem, x, mask_h != 0, aligned))
    if slopes is not None or sinks is not None:
        arguments |= {"slopes": per_head(slopes), "sinks": per_head(sinks)}
    return plan(arguments, len_k, offset, strides)


def with_decode(flash: Callable[..., Result]) -> Callable[..., Result]:
    """The launcher of the op `flash_attention`, given the one that runs the flash kernel."""
    return lambda *tensors, **options: _decode(options, *tensors) or flash(*tensors, **options)
