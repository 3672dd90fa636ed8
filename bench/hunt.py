"""Run seeded random calls of every op on the emulator, and judge them against float64.

python bench/hunt.py --seeds 0 600 --shard 0/2
python bench/hunt.py --seeds 0 200 --target Ascend950PR_9579
python bench/hunt.py --main 1.2.0 --fresh 10
"""

import argparse
import collections
import sys
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from drawn import OPS, RUN, Drawn, draw
from variants import Forward

from ascend_attn import devices, testing
from ascend_attn.config import lookup
from ascend_attn.config.shapes import ShapeClass
from ascend_attn.devices import gate
from ascend_attn.devices.ascend import ascend_target
from ascend_attn.launchers.plan import ConfigWarning
from ascend_attn.tools import workloads
from ascend_attn.tools.cli.common import positive, table
from ascend_attn.tools.toolchain.install import find_compiler
from ascend_attn.tools.toolchain.parts import DEFAULT_PART, PARTS
from ascend_attn.tools.toolchain.standin import Launch, Source, StandInNpu

RESULTS = ("right", "stepped down", "failed")
CPU = torch.device("cpu")


def share(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    if not 0 <= index < count:
        raise argparse.ArgumentTypeError(f"{text!r} is not i/n with i from 0 to n - 1")
    return index, count


class _Counting(StandInNpu):
    """Counts the kernels that would be compiled, and compiles none."""

    compiled = 0

    def on_compile(self, source: Source) -> None:
        self.compiled += 1

    def on_launch(self, launch: Launch) -> None:
        """Nothing runs."""


def late_compiles(call: Drawn) -> int:
    """How many kernels a forward call still compiles after `warmup`."""
    if not isinstance(call.workload, Forward) or "prequantized" in call.workload.features:
        return 0
    npu = _Counting(PARTS[call.target], compiler=find_compiler(call.compiler).release)
    with npu.active():
        call.workload.warm_up()
        warm = npu.compiled
        call.workload.prepare(CPU)()
    return npu.compiled - warm


class Verdict(NamedTuple):
    result: str
    """One of `RESULTS`. A call that stepped down was also right."""
    details: str
    scheduled: bool
    """Whether a hand-scheduled kernel was loaded."""


def judge(call: Drawn, fresh: bool) -> Verdict:
    with (
        warnings.catch_warnings(record=True) as caught,
        testing.emulate(call.target, call.compiler, fresh),
        lookup.using(lookup.Table(lookup.shipped().entries)),  # So it shares no earlier plan.
        gate.using(call.kernels),
    ):
        warnings.simplefilter("always")
        npu = devices.of(CPU)
        loads = npu.scheduled_loads
        try:
            error, late = call.workload.error(CPU), late_compiles(call)
        except Exception as failure:
            details = f"{type(failure).__name__}: {failure}"
            return Verdict("failed", details, npu.scheduled_loads > loads)
    # The launcher warns once for each shape class, so later calls of that class count as right.
    steps = [str(warning.message) for warning in caught if warning.category is ConfigWarning]
    notes = [f"error / allowed = {error:.2f}", *steps]
    notes += [f"{late} kernels compile after warmup"] * bool(late)
    result = "failed" if late or not error <= 1 else "stepped down" if steps else "right"
    return Verdict(result, "; ".join(notes), npu.scheduled_loads > loads)


def _small_call(shape: ShapeClass, compiler: str, part: str) -> Drawn:
    workload = workloads.suites()[shape.op].workload(shape).small()
    return Drawn(shape.op, workload, part, compiler, workload.family)


def shipped_calls(compiler: str, part: str = DEFAULT_PART) -> Iterator[Drawn]:
    """For each config that this compiler gets, a call of the heaviest class that it serves."""
    release = find_compiler(compiler, part).release
    target = ascend_target(part, 20, 40, release)
    for suite in workloads.suites_of(PARTS[part].generation, release):
        last = {
            next((e for e in lookup.shipped().entries if e.matches(target, shape)), None): shape
            for shape in suite.tunable.shapes()
        }
        for shape in last.values():
            yield _small_call(shape, compiler, part)


def main_calls(compiler: str, part: str = DEFAULT_PART) -> Iterator[Drawn]:
    """For each op, a call of the class that `check` times last."""
    for suite in workloads.suites_of(PARTS[part].generation, find_compiler(compiler).release):
        yield _small_call(suite.main_shapes()[-1], compiler, part)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add, what = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    what("--seeds", nargs=2, type=int, default=(0, 600), metavar=("A", "B"), help="A up to B - 1")
    what("--configs", metavar="RELEASE", help="run every shipped config, on this compiler")
    what("--main", metavar="RELEASE", help="run each op's main kernels, on this compiler")
    add("--target", choices=PARTS, metavar="NAME", help="compile every call for this part")
    add("--shard", type=share, default=(0, 1), metavar="i/n", help="share i of n, counted from 0")
    ops = [*dict.fromkeys([*OPS, *workloads.suites()])]
    add("--op", nargs="+", choices=ops, metavar="OP", help=f"only some of: {', '.join(ops)}")
    add("--fresh", type=positive, metavar="N", help="run each call from N new compilations")
    add("--verbose", action="store_true", help="also print the calls that are right")
    arguments = parser.parse_args()
    index, count = arguments.shard

    part = arguments.target
    calls: Iterator[tuple[int, Drawn]] = ((n, draw(n, part)) for n in range(*arguments.seeds))
    if release := arguments.configs or arguments.main:
        chosen = shipped_calls if arguments.configs else main_calls
        calls = enumerate(chosen(release, part or DEFAULT_PART))
    tallies: dict[tuple[int, str], collections.Counter[str]] = collections.defaultdict(
        collections.Counter
    )
    for seed, call in calls:
        if seed // RUN % count != index or call.op not in (arguments.op or [call.op]):
            continue
        for _ in range(arguments.fresh or 1):
            start = time.monotonic()
            result, details, scheduled = judge(call, fresh=bool(arguments.fresh))
            family = "hand-scheduled" if scheduled else "portable"
            for row in enumerate((call.op, call.target, call.compiler, family, "all")):
                tallies[row][result] += 1
            if result != "right" or arguments.verbose:
                where = f"{call.workload}, {call.target}, {call.compiler}, {family}"
                details = " ".join(details.split())[:600]
                seconds = time.monotonic() - start
                print(f"seed {seed} {result} in {seconds:.1f} s: {where}: {details}", flush=True)

    rows = [[name, *(n[x] for x in RESULTS)] for (_, name), n in sorted(tallies.items())]
    print("\n" + table(["calls", *RESULTS], rows))
    return int(any(n["failed"] for n in tallies.values()))


if __name__ == "__main__":
    sys.exit(main())
