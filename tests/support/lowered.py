"""Running on the CPU the linalg IR that Triton-Ascend hands to the vendor's compiler.

This shows that the front end's pointer and mask analysis kept a kernel's meaning, and nothing about
any later stage. Every buffer that the IR allocates starts as NaN.
"""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from ascend_attn.tools import disk_cache
from ascend_attn.tools.toolchain.compiler import lower
from ascend_attn.tools.toolchain.standin import StandInNpu

PACKAGES = "mlir-19-tools llvm-19 libmlir-19 gcc"
_PASSES = [
    "--convert-elementwise-to-linalg",
    "--empty-tensor-to-alloc-tensor",
    "--one-shot-bufferize=allow-return-allocs-from-loops=true",
    "--convert-bufferization-to-memref",
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--convert-math-to-llvm",
    "--convert-arith-to-llvm",
    "--convert-index-to-llvm",
    "--finalize-memref-to-llvm=use-generic-functions=true",
    "--convert-func-to-llvm",
    "--convert-cf-to-llvm",
    "--reconcile-unrealized-casts",
]
_ARENA = """
#include <string.h>
#include <sys/mman.h>
static char *start, *next;
void *_mlir_memref_to_llvm_alloc(size_t size) {
    if (!start)
        next = start = mmap(0, 1UL << 34, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    next += (size + 63) & ~63UL;
    return memset(next - ((size + 63) & ~63UL), 0xff, size);
}
void _mlir_memref_to_llvm_free(void *pointer) {}
void reset(void) { next = start; }
void release(void) { if (start) munmap(start, 1UL << 34); start = 0; }
"""
_SCALARS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


def _runner_utils():
    return next(Path("/usr/lib/llvm-19/lib").glob("libmlir_c_runner_utils.so*"), None)


def missing_tools():
    tools = [
        name
        for name in ("mlir-opt-19", "mlir-translate-19", "llc-19", "cc")
        if not shutil.which(name)
    ]
    return tools + ([] if _runner_utils() else ["libmlir_c_runner_utils"])


def _run(*command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command[0]}: {done.stderr[:2000]}"
    return done.stdout


@functools.cache
def _build(linalg):
    # Hints to the vendor's compiler, which carry no arithmetic.
    linalg = re.sub(r"\n *annotation\.mark [^\n]*", "", linalg)
    linalg = linalg.replace(" attributes {", " attributes {llvm.emit_c_interface, ", 1)
    key = hashlib.sha256(repr((linalg, _PASSES, _ARENA)).encode()).hexdigest()
    library = disk_cache.folder() / "lowered" / f"{key}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            code = _run("mlir-opt-19", "--allow-unregistered-dialect", *_PASSES, text=linalg)
            code = _run(
                "mlir-translate-19", "--allow-unregistered-dialect", "--mlir-to-llvmir", text=code
            )
            _run(
                "llc-19",
                "-O1",
                "-filetype=obj",
                "-relocation-model=pic",
                "-o",
                f"{folder}/k.o",
                text=code,
            )
            utils = _runner_utils()
            link = (
                f"{folder}/k.o",
                str(utils),
                f"-Wl,-rpath,{utils.parent}",
                "-Wl,-Bsymbolic",
                "-lm",
            )
            _run("cc", "-shared", "-fPIC", *link, "-o", f"{folder}/k.so", "-xc", "-", text=_ARENA)
            os.replace(f"{folder}/k.so", library)
    return ctypes.CDLL(str(library))


def _memref(address):
    return ctypes.pointer((ctypes.c_int64 * 5)(address, address, 0, 0, 1))


class LoweredNpu(StandInNpu):
    """Runs each launch's programs one after another, on the CPU tensors that it was given."""

    def __init__(self, part):
        super().__init__(part)
        self._libraries = {}

    def on_launch(self, launch):
        source = launch.source
        if id(source) not in self._libraries:
            self._libraries[id(source)] = _build(lower(source))
        library = self._libraries[id(source)]
        arguments = [_memref(0), _memref(0)]  # A lock and a workspace, which only later stages use.
        for name, kind in source.ast.signature.items():
            if name not in source.ast.constants:
                value = launch.arguments[name]
                arguments.append(
                    _memref(value.data_ptr()) if kind[0] == "*" else _SCALARS[kind](value)
                )
        for program in range(launch.grid[0]):
            getattr(library, f"_mlir_ciface_{launch.kernel}")(
                *arguments, *launch.grid, program, 0, 0
            )
            library.reset()
        library.release()
