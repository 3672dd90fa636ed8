"""Rounding to the 8-bit formats, against tables of their values."""

import math

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl

from ascend_attn import devices
from ascend_attn.tiles.formats import P_FORMATS, round_to_format
from ascend_attn.tiles.memory import vector_at
from ascend_attn.tiles.records import kernel
from support.attention import DEVICE, assert_same_bits
from support.formats import round_by_table, values_of

each_format = pytest.mark.parametrize("name", P_FORMATS)


@kernel
def round_all(p_ptr, out_ptr, tasks: tl.int32, FORMAT: tl.constexpr):
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        p = tl.load(vector_at(p_ptr, task, 1024))
        tl.store(vector_at(out_ptr, task, 1024), round_to_format(p, FORMAT))


def rounded(p, name):
    padded = F.pad(p, (0, -len(p) % 1024)).to(DEVICE)
    out = padded.new_empty(padded.shape)
    launch = devices.of(DEVICE).bind(round_all, "vector", {}, tasks=len(out) // 1024, FORMAT=name)
    launch(p=padded, out=out)
    return out[: len(p)].cpu()


def edges(name):
    """Each value below 16 and each midpoint, with the twenty floats on either side."""
    values = values_of(name).float()
    points = torch.cat([values, (values[:-1] + values[1:]) / 2])
    bits = points[points < 16].view(torch.int32)[:, None] + torch.arange(-20, 21).int()
    return bits.clamp(min=0).view(torch.float32).flatten()


@each_format
def test_rounding_matches_the_table(backend, name):
    p = torch.cat([edges(name), torch.rand(4096), torch.exp2(torch.rand(16384) * -40)])
    assert_same_bits(rounded(p, name), round_by_table(p, name))


@each_format
def test_nan_stays_nan(backend, name):
    assert rounded(torch.tensor([math.nan]), name).isnan().all()


def test_no_format_changes_nothing(backend):
    p = torch.rand(100)
    assert_same_bits(rounded(p, None), p)


def test_the_e4m3_table_rounds_as_torch_does():
    p = edges("fp8_e4m3")
    assert_same_bits(round_by_table(p, "fp8_e4m3"), p.to(torch.float8_e4m3fn).float())


def test_the_hif8_table_has_the_published_shape():
    values = values_of("hif8")
    exponents, counts = values[1:].log2().floor().unique(return_counts=True)
    assert exponents.tolist() == list(range(-22, 16))
    assert counts.tolist() == [1] * 7 + [2] * 8 + [4] * 4 + [8] * 7 + [4] * 4 + [2] * 7 + [1]
    p = torch.tensor([2.0**-23, 2.0**-23 * 0.999, 0.53125])
    assert round_by_table(p, "hif8").tolist() == [2.0**-22, 0, 0.5625]


@each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrowing_for_the_second_dot_is_exact(name, dtype):
    assert_same_bits(values_of(name).to(dtype).double(), values_of(name))
