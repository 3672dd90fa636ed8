"""Running the kernels as an Ascend NPU would, on a machine that has none."""

import contextlib
import functools
import os
from collections.abc import Iterator

from ascend_attn import devices
from ascend_attn.tools.emulator.device import EmulatedNpu
from ascend_attn.tools.emulator.faults import EmulationError
from ascend_attn.tools.toolchain.install import find_compiler
from ascend_attn.tools.toolchain.parts import DEFAULT_PART, PARTS

__all__ = ["EmulationError", "emulate"]

_emulated = functools.cache(EmulatedNpu)


@contextlib.contextmanager
def emulate(
    target: str = DEFAULT_PART, compiler: str | os.PathLike[str] | None = None
) -> Iterator[None]:
    """Inside this context, CPU tensors go through Huawei's compiler and run on the emulator.

    Args:
        target: The part to compile for, such as "Ascend910B3".
        compiler: `None` for the installed compiler, a release such as "1.1.0", or the path of a
            `bishengir-compile`.

    A call raises `EmulationError` if the compiled kernel stores undefined values, reaches outside
    a tensor, has a race or a deadlock, or holds an instruction that the emulator does not know.
    The context applies to the calling thread.
    """
    if target not in PARTS:
        raise ValueError(f"target is {target!r}; accepted: {', '.join(PARTS)}")
    with devices.using(_emulated(PARTS[target], find_compiler(compiler))):
        yield
