"""Making a call's tensors ready for the kernels: rows are dense, and unseen keys are gone."""

import math
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from ascend_attn.launchers.strides import with_dense_rows, without_data
from ascend_attn.problems.attention import Problem
from ascend_attn.problems.checks import has_dense_rows
from ascend_attn.problems.options import Inputs, Result

T = TypeVar("T")
Run = Callable[[Inputs], T]
_WITH_ROWS = ("q", "k", "v", "out", "d_out")


def without_keys(empty: Result, sinks: Tensor | None = None) -> Result:
    """Fill in the result of queries that have no score."""
    out, lse = empty
    return out.zero_(), lse.fill_(-math.inf) if sinks is None else lse.copy_(sinks[:, None])


def shapes_of(x: Inputs) -> Inputs:
    """What a plan may keep of its first call."""
    return Inputs._make(without_data(t) if isinstance(t, Tensor) else None for t in x)


def with_seen_keys(
    problem: Problem, x: Inputs, plan: Callable[[Problem, Inputs], Run[T]]
) -> Run[T]:
    """`plan` for the keys that some query can see. Then the others change nothing, even if NaN."""
    seen = problem.without_hidden_keys()
    if seen is problem:
        return plan(problem, x)
    span, axis = (seen.hidden, seen.keys.length), problem.layout.index("S")

    def narrowed(x: Inputs) -> Inputs:
        mask = x.attn_mask
        if mask is not None and mask.dim() and mask.shape[-1] != 1:
            mask = mask.narrow(-1, *span)
        return x._replace(k=x.k.narrow(axis, *span), v=x.v.narrow(axis, *span), attn_mask=mask)

    run = plan(seen, narrowed(x))
    return lambda x: run(narrowed(x))


def with_rows_dense(x: Inputs, plan: Callable[[Inputs], Run[T]]) -> Run[T]:
    """`plan` for copies of the tensors whose last axis is strided."""
    tensors = {name: getattr(x, name) for name in _WITH_ROWS}
    strided = [name for name, t in tensors.items() if t is not None and not has_dense_rows(t)]
    if not strided:
        return plan(x)

    def copied(x: Inputs) -> Inputs:
        return x._replace(**{name: with_dense_rows(getattr(x, name)) for name in strided})

    run = plan(copied(x))
    return lambda x: run(copied(x))
