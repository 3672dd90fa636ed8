"""One step of one layer, as both backends run it."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_attn import paged_attention, warmup


@dataclass  # Not a named tuple: vLLM adds attributes to it, and reads its `fields`.
class Batch:
    """A step's requests. Tensors may have padding past `tokens`, which belongs to no request."""

    tokens: int
    starts: Tensor
    lengths: Tensor
    table: Tensor
    longest: int
    """No request has more keys than this."""

    @classmethod
    def of(cls, common: Any, longest: int) -> "Batch":
        """From vLLM's `CommonAttentionMetadata`, with no copy and no wait for the device."""
        if common.causal is not True:
            raise ValueError("vLLM asked for a step that is not causal; ascend-attn serves none")
        count = common.num_reqs
        return cls(
            common.num_actual_tokens,
            common.query_start_loc[: count + 1],
            common.seq_lens[:count],
            common.block_table_tensor[:count],
            longest,
        )

    def used_table(self, page_size: int) -> Tensor:
        """vLLM's table is as wide as `max_model_len`, and the keys are split by its width.

        The width is a power of two, so that growing requests need few launch plans.
        """
        last_page = max(self.longest - 1, 0) // page_size
        return self.table[:, : 1 << last_page.bit_length()]


class Layer:
    """A layer's options, from the arguments that vLLM gives an `AttentionImpl`."""

    def __init__(
        self,
        scale: float,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        logits_soft_cap: float | None,
        sinks: Tensor | None = None,
        batch_invariant: bool = False,
        **others: Any,
    ) -> None:
        if unknown := [name for name, value in others.items() if value is not None]:
            raise ValueError(
                f"the model gives its attention {', '.join(unknown)}, which ascend-attn's backend "
                "does not support"
            )
        self.scale = float(scale)
        # vLLM's window counts the query's own token.
        self.window = None if sliding_window is None else (sliding_window - 1, 0)
        self.softcap = logits_soft_cap or None
        # vLLM builds the model with its device as the default.
        self.slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )
        self.sinks = sinks  # Not copied: the weights are loaded into it later.
        self.batch_invariant = batch_invariant
        self._is_warm = False

    def attend(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: Batch, out: Tensor
    ) -> Tensor:
        """Fill `out`; the caches are [pages, page_size, Hkv, D] and hold this step's keys.

        The first step compiles the kernels of all later ones.
        """
        attend = paged_attention if self._is_warm else functools.partial(warmup, paged_attention)
        table = batch.table if self.batch_invariant else batch.used_table(k_cache.shape[1])
        attend(
            q[: batch.tokens],
            k_cache,
            v_cache,
            batch.lengths,
            table,
            cu_seqlens_q=batch.starts,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            alibi_slopes=self.slopes,
            sinks=self.sinks,
            out=out[: batch.tokens],
            batch_invariant=self.batch_invariant,
        )
        self._is_warm = True
        return out
