"""Compiling the real launches for an NVIDIA GPU that is not there."""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from ascend_attn.devices import Device


class CrossCompiler(Device):
    """Keeps each compiled kernel in `kernels`, and runs nothing."""

    def __init__(self, target):
        super().__init__(target)
        self.kernels = {}

    def get_current_device(self):
        return self.target.name  # Triton keeps a cache for each.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(self.target.name.removeprefix("sm_")), 32)

    def load(self, kernel, unit, args, options):
        drivers = triton.runtime.driver
        saved = dict(vars(drivers))
        drivers.set_active(self)
        try:
            self.kernels[kernel.__name__] = kernel.run(*args, grid=(1,), warmup=True, **options)
        finally:
            vars(drivers).update(saved)
        return lambda *args: None


def cuobjdump(compiled, flag):
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool, flag, file.name], text=True)


def key_loop(compiled):
    """How often each instruction occurs in the shortest loop that holds every matrix product."""
    code = re.findall(
        r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?([^;]+);", cuobjdump(compiled, "-sass")
    )
    code = [(int(address, 16), text) for address, text in code]
    products = sum("MMA" in text.split()[0] for _, text in code)
    loops = []
    for end, text in code:
        if jump := re.match(r"BRA\b.*0x([0-9a-f]+)", text):
            body = [t.split()[0] for address, t in code if int(jump[1], 16) <= address <= end]
            if sum("MMA" in name for name in body) == products:
                loops.append(body)
    return Counter(min(loops, key=len))
