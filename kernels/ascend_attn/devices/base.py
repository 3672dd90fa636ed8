"""What the launchers know about a device, and how they launch on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Unit = Literal["cube", "vector"]
"""The cores that a kernel runs on: "cube" if it holds a dot."""

Run = Callable[..., object]


class CompileError(RuntimeError):
    """A kernel does not compile for this device, or does not fit on it, with this config."""


@dataclass(frozen=True)
class Target:
    """The facts that choose configs and tile primitives."""

    family: Literal["ascend", "cuda"]
    name: str
    cube_cores: int
    vector_cores: int
    to_float: str
    to_int: str
    descriptors: bool = False
    """Whether tiles can be loaded through tensor descriptors (Hopper's TMA)."""
    assembly: bool = False
    """Whether kernels may hold NVIDIA's assembly, which no interpreter can run."""
    gathers: bool = False
    """Whether picking from a tile by index is fast."""
    any_width: bool = False
    """Whether a tile's width need not be a power of two."""
    compiler: str | None = None
    """The release of Huawei's compiler, as a key of `releases.RELEASES`. None on a GPU."""
    options: tuple[tuple[str, Any], ...] = ()
    """Keywords for Triton's compiler, where a config does not give them."""

    @property
    def is_ascend(self) -> bool:
        return self.family == "ascend"

    def cores(self, unit: Unit) -> int:
        return self.cube_cores if unit == "cube" else self.vector_cores


class Device(ABC):
    """One place where kernels run."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._failures: dict[Hashable, str] = {}

    @abstractmethod
    def load(self, kernel: Any, unit: Unit, args: Sequence[Any], options: Mapping[str, Any]) -> Run:
        """Compile `kernel` for arguments like `args`, or raise `CompileError`.

        The result takes all the arguments and launches the persistent grid on the current stream.
        """

    def check_formats(self, names: Sequence[str], args: Sequence[Any]) -> None:  # noqa: B027
        """Refuse a tensor, among an op's arguments, whose memory the kernels cannot read."""

    def is_capturing(self) -> bool:
        """Whether launches are being recorded into a graph."""
        return False

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all work on the device."""

    def bind(self, kernel: Any, unit: Unit, options: Mapping[str, Any], **values: Any) -> Run:
        """Fix a kernel's scalars and constexprs. The result takes its pointers, in order."""
        rest = tuple(values.pop(name) for name in kernel.arg_names if not name.endswith("_ptr"))
        if values:
            raise TypeError(f"{kernel.__name__} has no parameters {sorted(values)}")
        options = {**dict(self.target.options), **options}
        run: Run | None = None

        def launch(*pointers: Any) -> None:
            nonlocal run
            if run is None:
                run = self._load_once(kernel, unit, pointers + rest, options)
            run(*pointers, *rest)

        return launch

    def _load_once(
        self, kernel: Any, unit: Unit, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Run:
        """Triton caches a success. This caches a failure, which would recur at each new length."""
        if taken := sorted(options.keys() & set(kernel.arg_names)):
            raise CompileError(f"{taken} are arguments of the kernel, not options of the compiler")
        variant = tuple(
            arg if name.isupper() else getattr(arg, "dtype", arg is None)
            for name, arg in zip(kernel.arg_names, args, strict=True)
        )
        key = (kernel.fn, variant, tuple(options.items()))
        if key in self._failures:
            raise CompileError(self._failures[key])
        try:
            return self.load(kernel, unit, args, options)
        except CompileError as error:
            self._failures[key] = str(error)
            raise
