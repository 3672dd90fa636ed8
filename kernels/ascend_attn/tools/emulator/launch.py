"""Running a compiled kernel's programs, each on one cube core and its two vector cores."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ascend_attn.tools.emulator import library, scalars
from ascend_attn.tools.emulator.core import Core
from ascend_attn.tools.emulator.faults import EmulationError
from ascend_attn.tools.emulator.memory import Buffer, Memory, MemRef
from ascend_attn.tools.emulator.sync import History
from ascend_attn.tools.emulator.translate import Library, translate
from ascend_attn.tools.toolchain import mlir

_ELEMENTS = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
}


def _pointer(buffer: Buffer, element: str, base: int) -> MemRef:
    return MemRef(buffer, element, base, 0, (0,), (1,))


def kernel_arguments(arguments: Mapping[str, Any]) -> list[Any]:
    """Tensors as pointers, each of which may reach from its first element to its last."""
    memories: dict[int, Memory] = {}

    def convert(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return np.float32(value) if isinstance(value, float) else int(value)
        storage, size = value.untyped_storage(), value.element_size()
        if storage.data_ptr() not in memories:
            data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            memories[storage.data_ptr()] = Memory(name, data)
        start = int(value.storage_offset()) * size
        last = sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
        end = start + (last + 1) * size if value.numel() else start
        buffer = Buffer(name, memories[storage.data_ptr()], start, end)
        return _pointer(buffer, _ELEMENTS[value.dtype], start)

    return [convert(name, value) for name, value in arguments.items()]


class Kernel:
    """The compiler's last output for a kernel, with its library calls taken from `calls`."""

    def __init__(self, name: str, module: mlir.Op, calls: Library = library.find) -> None:
        self.name = name
        device = mlir.device_functions(module)
        try:
            self._functions = {core: translate(op, calls) for core, op in device.items()}
        except EmulationError as error:
            error.place = name
            raise
        # Triton-Ascend passes the flags' address first, but not every kernel takes it.
        self._takes_flags = "ffts_base_address" in next(iter(device.values())).attributes
        sizer = mlir.functions(module).get(f"{name}_infer_workspace_shape_function")
        self.workspace_bytes = int(scalars.constant(sizer.regions[0].ops[0])) if sizer else 0

    @property
    def core_numbers(self) -> tuple[int, ...]:
        """The cores that one program runs on."""
        if len(self._functions) == 2:
            return 0, 1, 2
        return (0,) if "AIC" in self._functions else (1,)

    def run(self, arguments: Sequence[Any], programs: int) -> None:
        """Run the programs one after another."""
        history = History()
        for program in range(programs):
            cores = [Core(program, number, history) for number in self.core_numbers]
            workspace = Memory.unwritten("the workspace", self.workspace_bytes)
            with np.errstate(all="ignore"):  # Masked scores are -inf on purpose.
                self.run_program(cores, workspace, arguments, programs)
            history.end_program()

    def run_program(
        self, cores: Sequence[Any], workspace: Memory, arguments: Sequence[Any], programs: int
    ) -> None:
        """Let each core run until it has to wait for another, in turns."""
        for vector in cores[1:]:
            cores[0].connect(vector)
            vector.connect(cores[0])
        # The code adds its program's share to the start of the workspace of all programs.
        own = _pointer(Buffer.whole(workspace), "i8", -cores[0].program * self.workspace_bytes)
        given = [*[0] * self._takes_flags, None, own, *arguments, programs, 1, 1]
        running: dict[Any, Iterator[None]] = {
            core: self._functions["AIV" if core.number else "AIC"](core, *given) for core in cores
        }
        try:
            stalled = 0
            while running:
                before = sum(core.flags_taken for core in cores) - len(running)
                for core in list(running):
                    if next(running[core], "ended"):
                        del running[core]
                moved = sum(core.flags_taken for core in cores) - len(running) > before
                stalled = 0 if moved else stalled + 1
                if stalled > 1:  # The first turn may only set flags.
                    core = next(iter(running))
                    waits = "; ".join(f"{each} waits at {each.at}" for each in running)
                    raise EmulationError("deadlock", waits)
            for core in cores:
                core.finish()
        except EmulationError as error:
            error.place = f"{self.name}, {core.at} on {core}"
            raise
