"""How many key tiles each core gets, from the kernels' own schedule run in the interpreter."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from ascend_attn.devices.ascend import ascend_target
from ascend_attn.devices.interpreter import InterpreterDevice, InterpreterWarning
from ascend_attn.tiles.records import kernel
from ascend_attn.tiles.schedule import deal_task, fold_task, visible_tiles

WALK = ("tasks", "len_q", "len_k", "first", "last", "BLOCK_M", "BLOCK_N")
"""The arguments of a kernel that walks keys with `tiles.schedule`."""


@kernel
def _count_tiles(
    counts_ptr: tl.tensor,
    tasks: tl.int32,
    len_q: tl.int32,
    len_k: tl.int32,
    first: tl.tensor,
    last: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ROUNDS: tl.constexpr,
    FOLDED: tl.constexpr,
) -> None:
    slots = tl.program_id(0) + tl.arange(0, ROUNDS) * tl.num_programs(0)
    blocks = tl.cdiv(len_q, BLOCK_M)
    block = fold_task(deal_task(slots, tasks), blocks)[1] if FOLDED else slots % blocks
    height = tl.minimum(len_q - block * BLOCK_M, BLOCK_M)
    tiles = visible_tiles(block * BLOCK_M, height, len_k, first, last, BLOCK_N, True)[1]
    tl.store(counts_ptr + slots, tl.where(slots < tasks, tiles, 0))


def tiles_by_core(arguments: Mapping[str, Any], cores: int, folded: bool = True) -> torch.Tensor:
    """[round, core]: the key tiles of each task, or 0. Not `folded` is plain striding."""
    rounds = triton.next_power_of_2(triton.cdiv(arguments["tasks"], cores))
    counts = torch.empty(rounds, cores, dtype=torch.int32)
    device = InterpreterDevice(ascend_target("cpu", cores, 2 * cores))
    walk = {name: arguments[name] for name in WALK}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InterpreterWarning)
        device.bind(_count_tiles, "cube", {}, **walk, ROUNDS=rounds, FOLDED=folded)(counts=counts)
    return counts


def imbalance(counts: torch.Tensor) -> tuple[float, float]:
    """How far the busiest core is above the mean: as a share of the mean, and in largest tasks."""
    loads = counts.sum(0).double()
    excess = float(loads.max() - loads.mean())
    return excess / float(loads.mean()), excess / int(counts.max())
