"""The mean token of each block, which neither padding nor an outsized token can steer."""

from typing import NamedTuple

import torch
from torch import Tensor

from ascend_attn.sparse.grids import reduce_blocks

_OUTSIZED = 8.0  # Times the typical norm.


class Means(NamedTuple):
    tokens: Tensor  # fp32 [B, H, blocks, D]. Zeros for a block of padding alone.
    counts: Tensor  # fp32 [B or 1, 1, blocks]: the tokens that are not padding.
    has_outsized: Tensor  # Bool [B, H, blocks]


def block_means(
    x: Tensor, side: int, is_real: Tensor | None, causal: bool, fill: bool = False
) -> Means:
    """Of x: [B, H, S, D]. `is_real` is bool [B or 1, S], and False for padding.

    An outsized token counts as one of typical norm, and one that is not finite as zeros. The
    typical norm is a geometric mean, which one token hardly moves. With `causal`, it is taken
    only up to the end of the token's own block. With `fill`, a block of padding alone counts as
    real, but not towards the typical norm.
    """

    def by_block(per_token: Tensor) -> Tensor:
        return reduce_blocks(torch.sum, per_token, 2, side)

    def by_token(per_block: Tensor) -> Tensor:
        return per_block[..., None].expand(-1, -1, -1, side).flatten(2)[..., : x.shape[2]]

    real = torch.ones_like(x[:1, :1, :, 0]) if is_real is None else is_real[:, None]
    real = real.float()
    # The norms are rounded to x's dtype, since asking for fp32 may convert all of x first.
    norms = torch.linalg.vector_norm(x, dim=3).float()
    logs = norms.log().nan_to_num(0.0, 0.0, 0.0) * real
    sums = by_block(torch.stack([logs, norms.nan_to_num(0.0, 0.0).sign() * real], 3))
    sums = sums.cumsum(2) if causal else sums.sum(2, keepdim=True).expand_as(sums)
    typical = by_token((sums[..., 0] / sums[..., 1].clamp(min=1)).exp())
    if fill:
        real = real + by_token(by_block(real) == 0)

    is_usual = norms <= _OUTSIZED * typical
    weights = torch.where(is_usual, 1.0, (typical / norms).nan_to_num(0.0)) * real
    # A weight of 0 turns whatever is not finite into NaN, which nansum leaves out.
    totals = reduce_blocks(torch.nansum, x * (weights / side).to(x.dtype)[..., None], 2, side)
    counts = by_block(real)
    tokens = totals.float() * (side / counts.clamp(min=1))[..., None]
    return Means(tokens, counts, by_block(~is_usual * real) > 0)
