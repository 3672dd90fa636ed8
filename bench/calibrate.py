"""Compare the timeline with published measurements, and fit its constants to some of them.

Our own kernels stand in for those that were measured. docs/timeline.md names the sources.
"""

import argparse
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import baseline
import probes
import torch

from ascend_attn.tools.cli.common import table
from ascend_attn.tools.timeline.device import TimedNpu
from ascend_attn.tools.timeline.rates import Rates
from ascend_attn.tools.toolchain.install import find_compiler
from ascend_attn.tools.toolchain.parts import PARTS

TOLERANCE = 0.25
HEADS = 128 * 8
STREAMED = 32 * 2**20
DEFAULTS_OF_1_1 = {
    "limit_auto_multi_buffer_only_for_local_buffer": True,
    "set_workspace_multibuffer": 2,
    "tile_mix_vector_loop": 1,
    "tile_mix_cube_loop": 1,
}


class Point(NamedTuple):
    name: str
    part: str
    measured_us: float
    call: Callable[[], object]
    scale: float = 1
    """How many times the work of `call` was measured."""


def attention(
    ms: float,
    length: int,
    dim: int,
    tile: tuple[int, int],
    maximum: bool = True,
    causal: bool = False,
) -> Point:
    """ZyEng-Art/flash_attn_npu, in fp16 at B128 H8. A few heads stand for the rest."""
    heads = 20 if causal else 5
    q, k, v = (torch.empty(1, heads, length, dim, dtype=torch.float16) for _ in "qkv")
    name = (
        "causal " * causal
        + f"S{length} D{dim} {tile[0]}x{tile[1]}"
        + ", no maximum" * (not maximum)
    )
    call = baseline.attention(q, k, v, tile, DEFAULTS_OF_1_1, maximum, causal)
    return Point(name, "Ascend910B3", ms * 1e3, call, HEADS / heads)


def stream(gb_per_s: float, kind: str, cores: int) -> Point:
    """The source gives a rate, in which a copy counts each byte twice."""
    us = cores * STREAMED * (2 if kind == "copy" else 1) / gb_per_s / 1e3
    name = f"{kind} 32 MiB on each of {cores} cores" if cores > 1 else f"{kind} 32 MiB on one core"
    return Point(name, "Ascend910B2", us, probes.stream(kind, cores, STREAMED))


def relay(us: float, slots: int) -> Point:
    """huawei-csl/pto-kernels, `stream_c2v`."""
    name = f"relay 1,024 tiles, {slots} per answer"
    return Point(name, "Ascend910B2", us, probes.relay(1024, slots, 24))


def mojo(us: float, name: str, call: probes.Call) -> Point:
    """XPU-Forces/mojo_opset."""
    return Point(name, "Ascend910B2C", us, call)


def rows(us: float, kind: str, count: int, width: int) -> Point:
    return mojo(us, f"{kind} of {count}x{width}", probes.rows(kind, count, width))


def fitted() -> Iterator[tuple[dict[str, list[float]], list[Point]]]:
    """The values to try for some constants, and the points that choose among them."""
    yield {"launch_seconds": [n / 4e6 for n in range(8, 21)]}, [rows(4.5682, "SiLU", 128, 128)]
    yield {"flag_seconds": [n / 2e9 for n in range(34, 43)]}, [relay(1395.43, 1)]
    yield (
        {"hbm_share": [0.87, 0.89, 0.91, 0.93], "hbm_overlap": [2, 2.25, 2.5, 3]},
        [stream(771, "read", 8), stream(1385, "read", 24), stream(1533, "read", 48)],
    )
    yield {"hbm_turn": [0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6]}, [stream(1258, "copy", 48)]
    # The source does not say so for each run, but those without a maximum are probably these.
    yield (
        {"hand_over": [250, 375, 500, 625, 750]},
        [
            attention(172, 4096, 128, (128, 256)),
            attention(205, 4096, 128, (128, 128), maximum=False),
            attention(217, 4096, 128, (64, 256)),
            attention(218, 4096, 128, (128, 128)),
            attention(303, 4096, 128, (64, 128), maximum=False),
        ],
    )


