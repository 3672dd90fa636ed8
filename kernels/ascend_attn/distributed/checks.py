"""Checking a context-parallel call on all ranks at once, so that they go on or fail together."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_attn.api.arguments import check_tensors, geometry, refuse, typed
from ascend_attn.distributed.peers import Peers, agree
from ascend_attn.problems.attention import Problem, check_keys, check_problem
from ascend_attn.problems.checks import (
    INDEX_DTYPES,
    LARGEST_DIM,
    LARGEST_INT8_DIM,
    MOST_TOKENS,
    check_like,
)
from ascend_attn.problems.options import Options


class Call(NamedTuple):
    """One rank's arguments."""

    qkv: Sequence[Any]
    joint_qkv: Any
    causal: Any
    scale: Any
    int8: Any
    layout: Any
    cu_seqlens: Any
    key_mask: Any
    window: Any


class Lengths(NamedTuple):
    """The tokens of each rank of a group, without the joint ones."""

    queries: list[int]
    keys: list[int]


def _problem(call: Call, tensors: Sequence[Any], names: Sequence[str]) -> Problem:
    check_tensors(3, **dict(zip(names, tensors, strict=True)))
    options = geometry(call.causal, "top_left", call.scale, call.window, call.layout)
    largest_dim = LARGEST_INT8_DIM if typed("int8", call.int8, bool) else LARGEST_DIM
    q, k, v = tensors
    problem = check_problem(q, check_keys(k, v, call.layout, largest_dim), None, Options(**options))
    if (call.causal or call.cu_seqlens is not None) and problem.len_q != problem.keys.length:
        raise ValueError(
            f"{names[0]} has {problem.len_q} tokens and {names[1]} {problem.keys.length}; with "
            f"{'causal=True' if call.causal else 'cu_seqlens'} they must be equal"
        )
    return problem


def _sizes(problem: Problem) -> dict[str, Any]:
    keys = problem.keys
    return {
        "the batch size": keys.batch,
        "the number of heads of (q, k)": (problem.heads, keys.heads),
        "the head size of (k, v)": (keys.dim, keys.dim_v),
        "the dtype": str(keys.dtype),
        "the device type": keys.device.type,
    }


def _check_joint(call: Call, problem: Problem) -> tuple[int, int]:
    """The joint queries and keys."""
    if not isinstance(call.joint_qkv, (tuple, list)) or len(call.joint_qkv) != 3:
        raise refuse("joint_qkv", type(call.joint_qkv), "three tensors (q, k, v), or None")
    try:
        joint = _problem(call, call.joint_qkv, "qkv")
    except (TypeError, ValueError) as error:
        raise type(error)(f"in joint_qkv, {error}") from None
    own, theirs = (_sizes(p) | {"the device": p.keys.device} for p in (problem, joint))
    for name in own:
        if own[name] != theirs[name]:
            raise ValueError(f"in joint_qkv, {name} is {theirs[name]}; it must be {own[name]}")
    return joint.len_q, joint.keys.length


def _summary(name: str, x: Tensor | None) -> dict[str, Any]:
    """What ranks can compare of a mask without waiting for their devices."""
    values = x.long().numpy().tobytes() if x is not None and x.is_cpu else None
    return {
        f"the shape of {name}": None if x is None else list(x.shape),
        f"the device type of {name}": None if x is None else x.device.type,
        f"the checksum of {name}": None if values is None else zlib.crc32(values),
    }


