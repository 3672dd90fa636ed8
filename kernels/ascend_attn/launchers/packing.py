"""Packed sequences: checking a call, and the tables that stand in for lengths on the host."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_attn.devices import Device, Target
from ascend_attn.kernels.packing import list_blocks
from ascend_attn.launchers.checks import INDEX_DTYPES, MOST_TOKENS, check_like, exceeds
from ascend_attn.launchers.problem import Packing, Problem, check_keys, check_problem
from ascend_attn.tiles.packing import SPAN
from ascend_attn.tuning.config import Tunable

Index = Sequence[Tensor | None]
"""cu_seqlens_q, cu_seqlens_k, seqused_q and seqused_k; nothing for a dense batch."""
Tables = tuple[Tensor | None, Tensor | None]


def check_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Index,
    largest_dim: int,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **options: Any,
) -> Problem:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 3:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs 3 axes (tokens, H, D)")
        if exceeds(x.shape[0], MOST_TOKENS):
            raise ValueError(f"{name} has {x.shape[0]} tokens; accepted: up to 2^27")
    keys = check_keys(k[None], v[None], "BSHD", largest_dim)
    problem = check_problem(q[None], keys, None, layout="BSHD", **options)

    cu_q = index[0]
    assert cu_q is not None
    if cu_q.dim() != 1 or cu_q.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q has shape {tuple(cu_q.shape)}; accepted: [sequences + 1]")
    count = cu_q.shape[0] - 1
    sizes = {"cu_seqlens_q": count + 1, "cu_seqlens_k": count + 1}
    sizes |= {"seqused_q": count, "seqused_k": count}
    for (name, size), tensor in zip(sizes.items(), index, strict=True):
        if tensor is not None:
            check_like(name, tensor, keys.device, *INDEX_DTYPES)
            if tuple(tensor.shape) != (size,):
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}; accepted: ({size},), since "
                    f"cu_seqlens_q describes {count} sequences"
                )
    for name, longest in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if isinstance(longest, int) and longest < 0:
            raise ValueError(f"{name} is {longest}; accepted: 0 or more, or None")

    packing = Packing(options.get("align") == "bottom_right", max_seqlen_q, max_seqlen_k)
    return problem._replace(
        keys=keys._replace(batch=count),
        layout="THD",
        position=options.get("offset", 0),
        packing=packing,
    )


class Pass(NamedTuple):
    """A launch over the sequences whose inner side is from `least` to `most` long."""

    least: int
    most: int
    typical: int
    """The length that its config is chosen for."""


def passes(target: Target, tunable: Tunable, problem: Problem, by_keys: bool = False) -> list[Pass]:
    """The launches that cover a problem. With `by_keys`, tasks divide keys and loop over queries.

    Ascend loads a tile much faster when it is known to be full, and cannot branch on that inside
    the loop. So there the packed sequences of the shortest bucket get a launch of their own.
    """
    total = problem.len_q if by_keys else problem.keys.length
    if problem.packing is None:
        return [Pass(total, total, total)]
    longest = problem.packing.longest_q if by_keys else problem.packing.longest_k
    typical, cut = total if longest is None else longest, tunable.lengths[1][1]
    if not target.is_ascend:
        return [Pass(1, total, typical)]
    short = Pass(1, cut - 1, 1)
    return [short] if total < cut else [Pass(cut, total, max(typical, cut)), short]


def _as_int32(x: Tensor | None) -> Tensor | None:
    if x is not None and x.dtype != torch.int32:
        x = x.clamp(0, MOST_TOKENS).int()
    return x if x is None else x.contiguous()


def bind_tables(
    device: Device, problem: Problem, block: int, lengths: Pass, by_keys: bool = False
) -> Callable[[Index], Tables]:
    """A function from a call's index tensors to the `spans` and `owners` of `tiles.packing`."""
    if problem.packing is None:
        return lambda index: (None, None)
    sequences, totals = problem.keys.batch, (problem.len_q, problem.keys.length)
    outer, inner = (1, 0) if by_keys else (0, 1)
    capacity = problem.blocks(totals[outer], block)
    launch = device.bind(
        list_blocks,
        "vector",
        {},
        tasks=sequences,
        total_outer=totals[outer],
        total_inner=totals[inner],
        least=lengths.least,
        most=lengths.most,
        log2_block=block.bit_length() - 1,
        capacity=capacity,
    )

    def tables(index: Index) -> Tables:
        ready = [_as_int32(x) for x in index]
        assert ready[0] is not None
        spans = ready[0].new_empty((sequences + 1) * SPAN.value)
        owners = spans.new_empty(capacity)
        launch(ready[outer], ready[2 + outer], ready[inner], ready[2 + inner], spans, owners)
        return spans, owners

    return tables
