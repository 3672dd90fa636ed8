"""flash-attn 2's `flash_attn_with_kvcache`."""

from typing import Any

import torch
from torch import Tensor

import ascend_attn
from ascend_attn.api.arguments import check_tensors, is_integer, is_outside
from ascend_attn.compat.flash_attn import WindowSize, score_options, their_lse
from ascend_attn.ops.registry import without_backward
from ascend_attn.problems.checks import INDEX_DTYPES, check_softcap, shown
from ascend_attn.problems.requests import PAGE_MULTIPLE, check_splits


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`append_kv`, then `paged_attention`. `cache_seqlens` does not count the new `k` and `v`."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    per_request = {"cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad}
    _check_shapes(4, q=q, k_cache=k_cache, v_cache=v_cache)
    _check_together(k=k, v=v)
    _check_together(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    for name, x in per_request.items():
        if x is not None and block_table is not None:
            raise ValueError(f"{name} and block_table are both given; give only one of them")
    # `paged_attention` checks these too, but by then the cache has been written.
    check_splits(num_splits or None)
    if not torch.compiler.is_compiling():
        check_softcap(options["softcap"])
    if cache_leftpad is not None and num_splits not in (0, 1):
        raise ValueError(f"num_splits is {num_splits}; with cache_leftpad it must be 0 or 1")
    if k is not None and cache_seqlens is None:
        raise ValueError("k and v are given, so cache_seqlens must say where they go")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos is given; it applies only along with new k and v")

    batch, page_size = q.shape[0], k_cache.shape[1]
    _check_indices(batch, 1, **per_request)
    _check_indices(batch, 2, block_table=block_table)
    if block_table is None and cache_batch_idx is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    capacity = page_size * (1 if block_table is None else block_table.shape[1])
    lengths: Any = capacity if cache_seqlens is None else cache_seqlens
    if is_integer(lengths):
        if is_outside(lengths, -(2**31), 2**31 - 1):
            raise ValueError(f"cache_seqlens is {shown(lengths)}; accepted: what fits in int32")
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)
    _check_indices(batch, 1, cache_seqlens=lengths)
    # Choosing rows of a cache is paging with one page for each request.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]

    if k is not None and v is not None:
        _check_shapes(4, k=k, v=v)
        positions = _positions(lengths, k.shape[1])
        if rotary_cos is not None and rotary_sin is not None:
            _check_rotary(rotary_cos, rotary_sin, capacity, q.shape[3])
            is_ordered = causal or options["window"] != (None, None)
            q_positions = _positions(lengths, q.shape[1] if is_ordered else 1)
            q = _rotate(q, rotary_cos, rotary_sin, q_positions, rotary_interleaved)
            k = _rotate(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
        slots = _slots(positions, table, page_size, capacity)
        ascend_attn.append_kv(k.detach(), v.detach(), k_cache, v_cache, slots)
        lengths = lengths + k.shape[1]

    if cache_batch_idx is not None and (cache_leftpad is not None or page_size % PAGE_MULTIPLE):
        exists, rows = _within(cache_batch_idx, k_cache.shape[0])
        k_cache, v_cache, table, lengths = k_cache[rows], v_cache[rows], None, lengths * exists
    if cache_leftpad is None:
        out, lse = ascend_attn.paged_attention(
            q, k_cache, v_cache, lengths, table, num_splits=num_splits or None, **options
        )
    else:
        # As `paged_attention`, with no autocast and no gradients: k and v would get none.
        with torch.autocast(q.device.type, enabled=False):
            result = _left_padded(q, k_cache, v_cache, lengths, cache_leftpad, options)
        out, lse = (without_backward(x, "flash_attn_with_kvcache") for x in result)
    return (out, their_lse(lse)) if return_softmax_lse else out


def _check_shapes(axes: int, **tensors: Tensor) -> None:
    check_tensors(len(tensors), **tensors)
    for name, x in tensors.items():
        if x.dim() != axes:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs {axes} axes")


def _check_together(**pair: Tensor | None) -> None:
    if sum(x is None for x in pair.values()) == 1:
        raise ValueError(f"only one of {' and '.join(pair)} is given; give both or neither")


def _check_indices(batch: int, axes: int, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is None:
            continue
        _check_shapes(axes, **{name: x})
        if x.dtype not in INDEX_DTYPES:
            raise TypeError(f"{name} has dtype {x.dtype}; accepted: int32 or int64")
        if x.shape[0] != batch:
            raise ValueError(f"{name} has {len(x)} rows; it needs one for each of q's {batch}")


def _check_rotary(cos: Tensor, sin: Tensor, capacity: int, dim: int) -> None:
    _check_shapes(2, rotary_cos=cos, rotary_sin=sin)
    if cos.shape != sin.shape or len(cos) < capacity or 2 * cos.shape[1] > dim:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)}; "
            f"accepted for both: [at least {capacity}, at most {dim // 2}]"
        )


def _positions(first: Tensor, count: int) -> Tensor:
    return first[:, None] + torch.arange(count, device=first.device)


def _within(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Which indices are below `size`, and the indices with 0 for the rest."""
    # Inductor 2.13 fails on a `clamp` of indices that it can compute.
    valid = (index >= 0) & (index < size)
    return valid, index * valid


def _slots(positions: Tensor, table: Tensor | None, page_size: int, capacity: int) -> Tensor:
    """Where each new token goes, or -1 if its request has no room, which spares the next one's."""
    fits, inside = _within(positions, capacity)
    if table is None:
        pages = torch.arange(positions.shape[0], device=positions.device)[:, None]
    else:
        pages = table.gather(1, inside // page_size).long()
    return torch.where(fits, pages * page_size + inside % page_size, -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    half = cos.shape[1]
    _, rows = _within(positions, cos.shape[0])
    cos, sin = (table[rows][:, :, None].float() for table in (cos, sin))
    axis, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    a, b = x[..., : 2 * half].unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * half :]], -1)


def _left_padded(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, padding: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The caches' rows as packed sequences, each of which starts after its padding."""
    (batch, len_q), size = q.shape[:2], k.shape[1]
    rows = torch.arange(batch + 1, device=q.device)
    padding = padding.clamp(0, size)
    out, lse = ascend_attn.flash_attention_varlen(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        rows * len_q,
        rows * size + torch.nn.functional.pad(padding, (0, 1)),
        seqused_k=(lengths.clamp(max=size) - padding).clamp(min=0),
        align="bottom_right",
        **options,
    )
    return out.unflatten(0, (batch, len_q)), lse.unflatten(1, (batch, len_q)).transpose(0, 1)
