"""Which Ascend parts the kernels can run on, by the name that the driver gives."""

import functools
import re
import subprocess
from pathlib import Path

from ascend_attn.devices.releases import compiler_version

_A2_OR_A3 = re.compile(r"Ascend910(B\d|_93).*")  # A plain "Ascend910B" is a first-generation 910.
_950 = re.compile(r"Ascend(950|910_95).*")


class UncheckedPartWarning(UserWarning):
    """The compiler accepts this part, but none of our checks covers it."""


def is_a2_or_a3(name: str) -> bool:
    return _A2_OR_A3.fullmatch(name) is not None


def check_generation(name: str) -> None:
    """Refuse a part such as the 310P or the 910A."""
    if not (is_a2_or_a3(name) or _950.fullmatch(name)):
        raise RuntimeError(
            f"ascend-attn cannot run on the {name}: its kernels need a compiler target of the "
            "Atlas A2 series (such as Ascend910B3) or the A3 series (such as Ascend910_9382)"
        )


@functools.cache
def compiler_targets(path: str | Path) -> frozenset[str]:
    """The parts that the `bishengir-compile` at `path` lists for `--target`."""
    done = subprocess.run(
        [path, "--help"], capture_output=True, text=True, errors="replace", check=False
    )
    return frozenset(re.findall(r"=(Ascend[-\w]+)", done.stdout))


def check_target(name: str, path: str | Path) -> None:
    """Refuse a part that is newer than the compiler. Otherwise every tile would fail in turn."""
    targets = compiler_targets(path)
    if targets and name not in targets:
        raise RuntimeError(
            f"ascend-attn cannot run on the {name}: bishengir-compile {compiler_version(path)} "
            f"at {path} has no target for it; the compiler of a later CANN release may have one"
        )


def caveat(name: str) -> str | None:
    """What a user of this part should be told, if anything."""
    if not _950.fullmatch(name):
        return None
    return (
        f"the {name} is compiled by another pipeline than the A2 and A3 parts, and ascend-attn's "
        "configs and checks do not cover it, so kernels may be wrong or slow or may not compile; "
        "run `ascend-attn check` before you rely on the results"
    )
