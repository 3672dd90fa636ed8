"""A small transformer learns the same with our attention as with SDPA."""

import math
import runpy
from types import SimpleNamespace

import pytest
import torch

from support.attention import DEVICE
from support.process import ROOT

model = SimpleNamespace(**runpy.run_path(str(ROOT / "bench" / "small_transformer.py")))
both_ops = pytest.mark.parametrize("attend", [model.dense, model.packed], ids=["dense", "packed"])


def largest_gap(attend, dtype, **sizes):
    ours, theirs = (model.losses(f, DEVICE, dtype, **sizes) for f in (attend, model.sdpa))
    return float((ours - theirs).abs().max()), ours


FEW_STEPS = {"steps": 4, "batch": 2, "length": 24, "heads": 2}


@both_ops
def test_a_few_steps_follow_sdpa(attend):
    assert largest_gap(attend, torch.float32, **FEW_STEPS)[0] < 1e-5


def test_a_few_steps_are_enough_to_show_a_lost_gradient():
    def without_dk(q, k, v):
        return model.sdpa(q, k.detach(), v)

    assert largest_gap(without_dk, torch.float32, **FEW_STEPS)[0] > 1e-4


@pytest.mark.accelerator
@both_ops
def test_300_steps_in_bf16_follow_sdpa(attend):
    gap, curve = largest_gap(attend, torch.bfloat16, steps=300)
    assert curve[-1] < 0.6 * math.log(model.VOCABULARY)
    assert gap < 0.02
