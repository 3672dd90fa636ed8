"""Checking an attention call's arguments, and the sizes and bounds that follow from them."""

from typing import Any, NamedTuple

import torch

from ascend_attn.launchers.checks import (
    FLOAT_DTYPES,
    LARGEST_DIM,
    LARGEST_INDEX,
    check_broadcasts,
    check_choice,
    check_like,
    check_scale,
    check_softcap,
    exceeds,
)

Result = tuple[torch.Tensor, torch.Tensor]
"""The output and its LSE."""


def bhsd(sizes: Any, layout: str) -> tuple[Any, ...]:
    """A shape or strides in `layout`, reordered to batch, head, sequence, channel; or back."""
    return tuple(sizes) if layout == "BHSD" else (sizes[0], sizes[2], sizes[1], sizes[3])


def _sizes(name: str, tensor: torch.Tensor, layout: str, largest_dim: int) -> tuple[int, ...]:
    if tensor.dim() != 4:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it needs 4 axes ({layout})")
    batch, heads, length, dim = bhsd(tensor.shape, layout)
    if not 1 <= dim <= largest_dim:
        raise ValueError(f"{name} has head size {dim}; accepted: 1 to {largest_dim}")
    if exceeds(length, LARGEST_INDEX) or exceeds(batch * heads * length, 2 * LARGEST_INDEX - 1):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; accepted: a length up to 2^30, and fewer "
            "than 2^31 rows over all batches and heads"
        )
    return batch, heads, length, dim


class Keys(NamedTuple):
    """The checked sizes of K and V."""

    batch: int
    heads: int
    length: int
    dim: int
    dim_v: int
    dtype: torch.dtype
    device: torch.device


def check_keys(k: torch.Tensor, v: torch.Tensor, layout: str, largest_dim: int) -> Keys:
    check_choice("layout", layout, "BHSD", "BSHD")
    check_like("k", k, k.device, *FLOAT_DTYPES)
    check_like("v", v, k.device, k.dtype)
    batch, heads, length, dim = _sizes("k", k, layout, largest_dim)
    *v_sizes, dim_v = _sizes("v", v, layout, largest_dim)
    if v_sizes != [batch, heads, length]:
        raise ValueError(
            f"k has shape {tuple(k.shape)} and v {tuple(v.shape)}; only their last axes may differ"
        )
    return Keys(batch, heads, length, dim, dim_v, k.dtype, k.device)


class Packing(NamedTuple):
    """What the host knows about packed sequences."""

    align_ends: bool
    longest_q: int | None
    longest_k: int | None


class Problem(NamedTuple):
    """A checked attention call. With `packing`, the layout is "THD" and lengths are totals."""

    keys: Keys
    heads: int
    len_q: int
    layout: str
    scale: float
    position: int
    """Where query 0 sits among the keys."""
    left: int | None
    right: int | None
    packing: Packing | None = None

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        return self.keys.batch, self.heads, self.len_q, self.keys.length

    def empty_outputs(self, like: torch.Tensor) -> Result:
        if self.packing is not None:
            out = like.new_empty((self.len_q, self.heads, self.keys.dim_v))
            return out, like.new_empty((self.heads, self.len_q), dtype=torch.float32)
        rows = self.keys.batch, self.heads, self.len_q
        out = like.new_empty(bhsd((*rows, self.keys.dim_v), self.layout))
        return out, like.new_empty(rows, dtype=torch.float32)

    def blocks(self, length: int, block: int) -> int:
        """The blocks of one head over the whole batch; for packed sequences, a bound."""
        if self.packing is not None:
            return length // block + self.keys.batch
        return self.keys.batch * -(-length // block)

    def walk(self, block_m: int) -> dict[str, int | None]:
        """The kernel arguments that say which tasks there are and what each one sees."""
        # A packed sequence's alignment is added in the kernel, so its bounds have to reach further.
        spare = 0 if self.packing is None else self.len_q + self.keys.length

        def bound(offset: int) -> int:
            return max(-self.len_q - spare, min(self.position + offset, self.keys.length + spare))

        return {
            "tasks": self.heads * self.blocks(self.len_q, block_m),
            "heads": self.heads,
            "group": self.heads // self.keys.heads,
            "len_q": self.len_q,
            "len_k": self.keys.length,
            "first": None if self.left is None else bound(-self.left),
            "last": None if self.right is None else bound(self.right),
            "align_ends": None if self.packing is None else int(self.packing.align_ends),
        }

    def walk_keys(self, block_m: int) -> dict[str, int | None]:
        """`walk` for tasks of `block_m` keys: key j is seen by queries j - last to j - first."""
        walk = self.walk(block_m)
        first, last = (None if bound is None else -bound for bound in (walk["last"], walk["first"]))
        tasks = self.keys.heads * self.blocks(self.keys.length, block_m)
        return walk | {"tasks": tasks, "first": first, "last": last}


def check_problem(
    q: torch.Tensor,
    keys: Keys,
    attn_mask: torch.Tensor | None,
    *,
    causal: bool = False,
    align: str = "top_left",
    offset: int = 0,
    scale: float | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    layout: str = "BHSD",
) -> Problem:
    check_choice("layout", layout, "BHSD", "BSHD")
    check_like("q", q, keys.device, keys.dtype)
    batch, heads, len_q, dim = _sizes("q", q, layout, LARGEST_DIM)
    if batch != keys.batch or dim != keys.dim:
        raise ValueError(
            f"q has batch {batch} and head size {dim}, but k has {keys.batch} and {keys.dim}; "
            "they must be equal"
        )
    if heads % keys.heads != 0 if keys.heads != 0 else heads != 0:
        raise ValueError(
            f"q has {heads} heads, which is no multiple of the {keys.heads} of k and v "
            f"(layout={layout!r})"
        )
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"align is {align!r}; accepted: 'top_left', 'bottom_right' or an integer")
    if isinstance(offset, int) and abs(offset) > LARGEST_INDEX:
        raise ValueError(f"align is {offset}; accepted as an integer offset: -2^30 to 2^30")
    for name, side in (("window_left", window_left), ("window_right", window_right)):
        if side is not None and side < 0:
            raise ValueError(
                f"window is ({window_left}, {window_right}); {name} cannot be negative, "
                "and None leaves it unbounded"
            )
    check_scale("scale", scale)

    problem = Problem(
        keys,
        heads,
        len_q,
        layout,
        scale=dim**-0.5 if scale is None else scale,
        position=offset + (keys.length - len_q if align == "bottom_right" else 0),
        left=window_left,
        right=0 if causal else window_right,
    )
    if attn_mask is not None:
        check_like("attn_mask", attn_mask, keys.device, torch.bool, *FLOAT_DTYPES)
        check_broadcasts("attn_mask", attn_mask, problem.scores_shape, "[B, Hq, Sq, Sk]")
    return problem


def check_score_options(
    problem: Problem,
    softcap: float | None,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> None:
    check_softcap(softcap)
    per_head, per_batch = (problem.heads,), (problem.keys.batch, problem.heads)
    for name, tensor, shapes in (
        ("alibi_slopes", alibi_slopes, [per_head, per_batch]),
        ("sinks", sinks, [per_head]),
    ):
        if tensor is not None:
            check_like(name, tensor, problem.keys.device, *FLOAT_DTYPES)
            if tuple(tensor.shape) not in shapes:
                accepted = " or ".join(map(str, shapes))
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; accepted: {accepted}")
