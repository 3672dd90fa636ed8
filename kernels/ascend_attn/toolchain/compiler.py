"""Lowering a recorded launch through Triton-Ascend, and compiling it with bishengir-compile."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton

from ascend_attn import cache
from ascend_attn.tiles.vendor import FOR_ASCEND
from ascend_attn.toolchain.listing import Listing, Work, read_listing
from ascend_attn.toolchain.standin import Source

_TIMEOUT_S = 300
_TRIES = 3  # ascendnpu-ir 1.2.0 dies of a signal on about one run in a thousand.
_FRONT_END = threading.Lock()
# The last stage needs `hivmc`, which only CANN has. Stopping there, and only there, is a success.
_ONLY_HIVMC_MISSING = "External hivmc run fails"
# Without the last flag, writing the memory plan crashes about one run in eight.
_REPORT_FLAGS = ("--save-temps=.", "--enable-memory-display", "--mlir-disable-threading")


class ToolchainError(RuntimeError):
    """The offline toolchain is not installed."""


@dataclass(frozen=True)
class Report:
    """What the compiler made of a kernel."""

    error: str | None = None
    ub_bytes: int | None = None
    """Of the unified buffer, on one vector core; after an overflow, what it would take."""
    multibuffered: bool = False
    """False if it only fitted on a second try, with multi-buffering off."""
    listing: Listing | None = None

    @property
    def fits(self) -> bool:
        return self.error is None

    @property
    def overlapped(self) -> bool:
        """Whether transfers, the cube and both vector cores can all work at the same time."""
        if self.listing is None or self.listing.vector_cores < 2:
            return False
        return self.multibuffered and (self.listing.pipelined or not self.listing.has_cube)


@functools.cache
def compiler_path() -> Path:
    advice = "install the `cpu` extra on Linux with Python 3.10 or 3.11"
    if not FOR_ASCEND:
        raise ToolchainError(f"the installed Triton is not Triton-Ascend; {advice}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise ToolchainError("TRITON_INTERPRET=1 keeps Triton from compiling; unset it")
    if (release := importlib.metadata.version("triton-ascend")) != "3.2.0":
        raise ToolchainError(
            f"the offline checks are written for Triton-Ascend 3.2.0, not {release}; run them in "
            "an environment of their own, which scripts/setup makes"
        )
    package = importlib.util.find_spec("ascendnpuir")
    if package is None or package.origin is None:
        raise ToolchainError(f"ascendnpu-ir 1.2 or later is not installed; {advice}")
    return Path(package.origin).parent / "bin" / "bishengir-compile"


def _metadata(source: Source) -> dict[str, Any]:
    return {"hash": "offline", "target": source.target, **source.options}


def lower(source: Source) -> str:
    """The linalg IR that Triton-Ascend hands to the vendor's compiler."""
    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler as ascend

    backend = triton.compiler.make_backend(source.target)
    options, metadata = backend.parse_options(source.options), _metadata(source)
    with _FRONT_END:
        context = ir.context()
        context.disable_multithreading()
        ir.load_dialects(context)
        functions = backend.get_codegen_implementation()
        module = source.ast.make_ir(options, functions, backend.get_module_map(), context)
        text = str(ascend.make_ttir(module, metadata, options))
    return str(ascend.ttir_to_linalg(text, metadata, options, named_ops=True))


class _Captured(Exception):
    pass


def command_line(source: Source, linalg: str) -> tuple[str, list[str]]:
    """The input and flags that Triton-Ascend would give the compiler, taken from its own code."""
    from triton.backends.ascend import compiler as ascend

    def capture(command: list[str], **_: Any) -> None:
        raise _Captured(Path(command[1]).read_text(), command[2:-2])

    stage = ascend.linalg_to_bin_enable_npu_compile_A2_A3
    replaced = {
        "subprocess": types.SimpleNamespace(
            run=capture, CalledProcessError=subprocess.CalledProcessError
        ),
        "NPUUtils": lambda: types.SimpleNamespace(get_arch=lambda: source.target.arch),
        "_get_npucompiler_path": lambda: str(compiler_path()),
        "_check_bishengir_api_change": lambda: True,
        "_check_bishengir_is_regbased": lambda: False,
    }
    try:
        types.FunctionType(stage.__code__, stage.__globals__ | replaced)(
            linalg, _metadata(source), None
        )
    except _Captured as captured:
        return captured.args[0], captured.args[1]
    raise ToolchainError("Triton-Ascend did not call bishengir-compile")


