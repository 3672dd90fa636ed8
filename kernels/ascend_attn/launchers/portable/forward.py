"""Launching the portable flash attention kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_attn.config.shapes import Config, Tunable
from ascend_attn.devices import Device, Pointers
from ascend_attn.kernels.flash import flash_forward
from ascend_attn.launchers.arguments.inputs import (
    Planned,
    as_bf16,
    shapes_of,
    with_result,
    with_whole_blocks,
)
from ascend_attn.launchers.arguments.scores import Scores, weighting
from ascend_attn.launchers.arguments.sequences import passes
from ascend_attn.launchers.arguments.streams import Streams
from ascend_attn.launchers.arguments.strides import per_head, rows_records
from ascend_attn.launchers.call import Call
from ascend_attn.launchers.loop import Loop, choose_loop
from ascend_attn.launchers.plan import Tuned
from ascend_attn.launchers.redo import with_redo
from ascend_attn.problems.options import Inputs, Result

FLASH = Tunable(
    "flash_attention",
    block_m=(16, 32, 64, 128, 256),
    block_n=(16, 32, 64, 128, 256, 512),
    has_flags=True,
)
SPARSE = Tunable(
    "flash_attention_sparse",
    block_m=FLASH.block_m,
    block_n=FLASH.block_n,
    masks=("none", "causal", "dense"),
    lengths=(("any", 0),),
    has_flags=True,
)
# For dropout and `p_format`, whose work on the weights needs smaller tiles.
DROPOUT = Tunable(
    "flash_attention_dropout",
    block_m=(16, 32, 64, 128),
    block_n=(16, 32, 64, 128),
    head_dims=(128, 256, 512),
    masks=("dense",),
    lengths=(("short", 0), ("long", 128)),
    has_flags=True,
)


class _Forward:
    """It fills the rows that have a task."""

    def __init__(self, device: Device, call: Call, x: Inputs) -> None:
        self._device, self._like, problem = device, shapes_of(x), call.problem
        self._queries = Streams(device.lowering, problem.layout, x.q)
        self._keys = self._fast_keys = Streams(device.lowering, problem.layout, x.k, x.v)
        if x.v.dtype == torch.float16:  # Its copy is aligned, whatever V is.
            self._fast_keys = Streams(device.lowering, problem.layout, x.k, as_bf16(self._like.v))
        tunable, kind = FLASH, call.mask_bucket
        if call.reweights:
            tunable, kind = DROPOUT, "dense"
        elif problem.mask_blocks is not None:
            tunable, kind = SPARSE, kind if kind in SPARSE.masks else "dense"
        self._passes = []
        for lengths in passes(device.lowering, tunable, problem):
            shape = tunable.shape(x.q.dtype, problem.keys.widest, kind, lengths.typical)
            bind = functools.partial(self._bind, call._replace(lengths=lengths))
            self._passes.append(Tuned(device, shape, bind))

    def _bind_launch(self, call: Call, given: Config) -> tuple[Callable[..., None], Loop, Scores]:
        device, problem, like = self._device, call.problem, self._like
        streams = self._fast_keys if call.unshifted else self._keys
        loop = choose_loop(device.lowering, call._replace(described=streams.described), given)
        scores, (out, _) = Scores(device, call, loop, like), problem.empty_outputs(like.q)
        loads = {"q": self._queries.load_once(loop.load), "k": loop.load, "v": loop.load}
        v = as_bf16(like.v) if call.unshifted else like.v
        tensors = {"q": like.q, "k": like.k, "v": v, "out": out}
        rows = rows_records(device.lowering, problem.layout, loads, **tensors)
        records = rows | scores.records | {"weighting": weighting(problem)}
        launch = device.bind(flash_forward, "cube", loop.options, **records)

        def run(pointers: Pointers, /, q: Tensor, k: Tensor, v: Tensor, **named: Any) -> None:
            (q,) = self._queries.pointers(loads["q"], loop.config.block_m, q)
            v = as_bf16(v) if call.unshifted else v
            k, v = streams.pointers(loop.load, loop.config.block_n, k, v)
            launch(pointers, q=q, k=k, v=v, **named)

        return run, loop, scores

    def _bind(self, call: Call, given: Config) -> Callable[[Inputs, Result], object]:
        online, loop, scores = self._bind_launch(call, given)
        launch: Callable[..., object] = online
        if loop.redo:
            quick, *_ = self._bind_launch(call._replace(unshifted=True), given)
            launch = with_redo(self._device, call.problem, loop.config, quick, online)

        def fill(x: Inputs, result: Result) -> None:
            (out, lse), sinks = result, per_head(x.sinks)
            launch(scores.pointers(x), q=x.q, k=x.k, v=x.v, out=out, lse=lse, sinks=sinks)

        return fill

    def __call__(self, x: Inputs, result: Result) -> None:
        for fill in self._passes:
            fill(x, result)


def plan_forward(device: Device, call: Call, x: Inputs) -> Planned[Result]:
    def plan(x: Inputs) -> Planned[Result]:
        return with_result(device, call.problem, x, _Forward(device, call, x))

    return with_whole_blocks(call.problem, x, plan) if device.lowering.on_cube else plan(x)
