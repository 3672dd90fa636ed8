"""The calls that compiled code makes into Huawei's template library.

Their meaning is taken from `bishengir/lib/Template` in AscendNPU-IR 1.2.0. Each function here names
the file that it follows.
"""

from collections.abc import Callable

from ascend_attn.devices.releases import NEWEST
from ascend_attn.tools.emulator.library import (  # noqa: F401
    alignment,
    cube,
    debug,
    lanes,
    programs,
    transfers,
    vector,
)
from ascend_attn.tools.emulator.library.symbols import CALLS


def find(symbol: str, release: str = NEWEST) -> Callable[..., None] | None:
    """The model of a call, in the library that goes with a compiler's `release`."""
    call = CALLS.find(symbol)
    return call and alignment.checked(symbol, call, release)
