"""Stand-ins for the programs that CANN installs."""

PRINTED = {
    "1.0": "bishengir-compile version 0.1.0 (e4e2ba9841d1 2026-01-16)\nOptimized build",
    "1.1": "bishengir-compile 1.1.0 (/usr1/BiSheng/AscendNPU-IR/bishengir 428ab8fdab46 2026-04-30)"
    "\nllvm 19.1.7 e4ce5939f6e1\nRelease build",
    "1.2": "bishengir-compile 1.2.0 (/usr1/BiSheng/npuir-a3/bishengir 8796a8ac1508 2026-07-29)"
    "\nllvm 19.1.7 cd708029e0b2\nRelease build",
    "2.1": "bishengir-compile 2.1.0 (AscendNPU-IR.git 6c2959ec8514 2026-12-26)"
    "\nllvm 19.1.7 4dd39ff4945a\nRelease build",
}
"""What the compiler of each ascendnpu-ir, and of Triton-Ascend 3.6, prints for `--version`."""


def fake_compiler(folder, printed):
    path = folder / "bishengir-compile"
    path.write_text(f"#!/bin/sh\necho '{printed}'\n")
    path.chmod(0o755)
    return path
