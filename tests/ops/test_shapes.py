"""Sizes, strides, and the grid."""

import math

import pytest
import torch

from ascend_attn import devices, flash_attention, int8_attention
from ascend_attn.config.shapes import Config
from support.ai_cpu import Recorder
from support.attention import (
    DEVICE,
    DTYPES,
    assert_same_bits,
    check_flash,
    check_int8,
    qkv,
    randn,
    with_config,
)
from support.strict import strict

both_checks = pytest.mark.parametrize("check", [check_flash, check_int8], ids=["flash", "int8"])
both_ops = pytest.mark.parametrize("op", [flash_attention, int8_attention])


@pytest.mark.parametrize("dim", [1, 8, 40, 59, 80, 160, 256, 512])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_flash_head_sizes(dim, dtype):
    check_flash(*qkv(40, 270, dim, dtype=dtype), causal=True, align="bottom_right")


@pytest.mark.parametrize("dim", [1, 40, 59, 80, 160])
def test_int8_pads_other_head_sizes(dim):
    check_int8(*qkv(40, 270, dim))


@both_checks
@pytest.mark.parametrize(("dim", "dim_v"), [(192, 128), (59, 40), (32, 256), (100, 20)])
def test_values_of_another_width(backend, check, dim, dim_v):
    check(*qkv(40, 270, dim, dim_v=dim_v))


@both_checks
@pytest.mark.parametrize("kv_heads", [1, 2, 6])
def test_grouped_queries_in_bshd(check, kv_heads):
    inputs = qkv(20, 70, batch=2, heads=6, kv_heads=kv_heads)
    out, _ = check(*(x.transpose(1, 2).contiguous() for x in inputs), layout="BSHD")
    assert out.is_contiguous()


@both_checks
@pytest.mark.parametrize(
    "sizes",
    [{"len_k": 0}, {"len_q": 0}, {"batch": 0}, {"heads": 0}, {"len_q": 0, "len_k": 0}],
    ids=str,
)
def test_empty_inputs(check, sizes):
    out, _ = check(*qkv(**{"len_q": 5, "len_k": 7} | sizes), causal=True)
    assert not out.any()


def test_no_keys_leaves_the_sinks():
    check_flash(*qkv(5, 0, heads=3), sinks=randn(3))


VIEWS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "every other row": lambda x: x.repeat_interleave(2, 2)[:, :, ::2],
    "fused": lambda x: torch.stack([x, x, x], 3)[:, :, :, 1],
    "misaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "every other channel": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "channels first": lambda x: x.mT.contiguous().mT,
}


@both_ops
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_the_contiguous_result(backend, op, view):
    inputs = [x.contiguous() for x in qkv(20, 270, heads=2)]
    assert_same_bits(op(*map(VIEWS[view], inputs)), op(*inputs))


@both_ops
def test_expanded_inputs(backend, op):
    q, k, v = qkv(20, 270)
    expanded = q.expand(2, 2, -1, -1), k.expand(2, 2, -1, -1), v[:, :, :1].expand(2, 2, 270, -1)
    assert_same_bits(op(*expanded), op(*(x.contiguous() for x in expanded)))


@both_checks
def test_any_stride_on_an_axis_of_size_one(check):
    x = randn(70, 2, 64, dtype=torch.float16).transpose(0, 1).unsqueeze(0)
    check(x, x, x)
    q = randn(64, dtype=torch.float16).as_strided((1, 1, 1, 64), (2**40, 7, 3, 1))
    check(q, x[:, :1], x[:, :1])


@pytest.mark.parametrize("op", ["flash_attention", "int8_attention"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_views_with_dense_rows_are_not_copied(op, dim):
    inputs = [VIEWS["fused"](x) for x in qkv(20, 70, dim, heads=2)]
    mask = (randn(20, 70) > 0).expand(1, 2, 20, 70)
    storages = {x.untyped_storage().data_ptr() for x in (*inputs, mask)}
    with Recorder(opened=[op]) as recorder:
        getattr(torch.ops.ascend_attn, op)(*inputs, mask)
    readers = {
        name
        for name, args, _ in recorder.calls
        for x in args
        if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() in storages
    }
    allocates_directly = DEVICE.type == "cuda" and op == "flash_attention"
    assert readers == (set() if allocates_directly else {"new_empty"})


@both_ops
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_two_to_the_31(backend, op, axis):
    """A fused view in a 4 GB buffer, of which only the rows in use are ever touched."""
    sizes, strides = [1, 1, 3, 64], [0, 0, 192, 1]
    sizes[axis], strides[axis] = 3, 2**30 + 64
    buffer = torch.empty(2**31 + 1024, dtype=torch.float16, device=DEVICE)
    views = [buffer.as_strided(sizes, strides, 64 * i) for i in range(3)]
    for view in views:
        view.copy_(randn(*sizes))
    assert_same_bits(op(*views), op(*(x.contiguous() for x in views)))


@pytest.mark.accelerator
@both_checks
def test_batch_65536(check):
    check(*qkv(2, 3, batch=65536))


@pytest.mark.ascend
@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
def test_batch_65536_on_the_emulator(backend):
    with with_config("flash_attention", Config(16, 16)):
        check_flash(*qkv(2, 3, 2, batch=65536))


@both_ops
@pytest.mark.parametrize(("batch", "len_q"), [(1, 130), (9, 300)], ids=["few tasks", "many tasks"])
def test_the_core_count_changes_no_bit(op, batch, len_q):
    inputs = [x.cpu() for x in qkv(len_q, 20, batch=batch, heads=2, kv_heads=1)]
    results = []
    for cores in (1, 20, 24):
        with devices.using(strict(cube_cores=cores, vector_cores=2 * cores)):
            results.append(op(*inputs, causal=True, return_lse=True))
    assert results[0][0].isfinite().all()
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


@both_ops
def test_batch_neighbours_change_no_bit(op):
    q, k, v = qkv(130, 270, batch=2)
    alone = op(q[1:], k[1:], v[1:], causal=True)
    for x in (q, k, v):
        x[0] = math.nan
    assert_same_bits(op(q, k, v, causal=True)[1:], alone)
