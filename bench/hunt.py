"""Run seeded random calls of every op on the emulator, and judge them against float64.

python bench/hunt.py --seeds 0 600 --shard 0/2
"""

import argparse
import collections
import sys
import time
import warnings
from collections.abc import Iterator

import torch

from ascend_attn import testing
from ascend_attn.config import lookup
from ascend_attn.devices.ascend import ascend_target
from ascend_attn.devices.releases import OLDEST
from ascend_attn.launchers.plan import ConfigWarning
from ascend_attn.tools import workloads
from ascend_attn.tools.cli.common import table
from ascend_attn.tools.toolchain.install import find_compiler
from ascend_attn.tools.toolchain.parts import DEFAULT_PART
from ascend_attn.tools.workloads.drawn import FAMILY, OPS, Drawn, draw
from ascend_attn.tools.workloads.serving import Cached

RESULTS = ("right", "stepped down", "failed")


def shard(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    if not 0 <= index < count:
        raise argparse.ArgumentTypeError(f"{text!r} is not i/n with i from 0 to n - 1")
    return index, count


def judge(call: Drawn) -> tuple[str, str]:
    """One of `RESULTS`, and the details. A call that stepped down was also right."""
    with (
        warnings.catch_warnings(record=True) as caught,
        testing.emulate(call.target, call.compiler),
        lookup.using(lookup.shipped()),
    ):
        warnings.simplefilter("always")
        try:
            error = call.workload.error(torch.device("cpu"))
        except Exception as failure:
            return "failed", f"{type(failure).__name__}: {failure}"
    # The launcher warns once for each shape class, so later calls of that class count as right.
    steps = [str(warning.message) for warning in caught if warning.category is ConfigWarning]
    details = "; ".join([f"error / allowed = {error:.2f}", *steps])
    return "failed" if not error <= 1 else "stepped down" if steps else "right", details


def shipped_calls(compiler: str) -> Iterator[Drawn]:
    """For each config that this compiler gets, a call of the heaviest class that it serves."""
    target = ascend_target("any", 20, 40, find_compiler(compiler).release)
    for op, suite in workloads.suites().items():
        last = {
            next((e for e in lookup.shipped().entries if e.matches(target, shape)), None): shape
            for shape in suite.tunable.shapes()
        }
        for shape in last.values():
            workload = suite.workload(shape).small()
            if not (target.compiler == OLDEST and isinstance(workload, Cached)):
                yield Drawn(op=op, target=DEFAULT_PART, compiler=compiler, workload=workload)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seeds", nargs=2, type=int, default=(0, 600), metavar=("A", "B"), help="A up to B - 1")
    add("--shard", type=shard, default=(0, 1), metavar="i/n", help="part i of n, counted from 0")
    add("--op", nargs="+", choices=OPS, metavar="OP", help=f"only some of: {', '.join(OPS)}")
    add("--configs", metavar="RELEASE", help="run every shipped config instead, on this compiler")
    add("--verbose", action="store_true", help="also print the calls that are right")
    arguments = parser.parse_args()
    index, count = arguments.shard

    tallies: dict[str, dict[str, collections.Counter[str]]] = {
        key: collections.defaultdict(collections.Counter) for key in Drawn._fields
    }
    total: collections.Counter[str] = collections.Counter()
    drawn = ((seed, draw(seed)) for seed in range(*arguments.seeds))
    for seed, call in enumerate(shipped_calls(arguments.configs)) if arguments.configs else drawn:
        if seed // FAMILY % count != index or call.op not in (arguments.op or [call.op]):
            continue
        start = time.monotonic()
        result, details = judge(call)
        total[result] += 1
        for key in ("op", "target", "compiler"):
            tallies[key][getattr(call, key)][result] += 1
        if result != "right" or arguments.verbose:
            what = f"{call.workload}, {call.target}, {call.compiler}"
            details = " ".join(details.split())[:600]
            seconds = time.monotonic() - start
            print(f"seed {seed} {result} in {seconds:.1f} s: {what}: {details}", flush=True)

    rows = [row for tally in tallies.values() for row in sorted(tally.items())]
    counts = [[name, *(n[result] for result in RESULTS)] for name, n in [*rows, ("all", total)]]
    print("\n" + table(["calls", *RESULTS], counts))
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
