"""Which scores a rank computes at each step of a ring. It uses lengths only, and no tensor."""

from collections.abc import Sequence
from typing import NamedTuple

from ascend_attn.distributed.layouts import zigzag_chunks
from ascend_attn.distributed.routes import spans

Tokens = Sequence[range]
"""Where a shard's tokens stand in the whole sequence, in ascending order."""


class Band(NamedTuple):
    """Query i sees the keys from i + first to i + last. `None` is unbounded."""

    first: int | None = None
    last: int | None = None

    def moved(self, by: int) -> "Band":
        return Band(*(None if side is None else side + by for side in self))

    def within(self, rows: range, columns: range) -> "Band":
        """Without a side that hides none of these keys from these queries."""
        first, last = self
        return Band(
            None if first is None or rows.stop - 1 + first <= columns.start else first,
            None if last is None or rows.start + last >= columns.stop - 1 else last,
        )


class Region(NamedTuple):
    """Some queries of a shard and some keys of another. The band counts from the shards' starts."""

    rows: range
    columns: range
    band: Band = Band()

    def trimmed(self) -> "Region":
        """Without the queries that see no key, and the keys that no query sees."""
        rows, columns, (first, last) = self
        top, bottom, left, right = rows.start, rows.stop, columns.start, columns.stop
        if first is not None:
            bottom, left = min(bottom, columns.stop - first), max(left, rows.start + first)
        if last is not None:
            top, right = max(top, columns.start - last), min(right, rows.stop + last)
        rows, columns = range(top, bottom), range(left, right)
        return Region(rows, columns, self.band.within(rows, columns))

    @property
    def is_empty(self) -> bool:
        return not (self.rows and self.columns)


class Step(NamedTuple):
    """What this rank computes on the keys of the rank that is `distance` places before it."""

    distance: int
    queries: Tokens
    keys: Tokens
    region: Region

    @property
    def length(self) -> int:
        return sum(map(len, self.keys))


def zigzag_steps(rank: int, ranks: int, length: int) -> list[Step]:
    """For a causal mask. Each step has the work of two full chunk pairs, on every rank."""
    chunks = zigzag_chunks(length, ranks)

    def step(distance: int) -> Step:
        owner = (rank - distance) % ranks
        rows, columns = (range(sum(map(len, chunks[r]))) for r in (rank, owner))
        if owner == rank:
            region = Region(rows, columns, Band(last=0))
        elif owner < rank:
            region = Region(rows, columns[: len(chunks[owner][0])])
        else:
            region = Region(rows[len(chunks[rank][0]) :], columns)
        return Step(distance, chunks[rank], chunks[owner], region)

    return [step(distance) for distance in range(ranks)]


def consecutive_steps(
    rank: int, queries: Sequence[int], keys: Sequence[int], band: Band
) -> list[Step]:
    """For shards of these lengths. All ranks leave out a distance at which none sees a key."""
    ranks, q_shards, k_shards = len(keys), spans(queries), spans(keys)

    def step(rank: int, distance: int) -> Step:
        own, visiting = q_shards[rank], k_shards[(rank - distance) % ranks]
        local = band.moved(own.start - visiting.start)
        region = Region(range(len(own)), range(len(visiting)), local).trimmed()
        return Step(distance, [own], [visiting], region)

    def is_needed(distance: int) -> bool:
        return distance == 0 or any(not step(r, distance).region.is_empty for r in range(ranks))

    return [step(rank, distance) for distance in range(ranks) if is_needed(distance)]
