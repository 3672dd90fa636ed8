"""Compiling ahead of the first real call."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_attn import devices
from ascend_attn.api.arguments import refuse
from ascend_attn.api.flash import flash_attention
from ascend_attn.api.int8 import int8_attention
from ascend_attn.api.serving import mla_attention, paged_attention
from ascend_attn.devices import Device, gate
from ascend_attn.launchers.arguments.masks import compact, mask_form
from ascend_attn.launchers.arguments.strides import live_strides
from ascend_attn.launchers.decode import FEWEST_KEYS, MOST_QUERIES
from ascend_attn.launchers.loop import FEWEST_UNSHIFTED_KEYS
from ascend_attn.launchers.merge import bind_merge
from ascend_attn.launchers.portable.forward import FLASH
from ascend_attn.launchers.portable.paged import LONG_ROWS
from ascend_attn.launchers.scheduled.decode import TOKENS
from ascend_attn.launchers.scheduled.forward import SCHEDULED
from ascend_attn.problems.attention import BLOCK_SIDES
from ascend_attn.problems.checks import has_dense_rows, own_layout
from ascend_attn.sparse.block_mask import BlockMask
from ascend_attn.sparse.grids import count_blocks


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    """Ones, which are as well or as badly aligned as `x`, since kernels are compiled for that."""
    *outer, dim = (size if index == axis else n for index, n in enumerate(x.shape))
    if not has_dense_rows(x):  # Such a call does not count as decode.
        return x.new_ones(*outer, dim, 2)[..., 0]
    width = dim + (dim % 8 == 0 and any(stride % 8 for stride in live_strides(x)[:-1]))
    skipped = x.data_ptr() % 16 // x.element_size()
    return x.new_ones(skipped + math.prod(outer) * width)[skipped:].view(*outer, width)[..., :dim]


def _resized_blocks(blocks: BlockMask, len_q: int, len_k: int) -> BlockMask:
    rows, cols = map(count_blocks, (len_q, len_k), blocks.block_size)
    keep = blocks.order.new_ones((*blocks.shape[:2], rows, cols), dtype=torch.bool)
    whole = BlockMask.from_blocks(keep, blocks.block_size)
    if blocks.tiles is None:
        return whole
    lists = torch.cat([whole.lists, torch.zeros_like(whole.lists[:1])])
    return dataclasses.replace(whole, lists=lists, tiles=blocks.tiles)


def _window(given: dict[str, Any], len_k: int) -> tuple[int | None, int | None]:
    """A window with the sides that the call has, but which hides no key from all queries."""
    windows = given.get("window"), getattr(given.get("block_mask"), "window", None)
    left, right = (any(x[side] is not None for x in windows if x) for side in (0, 1))
    return len_k if left else None, 0 if right else None


def _other_lengths(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Calls like the one with these keywords, which reach the kernels of every length."""
    axis, mask = own_layout(given.get("layout", "BHSD")).index("S"), given.get("attn_mask")
    # Too few keys for a tile, or for half of one, take kernels of their own.
    edges = {*FLASH.block_n[2:], 255, *FEWEST_UNSHIFTED_KEYS.values()}
    lengths = sorted({max(least, 2) for _, least in FLASH.lengths + SCHEDULED.lengths} | edges)
    if (blocks := given.get("block_mask")) is not None:
        # Keys that end inside a block are copied, and the copy may be better aligned.
        lengths = sorted({blocks.block_size[1], *lengths, *(n + 1 for n in lengths)})
    sizes = [(MOST_QUERIES + 1, len_k) for len_k in lengths]
    sizes += [(len_q, FEWEST_KEYS) for len_q in (1, 2, MOST_QUERIES)]  # On the paged kernel.
    if any(getattr(x, "requires_grad", False) for x in given.values()):
        sizes += [(BLOCK_SIDES[-1], BLOCK_SIDES[-1])]  # The kernel for dK has buckets of queries.
    if mask_form(mask) in ("dense", "query"):
        # With one query it is a key mask, and with one key a query mask.
        sizes += [(2, 1), (MOST_QUERIES + 1, 1), *((1, len_k) for len_k in (1, *lengths))]
    # A window cuts off the first keys, which can undo the alignment of K, of V and of the mask.
    cuts = range(1 if _window(given, 1)[0] is None else 9)
    for (len_q, len_k), cut in itertools.product(sizes, cuts):
        call = given | {
            name: _resized(given[name], axis, cut + len_k).narrow(axis, cut, len_k) for name in "kv"
        }
        # Keys that no query sees would be left out.
        call |= {"align": "bottom_right", "window": _window(given, len_k)}
        if blocks is not None:
            call["block_mask"] = _resized_blocks(blocks, len_q, len_k)
        call["q"] = _resized(given["q"], axis, len_q)
        if mask is not None:
            batch, heads, queries, keys = compact(mask).shape
            rows, cols = len_q if queries > 1 else 1, cut + len_k if keys > 1 else 1
            call["attn_mask"] = mask.new_ones(batch, heads, rows, cols)[..., -len_k:]
        yield call


