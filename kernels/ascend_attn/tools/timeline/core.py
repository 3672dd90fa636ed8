"""A core that keeps time and moves no data. It stands where the emulator's `Core` does."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ascend_attn.tools.emulator.elements import encode, is_float
from ascend_attn.tools.emulator.memory import Buffer, Memory, MemRef, Tile
from ascend_attn.tools.emulator.sync import PIPES, S
from ascend_attn.tools.timeline.rates import Rates

ON_CHIP = {name: Buffer.whole(Memory(name, np.empty(0, np.uint8))) for name in ("ub", "cbuf", "cc")}
_LINE_BYTES, _LINES = 64, 256  # The scalar unit's cache of global memory.


class Span(NamedTuple):
    """One instruction's time on its pipe, in cycles."""

    pipe: int
    start: float
    end: float


@dataclass
class Traffic:
    """What a core reads through one pointer, or what it writes."""

    since: float
    size: int = 0
    tiles: dict[int, int] = field(default_factory=dict)
    """The bytes of each distinct transfer, by its address."""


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
        self.arrived = [0.0] * len(PIPES)
        """When each pipe's last transfer is complete. The next one need not wait for that."""
        self.spans: list[Span] = []
        self.traffic: dict[tuple[Buffer, bool], Traffic] = {}
        """By the buffer in global memory, and whether it is written."""
        self.scalar_elements = 0
        """Elements that library calls handled one at a time."""
        self.flags_set = self.flags_taken = 0
        self._lines: OrderedDict[tuple[Memory, int], None] = OrderedDict()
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

    def count(self, view: MemRef, size: int, written: bool) -> None:
        """Note that `size` bytes move to or from global memory."""
        if (traffic := self.traffic.get((view.buffer, written))) is None:
            traffic = self.traffic[view.buffer, written] = Traffic(max(self.free))
        traffic.size += size
        traffic.tiles[view.address] = size

    def _drained(self, pipe: int) -> float:
        return max(self.free[S], self.free[pipe], self.arrived[pipe])

    def run_as_scalars(self, pipe: int, elements: int) -> None:
        """The library's slow path, which waits for the pipe and then stops the core's issue."""
        self.scalar_elements += elements
        self.free[pipe] = self.run(S, elements * self.rates.scalar_element, self._drained(pipe))

    def set_flag(self, source: int, target: int, event: int) -> None:
        self._events[source, target, event] = self._drained(source)

    def wait_flag(self, source: int, target: int, event: int) -> None:
        self.free[target] = max(self.free[target], self._events[source, target, event])

    def barrier(self, pipe: int) -> None:
        self.free[pipe] = max(self.free[pipe], self.arrived[pipe])

    def barrier_all(self) -> None:
        self.free[S] = max(*self.free, *self.arrived)

    def connect(self, other: "TimedCore") -> None:
        self._other = other

    def signal(self, pipe: int, flag: int) -> None:
        self.flags_set += 1
        self._other._flags[flag].append(self._drained(pipe) + self.rates.hand_over)

    def take(self, flag: int) -> bool:
        if not self._flags[flag]:
            return False
        self.free[S] = max(self.free[S], self._flags[flag].popleft())
        self.flags_taken += 1
        return True

    def finish(self) -> None:
        self.barrier_all()

    def _reach(self, element: MemRef) -> bool:
        """Spend the time of a scalar load or store. True for an integer of the caller's tensors."""
        memory, cycles = element.buffer.memory, self.rates.scalar_element
        if element.buffer not in ON_CHIP.values():
            line, lines = (memory, element.address // _LINE_BYTES), self._lines
            if line in lines:
                lines.move_to_end(line)
            else:
                lines[line], cycles = None, self.rates.latency
                if len(lines) > _LINES:
                    lines.popitem(last=False)
        start = self.free[S]
        self.free[S] = start + cycles
        self.spans.append(Span(S, start, start + cycles))
        return memory.data.size > 0 and not is_float(element.element)

    def load(self, view: MemRef, indices: Sequence[int]) -> Any:
        """The integers of the caller's tensors are real. Any other value is an ordinary one."""
        if self._reach(element := view.element_at(indices)):
            return int(element.get().values[0])
        return np.float32(1) if is_float(view.element) else 0

    def store(self, value: Any, view: MemRef, indices: Sequence[int]) -> None:
        if self._reach(element := view.element_at(indices)):
            element.put(Tile(encode(value, view.element)))
