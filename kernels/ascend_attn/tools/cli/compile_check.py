"""Compile the real launches of the shipped Ascend configs, with no NPU."""

import argparse
import json
from pathlib import Path

from ascend_attn.config import lookup, store
from ascend_attn.config.shapes import DTYPES
from ascend_attn.devices.releases import OLDEST
from ascend_attn.tools import workloads
from ascend_attn.tools.cli.common import UsageError, add_compiler, progress, table
from ascend_attn.tools.toolchain import check
from ascend_attn.tools.toolchain.install import find_compiler
from ascend_attn.tools.toolchain.parts import CHECKED_PARTS, PARTS
from ascend_attn.tools.toolchain.standin import StandInNpu

_COLUMNS = {
    "target": "target",
    "kernel": "kernel",
    "op": "op",
    "dtype": "dtype",
    "head_dim": "D",
    "mask": "mask",
    "length": "length",
    "causal": "causal",
    "block_m": "M",
    "block_n": "N",
    "fits": "fits",
    "ub_bytes": "UB bytes",
    "vector_cores": "vector cores",
    "pipelined": "pipelined",
    "scalar_loops": "scalar loops",
    "vector_ops_per_score": "ops/score",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        action="append",
        choices=PARTS,
        metavar="NAME",
        help=f"a part to compile for; may be repeated (default: {', '.join(CHECKED_PARTS)})",
    )
    parser.add_argument(
        "--op", nargs="+", choices=workloads.suites(), metavar="OP", help="only these ops"
    )
    parser.add_argument(
        "--dtype", nargs="+", choices=DTYPES, default=DTYPES, help="only these dtypes"
    )
    parser.add_argument(
        "--configs", type=Path, metavar="FILE", help="check this file, not the shipped configs"
    )
    parser.add_argument(
        "--json", action="store_true", help="print a list of rows in place of the table"
    )
    add_compiler(parser)


def run(arguments: argparse.Namespace) -> int:
    parts = [PARTS[name] for name in dict.fromkeys(arguments.target or CHECKED_PARTS)]
    compiler = find_compiler(arguments.compiler, *(part.name for part in parts))
    entries = store.read(arguments.configs) if arguments.configs else None
    configs = lookup.Table([*(entries or ()), *lookup.shipped().entries], fallback=False)
    suites = [workloads.suites()[op] for op in arguments.op or workloads.suites()]
    launches, refused = [], []
    for part in parts:
        npu = StandInNpu(part, compiler=compiler.release)
        served = workloads.suites_of(part.generation, compiler.release)
        own = [suite for suite in suites if suite in served]
        if not own and compiler.release == OLDEST:
            raise UsageError(f"compiler {OLDEST} serves none of these ops; give a later --compiler")
        if not own:
            raise UsageError(f"the {part.name} has no hand-scheduled kernels")
        shapes = [
            shape
            for suite in own
            for shape in suite.tunable.shapes()
            if shape.dtype in arguments.dtype
            and (entries is None or any(entry.matches(npu.target, shape) for entry in entries))
        ]
        progress(f"{part.name}: recording the launches of {len(shapes)} shape classes")
        recorded, errors = check.variant_launches(npu, shapes, configs)
        launches += recorded
        refused += errors
    if not launches and not refused:
        source = arguments.configs or "the shipped configs"
        raise UsageError(f"no entry of {source} is for these targets, ops, dtypes and compiler")

    def show(done: int, total: int) -> None:
        if done % 50 == 0 or done == total:
            progress(f"compiled {done} of {total} kernels")

    rows = [checked.row() for checked in check.compile_launches(launches, compiler, show)]
    if arguments.json:
        print(json.dumps(rows, indent=1))
    else:
        print(table(list(_COLUMNS.values()), [[row[key] for key in _COLUMNS] for row in rows]))
    failed = refused + [
        f"{row['target']} {row['kernel']} ({row['call']}): {'; '.join(row['faults'])}"
        for row in rows
        if row["faults"]
    ]
    for failure in failed:
        progress(f"FAILED {failure}")
    count = len(rows) + len(refused)
    progress(f"{count} launches checked, {len(failed)} failed. Compiled only: nothing was run.")
    return 1 if failed else 0
