"""Running work in other processes, so that a hang, a crash or a device fault loses one piece."""

import contextlib
import multiprocessing
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

K = TypeVar("K")
_START_S = 300
_STOP_S = 30  # A process that waits inside a hung device's driver may never end.


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: str | None = None
    hung: bool = False


class Refusal(Exception):
    """An expected failure, after which the process is still fit for more work."""


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection, parent: int) -> None:
    os.setpgid(0, 0)  # So that a hung compiler dies with us.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Triton-Ascend prints a line for each option.
    threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
    connection.send(None)
    while True:
        function, args = connection.recv()
        try:
            connection.send((Outcome(function(*args)), True))
        except Refusal as refusal:
            connection.send((Outcome(error=str(refusal)), True))
        except Exception as error:  # A device fault poisons the process.
            connection.send((Outcome(error=f"{type(error).__name__}: {error}"), False))


class _Worker:
    def __init__(self) -> None:
        self._process: Any = None
        self.closed = False

    def call(
        self, timeout_s: float, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> Outcome:
        try:
            if self._process is None and not self.closed:
                self._start()
            self._connection.send((function, args))
            if not self._connection.poll(timeout_s):
                self.stop()
                return Outcome(error=f"no result after {timeout_s:g} s", hung=True)
            outcome, healthy = self._connection.recv()
        except (EOFError, OSError):
            return Outcome(error=f"the process died with status {self.stop()}")
        if not healthy:
            self.stop()
        return outcome  # type: ignore[no-any-return]

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        # Not a daemon, which could have no children: CANN starts some.
        process = context.Process(target=_serve, args=(theirs, os.getpid()))
        process.start()
        self._process = process
        theirs.close()
        if self._connection.poll(_START_S):
            self._connection.recv()

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join(_STOP_S)
        return process.exitcode  # type: ignore[no-any-return]


class Workers(contextlib.AbstractContextManager["Workers"]):
    """Up to `count` processes, started as needed and replaced when they fail."""

    def __init__(self, count: int, timeout_s: float) -> None:
        self._all = [_Worker() for _ in range(count)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._all:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)
        self._timeout_s = timeout_s

    def call(self, function: Callable[..., Any], *args: Any) -> Outcome:
        worker = self._idle.get()
        try:
            return worker.call(self._timeout_s, function, args)
        finally:
            self._idle.put(worker)

    def map(self, function: Callable[[K], Any], items: Iterable[K]) -> Iterator[tuple[K, Outcome]]:
        """Each item and its outcome, as they finish."""
        futures = {self._threads.submit(self.call, function, item): item for item in items}
        return ((futures[future], future.result()) for future in as_completed(futures))

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._all:
            worker.closed = True
            worker.stop()
