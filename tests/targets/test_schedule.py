"""The order in which cores take tasks."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from ascend_attn.tiles.records import kernel
from ascend_attn.tiles.schedule import deal_task, fold_task
from support.strict import strict


@kernel
def list_tasks(heads_ptr, picked_ptr, tasks: tl.int32, blocks: tl.int32, ROUNDS: tl.constexpr):
    slots = tl.program_id(0) + tl.arange(0, ROUNDS) * tl.num_programs(0)
    head, block = fold_task(deal_task(slots, tasks), blocks)
    tl.store(heads_ptr + slots, head, mask=slots < tasks)
    tl.store(picked_ptr + slots, block, mask=slots < tasks)


def schedule(heads, blocks, cores):
    """The head and the block in each slot."""
    found = torch.full((2, heads * blocks), -1, dtype=torch.int32)
    rounds = triton.next_power_of_2(heads * blocks // cores + 2)
    sizes = {"tasks": heads * blocks, "blocks": blocks, "ROUNDS": rounds}
    launch = strict(cube_cores=cores).bind(list_tasks, "cube", {}, **sizes)
    launch(heads=found[0], picked=found[1])
    return found


def causal_imbalance(blocks, cores):
    """How far the busiest core is above the mean: as a share of the mean, and in largest tasks."""
    tiles = blocks // 2 + 1  # Blocks of 128 queries, and tiles of 256 keys.
    loads = torch.bincount(torch.arange(len(tiles)) % cores, tiles, cores).double()
    excess = loads.max() - loads.mean()
    return excess / loads.mean(), excess / tiles.max()


@pytest.mark.parametrize("cores", [1, 3, 20])
def test_every_task_is_taken_exactly_once(cores):
    for heads, blocks in itertools.product((1, 2, 7, 20), (1, 2, 3, 8, 11)):
        taken = sorted(map(tuple, schedule(heads, blocks, cores).T.tolist()))
        assert taken == list(itertools.product(range(heads), range(blocks)))


@pytest.mark.parametrize("cores", [20, 24])
def test_on_causal_work_the_busiest_core_is_within_5_percent_or_one_task(cores):
    for heads, blocks in itertools.product((1, 3, 8, 32, 56), (6, 8, 20, 24, 64, 420)):
        share, tasks = causal_imbalance(schedule(heads, blocks, cores)[1], cores)
        assert share <= 0.05 or tasks <= 1, (heads, blocks)


def test_plain_striding_does_not_manage_that():
    share, tasks = causal_imbalance(torch.arange(20).repeat(32), 20)
    assert share > 0.5
    assert tasks > 10
