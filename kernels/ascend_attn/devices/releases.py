"""The releases of Huawei's compiler, and the CANN and Triton-Ascend releases that go with each.

From AscendNPU-IR's version_compatibility.md and Triton-Ascend's release notes. The doctor loads
this file by its path when the package cannot be imported, so it imports nothing from the package.
"""

import functools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Release:
    """Releases that the vendor ships for each other."""

    compiler: str
    """Of `bishengir-compile`, which PyPI has as `ascendnpu-ir`."""
    cann: str
    triton_ascend: str
    torch_npu: str
    """One of several, since there is one for each torch."""
    analyses_selects: bool = False
    """That Triton-Ascend's default for `enable_select_analysis`."""
    blockifies: bool = False
    """Whether it passes `--enable-auto-blockify-loop`."""


HOSTS = (
    Release("1.0", "8.5", "3.2.0", "2.9.0"),
    Release("1.1", "9.0", "3.2.1", "2.9.0.post2", analyses_selects=True),
    Release("1.2", "9.1", "3.2.2", "2.10.0.post4", analyses_selects=True, blockifies=True),
    # This Triton-Ascend contains a later compiler, which takes the configs of 1.2.
    Release("1.2", "9.2", "3.6.0", "2.10.0.post7", analyses_selects=True, blockifies=True),
)
"""One for each release of CANN, oldest first."""
RELEASES = {release.compiler: release for release in HOSTS[:3]}
"""Those whose compiler we can emulate, by that compiler."""
OLDEST, *_, NEWEST = RELEASES


def numbers(release: str) -> tuple[int, ...]:
    """The major and minor number of a release such as "8.3.RC1", for comparing."""
    return tuple(int(number) for number in re.findall(r"\d+", release)[:2])


def without_suffix(version: str) -> str:
    """The release "3.6.0", for "3.6.0.post4" or "3.6.0+git1234"."""
    return re.split(r"\.post|\+", version)[0]


def for_cann(version: str) -> Release:
    """What goes with a CANN version such as "9.0.0". One that we do not know gets the nearest."""
    earlier = [x for x in HOSTS if numbers(x.cann) <= numbers(version)]
    return earlier[-1] if earlier else RELEASES[OLDEST]


@functools.cache
def compiler_build(path: str | Path) -> str:
    """The version that the `bishengir-compile` at `path` prints, with its commit and date."""
    try:
        done = subprocess.run(
            [path, "--version"], capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise RuntimeError(
            f"Huawei's compiler bishengir-compile cannot be run ({error}); source CANN's set_env.sh"
        ) from error
    found = re.search(r"bishengir-compile (?:version )?(\d+\.\d+.*)", done.stdout)
    if found is None:
        printed = " ".join((done.stdout + done.stderr).split())[:300]
        raise RuntimeError(f"`{path} --version` names no release of bishengir-compile: {printed!r}")
    return found[1]


def compiler_version(path: str | Path) -> str:
    """The version alone. Release 1.0 prints 0.1.0."""
    return compiler_build(path).split()[0]


def compiler_release(path: str | Path) -> str:
    """The key in `RELEASES` of the compiler at `path`. A later one counts as the newest."""
    found = numbers(compiler_version(path))
    return next((known for known in reversed(RELEASES) if numbers(known) <= found), OLDEST)


def compiler_in_use() -> str:
    """The path of the `bishengir-compile` that Triton-Ascend calls."""
    from triton.backends.ascend.utils import _get_npucompiler_path

    # Triton-Ascend 3.2.0 looks on PATH. Later releases prefer a copy in their own package, and
    # return the environment for it too.
    found = _get_npucompiler_path()
    return str(found if isinstance(found, str) else found[0])
