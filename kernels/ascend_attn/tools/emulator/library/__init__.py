"""The calls that compiled code makes into Huawei's template library.

Their meaning is taken from `bishengir/lib/Template` in AscendNPU-IR 1.2.0. Each function here names
the file that it follows.
"""

from ascend_attn.tools.emulator.library import cube, transfers, vector  # noqa: F401
from ascend_attn.tools.emulator.library.symbols import CALLS

find = CALLS.find
