"""Launching the kernels that quantise Q, K and V."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ascend_attn.devices import Device, Target
from ascend_attn.kernels.quantize import channel_means, quantize_keys_values, quantize_queries
from ascend_attn.launchers import packing
from ascend_attn.launchers.checks import LARGEST_INT8_DIM, check_broadcasts, check_like, check_pv
from ascend_attn.launchers.plan import Tuned, planned
from ascend_attn.launchers.problem import Keys, Problem, check_keys
from ascend_attn.launchers.strides import (
    has_dense_rows,
    live_strides,
    stride_arguments,
    without_data,
)
from ascend_attn.tuning.config import Config, Tunable

HEAD_DIMS = (64, 128, LARGEST_INT8_DIM)
INT8_KEY_TILE = 128
"""Quantised K and V are laid out in tiles of this many keys."""
# One length bucket: the config sets the order in which the means are summed.
QUANTIZE = Tunable(
    "quantize",
    block_m=(16, 32, 64, 128),
    head_dims=HEAD_DIMS,
    masks=("none", "key"),
    lengths=(("any", 0),),
)
_PARTS = 16  # A head's means are summed in this many parts at most, whatever the core count.


class Packed(NamedTuple):
    """Quantised K and V, in tiles of keys. What a mode does not use is empty."""

    sizes: Tensor
    """No elements: its shape is (B, Hkv, Sk, D, Dv, 0), and its dtype that of the inputs."""
    k: Tensor
    k_scale: Tensor
    k_mean: Tensor
    v: Tensor
    v_scale: Tensor
    v_sums: Tensor
    """128 times the sum of each channel over each tile."""
    v_size: Tensor
    """Each channel's mean magnitude, or the average channel's where that is larger."""
    key_bias: Tensor
    """-inf at the keys that the key mask removed."""

    @classmethod
    def empty(
        cls, like: Tensor, keys: Keys, pv: str, key_mask: Tensor | None, varlen: bool = False
    ) -> "Packed":
        """With `varlen`, all sequences' tiles share one batch entry, as `tiles.packing` has it."""
        heads = keys.heads
        if varlen:
            batch, tiles = 1, keys.length // INT8_KEY_TILE + keys.batch
        else:
            batch, tiles = keys.batch, (keys.length + INT8_KEY_TILE - 1) // INT8_KEY_TILE
        length, dim, dim_v = tiles * INT8_KEY_TILE, padded_dim(keys.dim), padded_dim(keys.dim_v)
        half = torch.float16 if keys.dtype == torch.float16 else torch.bfloat16
        integer = pv == "int8"

        def new(
            *shape: int, dtype: torch.dtype = torch.float32, used: bool = True, batch: int = batch
        ) -> Tensor:
            return like.new_empty((batch, heads, *shape) if used else (0,), dtype=dtype)

        # No axis counts tiles: one that could be 1 would add a guard to the compiled graph.
        return cls(
            new(keys.length, keys.dim, keys.dim_v, 0, dtype=keys.dtype),
            new(length, dim, dtype=torch.int8),
            new(length),
            new(dim, batch=keys.batch),
            new(length * dim_v, dtype=torch.int8 if integer else half),
            new(length, used=integer),
            new(tiles * dim_v, dtype=torch.int32, used=integer),
            new(dim_v, used=integer, batch=keys.batch),
            new(length, used=key_mask is not None),
        )

    @property
    def keys(self) -> Keys:
        batch, heads, length, dim, dim_v, _ = self.sizes.shape
        return Keys(batch, heads, length, dim, dim_v, self.sizes.dtype, self.sizes.device)

    @property
    def pv(self) -> str:
        return "int8" if self.v.dtype == torch.int8 else "float"

    @property
    def has_key_mask(self) -> bool:
        return self.key_bias.dim() == 3


def padded_dim(dim: int) -> int:
    return next(size for size in HEAD_DIMS if dim <= size)


class Rows:
    """How the quantiser reads a tensor: in place, or from a copy with zero channels added."""

    def __init__(self, target: Target, x: Tensor) -> None:
        width = padded_dim(x.shape[-1])
        # On NVIDIA the width of a load sets the order of the sums, so alignment would change bits.
        aligned = x.data_ptr() % 16 == 0 and all(s % 8 == 0 for s in live_strides(x)[:-1])
        in_place = x.shape[-1] == width and has_dense_rows(x) and (aligned or target.is_ascend)
        self._padded = None if in_place else (*x.shape[:-1], width)
        self.like = self(without_data(x))
        """The shape and strides that the kernel sees."""

    def __call__(self, x: Tensor) -> Tensor:
        if self._padded is None:
            return x
        copy = x.new_zeros(self._padded)
        copy[..., : x.shape[-1]] = x
        return copy


def _per_key(key_mask: Tensor) -> Tensor:
    return key_mask[:, None] if key_mask.dim() == 2 else key_mask[:, :, 0]


def check(
    k: Tensor, v: Tensor, key_mask: Tensor | None = None, *, pv: str = "int8", layout: str = "BHSD"
) -> Keys:
    check_pv(pv)
    keys = check_keys(k, v, layout, LARGEST_INT8_DIM)
    if key_mask is None:
        return keys
    if key_mask.is_floating_point():
        raise TypeError(
            f"key_mask has dtype {key_mask.dtype}; accepted: torch.bool, such as `bias > -inf`. "
            "A finite bias belongs in attn_mask"
        )
    check_like("key_mask", key_mask, keys.device, torch.bool)
    if key_mask.dim() == 2:
        check_broadcasts("key_mask", key_mask, (keys.batch, keys.length), "[B, Sk]")
    elif key_mask.dim() == 4:
        shape = (keys.batch, keys.heads, 1, keys.length)
        check_broadcasts("key_mask", key_mask, shape, "[B, Hkv, 1, Sk]")
    else:
        raise ValueError(
            f"key_mask has shape {tuple(key_mask.shape)}; accepted: [B, Sk] or [B, Hkv, 1, Sk]"
        )
    return keys


