"""Fit the timeline's two disputed constants to published measurements, and test the fit.

The measurements are ZyEng-Art/flash_attn_npu's, of a tutorial-like kernel on a 910B3: fp16, B128
H8, compiler 1.1.0 with its default options. It fits the D=128 points and predicts the others.
"""

import argparse
import itertools
import math
from typing import NamedTuple

import baseline
import torch

from ascend_attn.tools.cli.common import table
from ascend_attn.tools.timeline.device import Timed, TimedNpu
from ascend_attn.tools.timeline.rates import Rates
from ascend_attn.tools.toolchain.install import find_compiler
from ascend_attn.tools.toolchain.parts import PARTS

HEADS = 128 * 8
FIXPIPE_GIB = (70, 100, 144, 200)
HAND_OVER_CYCLES = (250, 500, 750, 1000, 1250, 1500)
DEFAULTS_OF_1_1 = {
    "limit_auto_multi_buffer_only_for_local_buffer": True,
    "set_workspace_multibuffer": 2,
    "tile_mix_vector_loop": 1,
    "tile_mix_cube_loop": 1,
}


class Point(NamedTuple):
    length: int
    dim: int
    tile: tuple[int, int]
    maximum: bool
    measured_ms: float


# The source does not say so for each run, but those without a maximum are probably these.
POINTS = [
    Point(4096, 128, (128, 256), True, 172),
    Point(4096, 128, (128, 128), False, 205),
    Point(4096, 128, (64, 256), True, 217),
    Point(4096, 128, (128, 128), True, 218),
    Point(4096, 128, (64, 128), False, 303),
    Point(8192, 64, (128, 256), True, 617),
    Point(8192, 64, (256, 64), False, 685),
    Point(8192, 64, (128, 128), True, 753),
    Point(8192, 64, (128, 128), False, 757),
    Point(8192, 64, (64, 256), True, 880),
]


def model(npu: TimedNpu, point: Point, rates: Rates) -> tuple[float, Timed]:
    """Milliseconds. All tasks cost the same, so a few for each core stand for the rest."""
    blocks, cores = point.length // point.tile[0], npu.part.cube_cores
    q = torch.empty(1, 1, point.length, point.dim, dtype=torch.float16)
    (timed,) = npu.time(
        baseline.attention(q, q, q, point.tile, DEFAULTS_OF_1_1, point.maximum), rates
    )
    rounds = math.ceil(HEADS * blocks / cores) / math.ceil(blocks / cores)
    return timed.core_seconds * rounds * 1e3, timed


def fit(npu: TimedNpu) -> Rates:
    def misfit(rates: Rates) -> float:
        points = (point for point in POINTS if point.dim == 128)
        return math.hypot(*(math.log(model(npu, x, rates)[0] / x.measured_ms) for x in points))

    grid = itertools.product(FIXPIPE_GIB, HAND_OVER_CYCLES)
    misfits = {(g, c): misfit(Rates(l0c_to_gm=g * 2**30, hand_over=c)) for g, c in grid}
    rows = [[g, *(f"{misfits[g, c]:.2f}" for c in HAND_OVER_CYCLES)] for g in FIXPIPE_GIB]
    print(table(["misfit: GiB/s by cycles", *map(str, HAND_OVER_CYCLES)], rows), end="\n\n")
    gib, cycles = min(misfits, key=misfits.__getitem__)
    return Rates(l0c_to_gm=gib * 2**30, hand_over=cycles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="fit anew, and do not use the constants")
    npu = TimedNpu(PARTS["Ascend910B3"], find_compiler("1.1.0"))
    rates = fit(npu) if parser.parse_args().fit else Rates()
    print(f"fixpipe {rates.l0c_to_gm / 2**30:g} GiB/s, hand-over {rates.hand_over:g} cycles\n")
    rows = []
    for point in POINTS:
        ms, timed = model(npu, point, rates)
        name = "D={} {}x{}".format(point.dim, *point.tile) + ", no maximum" * (not point.maximum)
        busy = (f"{timed.busy()[pipe]:.0%}" for pipe in ("cube M", "vector V"))
        rows.append(
            [name, point.measured_ms, f"{ms:.0f}", f"{ms / point.measured_ms - 1:+.0%}", *busy]
        )
    print(table(["point", "measured ms", "modelled ms", "error", "cube", "vector"], rows))


if __name__ == "__main__":
    main()
