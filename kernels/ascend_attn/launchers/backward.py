"""Launching flash attention's backward pass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_attn.devices import Device
from ascend_attn.kernels.backward import flash_backward_kv, flash_backward_q
from ascend_attn.kernels.mask_gradient import flash_backward_mask
from ascend_attn.launchers import flash, masks, packing
from ascend_attn.launchers.checks import check_like, check_shape
from ascend_attn.launchers.operands import Streamed, shallow_pipeline
from ascend_attn.launchers.plan import Tuned, planned
from ascend_attn.launchers.problem import Problem
from ascend_attn.launchers.scores import per_head, score_arguments
from ascend_attn.launchers.strides import (
    has_dense_rows,
    stride_arguments,
    with_dense_rows,
    without_data,
)
from ascend_attn.tiles.gradients import STATS_TILE
from ascend_attn.tuning.config import Config, Tunable

_TILES = tuple(size for size in (16, 32, 64, 128) if size <= STATS_TILE.value)
# A mask bucket is named after the heaviest kind in it. Dropout counts as "dense".
BACKWARD_Q, BACKWARD_KV = (
    Tunable(
        name,
        block_m=_TILES,
        block_n=_TILES,
        head_dims=(128, 256, 512),
        masks=("window", "dense"),
        lengths=(("short", 0), ("long", _TILES[-1])),
    )
    for name in ("flash_backward_q", "flash_backward_kv")
)


class Gradients(NamedTuple):
    """One that is not asked for has no elements."""

    q: Tensor
    k: Tensor
    v: Tensor
    attn_mask: Tensor
    sinks: Tensor


class _Call(NamedTuple):
    """The tensors of one backward pass. The first seven have dense rows."""

    d_out: Tensor
    d_lse: Tensor | None
    out: Tensor
    lse: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    slopes: Tensor | None
    sinks: Tensor | None
    seed: Tensor | None
    sequences: packing.Index
    scaled_q: Tensor
    stats: Tensor


def check(
    d_out: Tensor,
    d_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    *inputs: Any,
    mask_gradient: bool = False,
    **options: Any,
) -> Problem:
    problem = flash.check(*inputs, **options)
    like_out, like_lse = problem.empty_outputs(inputs[0].new_empty(0, device="meta"))
    for name, tensor, like in (
        ("d_out", d_out, like_out),
        ("d_lse", d_lse, like_lse),
        ("out", out, like_out),
        ("lse", lse, like_lse),
    ):
        if tensor is not None:
            check_like(name, tensor, problem.keys.device, like.dtype)
            check_shape(name, tensor, "as the forward pass returns it", *like.shape)
    mask = inputs[3] if len(inputs) > 3 else None
    if mask_gradient and (mask is None or not mask.is_floating_point()):
        raise ValueError("mask_gradient is True; that needs a float attn_mask")
    return problem


def empty_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    *_: Any,
    mask_gradient: bool = False,
) -> Gradients:
    wanted = q, k, v, mask if mask_gradient else None, sinks
    return Gradients(*(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in wanted))


def _sum_by_head(per_row: Tensor) -> Tensor:
    return per_row.sum((0, 2) if per_row.dim() == 3 else 1)


class _Planner:
    """Binds the three kernels. It keeps no tensor's data."""

    def __init__(
        self, device: Device, problem: Problem, given: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        d_out, _, out, _, q, k, v, mask, slopes, sinks, seed = given
        self.device, self.problem, self.mask = device, problem, without_data(mask)
        target, layout = device.target, problem.layout
        dq, dk, dv = (x.new_empty(x.shape, device="meta") for x in (q, k, v))

        self.stats_tiles = problem.heads * problem.blocks(problem.len_q, STATS_TILE.value)
        self.shared = score_arguments(target, problem, mask, slopes, options)
        self.shared["stats_tiles"] = self.stats_tiles
        self.scales_q = self.shared["SCALE_AT"] == "query"
        # A bias can swamp the LSE, and the rounding of the LSE and the output shows in any fp32
        # gradient, such as a sink's.
        biased = slopes is not None or (mask is not None and mask.is_floating_point())
        self.refine = biased or sinks is not None or q.dtype == torch.float32
        # Where one key has most of the weight, `dp - delta` cancels only if one dot gives both.
        self.twice = q.dtype == torch.float32
        self.one = 1.0 if target.is_ascend else None
        heavy = slopes is not None or seed is not None or options.get("softcap") is not None
        kind = masks.mask_kind(problem, masks.mask_form(mask), heavy)
        self.kind = "dense" if kind in ("bias", "dense") else "window"

        read = {"q": dq if self.scales_q else q, "k": k, "v": v, "do": d_out}
        self.q_strides = stride_arguments(layout, q=q, k=k, v=v, out=out, do=d_out, dq=dq)
        self.kv_strides = stride_arguments(layout, **read, dk=dk, dv=dv)
        self.mask_strides = stride_arguments(layout, **read)
        self.keys_values = Streamed(target, layout, k, v)
        self.queries = Streamed(target, layout, read["q"], d_out)

    def _shape(self, tunable: Tunable, length: int, kind: str | None = None) -> Any:
        keys = self.problem.keys
        return tunable.shape(keys.dtype, max(keys.dim, keys.dim_v), kind or self.kind, length)

    def _bind(self, kernel: Any, config: Config, **arguments: Any) -> Callable[..., Any]:
        tiles = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "BYPASS": config.bypass}
        options = dict(config.options)
        if kernel is flash_backward_mask:  # It stages all four operands.
            options |= shallow_pipeline(self.device.target, config, 4)
        return self.device.bind(kernel, "cube", options, **self.shared | tiles | arguments)

    def _biases(self, call: _Call, config: Config, transposed: bool = False) -> tuple[Any, ...]:
        """The mask, edge table and slopes."""
        problem, mask = self.problem, call.mask
        tiles = masks.swapped(config) if transposed else config
        return (
            None if mask is None else masks.kernel_mask(mask, problem, tiles),
            masks.edge_table(self.device, problem.keys.device, config),
            call.slopes,
        )

    def for_q(self, lengths: packing.Pass) -> Tuned[None]:
        problem, shape = self.problem, self._shape(BACKWARD_Q, lengths.typical)

        def bind(config: Config) -> Callable[..., None]:
            load, describe = self.keys_values.bind(shape, config, lengths)
            tables = packing.bind_tables(self.device, problem, config.block_m, lengths)
            launch = self._bind(
                flash_backward_q,
                config,
                **self.q_strides,
                **problem.walk(config.block_m),
                **masks.mask_arguments(self.mask, problem, config),
                one=self.one,
                LOAD=load,
                REFINE=self.refine,
            )

            def run(call: _Call, dq: Tensor, dsinks: Tensor | None) -> None:
                launch(
                    call.q,
                    *(describe(call.k, call.v) if describe else (call.k, call.v)),
                    *(call.out, call.lse, call.d_out, call.d_lse, dq, dsinks),
                    call.scaled_q if self.scales_q else None,
                    call.stats.clone() if self.twice else None,
                    call.stats,
                    *self._biases(call, config),
                    call.sinks,
                    call.seed,
                    *tables(call.sequences),
                )

            return run

        return Tuned(self.device, shape, bind)

    def for_kv(self, lengths: packing.Pass) -> Tuned[None]:
        problem, shape = self.problem, self._shape(BACKWARD_KV, lengths.typical)

        def bind(config: Config) -> Callable[..., None]:
            load, describe = self.queries.bind(shape, config, lengths)
            tables = packing.bind_tables(self.device, problem, config.block_m, lengths, True)
            launch = self._bind(
                flash_backward_kv,
                config,
                **self.kv_strides,
                **problem.walk_keys(config.block_m),
                **masks.transposed_mask_arguments(self.mask, problem, config),
                position=-problem.position,
                one=self.one,
                LOAD=load,
                REFINE=self.refine,
            )

            def run(call: _Call, dk: Tensor, dv: Tensor) -> None:
                q, d_out = call.scaled_q, call.d_out
                if describe is not None:
                    q, d_out = describe(q, d_out)
                launch(
                    *(q, call.k, call.v, d_out, dk, dv, call.stats),
                    *self._biases(call, config, transposed=True),
                    call.seed,
                    *tables(call.sequences),
                )

            return run

        return Tuned(self.device, shape, bind)

    def for_mask(self) -> Tuned[Tensor]:
        """The result broadcasts like the mask, or is per head where the mask is a vector."""
        problem, mask = self.problem, self.mask
        assert mask is not None
        sizes = (*[1] * (4 - mask.dim()), *mask.shape)
        batch, heads, len_q, len_k = problem.scores_shape
        result: tuple[int, ...]
        if sizes[2] == 1:
            form, result = "key", (batch, heads, 1, len_k)
        elif sizes[3] == 1:
            form, result = "query", (batch, heads, len_q, 1)
        else:
            form, result = "dense", sizes
        dtype = mask.dtype if form == "dense" else torch.float32

        def bind(config: Config) -> Callable[..., Tensor]:
            tiles = batch, heads, -(-len_q // config.block_m), -(-len_k // config.block_n)
            sums = [n if size == 1 else 1 for n, size in zip(tiles, result, strict=True)]
            walk = problem.walk(config.block_m) | {"tasks": math.prod(tiles) // math.prod(sums)}
            del walk["align_ends"]
            launch = self._bind(
                flash_backward_mask,
                config,
                **self.mask_strides,
                **walk,
                **masks.mask_arguments(mask, problem, config),
                **{f"sum_{axis}": n for axis, n in zip("bhqk", sums, strict=True)},
                LOAD="staged" if self.device.target.is_ascend else "masked",
                RESULT=form,
            )

            def run(call: _Call) -> Tensor:
                dmask = call.q.new_empty(result, dtype=dtype)
                operands = call.scaled_q, call.k, call.v, call.d_out
                launch(*operands, dmask, call.stats, *self._biases(call, config), call.seed)
                return dmask

            return run

        # Like the dQ kernel on short sequences, it stages every load.
        return Tuned(self.device, self._shape(BACKWARD_Q, 0, "dense"), bind)


@planned
def flash_backward(
    device: Device, *tensors: Any, mask_gradient: bool = False, **options: Any
) -> Callable[..., Gradients]:
    """Takes d_out, d_lse, out and lse, and then every tensor of the forward launcher."""
    problem = check(*tensors, mask_gradient=mask_gradient, **options)
    if 0 in problem.scores_shape:

        def without_scores(d_out: Tensor, d_lse: Tensor | None, *rest: Any) -> Gradients:
            grads = empty_gradients(*rest[2:], mask_gradient=mask_gradient)
            for x in grads:
                x.zero_()
            if d_lse is not None and grads.sinks.numel():
                grads.sinks.copy_(_sum_by_head(d_lse))
            return grads

        return without_scores
    if not all(x is None or has_dense_rows(x) for x in tensors[:7]):
        return lambda *tensors: flash_backward(
            *map(with_dense_rows, tensors[:7]), *tensors[7:], mask_gradient=mask_gradient, **options
        )

    planner, target = _Planner(device, problem, tensors[:11], options), device.target
    for_q = [planner.for_q(x) for x in packing.passes(target, BACKWARD_Q, problem)]
    for_kv = [planner.for_kv(x) for x in packing.passes(target, BACKWARD_KV, problem, True)]
    for_mask = planner.for_mask() if mask_gradient else None
    stats_size = (2 + planner.refine) * planner.stats_tiles * STATS_TILE.value

    def run(*tensors: Any) -> Gradients:
        d_out, d_lse, out, lse, q, k, v, mask, slopes, sinks, seed, *index = tensors
        call = _Call(
            d_out,
            None if d_lse is None else d_lse.contiguous(),
            out,
            lse.contiguous(),
            q,
            k,
            v,
            mask,
            per_head(slopes),
            per_head(sinks),
            None if seed is None else seed.contiguous(),
            index,
            scaled_q=q.new_empty(q.shape) if planner.scales_q else q,
            stats=lse.new_zeros(stats_size),
        )
        grads = empty_gradients(q, k, v, sinks=sinks)
        if index:  # No task takes an unused token.
            for x in grads[:3]:
                x.zero_()
        dsinks = None
        if sinks is not None:  # Such a token's LSE is its sink.
            dsinks = lse.new_zeros(lse.shape) if call.d_lse is None else call.d_lse.clone()

        for launch in for_q * (1 + planner.twice):
            launch(call, grads.q, dsinks)
        for launch in for_kv:
            launch(call, grads.k, grads.v)
        if dsinks is not None:
            grads.sinks.copy_(_sum_by_head(dsinks))
        if for_mask is not None:
            dmask = for_mask(call).sum_to_size(mask.shape)
            grads = grads._replace(attn_mask=dmask.to(mask.dtype))
        return grads

    return run
