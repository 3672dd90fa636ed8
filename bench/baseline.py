"""A plain flash attention kernel in the style of Triton's tutorial, to calibrate and compare with.

It has no tail, so the length must be a multiple of both tile sizes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton.language as tl

from ascend_attn import devices
from ascend_attn.tiles.floats import larger, row_maximum
from ascend_attn.tiles.memory import block_at
from ascend_attn.tiles.records import helper, kernel


@helper
def _attend(
    q: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    acc: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    row: tl.tensor,
    N: tl.constexpr,
    MAXIMUM: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The key tiles from `start` to `end`. These and `row` are counted over all heads."""
    for tile in range(start, end):
        scores = tl.dot(q, tl.trans(tl.load(block_at(k_ptr, tile, N, q.shape[1]))))
        if MASKED:
            rows = (row - tile * N + tl.arange(0, q.shape[0])).to(tl.float32)
            seen = rows[:, None] >= tl.arange(0, N).to(tl.float32)[None, :]
            scores = tl.where(seen, scores, float("-inf"))
        if MAXIMUM:
            new_top = larger(top, row_maximum(scores))
            p = tl.exp(scores - new_top[:, None])
            weights, sums = p.to(q.dtype), tl.sum(p, 1)
            rescale = tl.exp(top - new_top)
            top, total, acc = new_top, total * rescale + sums, acc * rescale[:, None]
        else:
            p = tl.exp(scores)
            weights, total = p.to(q.dtype), total + tl.sum(p, 1)
        acc = tl.dot(weights, tl.load(block_at(v_ptr, tile, N, q.shape[1])), acc)
    return top, total, acc


@kernel
def baseline(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    heads: tl.int32,
    length: tl.int32,
    scale: tl.float32,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    MAXIMUM: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """Without MAXIMUM it keeps no running maximum, which is safe only for small scores."""
    for task in range(tl.program_id(0), heads * (length // M), tl.num_programs(0)):
        q = tl.load(block_at(q_ptr, task, M, D))
        q = (q.to(tl.float32) * scale).to(q.dtype)
        top = tl.full([M], float("-inf"), tl.float32)
        total = tl.zeros([M], tl.float32)
        acc = tl.zeros([M, D], tl.float32)
        start = task // (length // M) * (length // N)
        end = task * M // N if CAUSAL else start + length // N
        top, total, acc = _attend(
            q, k_ptr, v_ptr, top, total, acc, start, end, 0, N, MAXIMUM, False
        )
        if CAUSAL:
            last = tl.cdiv((task + 1) * M, N)
            top, total, acc = _attend(
                q, k_ptr, v_ptr, top, total, acc, end, last, task * M, N, MAXIMUM, True
            )
        tl.store(block_at(out_ptr, task, M, D), (acc / total[:, None]).to(q.dtype))


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tile: tuple[int, int],
    options: Mapping[str, Any],
    maximum: bool = True,
    causal: bool = False,
) -> Callable[[], torch.Tensor]:
    """A call of the kernel on contiguous [B, H, S, D] tensors."""
    (batch, heads, length, dim), (rows, cols) = q.shape, tile
    sizes = {"heads": batch * heads, "length": length, "D": dim, "M": rows, "N": cols}

    def call() -> torch.Tensor:
        device, out = devices.of(q.device), torch.empty_like(q)
        kind = {"MAXIMUM": maximum, "CAUSAL": causal}
        launch = device.bind(baseline, "cube", options, **sizes, **kind, scale=dim**-0.5)
        launch(q=q, k=k, v=v, out=out)
        return out

    return call
