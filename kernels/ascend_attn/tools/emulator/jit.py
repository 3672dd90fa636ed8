"""Sending `kernel[grid](...)` to a stand-in NPU, for any `@triton.jit` kernel.

Triton has one driver for the whole process. So while any thread is inside `launching`, a few of
Triton's attributes are replaced by ones that ask which thread is calling.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.runtime.autotuner import Autotuner

from ascend_attn import devices
from ascend_attn.tools.toolchain.standin import LOCK, StandInNpu

Clock = Callable[[Callable[[], object]], float]
"""Gives the modelled seconds of a call's launches."""


class _Context(NamedTuple):
    npu: StandInNpu
    clock: Clock


_context: ContextVar[_Context | None] = ContextVar("ascend_attn_jit", default=None)
_patches = contextlib.ExitStack()
_entered: list[_Context] = []


class _ThreadDriver:
    """The stand-in's driver inside the context, and Triton's own in any other thread."""

    def __init__(self, outside: Any) -> None:
        self._outside = outside

    def __getattr__(self, name: str) -> Any:
        context = _context.get()
        return getattr(context.npu.driver if context else self._outside, name)


def _launcher(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: Any, *args: Any, **keywords: Any) -> Any:
        context = _context.get()
        if context is None or hasattr(kernel, "stands_in"):
            return original(kernel, *args, **keywords)
        return context.npu.run(kernel, *args, **keywords)

    return run


def _benchmark(context: _Context, call: Callable[[], object], quantiles: Any) -> list[float]:
    """`do_bench`, in modelled milliseconds. A config that does not compile loses."""
    try:
        return [1e3 * context.clock(call)] * len(quantiles)
    except devices.CompileError:
        return [float("inf")] * len(quantiles)


def _tuner(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(tuner: Any, *args: Any, **keywords: Any) -> Any:
        if (context := _context.get()) is None:
            return original(tuner, *args, **keywords)
        # The model's choices are kept apart from those that were measured on a device.
        with LOCK, mock.patch.object(tuner, "cache", context.npu.tuned.setdefault(tuner, {})):
            return original(tuner, *args, **keywords)

    return run


def _trial(original: Callable[..., Any]) -> Callable[..., Any]:
    def bench(tuner: Any, *args: Any, **keywords: Any) -> Any:
        if (context := _context.get()) is None:
            return original(tuner, *args, **keywords)
        with LOCK, mock.patch.object(tuner, "do_bench", functools.partial(_benchmark, context)):
            return original(tuner, *args, **keywords)

    return bench


def _patch() -> None:
    drivers = triton.runtime.driver
    _patches.callback(drivers.set_active, drivers.active)
    drivers.set_active(_ThreadDriver(drivers.active))
    for kind, name, wrap in (
        (triton.JITFunction, "run", _launcher),
        (Autotuner, "run", _tuner),
        (Autotuner, "_bench", _trial),
    ):
        _patches.enter_context(mock.patch.object(kind, name, wrap(getattr(kind, name))))


@contextlib.contextmanager
def launching(npu: StandInNpu, clock: Clock) -> Iterator[None]:
    """Send all of this thread's launches to `npu`. `triton.autotune` ranks by `clock`."""
    context = _Context(npu, clock)
    with LOCK:
        if not _entered:
            _patch()
        _entered.append(context)
    token = _context.set(context)
    try:
        with devices.using(npu):
            yield
    finally:
        _context.reset(token)
        with LOCK:
            _entered.pop()
            if not _entered:
                _patches.close()
