"""What bench/hunt.py draws, and that it notices a fault."""

import importlib
import itertools
import re
import sys

import pytest

from ascend_attn.api import warmup
from ascend_attn.tools.workloads.base import Size
from support.attention import DEVICE
from support.process import ROOT


@pytest.fixture
def hunt(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("hunt")


def test_the_draws_cover_every_kind_of_call(hunt):
    calls = [hunt.draw(seed) for seed in range(12000)]
    assert calls[77] == hunt.draw(77)
    assert {call.op for call in calls[:1200]} == set(hunt.OPS)
    assert len({(call.target, call.compiler, call.kernels) for call in calls}) == 18

    drawn = [set(getattr(call.workload, "features", ())) for call in calls]
    masks = {(x, "mask_gradient" in each) for each in drawn for x in each if ":" in x}
    for axes in map("".join, itertools.product("B1", "H1", "Q1", "K1")):
        assert {(f"bool:{axes}", False), (f"fp32:{axes}", False), (f"fp32:{axes}", True)} <= masks
    with_blocks = set().union(*(each for each in drawn if "blocks" in each))
    options = "causal window softcap alibi sinks dropout fast padding mask_gradient"
    assert {*options.split(), "outsized_k"} <= with_blocks
    keys = {call.workload.size.len_k for call in calls if call.op == "long"}
    assert {1023, 1024, 1025, 2047, 2048, 2049} <= keys


@pytest.mark.parametrize("features", [("bool:B11K", "padding"), ("blocks", "padding")], ids=str)
def test_padding_shows_in_a_call_that_ignores_its_mask(hunt, monkeypatch, features):
    call = hunt.Forward("flash_attention", "fp16", Size(2, 1, 1, 20, 301, 16), (*features, "lse"))
    assert call.error(DEVICE) <= 1
    attend = call.function
    ignoring = staticmethod(lambda *tensors, **_: attend(*tensors, return_lse=True))
    monkeypatch.setattr(hunt.Forward, "function", ignoring)
    assert call.error(DEVICE) > 1000


@pytest.mark.ascend
def test_a_kernel_that_warmup_misses_is_counted(hunt, monkeypatch):
    workload = hunt.Forward("flash_attention", "bf16", Size(1, 1, 1, 99, 1024, 64), ("fast",))
    call = hunt.Drawn("fast", workload, "Ascend910B3", "1.2.0", "auto")
    assert hunt.late_compiles(call) == 0
    monkeypatch.setattr(warmup, "_OTHER_CALLS", {})
    assert hunt.late_compiles(call) > 0


@pytest.mark.ascend
def test_the_hunt_counts_its_calls(hunt, monkeypatch, capsys):
    seed = next(seed for seed in itertools.count() if hunt.draw(seed).op == "append_kv")
    monkeypatch.setattr(sys, "argv", f"hunt --op append_kv --seeds 0 {seed + 1} --fresh 2".split())
    assert hunt.main() == 0
    assert re.search(r"\| all +\| 2 +\| 0 +\| 0 ", capsys.readouterr().out)
