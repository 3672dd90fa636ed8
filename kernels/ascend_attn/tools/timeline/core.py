"""A core that keeps time and moves no data. It stands where the emulator's `Core` does."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ascend_attn.tools.emulator.elements import encode, is_float
from ascend_attn.tools.emulator.memory import Buffer, Memory, MemRef, Tile
from ascend_attn.tools.emulator.sync import PIPES, S
from ascend_attn.tools.timeline.rates import Rates

ON_CHIP = {name: Buffer.whole(Memory(name, np.empty(0, np.uint8))) for name in ("ub", "cbuf", "cc")}


class Span(NamedTuple):
    """One instruction's time on its pipe, in cycles."""

    pipe: int
    start: float
    end: float


class TimedCore:
    """An instruction starts once it has been issued and its pipe is free. Times are in cycles."""

    buffers = ON_CHIP

    def __init__(self, program: int, number: int, rates: Rates, clock_hz: float) -> None:
        self.program, self.number, self.sub_block = program, number, 0
        self.rates, self.clock_hz = rates, clock_hz
        self.at: object = "its start"
        self.pipes = self
        self.free = [0.0] * len(PIPES)
        """When each pipe can start its next instruction. S issues them."""
        self.spans: list[Span] = []
        self.moved: Counter[Buffer] = Counter()
        """The bytes moved to or from each buffer in global memory."""
        self.scalar_elements = 0
        """Elements that library calls handled one at a time."""
        self.flags_taken = 0
        self._events: dict[tuple[int, int, int], float] = {}
        self._flags: dict[int, deque[float]] = defaultdict(deque)
        self._other = self

    def run(self, pipe: int, cycles: float, after: float = 0.0) -> float:
        """Issue an instruction, and return when it ends."""
        free = self.free
        free[S] += self.rates.issue
        start = max(free[S], free[pipe], after)
        free[pipe] = end = start + cycles
        self.spans.append(Span(pipe, start, end))
        return end

    def run_behind(self, pipe: int, cycles: float, ahead: Span | None, after: float = 0.0) -> float:
        """Issue an instruction that may overlap `ahead`, but neither starts nor ends before it."""
        if ahead is not None:
            after = max(after, ahead.start, ahead.end - cycles)
        return self.run(pipe, cycles, after)

    def latest(self, pipe: int) -> Span | None:
        return next((span for span in reversed(self.spans) if span.pipe == pipe), None)

    def cycles(self, size: float, bytes_per_s: float) -> float:
        return size / bytes_per_s * self.clock_hz

    def run_as_scalars(self, pipe: int, elements: int) -> None:
        """The library's slow path, which waits for the pipe and then stops the core's issue."""
        self.scalar_elements += elements
        self.free[pipe] = self.run(S, elements * self.rates.scalar_element, self.free[pipe])

    def set_flag(self, source: int, target: int, event: int) -> None:
        self._events[source, target, event] = max(self.free[S], self.free[source])

    def wait_flag(self, source: int, target: int, event: int) -> None:
        self.free[target] = max(self.free[target], self._events[source, target, event])

    def barrier(self, pipe: int) -> None:
        """A pipe's instructions already follow each other here."""

    def barrier_all(self) -> None:
        self.free[S] = max(self.free)

    def connect(self, other: "TimedCore") -> None:
        self._other = other

    def signal(self, pipe: int, flag: int) -> None:
        self._other._flags[flag].append(max(self.free[S], self.free[pipe]) + self.rates.hand_over)

    def take(self, flag: int) -> bool:
        if not self._flags[flag]:
            return False
        self.free[S] = max(self.free[S], self._flags[flag].popleft())
        self.flags_taken += 1
        return True

    def finish(self) -> None:
        self.barrier_all()

    def _is_index(self, view: MemRef) -> bool:
        self.run(S, self.rates.scalar_element)
        return view.buffer.memory.data.size > 0 and not is_float(view.element)

    def load(self, view: MemRef, indices: Sequence[int]) -> Any:
        """The integers of the caller's tensors are real. Any other value is an ordinary one."""
        if self._is_index(view):
            return int(view.element_at(indices).get().values[0])
        return np.float32(1) if is_float(view.element) else 0

    def store(self, value: Any, view: MemRef, indices: Sequence[int]) -> None:
        if self._is_index(view):
            view.element_at(indices).put(Tile(encode(value, view.element)))
