"""Making a call's tensors ready for the kernels: rows are dense, and unseen keys are gone."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_attn.devices import Device
from ascend_attn.launchers.arguments.strides import with_dense_rows, without_data
from ascend_attn.problems.attention import Problem
from ascend_attn.problems.checks import has_dense_rows
from ascend_attn.problems.options import Inputs, Result

T = TypeVar("T")
Planned = Callable[[Inputs], T]
"""What a plan gives: a function of each call's tensors."""
_WITH_ROWS = ("q", "k", "v", "out", "d_out")


def without_keys(empty: Result, sinks: Tensor | None = None) -> Result:
    """Fill in the result of queries that have no score."""
    out, lse = empty
    return out.zero_(), lse.fill_(-math.inf) if sinks is None else lse.copy_(sinks[:, None])


def shapes_of(x: Inputs) -> Inputs:
    """What a plan may keep of its first call."""
    return Inputs._make(without_data(t) if isinstance(t, Tensor) else None for t in x)


def pad_tokens(x: Tensor, layout: str, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (1 if layout == "BHSD" else 2) + (before, after))


def as_bf16(v: Tensor) -> Tensor:
    """Weights with no maximum are bf16, and V has to match."""
    if v.dtype == torch.bfloat16:
        return v
    return v.to(torch.bfloat16, memory_format=torch.contiguous_format)


def with_result(
    device: Device, problem: Problem, x: Inputs, fill: Callable[[Inputs, Result], object]
) -> Planned[Result]:
    """`fill` writes the rows that have a task."""
    allocate = device.allocator(*problem.empty_outputs(without_data(x.q)))

    def run(x: Inputs) -> Result:
        out, lse = allocate(x.q)
        result = out, lse
        if problem.packed:  # No task takes an unused token.
            without_keys(result, x.sinks)
        fill(x, result)
        return result

    return run


def _adapted(adapt: Planned[Inputs], x: Inputs, plan: Callable[[Inputs], Planned[T]]) -> Planned[T]:
    run = plan(adapt(x))
    return lambda x: run(adapt(x))


def with_seen_keys(
    problem: Problem, seen: Problem, x: Inputs, plan: Callable[[Inputs], Planned[T]]
) -> Planned[T]:
    """`plan` for the keys that are left in `seen`. Then the others change nothing, even if NaN."""
    first = problem.bounds[0]
    # With a block mask, the keys start at a block. Zeros replace the hidden ones that follow.
    zeros = 0 if first is None or problem.packed else max(first - seen.hidden, 0)
    zeros, axis = min(zeros, seen.keys.length), problem.layout.find("S")
    if seen is problem and not zeros:
        return plan(x)

    def cut(keys: Tensor) -> Tensor:
        keys = keys.narrow(axis, seen.hidden + zeros, seen.keys.length - zeros)
        return pad_tokens(keys, problem.layout, zeros, 0) if zeros else keys

    def narrowed(x: Inputs) -> Inputs:
        mask = x.attn_mask
        if mask is not None and mask.dim() and mask.shape[-1] != 1:
            mask = mask.narrow(-1, seen.hidden, seen.keys.length)
        return x._replace(k=cut(x.k), v=cut(x.v), attn_mask=mask)

    return _adapted(narrowed, x, plan)


def with_whole_blocks(
    problem: Problem, x: Inputs, plan: Callable[[Inputs], Planned[T]]
) -> Planned[T]:
    """`plan` for copies of K and V in which zeros fill the last block of a block mask."""
    missing = -problem.keys.length % problem.options.block_k
    if problem.mask_blocks is None or not missing:
        return plan(x)

    def padded(x: Inputs) -> Inputs:
        k, v = (pad_tokens(t, problem.layout, 0, missing) for t in (x.k, x.v))
        return x._replace(k=k, v=v)

    return _adapted(padded, x, plan)


def with_rows_dense(x: Inputs, plan: Callable[[Inputs], Planned[T]]) -> Planned[T]:
    """`plan` for copies of the tensors whose last axis is strided."""
    tensors = {name: getattr(x, name) for name in _WITH_ROWS}
    strided = [name for name, t in tensors.items() if t is not None and not has_dense_rows(t)]
    if not strided:
        return plan(x)

    def copied(x: Inputs) -> Inputs:
        return x._replace(**{name: with_dense_rows(getattr(x, name)) for name in strided})

    return _adapted(copied, x, plan)
