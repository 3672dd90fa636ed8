"""Small kernels that do the work of published benchmarks, to calibrate the timeline with."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton.language as tl

from ascend_attn import devices
from ascend_attn.devices import Unit
from ascend_attn.tiles.memory import block_at
from ascend_attn.tiles.records import helper, kernel
from ascend_attn.tiles.vendor import ascend

Call = Callable[[], object]


def _call(probe: Any, unit: Unit, options: Mapping[str, Any], **values: Any) -> Call:
    tensors = {name: x for name, x in values.items() if isinstance(x, torch.Tensor)}
    scalars = {name: x for name, x in values.items() if name not in tensors}
    cpu = torch.device("cpu")
    return lambda: devices.of(cpu).bind(probe, unit, options, **scalars)(**tensors)


@kernel
def _stream(
    x_ptr: tl.tensor, y_ptr: tl.tensor, cores: tl.int32, tiles: tl.int32, KIND: tl.constexpr
) -> None:
    first, held = tl.program_id(0) * tiles, tl.zeros([64, 128], tl.float32)
    for tile in range(first, tl.minimum(first + tiles, cores * tiles)):
        if KIND == "read":
            held += tl.load(block_at(x_ptr, tile, 64, 128))
        elif KIND == "write":
            tl.store(block_at(y_ptr, tile, 64, 128), held)
        else:
            tl.store(block_at(y_ptr, tile, 64, 128), tl.load(block_at(x_ptr, tile, 64, 128)))
    if KIND == "read":
        tl.store(block_at(y_ptr, tl.program_id(0), 64, 128), held)


def stream(kind: str, cores: int, size: int) -> Call:
    """Each of `cores` vector cores reads, writes or copies `size` bytes."""
    x, y = (torch.empty(cores * size // 4) for _ in "xy")
    return _call(_stream, "vector", {}, x=x, y=y, cores=cores, tiles=size // 2**15, KIND=kind)


@kernel
def _relay(
    x_ptr: tl.tensor,
    written_ptr: tl.tensor,
    read_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rounds: tl.int32,
    SLOTS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * SLOTS
    x = tl.load(block_at(x_ptr, 0, 128, 16))
    for _ in range(rounds):
        for slot in range(SLOTS):
            tile = tl.dot(x, tl.trans(x)).to(x.dtype)
            tl.store(block_at(written_ptr, first + slot, 128, 128), tile)
            ascend.sync_block_set("cube", "vector", 0)
        ascend.sync_block_wait("vector", "cube", 1)
    total = tl.zeros([128, 128], x.dtype)
    for _ in range(rounds):
        for slot in range(SLOTS):
            ascend.sync_block_wait("cube", "vector", 0)
            total += tl.load(block_at(read_ptr, first + slot, 128, 128))
        ascend.sync_block_set("vector", "cube", 1)
    tl.store(block_at(out_ptr, tl.program_id(0), 128, 128), total)


def relay(tiles: int, slots: int, programs: int) -> Call:
    """Each cube core hands 32 KB tiles to its vector cores, which answer after `slots` of them."""
    x, ring, out = (torch.empty(programs, slots, 128, 128, dtype=torch.float16) for _ in "xro")
    options = {"disable_auto_inject_block_sync": True}
    sizes = {"rounds": tiles // slots, "SLOTS": slots}
    return _call(_relay, "cube", options, x=x, written=ring, read=ring, out=out, **sizes)


@kernel
def _rows(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tiles: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        x = tl.load(block_at(x_ptr, tile, ROWS, COLS))
        if KIND == "SiLU":
            out = x * tl.sigmoid(x)
        elif KIND == "SwiGLU":
            out = x * tl.sigmoid(x) * tl.load(block_at(y_ptr, tile, ROWS, COLS))
        else:
            if KIND == "LayerNorm":
                x -= tl.sum(x, 1)[:, None] / COLS
            scale = tl.rsqrt(tl.sum(x * x, 1) / COLS + 1e-6)
            out = x * scale[:, None] * tl.load(block_at(y_ptr, 0, 1, COLS))
        tl.store(block_at(out_ptr, tile, ROWS, COLS), out)


def rows(kind: str, count: int, width: int) -> Call:
    """SiLU, SwiGLU, LayerNorm or RMSNorm in fp32, in tiles of 1,024 elements or one row."""
    x, y, out = (torch.empty(count, width) for _ in "xyo")
    height = max(1024 // width, 1)
    sizes = {"tiles": count // height, "ROWS": height, "COLS": width, "KIND": kind}
    return _call(_rows, "vector", {}, x=x, y=y, out=out, **sizes)


@kernel
def _rotate(
    q_ptr: tl.tensor, k_ptr: tl.tensor, turns_ptr: tl.tensor, tokens: tl.int32, length: tl.int32
) -> None:
    for pair in range(tl.program_id(0), tokens // 2, tl.num_programs(0)):
        turns = turns_ptr + (2 * pair % length + tl.arange(0, 2))[:, None] * 128
        cos = tl.load(turns + tl.arange(0, 64)[None, :])[:, None, :]
        sin = tl.load(turns + 64 + tl.arange(0, 64)[None, :])[:, None, :]
        _rotate_heads(q_ptr, pair, cos, sin, 32)
        _rotate_heads(k_ptr, pair, cos, sin, 8)


@helper
def _rotate_heads(
    ptr: tl.tensor, pair: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEADS: tl.constexpr
) -> None:
    at = block_at(ptr, pair, 2 * HEADS, 128)
    x = tl.load(at).to(tl.float32).reshape(2, HEADS, 128)
    a = ascend.extract_slice(x, [0, 0, 0], [2, HEADS, 64], [1, 1, 1])
    b = ascend.extract_slice(x, [0, 0, 64], [2, HEADS, 64], [1, 1, 1])
    first, second = a * cos - b * sin, b * cos + a * sin
    x = ascend.insert_slice(x, first, [0, 0, 0], [2, HEADS, 64], [1, 1, 1])
    x = ascend.insert_slice(x, second, [0, 0, 64], [2, HEADS, 64], [1, 1, 1])
    tl.store(at, x.reshape(2 * HEADS, 128).to(ptr.dtype.element_ty))


def rope(batch: int, length: int) -> Call:
    """Rotary embedding in place, in bf16, of 32 and 8 heads of 128, two tokens at a time."""
    q, k = (torch.empty(batch * length, heads, 128, dtype=torch.bfloat16) for heads in (32, 8))
    sizes = {"tokens": batch * length, "length": length}
    return _call(_rotate, "vector", {}, q=q, k=k, turns=torch.empty(length, 128), **sizes)


@kernel
def _multiply(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tasks: tl.int32,
    group: tl.int32,
    SIZE: tl.constexpr,
) -> None:
    rows, cols = tl.arange(0, 128)[:, None] * SIZE, tl.arange(0, 256)[None, :]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, col = task // (SIZE // 256) * 128, task % (SIZE // 256) * 256
        acc = tl.zeros([128, 256], tl.float32)
        for inner in range(0, SIZE, 256):
            a = tl.load(a_ptr + row * SIZE + inner + rows + cols)
            corner = b_ptr + (row // group * SIZE + inner) * SIZE + col
            acc = tl.dot(a, tl.load(corner + tl.arange(0, 256)[:, None] * SIZE + cols), acc)
        tl.store(out_ptr + row * SIZE + col + rows + cols, acc.to(out_ptr.dtype.element_ty))


def grouped_product(groups: int, group: int, size: int) -> Call:
    """Each `group` rows times a square matrix of their own, in bf16."""
    a, out = (torch.empty(groups * group, size, dtype=torch.bfloat16) for _ in "ao")
    b = torch.empty(groups, size, size, dtype=torch.bfloat16)
    sizes = {"tasks": out.numel() // (128 * 256), "group": group, "SIZE": size}
    return _call(_multiply, "cube", {}, a=a, b=b, out=out, **sizes)
