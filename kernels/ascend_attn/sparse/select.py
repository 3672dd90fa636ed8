"""Choosing blocks from Q and K, with no training.

A block's weight is estimated from the mean of its queries and the mean of its keys. The ranking is
done on floats, because CANN sorts integers on the AI CPU.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_attn.api.arguments import Layout, check_tensors, named_scale, number, typed
from ascend_attn.problems.checks import (
    FLOAT_DTYPES,
    check_broadcasts,
    check_choice,
    check_like,
    check_shape,
    own_layout,
)
from ascend_attn.sparse.block_mask import BlockMask
from ascend_attn.sparse.grids import checked_block_size, count_blocks, reduce_blocks

_SLACK = 1e-3  # In blocks. A tenth of 30 blocks is 3, although 0.1 * 30 is a little over 3.


def select_blocks(
    q: Tensor,
    k: Tensor,
    *,
    keep: float | None = None,
    mass: float | None = None,
    always: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    block_size: tuple[int, int] = (128, 128),
    layout: Layout = "BHSD",
    key_mask: Tensor | None = None,
) -> BlockMask:
    """For each head and query block, keep the key blocks of the largest estimated weight.

    The blocks on the diagonal are always kept if the lengths are equal or the call is causal. A
    causal call also keeps the first key block, which holds a language model's attention sink.

    Args:
        q: [B, Hq, Sq, D].
        k: [B, Hkv, Sk, D], where Hkv divides Hq.
        keep: The share of the visible key blocks to keep, rounded up. Give this or `mass`.
        mass: Keep the fewest blocks whose estimated probabilities add up to this.
        always: Bool, and broadcasts to [B, Hq, query blocks, key blocks]. These blocks are kept if
            they are visible. They count towards `keep` or `mass`, and may exceed it.
        causal: Whether query i sees only the keys up to i. Pass it to the attention call too.
        scale: That of the attention call. Defaults to D ** -0.5.
        block_size: (queries, keys), each 64, 128, 256 or 512.
        layout: As for `flash_attention`.
        key_mask: Bool [B or 1, Sk], False for padding. A block of padding alone is not visible.
            Pass it to the attention call too, as `attn_mask`.
    """
    q, k = _checked_operands(q, k, layout)
    keep, mass = checked_budget(keep, mass)
    block_size = checked_block_size(block_size)
    causal, scale = typed("causal", causal, bool), named_scale("scale", scale)
    lengths = q.shape[2], k.shape[2]
    grid = *q.shape[:2], *(count_blocks(*pair) for pair in zip(lengths, block_size, strict=True))
    check_tensors(0, always=always, key_mask=key_mask)
    if always is not None:
        check_like("always", always, q.device, torch.bool)
        check_broadcasts("always", always, grid, "[B, Hq, query blocks, key blocks]")
    if key_mask is not None:
        check_like("key_mask", key_mask, q.device, torch.bool)
        check_shape("key_mask", key_mask, "[B or 1, Sk]", None, lengths[1])
        check_broadcasts("key_mask", key_mask, (q.shape[0], lengths[1]), "[B, Sk]")
    if 0 in grid:
        return BlockMask.from_blocks(q.new_zeros(grid, dtype=torch.bool), block_size, lengths)

    scores = _block_scores(q.detach(), k.detach(), scale, block_size)
    forced, visible = _by_position(lengths, block_size, causal, q.device)
    if always is not None:
        forced = always if forced is None else forced | always
    if key_mask is not None:
        has_key = reduce_blocks(torch.any, key_mask, 1, block_size[1])[:, None, None]
        visible = has_key if visible is None else visible & has_key
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
        forced = None if forced is None else forced & visible
    kept = (
        _by_share(scores, forced, visible, keep) if mass is None else _by_mass(scores, forced, mass)
    )
    if forced is not None:
        kept = kept | forced
    return BlockMask.from_blocks(kept if visible is None else kept & visible, block_size, lengths)


def checked_budget(keep: Any, mass: Any, owner: str = "") -> tuple[Any, Any]:
    if (keep is None) == (mass is None):
        raise ValueError("give exactly one of keep and mass")
    name, share = (f"{owner}keep", keep) if mass is None else (f"{owner}mass", mass)
    share = number(name, share, "a number above 0 and at most 1")
    if not 0 < share <= 1:
        raise ValueError(f"{name} is {share}; accepted: above 0 and at most 1")
    return (share, None) if mass is None else (None, share)


def _checked_operands(q: Tensor, k: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """Q and K in BHSD."""
    check_tensors(2, q=q, k=k)
    layout = own_layout(typed("layout", layout, str))
    check_choice("layout", layout, "BHSD", "BSHD")
    for name, x in (("q", q), ("k", k)):
        check_like(name, x, q.device, *FLOAT_DTYPES)
        check_shape(name, x, layout, None, None, None, None)
    check_shape("k", k, layout, q.shape[0], None, None, q.shape[3])
    if layout == "BSHD":
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    if k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0:
        raise ValueError(f"q has {q.shape[1]} heads, which is not a multiple of k's {k.shape[1]}")
    if q.shape[3] == 0:
        raise ValueError("q has a head size of 0; accepted: 1 or more")
    return q, k


def _block_scores(q: Tensor, k: Tensor, scale: float | None, block_size: tuple[int, int]) -> Tensor:
    """The logarithm of each block's estimated weight, in fp32."""
    # The means stay in the inputs' dtype, since asking for fp32 may convert all of Q and K first.
    queries = reduce_blocks(torch.mean, q, 2, block_size[0])
    keys = reduce_blocks(torch.mean, k, 2, block_size[1])
    queries = queries.float() * (q.shape[3] ** -0.5 if scale is None else scale)
    grouped = queries.reshape(*k.shape[:2], -1, q.shape[3])
    scores = (grouped @ keys.float().mT).float().view(*queries.shape[:3], -1)
    if rest := k.shape[2] % block_size[1]:  # A short block has fewer keys to add up.
        scores[..., -1] += scores.new_full((), rest / block_size[1]).log()
    return scores


