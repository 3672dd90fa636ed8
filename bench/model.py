"""Modelled Ascend times and load balance. Nothing here is a measurement."""

import argparse

from ascend_attn.tools.cli.common import table
from ascend_attn.tools.toolchain import balance, check, cost
from ascend_attn.tools.toolchain.parts import DEFAULT_PART, PARTS, Part
from ascend_attn.tools.toolchain.standin import StandInNpu
from ascend_attn.tools.workloads.attention import Attention
from ascend_attn.tools.workloads.base import Size

OPS = ("flash_attention", "int8_attention_float_pv", "int8_attention")


def times(part: Part) -> str:
    npu, rows = StandInNpu(part), []
    for dim, features in ((128, ()), (128, ("causal",)), (64, ())):
        totals = []
        for op in OPS:
            call = Attention(op, "bf16", Size(2, 16, 16, 8192, 8192, dim), features)
            compiled = check.compile_launches((launch, call) for launch in check.record(npu, call))
            estimates = [cost.estimate(checked, part) for checked in compiled]
            totals.append(sum(estimate.total for estimate in estimates))
            main = estimates[-1]
            milliseconds = (
                f"{x * 1e3:.2f}" for x in (main.cube, main.vector, main.transfer, totals[-1])
            )
            about = (
                f"D={dim} {' '.join(features)}",
                op,
                compiled[-1].launch.config,
                compiled[-1].vector_ops_per_score,
            )
            rows.append([*about, *milliseconds, main.bound, f"{totals[0] / totals[-1]:.2f}x"])
    header = (
        "work",
        "op",
        "tile",
        "vector ops a score",
        "cube",
        "vector",
        "transfer",
        "total",
        "bound",
        "against flash",
    )
    return table(header, rows)


def load_balance(part: Part) -> str:
    npu, rows = StandInNpu(part), []
    for heads, length in ((1, 8192), (8, 1024), (32, 2560), (32, 3072), (32, 8192), (56, 53730)):
        call = Attention(OPS[0], "bf16", Size(1, heads, heads, length, length, 128), ("causal",))
        [launch] = check.record(npu, call)
        cells = []
        for cores, folded in ((20, True), (20, False), (24, True), (24, False)):
            share, tasks = balance.imbalance(balance.tiles_by_core(launch.arguments, cores, folded))
            cells.append(f"{share:.1%} ({tasks:.1f})")
        rows.append([f"{heads} x {length}", *cells])
    return table(
        ["heads x length", "20 cores", "20, plain striding", "24 cores", "24, plain striding"], rows
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=PARTS, default=DEFAULT_PART)
    chosen = PARTS[parser.parse_args().target]
    print(f"Modelled milliseconds on {chosen.name}, B2 H16 S8192 in bf16\n\n{times(chosen)}\n")
    print(f"The busiest core's excess over the mean, and in tasks\n\n{load_balance(chosen)}")