def _check_masks(call: Call, problem: Problem) -> dict[str, Any]:
    """What every rank must agree on. `_check_extents` does the rest, once the length is known."""
    cu_seqlens, key_mask, keys = call.cu_seqlens, call.key_mask, problem.keys
    check_tensors(0, cu_seqlens=cu_seqlens, key_mask=key_mask)
    for name, x, dtypes in (
        ("cu_seqlens", cu_seqlens, INDEX_DTYPES),
        ("key_mask", key_mask, [torch.bool]),
    ):
        if x is not None:
            check_like(name, x, x.device if x.is_cpu else keys.device, *dtypes)
    if cu_seqlens is not None and (cu_seqlens.dim() != 1 or len(cu_seqlens) < 2):
        raise ValueError(
            f"cu_seqlens has shape {tuple(cu_seqlens.shape)}; accepted: [documents + 1], with one "
            "document or more"
        )
    if key_mask is not None and (key_mask.dim() != 2 or len(key_mask) not in (1, keys.batch)):
        raise ValueError(
            f"key_mask has shape {tuple(key_mask.shape)}; accepted: [B or 1, all keys], where B is "
            f"{keys.batch}"
        )
    window = [None if side is None else int(side) for side in call.window or (None, None)]
    return {"window": window} | _summary("cu_seqlens", cu_seqlens) | _summary("key_mask", key_mask)


def _check_extents(call: Call, length: int) -> None:
    """The ranks have agreed on all that this reads, so they reach the same result."""
    whole = f"the whole sequence, over all ranks and with any joint tokens, has {length} keys"
    if call.key_mask is not None and call.key_mask.shape[1] != length:
        raise ValueError(f"key_mask has shape {tuple(call.key_mask.shape)}, but {whole}")
    if (starts := call.cu_seqlens) is None:
        return
    if length > MOST_TOKENS:
        raise ValueError(f"{whole}; accepted with cu_seqlens: up to 2^27")
    if starts.is_cpu and (starts[0] < 0 or (starts[1:] < starts[:-1]).any()):
        raise ValueError("cu_seqlens is negative or descends; accepted: ascending positions")
    if starts.is_cpu and starts[-1] > length:
        raise ValueError(f"cu_seqlens ends at {int(starts[-1])}, but {whole}")


def _check_alone(call: Call, ulysses: Peers, ring: Peers) -> tuple[dict[str, Any], list[int]]:
    """What every rank must agree on, and this rank's lengths."""
    problem = _problem(call, call.qkv, "qkv")
    joint = None if call.joint_qkv is None else _check_joint(call, problem)
    if problem.heads < ulysses.size:
        raise ValueError(
            f"q has {problem.heads} heads; it needs at least one for each of the {ulysses.size} "
            "ranks of ulysses_group. A ring_group has no such limit"
        )
    if len(common := sorted({*ulysses.members} & {*ring.members})) > 1:
        raise ValueError(
            f"ulysses_group and ring_group have {len(common)} ranks in common; accepted: a row and "
            "a column of a grid of ranks"
        )
    tensors: list[Tensor] = [*call.qkv, *(call.joint_qkv or ())]
    shared = _sizes(problem) | {
        "the number of joint (queries, keys)": joint,
        "causal": call.causal,
        "scale": problem.scale,
        "int8": call.int8,
        **_check_masks(call, problem),
        "the size of ring_group": ring.size,
        "the place in ring_group": ring.rank,
        # A rank that left the backward pass out would hang the rest.
        "requires_grad": [torch.is_grad_enabled() and x.requires_grad for x in tensors],
    }
    return shared, [problem.len_q, problem.keys.length]


def check_together(call: Call, ulysses: Peers, ring: Peers) -> tuple[Lengths, Lengths]:
    """The lengths along both groups, or the same error on every rank.

    Each ring crosses each Ulysses group, so what one rank finds reaches all in two trades.
    """
    shared: dict[str, Any] = {}
    error, own = None, [0, 0]
    try:
        shared, own = _check_alone(call, ulysses, ring)
    except (TypeError, ValueError) as found:
        error = found
    row = [own]
    try:
        row = agree(ulysses, error, shared, own)
    except (TypeError, ValueError) as found:
        error = found

    shared.pop("the place in ring_group", None)
    shared |= {
        "the size of ulysses_group": ulysses.size,
        "the place in ulysses_group": ulysses.rank,
    }
    across = Lengths(*map(list, zip(*row, strict=True)))
    column = agree(ring, error, shared, [sum(across.queries), sum(across.keys)])
    down = Lengths(*map(list, zip(*column, strict=True)))
    _, joint_keys = shared["the number of joint (queries, keys)"] or (0, 0)
    _check_extents(call, joint_keys + sum(down.keys))
    return across, down
