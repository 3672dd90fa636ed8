"""The ranks of a process group, and telling them about a call before any tensor moves.

Shapes are traded on every call: with uneven shards a rank cannot tell from its own whether a
neighbour's changed, and a rank that skipped the trade would hang the rest. They go from host to
host over gloo, so no rank waits for its device.
"""

import json
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from ascend_attn.api.arguments import refuse

_MESSAGE_BYTES = 4096
_side_channels: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Peers:
    """A process group. `None` is this rank alone."""

    def __init__(self, name: str, group: Any) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise refuse(name, group, "a process group that holds this rank, or None")
        self.group: Any = group
        self.size: int = 1 if group is None else group.size()
        self.rank: int = 0 if group is None else group.rank()
        self.members: list[int] = [] if group is None else dist.get_process_group_ranks(group)

    def _side_channel(self) -> Any:
        if self.group not in _side_channels:
            # `new_group` would need every rank of the world, and only this group's are here.
            store = dist.distributed_c10d._get_process_group_store(self.group)
            _side_channels[self.group] = dist.ProcessGroupGloo(
                dist.PrefixStore("ascend_attn", store), self.rank, self.size, default_pg_timeout
            )
        return _side_channels[self.group]

    def trade(self, message: Any) -> list[Any]:
        """Every rank's short message, as JSON would return it."""
        text = json.dumps(message).encode()
        if self.size == 1:
            return [json.loads(text)]
        own = torch.frombuffer(bytearray(text.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        everyone = own.new_empty((self.size, _MESSAGE_BYTES))
        self._side_channel().allgather([list(everyone)], [own]).wait()
        return [json.loads(row.tobytes()) for row in everyone.numpy()]


def agree(peers: Peers, error: Exception | None, shared: dict[str, Any], lengths: Any) -> list[Any]:
    """Every rank's `lengths`. If a rank has an error or differs in `shared`, all ranks raise."""
    fault = error and str(error).encode("ascii", "replace").decode()[:500]
    messages = peers.trade({"fault": fault, "shared": shared, "lengths": lengths})
    if error is not None:
        raise error
    for rank, message in zip(peers.members, messages, strict=False):
        if message["fault"] is not None:
            raise ValueError(f"on rank {rank}: {message['fault']}")
    for rank, message in zip(peers.members, messages, strict=False):
        for name, first in messages[0]["shared"].items():
            if message["shared"][name] != first:
                raise ValueError(
                    f"{name} is {first} on rank {peers.members[0]} but {message['shared'][name]} "
                    f"on rank {rank}; it must be the same on every rank"
                )
    return [message["lengths"] for message in messages]
