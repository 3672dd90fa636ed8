"""Test and time the kernels on this device, and turn the hand-scheduled ones on if they pass."""

import argparse
import contextlib
import functools
import itertools
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ascend_attn import devices
from ascend_attn.config import lookup
from ascend_attn.devices import gate
from ascend_attn.devices.chips import A2
from ascend_attn.devices.interpreter import InterpreterWarning
from ascend_attn.devices.releases import OLDEST, RELEASES
from ascend_attn.tools import workloads
from ascend_attn.tools.cli.common import Emulation, processes, progress, running, table, timeout
from ascend_attn.tools.isolation import Outcome, Workers
from ascend_attn.tools.timing import median_seconds
from ascend_attn.tools.workloads.base import Size, Suite, Workload, family
from ascend_attn_doctor.checks import examine

_INTERPRETER_SIZE = Size(1, 1, 1, 256, 256, 128)
_CASE_COLUMNS = ["case", "result", "error / allowed", "notes"]
_SPEED_COLUMNS = ["call", "result", "ms", "peer", "peer ms", "speed-up"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    ops = workloads.suites()
    add("--op", nargs="+", default=[], choices=ops, metavar="OP", help="only these ops")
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


def _describe() -> tuple[str, str]:
    return devices.best().type, "\n".join(map(str, examine()))


def _stack() -> gate.Stack | None:
    return devices.of(devices.best()).stack()


def _compiler(emulation: Emulation | None) -> str | None:
    with running(emulation) as device:
        return devices.of(device).target.compiler


class _Tested(NamedTuple):
    error: float
    notes: list[str]
    scheduled: bool
    """Whether a hand-scheduled kernel ran. A call that they cannot serve takes a portable one."""


def _test(emulation: Emulation | None, case: Workload) -> _Tested:
    with warnings.catch_warnings(record=True) as caught, running(emulation) as device:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", InterpreterWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        chip = devices.of(device)
        before = chip.scheduled_loads
        # With a table of its own, the case shares no plan with an earlier one, and loads anew.
        with gate.using(case.family), lookup.using(lookup.Table(lookup.current().entries)):
            error = case.error(device)
        return _Tested(error, [str(w.message) for w in caught], chip.scheduled_loads > before)


def _time_ours(workload: Workload, family: gate.Setting) -> float:
    warnings.simplefilter("ignore", InterpreterWarning)
    with gate.using(family, final=True):
        return median_seconds(workload.prepare(devices.best()), devices.best())


def _time_peer(workload: Workload) -> tuple[str, float] | None:
    peer = workload.peer(devices.best())
    return peer and (peer[0], median_seconds(peer[1], devices.best()))


def _benchmarks(suites: list[Suite], size: Size | None) -> list[Workload]:
    return [suite.workload(shape, size) for suite in suites for shape in suite.main_shapes()]


def _brief(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "/")[:600]


def _case_row(case: Workload, outcome: Outcome) -> list[Any]:
    if outcome.error:
        row = [case, "FAIL", None, _brief(outcome.error)]
    else:
        error, notes, scheduled = outcome.value
        if case.family == "scheduled" and not scheduled:
            notes = ["It took the portable kernels.", *notes]
        row = [case, "ok" if error <= 1 else "FAIL", f"{error:.2f}", _brief(" ".join(notes))]
    progress(f"{row[1]:<5}{case}  {row[3]}")
    return row


def _beside(ours: float, other: float | None) -> list[str | None]:
    """Another kernel's time, and how many times as fast ours is."""
    return [f"{other * 1e3:.3f}", f"{other / ours:.3g}"] if other else [None, None]


class _Check:
    """One run of the command. The report grows as it goes, so that a lost machine leaves one."""

    def __init__(self, workers: Workers, report: TextIO, emulation: Emulation | None) -> None:
        self._workers, self._report, self._emulation = workers, report, emulation
        self._test = functools.partial(_test, emulation)
        self._size: Size | None = None
        self.failures = 0

    def section(self, title: str, body: str) -> None:
        print(f"## {title}\n\n{body}\n", file=self._report, flush=True)
        os.fsync(self._report.fileno())

    def _table(self, title: str, header: list[str], rows: list[list[Any]], note: str = "") -> str:
        self.failures += sum(row[1] == "FAIL" for row in rows)
        self.section(title, body := f"{note}\n\n{table(header, rows)}".strip())
        return body

    def machine(self) -> None:
        if self._emulation:
            kind, machine = None, f"Every case runs on {self._emulation}. No NPU is used."
        else:
            described = self._workers.call(_describe)
            kind, machine = described.value or (None, f"FAIL {described.error}")
        self._size = _INTERPRETER_SIZE if kind == "cpu" else None
        self.failures += "FAIL" in machine
        self.section("Machine", f"```\n{machine}\n```")
        print(machine, flush=True)

    def served(self) -> list[Suite]:
        """Every op, but for those that this stack is known not to have. The report names them."""
        if self._workers.call(_compiler, self._emulation).value != OLDEST:
            return list(workloads.suites().values())
        served = workloads.suites_of(A2, OLDEST)
        others = ", ".join(op for op, suite in workloads.suites().items() if suite not in served)
        note = f"These ops need a later CANN than {RELEASES[OLDEST].cann}, and are not tried"
        self.section("Left out", f"{note}: {others}")
        print(f"{note}: {others}", flush=True)
        return served

    def cases(self, suite: Suite) -> None:
        rows = list(itertools.starmap(_case_row, self._workers.map(self._test, suite.cases())))
        self._table(suite.tunable.name, _CASE_COLUMNS, rows)

    def _speed_row(self, workload: Workload, ours: Outcome) -> list[Any]:
        if ours.error:
            return [workload, "FAIL", _brief(ours.error), None, None, None]
        peer = self._workers.call(_time_peer, workload)
        name, seconds = peer.value or (_brief(peer.error) or None, None)
        return [workload, "ok", f"{ours.value * 1e3:.3f}", name, *_beside(ours.value, seconds)]

    def speed(self, suites: list[Suite]) -> None:
        calls = _benchmarks(suites, self._size)
        rows = [self._speed_row(x, self._workers.call(_time_ours, x, "portable")) for x in calls]
        note = "These are the interpreter's times, and say nothing of any device."
        print("\n" + self._table("Speed", _SPEED_COLUMNS, rows, note if self._size else ""))

    def _try_cases(self, suites: list[Suite]) -> bool:
        """Whether a hand-scheduled kernel ran. One case runs at a time, and a hang ends the try."""
        reached = False
        for suite in suites:
            rows = []
            for case in suite.cases():
                outcome = self._workers.call(self._test, case)
                rows.append(_case_row(case, outcome))
                reached |= bool(outcome.value and outcome.value.scheduled)
                if outcome.hung:
                    note = "The last case hung, so no other was tried."
                    self._table(suite.tunable.name, _CASE_COLUMNS, rows, note)
                    return reached
            self._table(suite.tunable.name, _CASE_COLUMNS, rows)
        return reached

    def _try_speed(self, suites: list[Suite]) -> None:
        rows = []
        for call in _benchmarks(suites, self._size):
            ours = self._workers.call(_time_ours, call, "scheduled")
            portable = (
                None if ours.error else self._workers.call(_time_ours, call, "portable").value
            )
            rows.append([*self._speed_row(call, ours), *_beside(ours.value, portable)])
            if ours.hung:
                break
        header = [*_SPEED_COLUMNS, "portable ms", "gain"]
        note = f"If each gain is under 1, set {gate.VARIABLE}=portable."
        print("\n" + self._table("Speed of the hand-scheduled kernels", header, rows, note))

    def scheduled(self, suites: list[Suite], are_all: bool) -> str:
        """Try these suites on a real NPU, record the verdict, and say what it is."""
        found = self._workers.call(_stack)
        if found.error:
            self.failures += 1
            return f"Not tried, because the releases cannot be read: {_brief(found.error)}"
        if (stack := found.value) is None:
            return "Not tried: they need an NPU, or --emulate."
        had_passed, before = stack.has_passed(), self.failures
        with contextlib.suppress(OSError):  # Such a record does not count.
            stack.save(passed=False)  # First, so that losing the machine revokes a pass too.
        reached = self._try_cases(suites)
        if reached and self.failures == before:
            self._try_speed(suites)
        if self.failures > before:
            return "They failed, so they are off, and calls take the portable kernels."
        if not reached:
            return "They cannot serve any case on this stack, so calls take the portable kernels."
        if not (are_all or had_passed):
            return "These passed. To turn them on, run `ascend-attn check` without --op."
        try:
            stack.save(passed=True)
        except OSError as error:
            return (
                f"They passed, but stay off, because the record cannot be written ({error}). "
                f"{gate.VARIABLE}=scheduled turns them on without a record."
            )
        return f"They passed, and are on for new processes. The record is {stack.record}"


def run(arguments: argparse.Namespace) -> int:
    emulation = Emulation.asked(arguments)
    with (
        arguments.output.open("w", encoding="utf-8") as report,
        Workers(arguments.jobs, arguments.timeout) as workers,
    ):
        check = _Check(workers, report, emulation)
        check.machine()
        suites = [workloads.suites()[op] for op in dict.fromkeys(arguments.op)] or check.served()
        gated = [] if emulation else [x for x in suites if family(x.tunable.name) == "scheduled"]
        ungated = [suite for suite in suites if suite not in gated]
        for suite in ungated:
            check.cases(suite)
        if ungated and not emulation:
            check.speed(ungated)
        if gated:  # They come last, since a hang may take the device with it.
            are_all = len(gated) == sum(family(op) == "scheduled" for op in workloads.suites())
            verdict = check.scheduled(gated, are_all)
            check.section("The hand-scheduled kernels", verdict)
            print(f"\nThe hand-scheduled kernels: {verdict}")
        check.section("Result", f"{check.failures} failed")
    print(f"\n{check.failures} failed. The report is in {arguments.output}")
    return 1 if check.failures else 0
