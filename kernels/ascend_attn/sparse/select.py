"""Choosing blocks from Q and K, with no training.

A block's weight is estimated from the mean of its queries and the mean of its keys. The ranking is
done on floats, because CANN sorts integers on the AI CPU.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_attn.api.arguments import Layout, check_tensors, named_scale, number, typed
from ascend_attn.ops.registry import define
from ascend_attn.problems.checks import (
    FLOAT_DTYPES,
    check_broadcasts,
    check_choice,
    check_like,
    check_shape,
    own_layout,
)
from ascend_attn.sparse.block_mask import BlockMask
from ascend_attn.sparse.grids import checked_block_size, checked_grid, unguarded
from ascend_attn.sparse.means import block_means

_SLACK = 1e-3  # In blocks. A tenth of 30 blocks is 3, although 0.1 * 30 is a little over 3.
_HEAD_START = 1e4  # Added to a score, it puts the block before all that lack it.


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
    causal call also keeps the block before them, and the first block's worth of keys that are not
    padding, which hold a language model's attention sink. It chooses the others from the tokens
    before the query block, so no token affects an earlier row.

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
        key_mask: Bool [B or 1, Sk], False for padding, which then has no effect on the choice.
            Pass it to the attention call too, as `attn_mask`.
    """
    q, k = _checked_operands(q, k, layout)
    keep, mass = checked_budget(keep, mass)
    block_size = checked_block_size(block_size)
    causal, scale = typed("causal", causal, bool), named_scale("scale", scale)
    lengths = q.shape[2], k.shape[2]
    grid = checked_grid("q and k", q.shape[:2], lengths, block_size)
    check_tensors(0, always=always, key_mask=key_mask)
    if always is not None:
        check_like("always", always, q.device, torch.bool)
        check_broadcasts("always", always, grid, "[B, Hq, query blocks, key blocks]")
    if key_mask is not None:
        check_like("key_mask", key_mask, q.device, torch.bool)
        check_shape("key_mask", key_mask, "[B or 1, Sk]", None, lengths[1])
        check_broadcasts("key_mask", key_mask, (q.shape[0], lengths[1]), "[B, Sk]")
    options = always, key_mask, keep, mass, causal, scale, *block_size
    kept = unguarded(_select, q.detach(), k.detach(), *options)
    return BlockMask.from_blocks(kept, block_size, lengths)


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


def _empty_grid(q: Tensor, k: Tensor, *options: Any) -> Tensor:
    grid = checked_grid("q and k", q.shape[:2], (q.shape[2], k.shape[2]), options[-2:])
    return q.new_empty(grid, dtype=torch.bool)


def _kept_blocks(
    q: Tensor,
    k: Tensor,
    always: Tensor | None,
    key_mask: Tensor | None,
    keep: Any,
    mass: float | None,
    causal: bool,
    scale: float | None,
    height: int,
    width: int,
) -> Tensor:
    if q.numel() == 0 or k.numel() == 0:
        return _empty_grid(q, k, height, width)
    queries = _mean_queries(q, height, key_mask, causal, k.shape[2])
    queries *= q.shape[3] ** -0.5 if scale is None else scale
    keys = block_means(k, width, key_mask, causal)
    with torch.autocast(q.device.type, enabled=False):
        scores = queries.reshape(*k.shape[:2], -1, q.shape[3]) @ keys.tokens.mT
    # The logarithm of each block's weight. A block of fewer keys has less to add up.
    scores += (keys.counts / width).log()[:, :, None]
    # An outsized key takes all the weight of some queries, which no mean can show.
    is_urgent = keys.has_outsized[:, :, None].expand(-1, -1, q.shape[1] // k.shape[1], -1)
    is_urgent = is_urgent.flatten(1, 2)[:, :, None]
    scores = scores.view(*queries.shape[:3], -1)

    has_key = keys.counts[:, :, None] > 0
    forced, visible = None, None if key_mask is None else has_key
    if causal or q.shape[2] == k.shape[2]:
        first_query = torch.arange(0, q.shape[2], height, device=q.device)[:, None]
        first_key = torch.arange(0, k.shape[2], width, device=q.device)
        ahead = first_key - first_query
        forced = (ahead < height) & (ahead > -width)
    if causal:
        visible = has_key & (ahead < height) & (first_key < q.shape[2])
        is_first = (keys.counts.cumsum(2) - keys.counts)[:, :, None] < width
        # The diagonal holds later tokens, and the sink's mean says little about its weight.
        scores.masked_fill_(is_first | (ahead > -width), -math.inf)
        forced = is_first | (ahead >= -width)
    if always is not None:
        forced = always if forced is None else forced | always
    if mass is not None:
        forced = is_urgent if forced is None else forced | is_urgent
    if forced is not None and visible is not None:
        forced = forced & visible

    if mass is None:
        kept = _by_share(scores.add_(is_urgent * _HEAD_START), forced, visible, keep)
    else:
        kept = _by_mass(scores, forced, mass)
    if forced is not None:
        kept |= forced
    return kept if visible is None else kept.bitwise_and_(visible)


# An op, so that a traced graph holds no condition on the lengths.
_select = define(
    "_select_blocks(Tensor q, Tensor k, Tensor? always, Tensor? key_mask, float? keep, "
    "float? mass, bool causal, float? scale, int block_q, int block_k) -> Tensor",
    _kept_blocks,
    _empty_grid,
)


def _mean_queries(q: Tensor, side: int, key_mask: Tensor | None, causal: bool, keys: int) -> Tensor:
    """What stands for each block of queries. With `causal`, it is the mean of the block before."""
    if not causal:
        # Equal lengths may be chance, so a block that seems to be all padding keeps its queries.
        is_real = key_mask if q.shape[2] == keys else None
        return block_means(q, side, is_real, causal, fill=is_real is not None).tokens
    if key_mask is not None:  # Query i is token i, so it is padding if key i is.
        key_mask = F.pad(key_mask.float(), (0, q.shape[2] - keys), value=1.0) > 0
    return F.pad(block_means(q, side, key_mask, causal).tokens, (0, 0, 1, 0))[:, :, :-1]


def _by_share(scores: Tensor, forced: Tensor | None, visible: Tensor | None, keep: float) -> Tensor:
    if forced is not None:
        scores.masked_fill_(forced, math.inf)
    most = max(1, math.ceil(keep * scores.shape[3] - _SLACK))
    best = scores.topk(most, sorted=visible is not None).indices
    kept = scores.new_zeros(scores.shape, dtype=torch.int8)
    if visible is None:
        return kept.scatter_(3, best, 1) != 0
    wanted = (keep * visible.float().sum(-1, keepdim=True) - _SLACK).clamp(min=1)
    is_wanted = torch.arange(most, device=scores.device) < wanted
    return kept.scatter_(3, best, is_wanted.to(torch.int8).expand_as(best)) != 0


def _by_mass(scores: Tensor, forced: Tensor | None, mass: float) -> Tensor:
    """Drops the lightest blocks, so that a mass of 1 keeps even those whose weight rounds to 0."""
    weights = scores.softmax(3)
    if forced is not None:
        weights.masked_fill_(forced, 1.0)
    rising, blocks = weights.sort(3)
    is_dropped = rising.cumsum(3) < min(1 - mass, 0.9999)  # The heaviest block always stays.
    return (
        torch.zeros_like(scores, dtype=torch.int8).scatter_(3, blocks, is_dropped.to(torch.int8))
        == 0
    )
