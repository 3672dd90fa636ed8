"""Ascend NPUs, through torch_npu and the Triton-Ascend driver."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton

from ascend_attn.devices.base import CompileError, Device, Run, Target, Unit
from ascend_attn.devices.releases import NEWEST, OLDEST, RELEASES, compiler_in_use, compiler_release
from ascend_attn.tiles.vendor import FOR_ASCEND

ND = 2
_PLAIN_FORMATS = (-1, 0, 1, ND, 30)  # CANN's undefined, NCHW, NHWC, ND and NCDHW: strides hold.
# The defaults of compiler 1.2. Release 1.1 needs them to pipeline, and they do not help 1.0.
_PIPELINING = (
    ("limit_auto_multi_buffer_only_for_local_buffer", False),
    ("set_workspace_multibuffer", 4),
    ("tile_mix_vector_loop", 2),
    ("tile_mix_cube_loop", 2),
)


def ascend_target(name: str, cube_cores: int, vector_cores: int, compiler: str = NEWEST) -> Target:
    """An A2 or A3 part. Its conversions are native: the magic ones only add vector passes."""
    if compiler not in RELEASES:
        raise ValueError(f"compiler is {compiler!r}; accepted: {', '.join(RELEASES)}")
    return Target(
        "ascend",
        name,
        cube_cores,
        vector_cores,
        to_float="native",
        to_int="saturate",
        any_width=bool(FOR_ASCEND),
        compiler=compiler,
        options=() if compiler == OLDEST else _PIPELINING,
    )


class AscendDevice(Device):
    """NPU number `index`.

    `npu` stands for `torch.npu`, which torch_npu registers, and `compiler` for the release of the
    compiler that Triton-Ascend calls.
    """

    def __init__(self, index: int, npu: Any = None, compiler: str | None = None) -> None:
        if not FOR_ASCEND:
            raise RuntimeError(
                "the tensors are on an NPU, but the installed Triton has no Ascend backend; "
                "`ascend-attn doctor` says how to mend that"
            )
        self.index = index
        self.npu = npu or torch.get_device_module("npu")
        with self.npu.device(index):
            driver = triton.runtime.driver.active
            cores = driver.utils.get_device_properties(index)
            name = driver.get_current_target().arch
        compiler = compiler or compiler_release(compiler_in_use())
        super().__init__(
            ascend_target(name, cores["num_aicore"], cores["num_vectorcore"], compiler)
        )

    def storage_format(self, tensor: torch.Tensor) -> int:
        """CANN's number for the order of a tensor's elements in memory."""
        return int(torch.ops.npu.get_npu_format(tensor))

    def _refuse_private_formats(self, kernel: Any, args: Sequence[Any]) -> None:
        """A tensor in one, such as FRACTAL_NZ, has strides that do not describe its memory."""
        for name, arg in zip(kernel.arg_names, args, strict=True):
            if not name.endswith("_ptr"):
                return
            if arg is not None and (found := self.storage_format(arg)) not in _PLAIN_FORMATS:
                raise ValueError(
                    f"{name.removesuffix('_ptr')} is in torch_npu's private format {found}; "
                    f"accepted: ND, which torch_npu.npu_format_cast(tensor, {ND}) gives"
                )

    def load(self, kernel: Any, unit: Unit, args: Sequence[Any], options: Mapping[str, Any]) -> Run:
        grid = (self.target.cores(unit),)

        def run(*args: Any, warmup: bool = False) -> None:
            self._refuse_private_formats(kernel, args)
            # The driver launches on the current device and its current stream.
            with self.npu.device(self.index):
                kernel.run(*args, grid=grid, warmup=warmup, **options)

        try:
            run(*args, warmup=True)
        except (triton.TritonError, KeyError) as error:  # KeyError: an option of another release
            raise CompileError(str(error)) from error
        return run

    def is_capturing(self) -> bool:
        with self.npu.device(self.index):
            return bool(self.npu.is_current_stream_capturing())

    def synchronize(self) -> None:
        self.npu.synchronize(self.index)
