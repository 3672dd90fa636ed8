"""Faults that others saw on a 910B. Each test names its report in triton-lang/triton-ascend."""

import math

import pytest
import torch
import triton
import triton.language as tl

from ascend_attn.testing import EmulationError, emulate

pytestmark = pytest.mark.ascend


@triton.jit
def clipped_product(a, b, out):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    left, bound = tl.load(a + at), tl.load(b + at)
    tl.store(out + at, tl.dot(left, tl.minimum(bound, tl.trans(tl.maximum(left, bound)))))


def test_a_select_of_a_transposed_tile_is_unaligned():
    """Report 1277. The library of release 1.2.0 takes such an operand with scalar code."""
    (a, b), out = torch.randint(-4, 5, (2, 32, 32)).half(), torch.zeros(32, 32)
    with emulate(compiler="1.1.0"), pytest.raises(EmulationError, match=r"vsel.*: unaligned: "):
        clipped_product[(1,)](a, b, out, multibuffer=False)
    with emulate(compiler="1.2.0"):
        clipped_product[(1,)](a, b, out, multibuffer=False)
    assert torch.equal(out, a.float() @ torch.minimum(b, torch.maximum(a, b).T).float())


@triton.jit
def shifted(x, out, by):
    at = tl.arange(0, 64)
    tl.store(out + at, tl.load(x + (at - by), mask=at - by >= 0, other=0))


def test_masked_lanes_below_a_tensor_are_read():
    """Report 2332."""
    with emulate(), pytest.raises(EmulationError, match="out of bounds: bytes -64 to"):
        shifted[(1,)](torch.ones(64), torch.ones(64), 16)


@triton.jit
def summed_products(a, out, trips):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for trip in range(trips):
        tile = tl.load(a + trip * 256 + at)
        total = tl.dot(tile, tile, total)
    tl.store(out + at, total)


def test_a_loop_of_no_trips_leaves_its_sum_unwritten():
    """Report 2254."""
    a, out = torch.ones(2, 16, 16).half(), torch.zeros(16, 16)
    with emulate(compiler="1.1.0"):
        summed_products[(1,)](a, out, 2)
        assert (out == 32).all()
        with pytest.raises(EmulationError, match=": undefined: "):
            summed_products[(1,)](a, out, 0)


@triton.jit
def angles(x, out):
    at = tl.arange(0, 2)
    value = tl.load(x + at)
    tl.store(out + at, tl.floor(tl.cos(value)))
    tl.store(out + 2 + at, tl.math.atan2(value * -0.0, tl.full((2,), -1, tl.float32)))


def test_the_cosine_reaches_one_and_atan2_loses_the_sign_of_zero():
    """Reports 1202 and 1632, with the input and the results that they give."""
    x, out = torch.tensor([0.00034680962562561035, -0.00034680962562561035]), torch.zeros(4)
    with emulate(compiler="1.1.0"):
        angles[(1,)](x, out)
    assert (out[1], x.cos().floor()[1]) == (1, 0)
    assert out[2] == pytest.approx(math.pi) == -torch.atan2(x[0] * -0.0, torch.tensor(-1.0))
