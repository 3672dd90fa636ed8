"""NVIDIA GPUs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from packaging.version import Version

from ascend_attn.devices.base import Allocate, CompileError, Device, Run, Target, Unit
from ascend_attn.devices.lowering import Lowering

# Some older releases lack descriptors or gathers, abort on assembly that feeds a dot, or call a
# compiled kernel without its constexprs.
_RELEASE = Version(triton.__version__).release[:2]
_RECENT_TRITON = _RELEASE >= (3, 6)
_SCHEDULERS = 4  # In a multiprocessor.
_REGISTERS = 16384  # Of each scheduler, which its warps cannot share with another's.
_RESERVED_BYTES = 1024  # Of shared memory, for each program.


def cuda_target(capability: int, multiprocessors: int) -> Target:
    """A GPU of compute capability such as 90."""
    lowering = Lowering(
        on_cube=False,
        scales_in_exponent=True,
        widens_accesses=True,
        transposes_int8=True,
        # On Hopper, Triton 3.6 and 3.7 can read outside shared memory when a dot is narrower.
        narrowest_tile=64,
        to_float="magic" if capability < 89 else "native",
        to_int="native" if capability == 89 else "magic",
        descriptors=capability >= 90 and _RECENT_TRITON,
        assembly=_RECENT_TRITON,
        gathers=_RECENT_TRITON,
        pv="int8" if capability < 90 else "float",
    )
    return Target("cuda", f"sm_{capability}", multiprocessors, multiprocessors, lowering)


def resident_programs(compiled: Any, shared_bytes: int, threads: int) -> int:
    """How many programs a multiprocessor holds at a time. One more would make a second wave."""
    registers = -(-compiled.n_regs // 8) * 8 * 32
    warps = min(_REGISTERS // registers * _SCHEDULERS, threads // 32)
    by_memory = shared_bytes // (compiled.metadata.shared + _RESERVED_BYTES)
    slots = threads // 64  # However small the programs are.
    return max(int(min(warps // compiled.metadata.num_warps, by_memory, slots)), 1)


class CudaDevice(Device):
    """GPU number `index`."""

    takes_list = True

    def __init__(self, index: int) -> None:
        if "nvidia" not in triton.backends.backends:
            raise RuntimeError(
                "the tensors are on a GPU, but the installed Triton has no NVIDIA backend; "
                "`ascend-attn doctor` says how to mend that"
            )
        self.index = index
        self._gpu = torch.cuda.get_device_properties(index)
        if self._gpu.major < 8:
            raise RuntimeError(f"{self._gpu.name} is too old: compute capability 8.0 is needed")
        limits = triton.runtime.driver.active.utils.get_device_properties(index)
        self._shared_bytes = limits["max_shared_mem"] + _RESERVED_BYTES
        capability = self._gpu.major * 10 + self._gpu.minor
        super().__init__(cuda_target(capability, self._gpu.multi_processor_count))

    def load(self, kernel: Any, unit: Unit, args: Sequence[Any], options: Mapping[str, Any]) -> Run:
        try:
            with torch.cuda.device(self.index):
                compiled = kernel.run(*args, grid=(1,), warmup=True, **options)
                compiled._init_handles()
        except (triton.TritonError, KeyError) as error:  # KeyError: an unknown option
            raise CompileError(str(error)) from error
        threads = self._gpu.max_threads_per_multi_processor
        each = resident_programs(compiled, self._shared_bytes, threads)
        grid = (self.target.cores(unit) * each, 1, 1)
        index = self.index
        current_device = torch._C._cuda_getDevice
        current_stream = torch._C._cuda_getCurrentRawStream

        def through_triton(args: list[Any]) -> None:
            with torch.cuda.device(index):
                kernel[grid](*args, **options)

        if not _RECENT_TRITON:
            return through_triton
        launch, hooks, extras = compiled.run, triton.knobs.runtime, []
        if _RELEASE == (3, 6) and not (launch.global_scratch_size or launch.profile_scratch_size):
            # Triton's wrapper would only add two flags and the scratch buffers.
            extras = [launch.launch_cooperative_grid, launch.launch_pdl, None, None]
            launch = launch.launch
        # The Nones are the two launch hooks and the metadata for them.
        head = (*grid, 0, compiled.function, *extras, compiled.packed_metadata, None, None, None)
        tensors = [n for n, arg in enumerate(args) if isinstance(arg, torch.Tensor)]

        def directly(args: list[Any]) -> None:
            """Skips Triton's cache lookup, which outlasts a small kernel, and its empty hooks."""
            # A hook is a chain of `calls`, unless a profiler has replaced it.
            before, after = hooks.launch_enter_hook, hooks.launch_exit_hook
            is_hooked = getattr(before, "calls", before) or getattr(after, "calls", after)
            if is_hooked or current_device() != index:
                return through_triton(args)
            for place in tensors:  # Given a tensor, Triton asks the driver about its address.
                args[place] = args[place].data_ptr()
            args[:0] = head
            args[len(grid)] = current_stream(index)
            launch(*args)

        return directly

    def allocator(self, *templates: torch.Tensor) -> Allocate:
        kinds = [(tuple(x.shape), x.stride(), x.dtype) for x in templates]
        # Compiled graphs allocate with this, on the current GPU, in half the time of `new_empty`.
        empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        anywhere, current_device = super().allocator(*templates), torch._C._cuda_getDevice
        return lambda like: (
            [*itertools.starmap(empty, kinds)] if current_device() == self.index else anywhere(like)
        )

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.index):
            return torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.index)
