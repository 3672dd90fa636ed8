"""What the tools need to know about an op in order to compile, tune and check it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ascend_attn.config.shapes import ShapeClass, Tunable
from ascend_attn.devices import gate


class Size(NamedTuple):
    """A problem size, as given on the command line."""

    batch: int
    heads: int
    kv_heads: int
    len_q: int
    len_k: int
    dim: int

    def __str__(self) -> str:
        return "B{} H{}/{} S{}x{} D{}".format(*self)


@dataclass(frozen=True)
class Floor:
    """What the Ascend compiler must make of a kernel, besides fitting it with no scalar loop."""

    both_vector_cores: bool = False
    pipelined: bool = False
    multibuffered: bool = False
    block_m: int = 0
    block_n: int = 0


def family(op: str) -> gate.Setting:
    """The kernels that a tunable op's configs are for. The tools keep its calls on them."""
    return "scheduled" if op.endswith("_scheduled") else "portable"


def seeded_normal(device: torch.device, values: bool = True) -> Callable[..., torch.Tensor]:
    """A `torch.randn` for `device` that always gives the same series; or `torch.empty`."""
    where = device if device.type == "cuda" else torch.device("cpu")
    generator = torch.Generator(where).manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if not values:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.randn(shape, generator=generator, device=where, dtype=dtype).to(device)

    return normal


class Workload(ABC):
    """One call of a public function. Subclasses are frozen dataclasses, so they cross processes."""

    @property
    @abstractmethod
    def shape(self) -> ShapeClass:
        """The shape class whose config this call is about."""

    @property
    def family(self) -> gate.Setting:
        return family(self.shape.op)

    @property
    def causal(self) -> bool:
        return False

    @abstractmethod
    def prepare(self, device: torch.device, values: bool = True) -> Callable[[], Any]:
        """Make seeded inputs, or empty ones without `values`, and return the call."""

    @abstractmethod
    def error(self, device: torch.device) -> float:
        """Make the call, and return its error as a share of what is allowed: at most 1 is right."""

    @abstractmethod
    def small(self) -> "Workload":
        """A call of the same kernels with ragged sizes, quick to check in the interpreter."""

    def peer(self, device: torch.device) -> tuple[str, Callable[[], Any]] | None:
        """The name of what users have today on this device, and the same call made with it."""
        return None


class Suite(ABC):
    """The workloads of one tunable op. A module of this package lists its own in `SUITES`."""

    has_dot = True
    """Whether its kernels run on the cube cores."""
    reads_cache = False
    """Whether its calls attend over a KV cache, which the oldest compiler cannot serve."""

    def __init__(self, tunable: Tunable) -> None:
        self.tunable = tunable

    @abstractmethod
    def workload(self, shape: ShapeClass, size: Size | None = None) -> Workload:
        """A call to tune on: of `size`, or else typical of `shape`."""

    @abstractmethod
    def variants(self, shape: ShapeClass) -> Iterable[Workload]:
        """Calls that reach the kernels that `shape`'s config has to fit, the heaviest included."""

    @abstractmethod
    def cases(self) -> Iterable[Workload]:
        """Small calls that find a kernel's faults on a new device."""

    def main_shapes(self) -> list[ShapeClass]:
        """The longest bucket in bf16, near head size 128, with the two lightest masks."""
        axes = self.tunable.axes
        dim = min(axes["head_dim"], key=lambda dim: abs(dim - 128))
        return [
            ShapeClass(self.tunable.name, "bf16", dim, mask, axes["length"][-1])
            for mask in axes["mask"][:2]
        ]

    def floor(self, shape: ShapeClass) -> Floor:
        is_scheduled = family(shape.op) == "scheduled"
        return Floor(both_vector_cores=is_scheduled, multibuffered=is_scheduled)
