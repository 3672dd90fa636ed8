"""`ascend-attn doctor`, and the command's entry point.

This lives outside the package because it has to run when torch or Triton cannot be imported.
"""

import importlib
import importlib.metadata
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

_EXTRAS = 'install an extra: "ascend" on an NPU host, "cuda" on an NVIDIA host, else "cpu"'
_REINSTALL = "pip uninstall -y triton triton-ascend && pip install {}"
_ASCEND_TRITON = _REINSTALL.format("triton-ascend pybind11")


class Finding(NamedTuple):
    status: str
    """"ok", "note" or "FAIL"."""
    subject: str
    detail: str
    remedy: str = ""

    def __str__(self) -> str:
        line = f"{self.status:<5}{self.subject}: {self.detail}"
        return f"{line}\n     -> {self.remedy}" if self.remedy else line


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _why(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _torch() -> Iterator[Finding]:
    npu = _installed("torch_npu")
    try:
        import torch
    except Exception as error:
        no_cann = (
            "torch_npu needs CANN: source its set_env.sh, or with no NPU, pip uninstall torch_npu"
        )
        yield Finding(
            "FAIL", "torch", _why(error), no_cann if npu and _installed("torch") else _EXTRAS
        )
        return
    release = torch.__version__.split(".")[:2]
    if tuple(map(int, release)) < (2, 6):
        yield Finding("FAIL", "torch", torch.__version__, "2.6 or later is needed")
    else:
        yield Finding("ok", "torch", torch.__version__)
    if npu and npu.split(".")[:2] != release:
        yield Finding("FAIL", "torch_npu", npu, f"pip install 'torch_npu=={'.'.join(release)}.*'")
    elif npu:
        yield Finding("ok", "torch_npu", f"{npu}, CANN at {os.environ.get('ASCEND_HOME_PATH')}")


def _triton() -> Iterator[Finding]:
    upstream, fork = _installed("triton"), _installed("triton-ascend")
    if upstream and fork and fork.startswith("3.2.0"):
        detail = f"triton {upstream} and triton-ascend {fork} have overwritten each other's files"
        yield Finding("FAIL", "triton", detail, _ASCEND_TRITON)
        return
    try:
        backends = importlib.import_module("triton.backends").backends
        if fork:
            importlib.import_module("triton.backends.ascend.compiler")
    except Exception as error:
        remedy = _ASCEND_TRITON if fork else _REINSTALL.format("triton") if upstream else _EXTRAS
        if fork and not fork.startswith("3.2.0"):
            remedy = f"install triton-ascend {fork} again, from where you got it, after triton"
        if getattr(error, "name", None) in ("pybind11", "setuptools"):
            remedy = "pip install pybind11 setuptools"
        yield Finding("FAIL", "triton", _why(error), remedy)
        return
    version = f"triton-ascend {fork}" if fork else f"triton {upstream}"
    if _installed("torch_npu") and "ascend" not in backends:
        yield Finding("FAIL", "triton", f"{version} has no Ascend backend", _ASCEND_TRITON)
    else:
        yield Finding("ok", "triton", f"{version}, with backends {', '.join(backends)}")


def _configs() -> Iterator[Finding]:
    from ascend_attn.tuning import lookup, store

    try:
        shipped, total = len(lookup.shipped().entries), len(lookup.installed().entries)
    except store.ConfigError as error:
        yield Finding("FAIL", "configs", str(error), "mend that file, or move it away")
    else:
        yield Finding(
            "ok", "configs", f"{shipped} shipped, {total - shipped} in {lookup.user_file()}"
        )


def _kernel() -> Iterator[Finding]:
    from ascend_attn import devices, timing, workloads
    from ascend_attn.devices.interpreter import InterpreterWarning

    device = devices.best()
    if (
        device.type == "cuda"
        and "nvidia" not in importlib.import_module("triton.backends").backends
    ):
        yield Finding(
            "FAIL", "device", "this Triton has no NVIDIA backend", _REINSTALL.format("triton")
        )
        return
    target = devices.of(device).target
    cores = f"{target.name}, {target.cube_cores} cores"
    where = (
        "cpu, in the interpreter"
        if device.type == "cpu"
        else f"{timing.device_name(device)} ({cores})"
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InterpreterWarning)
        error = next(iter(workloads.suites()["flash_attention"].cases())).error(device)
    if error <= 1:
        yield Finding("ok", "device", f"flash attention is right on {where}")
    else:
        yield Finding(
            "FAIL",
            "device",
            f"flash attention is wrong on {where}",
            "report it with `ascend-attn check`",
        )


def _compiler() -> Iterator[Finding]:
    from ascend_attn.toolchain.install import ToolchainError, find_compiler

    try:
        find_compiler()
    except ToolchainError as error:
        yield Finding(
            "note", "offline compiler", f"only compile-check and modelled tuning need it: {error}"
        )
    else:
        yield Finding("ok", "offline compiler", f"ascendnpu-ir {_installed('ascendnpu-ir')}")


def examine() -> Iterator[Finding]:
    """Findings, up to the first step that fails, since each builds on those before."""
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Finding("ok", "ascend-attn", f"{_installed('ascend-attn') or 'not installed'}, {system}")
    steps: tuple[Callable[[], Iterator[Finding]], ...] = (
        _torch,
        _triton,
        _configs,
        _kernel,
        _compiler,
    )
    for step in steps:
        try:
            findings = list(step())
        except Exception as error:
            findings = [Finding("FAIL", step.__name__.lstrip("_"), _why(error))]
        yield from findings
        if any(finding.status == "FAIL" for finding in findings):
            return


def doctor() -> int:
    """Print the findings, and return the exit status."""
    status = 0
    for finding in examine():
        print(finding, flush=True)
        status |= finding.status == "FAIL"
    return status


def main() -> int:
    if sys.argv[1:] == ["doctor"]:
        return doctor()
    try:
        from ascend_attn import cli
    except Exception as error:
        print(
            f"ascend-attn: {_why(error)}\n`ascend-attn doctor` says how to mend it.",
            file=sys.stderr,
        )
        return 2
    return cli.main()
