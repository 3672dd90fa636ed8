"""What the programs of a launch share: the passing of flags, the L2 cache and HBM."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from ascend_attn.tools.emulator.memory import Memory
from ascend_attn.tools.timeline.core import TimedCore
from ascend_attn.tools.timeline.rates import Rates
from ascend_attn.tools.toolchain.parts import Part

Program = Sequence[TimedCore]
"""One vector core stands for both, since the other has no more work."""
# Measured on a 910B2: all of 160 MiB stay in its 192, and none of 256.
_ALL_STAY, _NONE_STAY = 160 / 192, 256 / 192


def seconds_alone(program: Program) -> float:
    """What a program would take if it had the chip to itself."""
    return max(max(core.free) / core.clock_hz for core in program)


def _copies(core: TimedCore, program: Program) -> int:
    return 2 if core.number and len(program) > 1 else 1


@dataclass
class _Use:
    """The reads of one storage, or its writes, through any pointer."""

    since: float = inf
    size: float = 0
    start: float = inf
    end: float = 0
    tiles: dict[tuple[int, int], float] = field(default_factory=dict)

    @property
    def distinct(self) -> float:
        """The workspace has no extent."""
        return min(sum(self.tiles.values()), self.size, self.end - self.start if self.end else inf)


def _uses(sample: Sequence[Program], weight: float) -> list[tuple[_Use, _Use]]:
    """The reads and the writes of each storage."""
    uses: dict[Memory, tuple[_Use, _Use]] = defaultdict(lambda: (_Use(), _Use()))
    for program in sample:
        for core in program:
            scale = weight * _copies(core, program)
            for (buffer, written), traffic in core.traffic.items():
                use = uses[buffer.memory][written]
                use.since = min(use.since, traffic.since)
                use.size += traffic.size * scale
                use.start, use.end = min(use.start, buffer.start), max(use.end, buffer.end)
                owner = core.program if written else 0  # Each has a workspace of its own.
                use.tiles |= {(owner, at): size * scale for at, size in traffic.tiles.items()}
    return list(uses.values())


def _missed(size: float, part: Part) -> float:
    """The share of these bytes that have left the L2 cache when their turn comes again."""
    return min(max((size / part.l2_bytes - _ALL_STAY) / (_NONE_STAY - _ALL_STAY), 0), 1)


def hbm_bytes(
    sample: Sequence[Program], weight: float, part: Part, warm: bool
) -> tuple[float, float]:
    """The bytes read from HBM and written to it.

    Each byte of an input is read once, and each byte of a result is written once. Scratch, which
    the launch writes and then reads, passes HBM only as far as it does not fit the L2 cache.
    """
    reads = writes = reads_again = writes_again = scratch = everything = 0.0
    for read, written in _uses(sample, weight):
        fetched, stored = read.distinct, written.distinct
        everything += max(fetched, stored)
        if read.size and written.size:
            held = stored
            if written.since <= read.since:
                fetched = stored = 0
            if read.size > fetched and written.size > stored:
                scratch += held
                reads_again += read.size - fetched
                writes_again += written.size - stored
        reads, writes = reads + fetched, writes + stored
    once, again = _missed(everything, part) if warm else 1, _missed(scratch, part)
    return once * reads + again * reads_again, once * writes + again * writes_again


def share(
    sample: Sequence[Program], weight: float, part: Part, rates: Rates, warm: bool, turns: int = 1
) -> tuple[float, dict[str, float]]:
    """The seconds that the programs take together, and those that each shared unit works.

    Each program of the sample stands for `weight` of the launch. It spreads its demands evenly over
    its time, and all the programs that still run slow down by the same factor. With more
    programs than cores, each core runs `turns` of them, one after another.
    """

    def demands(program: Program) -> tuple[int, int]:
        cores = [core for core in program for _ in range(_copies(core, program))]
        moved = sum(traffic.size for core in cores for traffic in core.traffic.values())
        return sum(core.flags_set for core in cores), moved

    ends = sorted((turns * seconds_alone(program), *demands(program)) for program in sample)
    flags, moved = sum(end[1] for end in ends), sum(end[2] for end in ends)
    reads, writes = hbm_bytes(sample, weight, part, warm)
    through_hbm = reads + writes + rates.hbm_turn * min(reads, writes)
    busy = {
        "flags": flags * weight * rates.flag_seconds,
        "L2": moved * weight / (part.hbm_bytes_per_s * rates.l2_over_hbm),
        "HBM": through_hbm / (part.hbm_bytes_per_s * rates.hbm_share),
    }
    seconds = before = 0.0
    for index, (end, _, _) in enumerate(ends):
        if end > before:
            flagging = sum(own / time for time, own, _ in ends[index:]) / (flags or 1)
            moving = sum(own / time for time, _, own in ends[index:]) / (moved or 1)
            slower = max(1, flagging * busy["flags"], moving * busy["L2"])
            # A core asks for only a tile or two ahead, so it waits for HBM before HBM is full.
            order = rates.hbm_overlap
            slower = (slower**order + (moving * busy["HBM"]) ** order) ** (1 / order)
            seconds, before = seconds + (end - before) * slower, end
    return seconds, busy
