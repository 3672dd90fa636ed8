"""Checking a context-parallel call on all ranks at once, so that they go on or fail together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_attn.api.arguments import check_tensors, geometry, refuse, typed
from ascend_attn.distributed.peers import Peers, agree
from ascend_attn.problems.attention import Problem, check_keys, check_problem
from ascend_attn.problems.checks import LARGEST_DIM, LARGEST_INT8_DIM
from ascend_attn.problems.options import Options


class Call(NamedTuple):
    """One rank's arguments."""

    qkv: Sequence[Any]
    joint_qkv: Any
    causal: Any
    scale: Any
    int8: Any
    layout: Any


class Lengths(NamedTuple):
    """The tokens of each rank of a group, without the joint ones."""

    queries: list[int]
    keys: list[int]


def _problem(call: Call, tensors: Sequence[Any], names: Sequence[str]) -> Problem:
    check_tensors(3, **dict(zip(names, tensors, strict=True)))
    options = geometry(call.causal, "top_left", call.scale, None, call.layout)
    largest_dim = LARGEST_INT8_DIM if typed("int8", call.int8, bool) else LARGEST_DIM
    q, k, v = tensors
    problem = check_problem(q, check_keys(k, v, call.layout, largest_dim), None, Options(**options))
    if call.causal and problem.len_q != problem.keys.length:
        raise ValueError(
            f"{names[0]} has {problem.len_q} tokens and {names[1]} {problem.keys.length}; with "
            "causal=True they must be equal"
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
    return across, Lengths(*map(list, zip(*column, strict=True)))
