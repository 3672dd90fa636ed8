"""Running the softmax with no maximum, and then the online one where that was not safe."""

from collections.abc import Callable
from typing import Any

from ascend_attn.config.shapes import Config
from ascend_attn.devices import Device
from ascend_attn.kernels.redo import mark_done
from ascend_attn.launchers import masks, records
from ascend_attn.problems.attention import Problem
from ascend_attn.problems.options import Inputs

Launch = Callable[..., object]


def has_light_scores(problem: Problem, x: Inputs) -> bool:
    """Whether the maximum is a large share of the work per score, and no bias spreads the range."""
    is_plain = not records.has_bias(problem, x) and 1e-20 < problem.scale < 1e20
    return is_plain and masks.mask_form(x.attn_mask) in (None, "key")


def with_redo(
    device: Device, problem: Problem, config: Config, quick: Launch, online: Launch
) -> Launch:
    """A launch that makes both of these, with the same pointers."""
    batch = records.query_batch(problem, config.block_m)
    mark = device.bind(mark_done, "vector", {}, batch=batch, BLOCK=config.block_m)

    def launch(**pointers: Any) -> None:
        lse, tables = pointers["lse"], pointers.keys() & {"spans", "owners"}
        done = lse.new_empty(batch.tasks)
        quick(**pointers)
        mark(lse=lse, done=done, **{name: pointers[name] for name in tables})
        online(**pointers, done=done)

    return launch
