"""`check` and `tune` trust a workload's error, so it has to show a wrong result."""

import math

import pytest

from ascend_attn.tools import reference
from ascend_attn.tools.workloads import attention, merge
from ascend_attn.tools.workloads.base import Size
from support.attention import DEVICE


@pytest.mark.parametrize("place", range(3))
def test_the_worst_error_is_a_nan_wherever_it_stands(place):
    errors = [0.5, math.inf]
    assert reference.worst(errors) == math.inf
    errors.insert(place, math.nan)
    assert math.isnan(reference.worst(errors))


def test_a_nan_in_the_last_row_of_a_large_call_shows(monkeypatch):
    monkeypatch.setattr(attention, "_CHECKED_SCORES", 64)
    workload = attention.Attention("flash_attention", "fp16", Size(1, 2, 1, 20, 20, 16))
    assert workload.error(DEVICE) <= 1
    attend = workload.function

    def spoilt(*tensors):
        out = attend(*tensors)
        out[-1, -1, -1] = math.nan
        return out

    monkeypatch.setattr(attention.Attention, "function", staticmethod(spoilt))
    assert math.isnan(workload.error(DEVICE))


def test_a_nan_in_the_second_gradient_of_a_merge_shows(monkeypatch):
    workload = merge.Merge("fp32", 2, 5, 16, backward=True)
    assert workload.error(DEVICE) <= 1
    right = merge.merge_attention

    def spoilt(outs, lses):
        lses.register_hook(lambda gradient: gradient * math.nan)
        return right(outs, lses)

    monkeypatch.setattr(merge, "merge_attention", spoilt)
    assert math.isnan(workload.error(DEVICE))
