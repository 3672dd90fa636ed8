"""The schedule, its load balance, and the cost model."""

import dataclasses
import itertools

import pytest
import torch
import triton.language as tl

from ascend_attn.config import lookup
from ascend_attn.config.shapes import Config
from ascend_attn.config.store import Entry
from ascend_attn.tiles.records import kernel
from ascend_attn.tiles.schedule import pick_task
from ascend_attn.tools.toolchain import balance, check, cost
from ascend_attn.tools.toolchain.parts import PARTS
from ascend_attn.tools.toolchain.standin import StandInNpu
from ascend_attn.tools.workloads.attention import Attention
from ascend_attn.tools.workloads.base import Size
from support.strict import strict

B3 = PARTS["Ascend910B3"]


@kernel
def list_tasks(tasks_ptr, tasks: tl.int32, blocks: tl.int32):
    slots = tl.program_id(0) + tl.arange(0, 256) * tl.num_programs(0)
    head, block = pick_task(slots, tasks, blocks)
    tl.store(tasks_ptr + slots, head * 1000 + block, mask=slots < tasks)


@pytest.mark.parametrize("cores", [1, 3, 20])
def test_every_task_is_taken_exactly_once(cores):
    for heads, blocks in itertools.product((1, 2, 7, 20), (1, 2, 3, 8, 11)):
        taken = torch.full((heads * blocks,), -1, dtype=torch.int32)
        strict(cube_cores=cores).bind(list_tasks, "cube", {}, tasks=len(taken), blocks=blocks)(
            taken
        )
        assert sorted(taken.tolist()) == [h * 1000 + b for h in range(heads) for b in range(blocks)]


def causal(heads, length):
    blocks = -(-length // 128)
    values = heads * blocks, length, length, None, 0, 128, 256
    return dict(zip(balance.WALK, values, strict=True))


def test_tiles_are_counted_as_the_kernel_walks_them():
    assert balance.tiles_by_core(causal(1, 640), 1, folded=False)[:5, 0].tolist() == [1, 1, 2, 2, 3]


@pytest.mark.parametrize("cores", [20, 24])
def test_on_causal_work_the_busiest_core_is_within_5_percent_or_one_task(cores):
    for heads, length in itertools.product((1, 3, 8, 32, 56), (700, 1024, 2560, 3072, 8191, 53730)):
        share, tasks = balance.imbalance(balance.tiles_by_core(causal(heads, length), cores))
        assert share <= 0.05 or tasks <= 1, (heads, length)


def test_plain_striding_does_not_manage_that():
    share, tasks = balance.imbalance(balance.tiles_by_core(causal(32, 2560), 20, folded=False))
    assert share > 0.5
    assert tasks > 10


def modelled(op="flash_attention", config=None, part=B3, features=()):
    call = Attention(op, "bf16", Size(1, 20, 20, 4096, 4096, 128), features)
    table = config and lookup.Table([Entry("ascend", {}, config)])
    launch = check.record(StandInNpu(part), call, table)[-1]
    return cost.estimate(check.compile_launches([(launch, call)])[0], part)


@pytest.mark.ascend
def test_flash_agrees_with_a_count_by_hand():
    estimate, scores = modelled(), 20 * 4096**2
    assert estimate.cube == pytest.approx(4 * 128 * scores / 313e12)
    assert estimate.vector == pytest.approx(6 * scores / 4.5e12, rel=0.07)
    parts = estimate.cube, estimate.vector, estimate.transfer
    assert max(parts) <= estimate.total < sum(parts)


@pytest.mark.ascend
def test_the_bound_follows_the_rates():
    assert modelled(part=dataclasses.replace(B3, cube_flops=1e12)).bound == "cube"
    assert modelled(part=dataclasses.replace(B3, vector_flops=1e11)).bound == "vector"
    assert modelled(part=dataclasses.replace(B3, hbm_bytes_per_s=1e10)).bound == "transfer"


@pytest.mark.ascend
def test_it_ranks_the_shipped_config_first():
    shipped = modelled(features=("causal",)).total
    for config in (Config(128, 128), Config(64, 128)):
        assert shipped < modelled(config=config, features=("causal",)).total
    assert shipped < 0.7 * modelled().total