def _ub_bytes(folder: Path) -> int | None:
    ends = [
        offset + buffer["extent"] // 8
        for path in folder.glob("memory_info*.json")
        for record in json.loads(path.read_text())["Record"]
        if record["scope"] == "ub" and record["status"] == "success"
        for buffer in record["memory_info_array"]
        for offset in buffer["offset"]
    ]
    return max(ends, default=None)


def _failure(log: str, status: int) -> Report:
    if overflows := re.findall(r"(\w+) overflow, requires (\d+) bits while (\d+) bits", log):
        buffer, needed, size = overflows[-1]
        error = f"{buffer} overflow: needs {int(needed) // 8} bytes of {int(size) // 8}"
        return Report(error, int(needed) // 8 if buffer == "ub" else None)
    errors = [line for line in log.splitlines() if "error" in line.lower() and "hivmc" not in line]
    ended = f"bishengir-compile ended with status {status}: {' '.join(log.split())[:300]}"
    return Report(errors[0][-300:] if errors else ended.removesuffix(": "))


def _compile(source: Source) -> Report:
    try:
        linalg, flags = command_line(source, lower(source))
    except subprocess.CalledProcessError as error:
        return Report(f"lowering failed: {error.stderr.decode(errors='replace')[:300]}")
    except triton.CompilationError as error:
        return Report(f"the front end failed: {str(error.__cause__ or error)[-300:]}")
    # CANN's hivmc is kept out of reach, so that the run ends the same way on every machine.
    path = [p for p in os.get_exec_path() if not shutil.which("hivmc", path=p)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.mlir").write_text(linalg)
        done = subprocess.run(
            [compiler_path(), "kernel.mlir", *flags, *_REPORT_FLAGS, "-o", "kernel"],
            cwd=folder,
            env=os.environ | {"PATH": os.pathsep.join(path)},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            check=False,
        )
        log, listing = done.stdout + done.stderr, folder / "module.hivm.opt.mlir"
        if done.returncode < 0 or _ONLY_HIVMC_MISSING not in log or not listing.exists():
            return _failure(log, done.returncode)
        return Report(
            None, _ub_bytes(folder), "[NOTE]" not in log, read_listing(listing.read_text())
        )


@functools.cache
def _toolchain_version() -> str:
    compiler_path()
    versions = [importlib.metadata.version(name) for name in ("triton-ascend", "ascendnpu-ir")]
    return cache.fingerprint("toolchain/compiler.py", "toolchain/listing.py") + str(versions)


def source_key(source: Source) -> str:
    """Equal for two launches exactly when they compile to the same thing."""
    with _FRONT_END:
        parts = _toolchain_version(), source.ast.hash(), source.target, source.options
    # Triton's own hash of a kernel leaves out the values of the global constants that it uses.
    used = sorted(
        (name, repr(value)) for (name, _), (value, _) in source.ast.fn.used_global_vals.items()
    )
    return hashlib.sha256(repr((parts, used)).encode()).hexdigest()


def compile_source(source: Source) -> Report:
    """Compile a kernel, or recall the result of doing so."""
    name = f"compile/{source_key(source)}.json"
    if (saved := cache.read(name)) is not None:
        if listing := saved["listing"]:
            work = {key: Work(**listing[key]) for key in ("per_task", "per_trip")}
            saved["listing"] = Listing(**listing | work)
        return Report(**saved)
    for _ in range(_TRIES):
        try:
            report = _compile(source)
        except subprocess.TimeoutExpired:
            return Report(f"bishengir-compile did not finish in {_TIMEOUT_S} s")
        if "status -" not in (report.error or ""):
            cache.write(name, dataclasses.asdict(report))
            break
    return report
