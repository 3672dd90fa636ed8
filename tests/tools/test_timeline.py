"""The timeline, and `modelled_time`."""

import dataclasses

import pytest
import torch

import ascend_attn
from ascend_attn import testing
from ascend_attn.config import lookup
from ascend_attn.config.shapes import Config
from ascend_attn.config.store import Entry
from ascend_attn.tools.emulator.sync import FIX, MTE2, M, V
from ascend_attn.tools.timeline.core import TimedCore
from ascend_attn.tools.timeline.device import TimedNpu
from ascend_attn.tools.timeline.rates import Rates
from ascend_attn.tools.toolchain.install import find_compiler
from ascend_attn.tools.toolchain.parts import PARTS

B3 = PARTS["Ascend910B3"]


def core(number=0):
    return TimedCore(0, number, Rates(issue=0, hand_over=100), 1e9)


def test_pipes_overlap_until_one_waits_for_another():
    alone, waiting = core(), core()
    for each in (alone, waiting):
        each.run(MTE2, 30)
        each.set_flag(MTE2, V, 0)
    waiting.wait_flag(MTE2, V, 0)
    assert (alone.run(V, 20), waiting.run(V, 20)) == (20, 50)


def test_a_flag_reaches_the_other_core_after_the_work_and_the_hand_over():
    cube, vector = core(), core(1)
    cube.connect(vector)
    assert not vector.take(3)
    cube.run(MTE2, 30)
    cube.signal(MTE2, 3)
    assert vector.take(3)
    assert vector.run(V, 5) == 135


@pytest.mark.parametrize(("cycles", "end"), [(10, 30), (50, 50)])
def test_behind_a_unit_flag_a_pipe_overlaps_the_other_but_never_ends_first(cycles, end):
    cube = core()
    cube.run(M, 30)
    assert cube.run_behind(FIX, cycles, cube.latest(M)) == end


def flash(length=2048, heads=20, **options):
    q = torch.empty(1, heads, length, 128, dtype=torch.bfloat16)
    return lambda: ascend_attn.flash_attention(q, q, q, **options)


@pytest.mark.ascend
def test_the_cube_works_as_long_as_a_count_by_hand_says():
    (timed,) = TimedNpu(B3, find_compiler(None)).time(flash())
    peak = 2 * 16**3 * B3.clock_hz * B3.cube_cores
    by_hand = 2 * (128 + 128 + 16) * 20 * 2048**2 / peak  # The third dot masks the tail.
    assert timed.busy()["cube M"] * timed.seconds == pytest.approx(by_hand, rel=0.03)
    assert max(timed.busy().values()) < 1 < sum(timed.busy().values())


@pytest.mark.ascend
def test_the_time_follows_the_rates_and_the_shared_memory():
    def seconds(part=B3, **rates):
        return TimedNpu(part, find_compiler(None)).time(flash(), Rates(**rates))[0].seconds

    assert seconds(l0c_to_gm=20 * 2**30) > 2 * seconds()
    assert seconds(hand_over=20_000) > 2 * seconds()
    tensors = 4 * 20 * 2048 * 128 * 2
    assert seconds(dataclasses.replace(B3, hbm_bytes_per_s=1e9)) > tensors / 1e9


@pytest.mark.ascend
def test_the_time_follows_the_work():
    whole = testing.modelled_time(flash())
    assert testing.modelled_time(flash(heads=40)) == pytest.approx(2 * whole, rel=0.03)
    assert testing.modelled_time(flash(causal=True)) < 0.8 * whole
    with lookup.using(lookup.Table([Entry("ascend", {}, Config(64, 128))])):
        assert testing.modelled_time(flash()) > 1.2 * whole


@pytest.mark.ascend
def test_lengths_are_read_from_the_index_tensors():
    q = torch.empty(4096, 20, 128, dtype=torch.bfloat16)

    def seconds(*starts):
        offsets = torch.tensor(starts, dtype=torch.int32)
        return testing.modelled_time(
            lambda: ascend_attn.flash_attention_varlen(q, q, q, offsets, offsets)
        )

    assert seconds(0, 2048, 4096) < 0.7 * seconds(0, 0, 4096)


def test_what_is_not_a_call_is_refused():
    with pytest.raises(TypeError, match="call is a Tensor"):
        testing.modelled_time(torch.empty(1))
