"""Whether the hand-scheduled kernels may run.

A fault in their synchronisation hangs the chip, and a hang has no fallback. So on a real NPU they
wait until `ascend-attn check` has tried them, in a process that it can end, and left a record.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, NamedTuple, cast, get_args

Setting = Literal["auto", "portable", "scheduled"]
VARIABLE = "ASCEND_ATTN_KERNELS"
_SETTINGS = get_args(Setting)
_chosen: ContextVar[Setting | None] = ContextVar("ascend_attn_kernels", default=None)
_is_final: ContextVar[bool] = ContextVar("ascend_attn_kernels_final", default=False)


class UncheckedStackWarning(UserWarning):
    """A call takes the portable kernels, because the faster ones have not passed here."""


def _valid(name: str, value: str) -> Setting:
    if value not in _SETTINGS:
        raise ValueError(f"{name} is {value!r}; accepted: {', '.join(_SETTINGS)}")
    return cast(Setting, value)


def setting() -> Setting:
    """Which family of kernels this thread asks for. Every cache of plans has it in its key."""
    return _chosen.get() or _valid(VARIABLE, os.environ.get(VARIABLE) or "auto")


@contextlib.contextmanager
def using(setting: Setting, *, final: bool = False) -> Iterator[None]:
    """Override the environment's setting for this thread. With `final`, no inner context can."""
    _valid("setting", setting)
    if _is_final.get():
        yield
        return
    chosen, is_final = _chosen.set(setting), _is_final.set(final)
    try:
        yield
    finally:
        _is_final.reset(is_final)
        _chosen.reset(chosen)


class Stack(NamedTuple):
    """Everything that decides what code an NPU runs. A pass holds for one stack only."""

    part: str
    cann: str
    compiler: str
    triton_ascend: str
    ascend_attn: str

    @property
    def record(self) -> Path:
        """A file of its own, so that hosts of several kinds can share a home folder."""
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        digest = hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]
        return Path(home) / "ascend-attn" / "checked" / f"{self.part}-{digest}.json"

    def has_passed(self) -> bool:
        """A record that cannot be written does not count: a failed check could not revoke it."""
        try:
            saved = json.loads(self.record.read_bytes())
        except (OSError, ValueError, RecursionError):
            return False
        return saved == self._asdict() | {"passed": True} and os.access(self.record, os.W_OK)

    def save(self, passed: bool) -> None:
        """Write the record through to the disk, since the machine may hang next."""
        self.record.parent.mkdir(parents=True, exist_ok=True)
        with self.record.open("w", encoding="utf-8") as file:
            print(json.dumps(self._asdict() | {"passed": passed}, indent=1), file=file, flush=True)
            os.fsync(file.fileno())