@planned
def quantize_kv(
    device: Device,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None = None,
    *,
    pv: str = "int8",
    layout: str = "BHSD",
) -> Callable[..., Packed]:
    keys = check(k, v, key_mask, pv=pv, layout=layout)
    if keys.batch * keys.heads * keys.length == 0:
        return lambda k, v, key_mask=None: Packed.empty(k, keys, pv, key_mask)
    return plan_kv(device, keys, k, v, pv, layout, key_mask is not None)


def plan_kv(
    device: Device,
    keys: Keys,
    k: Tensor,
    v: Tensor,
    pv: str,
    layout: str,
    masked: bool,
    varlen: Problem | None = None,
) -> Callable[..., Packed]:
    """A function of (k, v, key_mask, index) for checked tensors that have keys."""
    heads = keys.batch * keys.heads
    tiles = keys.batch * triton.cdiv(keys.length, INT8_KEY_TILE)
    if varlen is not None:
        tiles = varlen.blocks(keys.length, INT8_KEY_TILE)
    target, integer = device.target, pv == "int8"
    dim, dim_v = padded_dim(keys.dim), padded_dim(keys.dim_v)
    k_rows, v_rows = Rows(device.target, k), Rows(device.target, v)
    arguments = stride_arguments(layout, k=k_rows.like, v=v_rows.like) | {
        "heads": keys.heads,
        "length": keys.length,
        "D": dim,
        "DV": dim_v,
        "PARTS": _PARTS,
        "TILE": INT8_KEY_TILE,
    }

    def bind(config: Config) -> Callable[..., Packed]:
        rows, options = config.block_m, dict(config.options)
        parts = min(triton.cdiv(keys.length, rows), _PARTS)
        shared = arguments | {"parts": parts, "ROWS": rows}
        tables = None
        if varlen is not None:
            with_queries = packing.Pass(1, varlen.len_q, 0)
            tables = packing.bind_tables(device, varlen, INT8_KEY_TILE, with_queries, by_keys=True)
        sum_parts = device.bind(channel_means, "vector", options, tasks=heads * parts, **shared)
        quantize = device.bind(
            quantize_keys_values,
            "vector",
            options,
            tasks=keys.heads * tiles,
            TO_INT=target.to_int,
            UNROLL=not target.is_ascend,
            V_TRANSPOSED=integer and not target.is_ascend,
            **shared,
        )

        def run(
            k: Tensor, v: Tensor, key_mask: Tensor | None = None, index: packing.Index = ()
        ) -> Packed:
            kv = Packed.empty(k, keys, pv, key_mask, varlen is not None)
            spans, owners = tables(index) if tables else (None, None)
            weight = None
            if key_mask is not None:
                kv.key_bias.fill_(-math.inf)[..., : keys.length].masked_fill_(_per_key(key_mask), 0)
                kept = kv.key_bias == 0
                weight = kept.float() / kept.sum(-1, keepdim=True).clamp(min=1)
            k_parts = kv.k_mean.new_empty((heads, _PARTS, dim))
            v_parts = kv.k_mean.new_empty((heads, _PARTS, dim_v)) if integer else None
            inputs = k_rows(k), v_rows(v), weight, k_parts, v_parts
            v_extras = (kv.v_scale, kv.v_sums, kv.v_size) if integer else (None, None, None)
            sum_parts(*inputs, spans)
            quantize(*inputs, kv.k, kv.k_scale, kv.k_mean, kv.v, *v_extras, spans, owners)
            return kv

        return run

    mask = "key" if masked else "none"
    return Tuned(device, QUANTIZE.shape(keys.dtype, max(dim, dim_v), mask), bind)


def plan_q(
    device: Device, problem: Problem, q_rows: Rows, tile: int
) -> Callable[[Tensor, Tensor, packing.Index], tuple[Tensor, Tensor, Tensor]]:
    """A function of (q, k_mean, index) that gives Q times the scale in int8, each row's scale and
    each row's shift, with every head padded to whole tiles."""
    dim, strides = padded_dim(problem.keys.dim), stride_arguments(problem.layout, q=q_rows.like)
    rows = problem.heads * problem.blocks(problem.len_q, tile) * tile

    def bind(config: Config) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
        with_keys = packing.Pass(1, problem.keys.length, 0)
        tables = packing.bind_tables(device, problem, config.block_m, with_keys)
        launch = device.bind(
            quantize_queries,
            "vector",
            dict(config.options),
            **strides,
            tasks=rows // config.block_m,
            heads=problem.heads,
            group=problem.heads // problem.keys.heads,
            length=problem.len_q,
            scale=float(problem.scale),
            D=dim,
            ROWS=config.block_m,
            TILE=tile,
            TO_INT=device.target.to_int,
            UNROLL=not device.target.is_ascend,
        )

        def run(q: Tensor, k_mean: Tensor, index: packing.Index) -> tuple[Tensor, Tensor, Tensor]:
            outputs = (
                q.new_empty((rows, dim), dtype=torch.int8),
                k_mean.new_empty(rows),
                k_mean.new_empty(rows),
            )
            launch(q_rows(q), k_mean, *outputs, *tables(index))
            return outputs

        return run

    return Tuned(device, QUANTIZE.shape(problem.keys.dtype, dim), bind)
