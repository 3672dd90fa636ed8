"""The routes of context parallelism. `lengths` is the token count of each rank in the group."""

import math
from collections.abc import Sequence

from ascend_attn.distributed.routes import Block, Route, Side, even_spans, spans


def query_heads(heads: int, ranks: int) -> list[list[range]]:
    """The query heads of each Ulysses rank."""
    return [[span] for span in even_spans(heads, ranks)]


def key_heads(heads: int, kv_heads: int, ranks: int) -> list[list[range]]:
    """The KV heads of each Ulysses rank, repeated as needed for groups of one size."""
    group = heads // kv_heads

    def serving(queries: range) -> list[range]:
        first, last = queries[0] // group, queries[-1] // group
        size = math.gcd(group, queries.start, queries.stop)
        if first == last or size == group:
            return [range(first, last + 1)]
        return [range(head // group, head // group + 1) for head in queries[::size]]

    return [serving(span) for span in even_spans(heads, ranks)]


def to_heads(rank: int, lengths: Sequence[int], heads: Sequence[Sequence[range]]) -> Route:
    """From all heads of this rank's tokens to this rank's heads of all tokens."""
    own, here = range(lengths[rank]), spans([len(span) for span in heads[rank]])
    sent = [Block(peer, span, own) for peer, some in enumerate(heads) for span in some]
    received = [
        Block(peer, span, tokens) for peer, tokens in enumerate(spans(lengths)) for span in here
    ]
    return Route(
        Side(heads[-1][-1].stop, len(own), sent), Side(here[-1].stop, sum(lengths), received)
    )


def zigzag_chunks(length: int, ranks: int) -> list[tuple[range, range]]:
    """An early and a late chunk for each rank, which together see as many keys as any other two."""
    chunks = even_spans(length, 2 * ranks)
    return [(chunks[rank], chunks[-1 - rank]) for rank in range(ranks)]


def to_zigzag(rank: int, lengths: Sequence[int], heads: int) -> Route:
    """From consecutive shards to each rank's two chunks, end to end."""
    shards, chunks = spans(lengths), zigzag_chunks(sum(lengths), len(lengths))

    def common(peer: int, shard: range, chunk: range, origin: int) -> Block:
        start = max(shard.start, chunk.start)
        count = max(min(shard.stop, chunk.stop) - start, 0)
        return Block(peer, range(heads), range(start - origin, start - origin + count))

    own, (early, late) = shards[rank], chunks[rank]
    sent = [common(p, own, chunk, own.start) for p, pair in enumerate(chunks) for chunk in pair]
    received = [
        common(peer, shard, chunk, origin)
        for peer, shard in enumerate(shards)
        for chunk, origin in ((early, early.start), (late, late.start - len(early)))
    ]
    return Route(Side(heads, len(own), sent), Side(heads, len(early) + len(late), received))


def share_prefix(rank: int, prefixes: Sequence[int], heads: int, rest: int) -> Route:
    """From a rank's prefix and `rest` more tokens, to all prefixes and then the same rest."""
    every, own, total = range(heads), prefixes[rank], sum(prefixes)
    sent = [Block(peer, every, range(own)) for peer in range(len(prefixes))]
    received = [Block(peer, every, tokens) for peer, tokens in enumerate(spans(prefixes))]
    sent.append(Block(rank, every, range(own, own + rest)))
    received.append(Block(rank, every, range(total, total + rest)))
    return Route(Side(heads, own + rest, sent), Side(heads, total + rest, received))
