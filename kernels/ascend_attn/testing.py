"""Running the kernels as an Ascend NPU would, on a machine that has none."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

from ascend_attn import devices
from ascend_attn.tools.emulator.device import EmulatedNpu
from ascend_attn.tools.emulator.faults import EmulationError
from ascend_attn.tools.timeline.device import TimedNpu
from ascend_attn.tools.toolchain.install import find_compiler
from ascend_attn.tools.toolchain.parts import DEFAULT_PART, PARTS, Part

__all__ = ["EmulationError", "emulate", "modelled_time"]

_emulated = functools.cache(EmulatedNpu)
_timed = functools.cache(TimedNpu)


def _part(target: str) -> Part:
    if target not in PARTS:
        raise ValueError(f"target is {target!r}; accepted: {', '.join(PARTS)}")
    return PARTS[target]


@contextlib.contextmanager
def emulate(
    target: str = DEFAULT_PART, compiler: str | os.PathLike[str] | None = None, fresh: bool = False
) -> Iterator[None]:
    """Inside this context, CPU tensors go through Huawei's compiler and run on the emulator.

    Args:
        target: The part to compile for, such as "Ascend910B3".
        compiler: `None` for the installed compiler, a release such as "1.1.0", or the path of a
            `bishengir-compile`.
        fresh: Compile each kernel again, and not from the cache. The compiler is not
            deterministic, so each such context can show other addresses and barriers.

    A call raises `EmulationError` if the compiled kernel stores undefined values, reaches outside
    a tensor, has a race or a deadlock, or holds an instruction that the emulator does not know.
    The context applies to the calling thread.
    """
    part, found = _part(target), find_compiler(compiler)
    with devices.using(EmulatedNpu(part, found, fresh=True) if fresh else _emulated(part, found)):
        yield


def modelled_time(
    call: Callable[[], object],
    *,
    target: str = DEFAULT_PART,
    compiler: str | os.PathLike[str] | None = None,
) -> float:
    """The modelled seconds that the kernels of `call()` take on an NPU. Nothing is measured.

    The kernels do no arithmetic, so their results are not written. Float tensors may be
    `torch.empty`, and count as ordinary data. Index tensors are read. Host time and PyTorch's own
    operators are not counted. `target` and `compiler` are as in `emulate`.
    """
    if not callable(call):
        raise TypeError(f"call is a {type(call).__name__}; accepted: a function of no arguments")
    return sum(timed.seconds for timed in _timed(_part(target), find_compiler(compiler)).time(call))
