"""After `warmup`, no length compiles a kernel."""

import dataclasses

import pytest
import torch

from ascend_attn import BlockMask, flash_attention, int8_attention, warmup
from ascend_attn.config import lookup
from ascend_attn.config.entries import Entry
from ascend_attn.config.shapes import Config
from ascend_attn.tools.toolchain.parts import DEFAULT_PART, PARTS
from ascend_attn.tools.toolchain.standin import StandInNpu

pytestmark = pytest.mark.ascend
SIZES = [(n, n) for n in (1, 17, 100, 200, 300, 1024, 1500, 2048, 4100)]
SIZES += [(1, 200), (5, 2051), (300, 40), (130, 1100), (600, 600)]


class Counting(StandInNpu):
    compiled = 0

    def on_compile(self, source):
        self.compiled += 1

    def on_launch(self, launch):
        pass


def blocks(len_q, len_k, size=(128, 64), window=None):
    keep = torch.ones(1, 1, -(-len_q // size[0]), -(-len_k // size[1]), dtype=torch.bool)
    mask = BlockMask.from_blocks(keep, size, (len_q, len_k))
    return {"block_mask": dataclasses.replace(mask, window=window)}


OPTIONS = {
    "fast": lambda *_: {"precision": "fast", "causal": True},
    "blocks": blocks,
    "blocks_with_a_window": lambda *sizes: blocks(*sizes, window=(500, 0)),
    "query_mask": lambda len_q, _: {"attn_mask": torch.ones(len_q, 1, dtype=torch.bool)},
    "cut_mask": lambda *sizes: {
        "attn_mask": torch.ones(sizes, dtype=torch.bool),
        "window": (700, None),
        "align": "bottom_right",
    },
}
CALLS = [(flash_attention, name) for name in OPTIONS]
CALLS += [(int8_attention, name) for name in ("blocks", "cut_mask")]


@pytest.mark.parametrize("setting", ["auto", "scheduled"])
@pytest.mark.parametrize(("function", "name"), CALLS)
def test_no_length_compiles_after_warmup(function, name, setting, monkeypatch):
    monkeypatch.setenv("ASCEND_ATTN_KERNELS", setting)

    def tensors(len_q, len_k):
        return [torch.empty(1, 16, n, 128, dtype=torch.bfloat16) for n in (len_q, len_k, len_k)]

    with Counting(PARTS[DEFAULT_PART]).active() as npu:
        warmup(function, *tensors(300, 300), **OPTIONS[name](300, 300))
        warm = npu.compiled
        for sizes in SIZES:
            function(*tensors(*sizes), **OPTIONS[name](*sizes))
            assert npu.compiled == warm, sizes


@pytest.mark.parametrize(("dim", "dim_v"), [(43, 43), (44, 42)])
def test_a_window_that_leaves_keys_unaligned_compiles_nothing(dim, dim_v):
    def tensors(len_k):
        sizes = (130, dim), (len_k, dim), (len_k, dim_v)
        return [torch.empty(1, 2, *size, dtype=torch.float16) for size in sizes]

    options = {"window": (300, 0), "align": "bottom_right"}
    with Counting(PARTS[DEFAULT_PART]).active() as npu:
        warmup(flash_attention, *tensors(300), **options)
        warm = npu.compiled
        for len_k in range(2040, 2048):
            flash_attention(*tensors(len_k), **options)
            assert npu.compiled == warm, len_k


def test_unaligned_keys_compile_nothing_with_or_without_a_whole_last_block():
    def call(len_k):
        q, k = (torch.empty(n * 64 + 1, dtype=torch.bfloat16)[1:] for n in (130, len_k))
        q, k = q.view(1, 1, -1, 64), k.view(1, 1, -1, 64)
        return {"q": q, "k": k, "v": k, "precision": "fast", **blocks(130, len_k)}

    with Counting(PARTS[DEFAULT_PART]).active() as npu:
        warmup(flash_attention, **call(300))
        warm = npu.compiled
        for len_k in (100, 128, 320, 1100, 1152, 2100, 2176):
            flash_attention(**call(len_k))
            assert npu.compiled == warm, len_k


@pytest.mark.parametrize("is_strided", [False, True])
def test_neither_half_a_tile_nor_one_strided_query_compiles(is_strided):
    def call(len_q, len_k):
        q, k = (torch.empty(1, 1, n, 128, dtype=torch.bfloat16) for n in (len_q, len_k))
        q, k = (x[..., ::2] if is_strided else x[..., :64] for x in (q, k))
        return q, k, k, torch.ones(len_q, len_k, dtype=torch.bool)

    entry = Entry("ascend", {"op": ("flash_attention",)}, Config(64, 128, bypass=True))
    table = lookup.Table([entry, *lookup.shipped().entries])
    with Counting(PARTS[DEFAULT_PART]).active() as npu, lookup.using(table):
        warmup(flash_attention, *call(300, 300))
        warm = npu.compiled
        for sizes in ((40, 40), (40, 100), (1, 700), (1, 3000)):
            flash_attention(*call(*sizes))
            assert npu.compiled == warm, sizes