def _by_position(
    lengths: tuple[int, int], block_size: tuple[int, int], causal: bool, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """The blocks that are always kept, and the visible ones. `None` is none, and all."""
    if not causal and lengths[0] != lengths[1]:
        return None, None
    first_query = torch.arange(0, lengths[0], block_size[0], device=device)[:, None]
    first_key = torch.arange(0, lengths[1], block_size[1], device=device)
    ahead = first_key - first_query
    has_begun = ahead < block_size[0]
    diagonal = has_begun & (ahead > -block_size[1])
    if not causal:
        return diagonal, None
    return diagonal | (first_key == 0), has_begun & (first_key < lengths[0])


def _by_share(scores: Tensor, forced: Tensor | None, visible: Tensor | None, keep: float) -> Tensor:
    if forced is not None:
        scores = scores.masked_fill(forced, math.inf)
    most = max(1, math.ceil(keep * scores.shape[3] - _SLACK))
    best = scores.topk(most, sorted=visible is not None).indices
    kept = torch.zeros_like(scores, dtype=torch.int8)
    if visible is None:
        return kept.scatter_(3, best, 1) != 0
    wanted = (keep * visible.float().sum(-1, keepdim=True) - _SLACK).clamp(min=1)
    is_wanted = torch.arange(most, device=scores.device) < wanted
    return kept.scatter_(3, best, is_wanted.to(torch.int8).expand_as(best)) != 0


def _by_mass(scores: Tensor, forced: Tensor | None, mass: float) -> Tensor:
    """Drops the lightest blocks, so that a mass of 1 keeps even those whose weight rounds to 0."""
    weights = scores.softmax(3)
    if forced is not None:
        weights = weights.masked_fill(forced, 1.0)
    rising, blocks = weights.sort(3)
    is_dropped = rising.cumsum(3) < min(1 - mass, 0.9999)  # The heaviest block always stays.
    return (
        torch.zeros_like(scores, dtype=torch.int8).scatter_(3, blocks, is_dropped.to(torch.int8))
        == 0
    )
