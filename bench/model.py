"""Modelled Ascend times, from the timeline. Nothing here is a measurement.

It prints each pipe's busy share, and the range of times that the disputed constants allow.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import baseline
import torch

from ascend_attn import BlockMask, flash_attention, int8_attention
from ascend_attn.devices import CompileError
from ascend_attn.tools.cli.common import add_compiler, table
from ascend_attn.tools.emulator.sync import PIPES
from ascend_attn.tools.timeline.device import Timed, TimedNpu
from ascend_attn.tools.timeline.rates import Rates
from ascend_attn.tools.toolchain.install import find_compiler
from ascend_attn.tools.toolchain.parts import DEFAULT_PART, PARTS

Call = Callable[[], object]
SHOWN = ("cube M", "cube MTE2", "cube FIX", "vector V", "vector MTE2")
# The published values of the fixpipe's rate run from 70 to 200 GiB/s.
DISPUTED = (
    Rates(l0c_to_gm=200 * 2**30, hand_over=500),
    Rates(l0c_to_gm=70 * 2**30, hand_over=1000),
)
_DRAWN_CYCLES = 60_000


def tensors(batch: int, heads: int, length: int) -> list[torch.Tensor]:
    return [torch.empty(batch, heads, length, 128, dtype=torch.bfloat16)] * 3


def dense_calls() -> Iterator[tuple[str, Call]]:
    aligned, ragged = tensors(2, 16, 8192), tensors(2, 16, 8191)
    flash, int8 = (functools.partial(op, *aligned) for op in (flash_attention, int8_attention))
    yield "exact", flash
    yield "exact, S=8191", functools.partial(flash_attention, *ragged)
    keep = torch.ones(2, 1, 1, 8192, dtype=torch.bool)
    yield "bool key mask", functools.partial(flash, keep)
    yield "causal", functools.partial(flash, causal=True)
    yield 'precision="fast"', functools.partial(flash, precision="fast")
    yield "int8", int8
    yield 'int8, pv="int8"', functools.partial(int8, pv="int8")


def sparse_calls() -> Iterator[tuple[str, Call]]:
    flash = functools.partial(flash_attention, *tensors(1, 16, 32768))
    draws = torch.rand(1, 16, 256, 256, generator=torch.Generator().manual_seed(0))
    yield "dense", flash
    for share in (0.5, 0.1):
        mask = BlockMask.from_blocks(draws < share)
        yield f"keeping {share:.0%}", functools.partial(flash, block_mask=mask)


def milliseconds(launches: list[Timed]) -> float:
    return sum(launch.seconds for launch in launches) * 1e3


def best_baseline(npu: TimedNpu) -> tuple[str, Call]:
    """The baseline kernel with the options that suit it best, chosen on five heads."""
    found = {}
    choices = {
        "tile_mix_vector_loop": (1, 2, 4),
        "set_workspace_multibuffer": (2, 4),
        "unit_flag": (False, True),
    }
    tiles = (128, 256), (128, 128)
    for tile, chosen in itertools.product(tiles, itertools.product(*choices.values())):
        options = dict(zip(choices, chosen, strict=True))
        bind = functools.partial(baseline.attention, tile=tile, options=options)
        try:
            found[bind] = milliseconds(npu.time(bind(*tensors(1, 5, 4096))))
        except CompileError:
            continue
    return "baseline kernel", min(found, key=found.__getitem__)(*tensors(2, 16, 8192))


def times(npu: TimedNpu, title: str, calls: list[tuple[str, Call]], ranges: bool) -> str:
    rows, first = [], 0.0
    for name, call in calls:
        launches = npu.time(call)
        taken, busy = milliseconds(launches), max(launches, key=lambda x: x.seconds).busy()
        first = first or taken
        ends = [f"{milliseconds(npu.time(call, rates)):.1f}" for rates in DISPUTED * ranges]
        shares = (f"{busy[pipe]:.0%}" for pipe in SHOWN)
        rows.append(
            [name, f"{taken:.2f}", " to ".join(ends) or None, f"{first / taken:.2f}x", *shares]
        )
    return table([title, "modelled ms", "range", "speed", *SHOWN], rows)


def draw(timed: Timed, path: Path) -> None:
    """The start of the slowest program, with one lane per pipe."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    axes = figure.subplots()
    lanes: list[str] = []
    for core, (pipe, name) in itertools.product(timed.cores, enumerate(PIPES)):
        bars = [(x.start, x.end - x.start) for x in core.spans if x.pipe == pipe]
        if bars := [bar for bar in bars if bar[0] < _DRAWN_CYCLES]:
            colour = "#d9822b" if core.number else "#0b62c4"
            axes.broken_barh(bars, (len(lanes) - 0.4, 0.8), color=colour, linewidth=0)
            lanes.append(f"{'vector' if core.number else 'cube'} {name}")
    axes.set_yticks(range(len(lanes)), lanes)
    axes.invert_yaxis()
    axes.set(xlim=(0, _DRAWN_CYCLES), xlabel="cycles", title=f"{timed.launch.kernel}, modelled")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=PARTS, default=DEFAULT_PART)
    add_compiler(parser)
    parser.add_argument("--quick", action="store_true", help="no ranges, and no baseline kernel")
    parser.add_argument("--draw", type=Path, metavar="FILE", help="only draw the exact kernel")
    arguments = parser.parse_args()
    npu = TimedNpu(PARTS[arguments.target], find_compiler(arguments.compiler))
    if arguments.draw:
        draw(npu.time(functools.partial(flash_attention, *tensors(1, 1, 8192)))[0], arguments.draw)
        return
    full = not arguments.quick
    dense = [*dense_calls(), *([best_baseline(npu)] if full else [])]
    print(times(npu, "B2 H16 S8192 D128", dense, full), end="\n\n", flush=True)
    print(times(npu, "B1 H16 S32768 D128", list(sparse_calls()), full))


if __name__ == "__main__":
    main()
