"""Launching the hand-scheduled forward kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_attn.config.shapes import Config, Tunable
from ascend_attn.devices import Device, Pointers, Run
from ascend_attn.kernels.scheduled.forward import Sums, scheduled_forward
from ascend_attn.kernels.scheduled.rings import Ring
from ascend_attn.kernels.scheduled.scales import Scales
from ascend_attn.kernels.scheduled.table import ENTRY, Table, list_tasks
from ascend_attn.kernels.scheduled.weights import Weighing
from ascend_attn.launchers.arguments.caches import NO_PAGING
from ascend_attn.launchers.arguments.constants import constant, ones
from ascend_attn.launchers.arguments.inputs import as_bf16, pad_tokens, shapes_of, with_result
from ascend_attn.launchers.arguments.scores import Scores
from ascend_attn.launchers.arguments.strides import per_head, rows_records
from ascend_attn.launchers.call import Call
from ascend_attn.launchers.family import WIDEST_TILE
from ascend_attn.launchers.loop import Loop, choose_loop
from ascend_attn.launchers.plan import Tuned
from ascend_attn.launchers.redo import with_redo
from ascend_attn.launchers.scheduled.crowding import with_room
from ascend_attn.launchers.scheduled.rings import OWN_SCHEDULE, ring_maker
from ascend_attn.problems.checks import LARGEST_INDEX
from ascend_attn.problems.options import Inputs, Result
from ascend_attn.tiles.edges import DOT_DEPTH
from ascend_attn.tiles.memory import Rows
from ascend_attn.tiles.paging import Paging
from ascend_attn.tiles.records import only
from ascend_attn.tiles.walk import Walk

SCHEDULED = Tunable(
    "flash_attention_scheduled",
    block_m=(64, 128),
    block_n=(128, WIDEST_TILE),
    head_dims=(64, 128, 256),
    masks=("window", "dense"),
    lengths=(("short", 0), ("long", 512)),
    dtypes=("fp16", "bf16"),
    steps_down=False,
)


def _rings(loop: Loop, width: int, scales: Scales) -> tuple[Weighing, Sums]:
    rows, keys, slots = loop.config.block_m, loop.step.keys, loop.step.slots
    work = Weighing(
        scores=Ring(rows, keys, slots),
        weights=Ring(rows, keys, slots),
        stats=Ring(1, rows, 2 * slots),  # One vector core reads these while the other is ahead.
        scales=scales,
        ROWS=loop.step.rows,
        NEIGHBOURS=loop.step.neighbours,
        COLS=loop.step.cols,
        FEWEST_TILES=2 if loop.options.get("unit_flag") else 1,
    )
    return work, Sums(Ring(rows, width, slots), Ring(rows, DOT_DEPTH.value, slots))


class Scheduled:
    """The plan for a call that has scores and dense rows. `fill` writes the rows of its tasks.

    With `paging`, K and V are caches, and the call's `seqused_k` has their lengths.
    """

    tunable = SCHEDULED

    def __init__(self, device: Device, call: Call, x: Inputs, paging: Paging = NO_PAGING) -> None:
        self._device, self._call, self._like, self._paging = device, call, shapes_of(x), paging
        dim, length = call.problem.keys.widest, call.lengths.typical
        shape = self.tunable.shape(x.q.dtype, dim, call.coarse_mask_bucket, length)
        self.fill = Tuned(device, shape, with_room(call, self._bind))
        self._run = with_result(device, call.problem, x, self.fill)

    def __call__(self, x: Inputs) -> Result:
        return self._run(x)

    def _whole(self, keys: Tensor, rows: int) -> Tensor:
        """K, or a copy that is long enough to load a whole tile from."""
        problem = self._call.problem
        missing = 0 if self._call.page else rows - problem.keys.length
        return pad_tokens(keys, problem.layout, 0, missing) if missing > 0 else keys

    def _operands(self, loop: Loop, v: Tensor) -> dict[str, Rows]:
        lowering, like, layout = self._device.lowering, self._like, self._call.problem.layout
        k = self._whole(like.k, loop.config.block_n)
        keys = rows_records(
            lowering, "BSHD" if self._call.page else layout, {"k": "whole"}, k=k, v=v
        )
        return rows_records(lowering, layout, {}, q=like.q) | keys

    def _bind_launch(self, call: Call, given: Config) -> tuple[Run, Loop, Scores]:
        """Building the table of tasks, and then running them."""
        device, problem, like = self._device, call.problem, self._like
        lowering, cores, is_int8 = device.lowering, device.target.cube_cores, call.kernel == "int8"
        loop = choose_loop(lowering, call, given)
        scores, tile = Scores(device, call, loop, like), loop.config.block_n
        walk = scores.walk
        if is_int8 and problem.packed:  # No tile of that K has to move back from the buffer's end.
            walk = walk._replace(cols=LARGEST_INDEX)
        table = Table(
            2 + walk.batch.tasks // cores, loop.step.keys // tile, problem.has_partial_blocks
        )
        shared = {"walk": walk, "paging": self._paging, "table": table}
        list_them = device.bind(list_tasks, "cube", {}, **shared)

        values = as_bf16(like.v) if call.unshifted else like.v
        work, sums = _rings(loop, problem.keys.dim_v, Scales(SHARED=is_int8 and call.unshifted))
        launch = device.bind(
            scheduled_forward,
            "cube",
            loop.options | OWN_SCHEDULE,
            **self._operands(loop, values),
            **rows_records(lowering, problem.layout, {}, out=problem.empty_outputs(like.q)[0]),
            **shared,
            scoring=scores.scoring,
            work=work,
            sums=sums,
        )
        make_rings = ring_maker(
            device,
            work_scores=(work.scores, torch.int32 if is_int8 else torch.float32),
            work_weights=(work.weights, values.dtype),
            work_stats=(work.stats, torch.float32),
            sums_values=(sums.values, torch.float32),
            **({} if call.unshifted else {"sums_totals": (sums.totals, torch.float32)}),
        )

        def run(pointers: Pointers, /, v: Tensor, lse: Tensor, **named: Any) -> None:
            entries = lse.new_empty(cores * table.entries * ENTRY.value, dtype=torch.int32)
            list_them(only(pointers, Walk) | only(pointers, Paging), table=entries)
            pointers = pointers | scores.edges() | make_rings(lse)
            pointers.pop(Walk.done_ptr, None)  # A redo is the same kernel, with a shorter table.
            if call.unshifted:
                v = as_bf16(v)
            else:
                pointers[Sums.ones_ptr] = constant(device, ones, tile, v.dtype, lse.device)
            launch(pointers, table=entries, v=v, lse=lse, **named)

        return run, loop, scores

    def _bind(self, call: Call, given: Config) -> Callable[..., None]:
        launch, loop, scores = self._bind_launch(call, given)
        if loop.redo:
            quick, *_ = self._bind_launch(call._replace(unshifted=True), given)
            launch = with_redo(self._device, call.problem, loop.config, quick, launch)

        def fill(x: Inputs, result: Result, more: Pointers | None = None) -> None:
            pointers, (out, lse) = scores.pointers(x) | (more or {}), result
            k = self._whole(x.k, loop.config.block_n)
            launch(pointers, q=x.q, k=k, v=x.v, out=out, lse=lse, sinks=per_head(x.sinks))

        return fill
