"""The calls that fault on the chip if an operand does not start at a 32-byte block.

A vector instruction takes only such addresses. Most calls test theirs, and turn to scalar code.
Those here only assert it, under `ENABLE_CPU_TRACE_INTRINSIC`, so the shipped library does not.
"""

import re
from collections.abc import Callable
from typing import Any

from ascend_attn.tools.emulator.core import Core
from ascend_attn.tools.emulator.faults import EmulationError
from ascend_attn.tools.emulator.memory import BLOCK_BYTES, MemRef

_ALWAYS = r"cum(sum|prod)_"  # `check_inputs_of_cumop` in CumOpUtils.h
# Sel1D.cpp, Cmp1D.cpp and Cast*.cpp of AscendNPU-IR 1.1.0. Commit def3ac45a gave them scalar code.
_BEFORE_1_2 = rf"{_ALWAYS}|vsel_|vcmps?_|vcast_"


def checked(symbol: str, call: Callable[..., None], release: str) -> Callable[..., None]:
    """`call`, behind the check that it needs with the library of a compiler's `release`."""
    if not re.match(_BEFORE_1_2 if release in ("1.0", "1.1") else _ALWAYS, symbol):
        return call

    def check(core: Core, *operands: Any) -> None:
        for number, view in enumerate(operands):
            if isinstance(view, MemRef) and view.count:
                # The library adds the offset to a C pointer, in which a bool takes a byte.
                start = view.base + view.offset * max(view.bits // 8, 1)
                if past := start % BLOCK_BYTES:
                    raise EmulationError(
                        "unaligned",
                        f"operand {number} starts {past} bytes into a block of {BLOCK_BYTES}",
                    )
        call(core, *operands)

    return check
