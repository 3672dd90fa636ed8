"""`tl.device_print` and `tl.device_assert`, from Debug/Debug.cpp. Each waits for all pipes."""

from typing import Any

import numpy as np

from ascend_attn.tools.emulator.core import Core
from ascend_attn.tools.emulator.elements import Array, decode
from ascend_attn.tools.emulator.faults import EmulationError
from ascend_attn.tools.emulator.library.symbols import CALLS
from ascend_attn.tools.emulator.memory import MemRef
from ascend_attn.tools.emulator.sync import S


def _seen(core: Core, operand: Any) -> Array:
    core.pipes.barrier_all()
    if not isinstance(operand, MemRef):
        return np.asarray(operand)
    core.issue(S)
    return decode(core.read(operand).values, operand.element)


@CALLS(r"_mlir_ciface_(?:init|finish)_debug")
def tunnel(core: Core) -> None:
    """These open and close the way to the host, which the emulator does not need."""


@CALLS(r"(?:_mlir_ciface_)?print_(?:scalar|\dd)_(?P<unsigned>u)?\w+")
def show(core: Core, prefix: str, _: int, x: Any, in_hex: int, unsigned: str | None) -> None:
    values = _seen(core, x)
    if (unsigned or in_hex) and isinstance(x, MemRef):
        values = (x.get().values if in_hex else values).view(f"u{max(x.bits // 8, 1)}")
    text = np.array2string(values, formatter={"int": hex} if in_hex else None)
    print(f"{core}: {prefix.strip()} {text}")


@CALLS(r"(?:_mlir_ciface_)?assert_(?:scalar|\dd)_\w+")
def require(core: Core, message: str, _: int, condition: Any) -> None:
    if not _seen(core, condition).all():
        raise EmulationError("assertion", message.strip())
