"""Test and time the kernels on this machine's device, and write a report to attach to a bug."""

import argparse
import functools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ascend_attn import devices
from ascend_attn.devices.interpreter import InterpreterWarning
from ascend_attn.tools import workloads
from ascend_attn.tools.cli.common import Emulation, processes, progress, running, table, timeout
from ascend_attn.tools.isolation import Outcome, Workers
from ascend_attn.tools.timing import median_seconds
from ascend_attn.tools.workloads.base import Size, Suite, Workload
from ascend_attn_doctor.checks import examine

_INTERPRETER_SIZE = Size(1, 1, 1, 256, 256, 128)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", nargs="+", choices=workloads.suites(), metavar="OP", help="only these ops")
    add("--output", type=Path, default=Path("ascend-attn-report.md"), help="default: %(default)s")
    add(
        "--timeout",
        type=timeout,
        default=300,
        metavar="SECONDS",
        help="for one case (default: 300)",
    )
    add("--jobs", type=processes, default=1, help="cases at a time (default: 1)")
    Emulation.add_arguments(parser)


def _describe(_: None) -> tuple[str, str]:
    return devices.best().type, "\n".join(map(str, examine()))


def _test(emulation: Emulation | None, case: Workload) -> tuple[float, list[str]]:
    with warnings.catch_warnings(record=True) as caught, running(emulation) as device:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", InterpreterWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        return case.error(device), [str(warning.message) for warning in caught]


def _time_ours(workload: Workload) -> float:
    warnings.simplefilter("ignore", InterpreterWarning)
    return median_seconds(workload.prepare(devices.best()), devices.best())


def _time_peer(workload: Workload) -> tuple[str, float] | None:
    peer = workload.peer(devices.best())
    return peer and (peer[0], median_seconds(peer[1], devices.best()))


def _benchmarks(suite: Suite, size: Size | None) -> Iterator[Workload]:
    """The longest bucket in bf16, near head size 128, with the two lightest masks."""
    axes = suite.tunable.axes
    wanted = {
        "dtype": ["bf16" if "bf16" in axes["dtype"] else axes["dtype"][0]],
        "head_dim": [min(axes["head_dim"], key=lambda dim: abs(dim - 128))],
        "mask": axes["mask"][:2],
        "length": axes["length"][-1:],
    }
    for shape in suite.tunable.shapes():
        if all(getattr(shape, key) in values for key, values in wanted.items()):
            yield suite.workload(shape, size)


def _brief(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "/")[:600]


def _case_row(case: Workload, outcome: Outcome) -> list[Any]:
    if outcome.error:
        return [case, "FAIL", None, _brief(outcome.error)]
    error, notes = outcome.value
    return [case, "ok" if error <= 1 else "FAIL", f"{error:.2f}", _brief(" ".join(notes))]


def _speed_row(workers: Workers, workload: Workload) -> list[Any]:
    ours, peer = workers.call(_time_ours, workload), workers.call(_time_peer, workload)
    name, seconds = peer.value or (_brief(peer.error) or None, None)
    if ours.error:
        return [workload, "FAIL", _brief(ours.error), name, None, None]
    times = (f"{seconds * 1e3:.3f}", f"{seconds / ours.value:.3g}") if seconds else (None, None)
    return [workload, "ok", f"{ours.value * 1e3:.3f}", name, *times]


def _speed(workers: Workers, suites: list[Suite], interpreted: bool) -> tuple[str, int]:
    """The table of times, and how many calls failed."""
    size = _INTERPRETER_SIZE if interpreted else None
    rows = [_speed_row(workers, call) for suite in suites for call in _benchmarks(suite, size)]
    speed = table(["call", "result", "ms", "peer", "peer ms", "speed-up"], rows)
    if interpreted:
        speed = f"These are the interpreter's times, and say nothing of any device.\n\n{speed}"
    return speed, sum(row[1] == "FAIL" for row in rows)


def run(arguments: argparse.Namespace) -> int:
    suites = [workloads.suites()[op] for op in arguments.op or workloads.suites()]
    emulation, failures = Emulation.asked(arguments), 0
    # The report grows as the run goes, so that even a lost machine leaves one.
    with (
        arguments.output.open("w", encoding="utf-8") as report,
        Workers(arguments.jobs, arguments.timeout) as workers,
    ):

        def section(title: str, body: str) -> None:
            print(f"## {title}\n\n{body}\n", file=report, flush=True)
            os.fsync(report.fileno())

        if emulation:
            kind, machine = None, f"Every case runs on {emulation}. No NPU is used."
        else:
            described = workers.call(_describe, None)
            kind, machine = described.value or (None, f"FAIL {described.error}")
        failures += "FAIL" in machine
        section("Machine", f"```\n{machine}\n```")
        print(machine, flush=True)
        for suite in suites:
            rows = []
            for case, outcome in workers.map(functools.partial(_test, emulation), suite.cases()):
                rows.append(_case_row(case, outcome))
                progress(f"{rows[-1][1]:<5}{case}  {rows[-1][3]}")
            failures += sum(row[1] == "FAIL" for row in rows)
            section(suite.tunable.name, table(["case", "result", "error / allowed", "notes"], rows))

        if not emulation:
            speed, failed = _speed(workers, suites, interpreted=kind == "cpu")
            failures += failed
            section("Speed", speed)
            print(f"\n{speed}")
        section("Result", f"{failures} failed")
    print(f"\n{failures} failed. The report is in {arguments.output}")
    return 1 if failures else 0