def _other_steps(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Calls on the same caches, with no keys, which reach the kernels of every kind of batch."""
    lengths, is_ragged = given["cache_seqlens"], given.get("cu_seqlens_q") is not None
    batch = len(lengths)
    call = {name: x for name, x in given.items() if name != "out"}
    call["cache_seqlens"] = torch.zeros_like(lengths)
    for tokens in (1, 2, TOKENS[-1], LONG_ROWS):
        queries = {
            name: _resized(_resized(x[None] if is_ragged else x, 1, tokens), 0, batch)
            for name, x in given.items()
            if name in ("q", "q_nope", "q_rope")
        }
        if (picks := given.get("indices")) is not None:
            queries["indices"] = picks.new_zeros((batch, tokens, picks.shape[-1]))
        yield call | queries | {"cu_seqlens_q": None}
        starts = torch.arange(batch + 1, dtype=torch.int32, device=lengths.device) * tokens
        flat = {name: x.flatten(0, 1) for name, x in queries.items()}
        yield call | flat | {"cu_seqlens_q": starts}


def _other_paged_steps(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The hand-scheduled kernel has other tiles for one token of a single request."""
    yield from _other_steps(given)
    table, batch = given.get("block_table"), len(given["cache_seqlens"])
    if gate.setting() == "scheduled" and batch:
        names = ["cache_seqlens", "block_table"]
        if table is None:
            scales = [x for x in ("k_scale", "v_scale") if getattr(given.get(x), "ndim", 0) == 3]
            names[1:] = ["k_cache", "v_cache", *scales]
        names += ["alibi_slopes"] * (getattr(given.get("alibi_slopes"), "ndim", 0) == 2)
        other = 2 if batch == 1 else 1
        call = {name: given[name][:1].expand(other, *given[name].shape[1:]) for name in names}
        yield from _other_steps(given | call)


def _other_latent_steps(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The hand-scheduled kernel has four heights of tile, and one request gets a low one."""
    yield from _other_steps(given)
    if gate.setting() != "scheduled" or not len(given["cache_seqlens"]):
        return
    caches = (
        ("latent_cache", "rope_cache") if given.get("block_table") is None else ("block_table",)
    )
    for batch, tokens in ((1, 1), (2, 1), (2, 2), (2, 3), (2, 5), (2, 9)):
        call = {name: given[name][:1].expand(batch, *given[name].shape[1:]) for name in caches}
        call |= {"cache_seqlens": given["cache_seqlens"].new_zeros(batch), "cu_seqlens_q": None}
        for name in ("q_nope", "q_rope"):
            x = given[name] if given[name].dim() == 4 else given[name][None]
            call[name] = _resized(_resized(x, 1, tokens), 0, batch)
        if (picks := given.get("indices")) is not None:
            call["indices"] = picks.new_zeros((batch, tokens, picks.shape[-1]))
        yield given | call


_OTHER_CALLS: dict[Callable[..., Any], Callable[[dict[str, Any]], Iterator[dict[str, Any]]]] = {
    flash_attention: _other_lengths,
    int8_attention: _other_lengths,
    paged_attention: _other_paged_steps,
    mla_attention: _other_latent_steps,
}


def _merge_splits(out: Tensor, gains: bool) -> None:
    """Run the merge that gives an output like `out` when the keys are split."""
    row = out.new_empty(out.shape[-1])
    zeros = torch.zeros_like(row, dtype=torch.float32)
    merge = bind_merge(devices.of(out.device), 1, len(row))
    merge(zeros, zeros, zeros if gains else None, 1, row, zeros.clone())


def _families(device: Device) -> list[gate.Setting]:
    """Those that later calls may take. Which is the faster also depends on the batch and heads."""
    setting = gate.setting()
    may = device.allows_scheduled(gains=False) if setting == "auto" else setting == "scheduled"
    return ["portable", "scheduled"] if may and device.lowering.schedules else ["portable"]


def _with_backward(call: dict[str, Any], of_mask: bool) -> None:
    """A call of flash attention and its backward pass, which leaves no gradient anywhere."""
    call = {name: x.detach() if isinstance(x, Tensor) else x for name, x in call.items()}
    leaves = [call[name].requires_grad_() for name in ("q", "k", "v", *["attn_mask"] * of_mask)]
    call["return_lse"] = False
    with torch.enable_grad():
        out = flash_attention(**call)
        torch.autograd.grad(out, leaves, torch.ones_like(out))


def warmup(function: Callable[..., Any], *args: Any, **options: Any) -> None:
    """Compile the kernels of `function(*args, **options)`, ahead of serving or graph capture.

    This also settles which config is used if the tuned one does not compile. For `flash_attention`
    and `int8_attention` it covers every sequence length, and for `paged_attention` and
    `mla_attention` every batch. Another function is compiled for calls of this one's length bucket.
    If a tensor of `flash_attention` requires a gradient, its backward pass is compiled too.
    An op that writes to its arguments does so here too.
    """
    if not callable(function):
        raise refuse("function", function, "a function such as ascend_attn.flash_attention")
    tensors = [x for x in (*args, *options.values()) if isinstance(x, Tensor)]
    if not tensors:
        raise TypeError("warmup needs the tensors of an example call after the function")
    result, device = function(*args, **options), devices.of(tensors[0].device)
    if any(function is known for known in _OTHER_CALLS):  # A callable need not be hashable.
        given = inspect.signature(function).bind(*args, **options).arguments
        mask, out = given.get("attn_mask"), result[0] if isinstance(result, tuple) else result
        has_backward = given.get("precision") != "fast" and given.get("p_format") is None
        trains = function is flash_attention and out.requires_grad and has_backward
        for family in _families(device):
            with torch.no_grad(), gate.using(family):
                for call in _OTHER_CALLS[function](given):
                    function(**call)
                    if trains:
                        _with_backward(call, mask is not None and mask.requires_grad)
        if function is not int8_attention:
            _merge_splits(out, gains=mask is not None and mask.is_floating_point())
    device.synchronize()