def held_out() -> list[Point]:
    return [
        attention(11815, 4096, 128, (16, 16)),
        attention(2935, 4096, 128, (32, 32)),
        attention(741, 4096, 128, (64, 64)),
        attention(736, 4096, 128, (128, 32)),
        attention(359, 4096, 128, (128, 64)),
        attention(2955, 8192, 64, (64, 64)),
        attention(1475, 8192, 64, (128, 64)),
        attention(794, 8192, 64, (256, 64)),
        attention(880, 8192, 64, (64, 256)),
        attention(753, 8192, 64, (128, 128)),
        attention(617, 8192, 64, (128, 256)),
        attention(757, 8192, 64, (128, 128), maximum=False),
        attention(685, 8192, 64, (256, 64), maximum=False),
        attention(742, 2048, 256, (32, 32)),
        attention(210, 2048, 256, (64, 64)),
        attention(97.0, 2048, 128, (64, 64), causal=True),
        attention(51.9, 2048, 128, (128, 64), causal=True),
        attention(39.3, 2048, 128, (64, 256), causal=True),
        attention(14.6, 1024, 128, (128, 64), causal=True),
        attention(12.3, 1024, 128, (64, 256), causal=True),
        relay(1024 * 24 * 2**16 / 1666e3, 2),
        stream(229, "read", 1),
        stream(1495, "write", 48),
        mojo(124.8, "RoPE in place, 84 MB", probes.rope(1, 8192)),
        mojo(5740, "RoPE in place, 2.7 GB", probes.rope(32, 8192)),
        mojo(2352, "grouped product", probes.grouped_product(8, 2560, 4096)),
        rows(5.24, "SwiGLU", 256, 128),
        rows(5.2284, "LayerNorm", 256, 128),
        rows(6.4162, "RMSNorm", 32, 2048),
    ]


@functools.cache
def _npu(part: str) -> TimedNpu:
    return TimedNpu(PARTS[part], find_compiler("1.1.0"))


def modelled_us(point: Point, rates: Rates) -> float:
    """Each source repeats its call, so what fits the L2 cache is there. Streams were too long."""
    warm = point.part == "Ascend910B2C"
    (timed,) = _npu(point.part).time(point.call, rates, warm)
    return (rates.launch_seconds + (timed.seconds - rates.launch_seconds) * point.scale) * 1e6


def fit() -> Rates:
    rates = Rates()
    for values, points in fitted():
        misfits = {}
        for chosen in itertools.product(*values.values()):
            tried = replace(rates, **dict(zip(values, chosen, strict=True)))
            errors = (math.log(modelled_us(x, tried) / x.measured_us) for x in points)
            misfits[tried] = math.hypot(*errors)
        best = sorted(misfits, key=misfits.__getitem__)[:4]
        lines = [[*(f"{getattr(x, name):g}" for name in values), f"{misfits[x]:.3f}"] for x in best]
        print(table([*values, "misfit"], lines), end="\n\n", flush=True)
        rates = best[0]
    return rates


def compare(title: str, points: list[Point], rates: Rates) -> str:
    lines, close = [], 0
    for point in points:
        us = modelled_us(point, rates)
        error = us / point.measured_us - 1
        close += abs(error) <= TOLERANCE
        unit, size = ("ms", 1e3) if point.measured_us > 1e4 else ("us", 1)
        times = (f"{x / size:,.{int(x < 100 * size)}f} {unit}" for x in (point.measured_us, us))
        lines.append([point.name, point.part.removeprefix("Ascend"), *times, f"{error:+.0%}"])
    summary = f"{close} of {len(points)} are within {TOLERANCE:.0%}."
    return f"{table([title, 'part', 'measured', 'modelled', 'error'], lines)}\n\n{summary}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="fit anew, and do not use the constants")
    rates = fit() if parser.parse_args().fit else Rates()
    points = [point for _, points in fitted() for point in points]
    print(compare("fitted point", points, rates), end="\n\n", flush=True)
    print(compare("held-out point", held_out(), rates))


if __name__ == "__main__":
    main()
