"""The add-and-reinterpret conversions give the bits of the native ones."""

import math

import pytest
import torch
import triton.language as tl

from ascend_attn import devices, int8_attention
from ascend_attn.devices.cuda import CudaDevice, cuda_target
from ascend_attn.tiles.convert import int_to_float, round_to_int8
from ascend_attn.tiles.memory import vector_at
from ascend_attn.tiles.records import kernel
from support.attention import DEVICE, assert_same_bits, qkv, randn
from support.strict import changed, strict

SIZE = 2**18 if DEVICE.type == "cpu" else 1024
TO_INT = ["magic", "native", *(["saturate"] if DEVICE.type != "cuda" else [])]


@kernel
def convert(
    x_ptr, y_ptr, tasks: tl.int32, SIZE: tl.constexpr, OFFSET: tl.constexpr, HOW: tl.constexpr
):
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        x = tl.load(vector_at(x_ptr, task, SIZE))
        y = int_to_float(x, HOW) if OFFSET is None else round_to_int8(x, 1.0, OFFSET, HOW)
        tl.store(vector_at(y_ptr, task, SIZE), y)


def converted(x, dtype, how, offset=None):
    padded = torch.cat([x, x.new_zeros(-len(x) % SIZE)]).to(DEVICE)
    y = padded.new_empty(padded.shape, dtype=dtype)
    values = {"tasks": len(padded) // SIZE, "SIZE": SIZE, "OFFSET": offset, "HOW": how}
    devices.of(DEVICE).bind(convert, "vector", {}, **values)(x=padded, y=y)
    return y[: len(x)].to(x.device)


@pytest.mark.parametrize("how", ["magic", "native"])
def test_every_integer_in_range_becomes_its_float(how):
    x = torch.arange(-(2**22), 2**22 + 1, dtype=torch.int32)
    assert torch.equal(converted(x, torch.float32, how), x.float())


def bits_of(value):
    return int(torch.tensor(value).view(torch.int32))


@pytest.mark.parametrize("how", TO_INT)
def test_floats_round_to_the_nearest_byte_with_ties_to_even(how):
    """Rounding is monotonic, so the neighbours of every tie settle all that lies between."""
    ties = (torch.arange(255) + 0.5).view(torch.int32)
    near = (ties[:, None] + torch.arange(-64, 65, dtype=torch.int32)).flatten()
    spread = torch.arange(0, bits_of(255.0), 4099, dtype=torch.int32)
    x = torch.cat([near.view(torch.float32), spread.view(torch.float32), torch.arange(256.0)])
    assert torch.equal(converted(x, torch.int8, how, -128).float(), x.round() - 128)
    signed = torch.cat([x[x <= 127], -x[x <= 127]])
    assert torch.equal(converted(signed, torch.int8, how, 0).float(), signed.round())


@pytest.mark.slow
@pytest.mark.parametrize("how", TO_INT)
def test_every_float_from_0_to_255(how):
    end = bits_of(255.0) + 1
    for start in range(0, end, 2**26):
        x = torch.arange(start, min(start + 2**26, end), dtype=torch.int32, device=DEVICE)
        x = x.view(torch.float32)
        assert torch.equal(converted(x, torch.int8, how, -128).float(), x.round() - 128)


def device_with(how):
    if DEVICE.type != "cuda":
        return strict(cuda_target(80, 4), to_float=how, to_int=how)
    device = CudaDevice(DEVICE.index)
    device.target = changed(device.target, to_float=how, to_int=how)
    device.lowering = device.target.lowering
    return device


@pytest.mark.parametrize("case", ["plain", "masked tiles", "extremes"])
def test_attention_has_the_same_bits_either_way(case):
    q, k, v = qkv(70, 400, 256 if case == "extremes" else 64)
    mask = None
    if case == "masked tiles":
        mask = randn(70, 400)
        mask[:, :128] = mask[:, 256:384] = mask[5] = -math.inf
    elif case == "extremes":  # Every product is 127 * 127, and every weight 255.
        q, k, v = torch.ones_like(q), torch.ones_like(k), torch.ones_like(v)
        k[:, :, 200:] = -1
    call = [x if x is None or DEVICE.type == "cuda" else x.cpu() for x in (q, k, v, mask)]
    results = []
    for how in ("magic", "native"):
        with devices.using(device_with(how)):
            results.append(int8_attention(*call, return_lse=True))
    assert results[0][0].isfinite().all()
    assert_same_bits(*results)
