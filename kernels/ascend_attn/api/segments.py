"""Which of a packed batch's sequences each token is in."""

import torch
from torch import Tensor


def count_boundaries(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """For each token, how many of the boundaries lie at or before it, as int32.

    This is `searchsorted`, which CANN runs on the slow AI CPU, as it does an int64 `cumsum`.
    """
    places = cu_seqlens.clamp(0, tokens).long()
    marks = places.new_zeros(tokens + 1, dtype=torch.int32)
    marks.scatter_add_(0, places, torch.ones_like(places, dtype=torch.int32))
    return marks[:-1].cumsum(0, dtype=torch.int32)
