"""Reading the instruction list that bishengir-compile leaves in `module.hivm.opt.mlir`.

Each library call there is one vector, cube or transfer instruction, on operands of known size.
"""

import math
import re
from dataclasses import dataclass, field

_TRANSFERS = ("load_gm_to_", "store_ubuf_to_gm", "nd2nz_", "fixpipe_", "nz2nd_")
_SCALAR_LOOP_TRIPS = 16  # Fewer scalar accesses in a row are page numbers or scales, not a tile.
_MEMREF = re.compile(r"memref<((?:(?:\d+|\?)x)*)(?:bf|[fi])(\d+)")
_LOOP = re.compile(r"scf\.for %\S+ = (%\S+) to (%\S+) step (%[\w-]+)")


@dataclass
class Work:
    """What one cube core and its vector cores do."""

    cube_flops: dict[str, float] = field(default_factory=dict)
    """By operand type: "half", "int8" or "float"."""
    vector_ops: float = 0
    """Element-operations on one vector core."""
    cube_bytes: float = 0
    vector_bytes: float = 0
    """Moved to or from global memory by one vector core."""


@dataclass
class Listing:
    per_task: Work
    per_trip: Work
    """Of the loops inside a task whose trip count is known only at run time: the key loop."""
    has_cube: bool
    vector_cores: int
    pipelined: bool
    scalar_loops: int


@dataclass
class _Block:
    trips: int | None = 1
    """`None` for a loop with run-time bounds."""
    is_loop: bool = False
    calls: int = 0
    scalar_accesses: int = 0
    work: list[tuple[str, str, float, bool]] = field(default_factory=list)
    """(kind, operand type, amount, whether inside a run-time loop)"""


class _Function:
    """The values of one function, as far as sizes can be traced through them."""

    def __init__(self) -> None:
        self.lines: dict[str, str] = {}

    def define(self, line: str) -> None:
        if found := re.match(r"(%[\w-]+)(?::\d+)? = (.*)", line):
            self.lines[found[1]] = found[2]

    def constant(self, name: str) -> int | None:
        found = re.match(r"arith\.constant (-?\d+) :", self.lines.get(name, ""))
        return int(found[1]) if found else None

    def size(self, name: str) -> tuple[int, int]:
        """A buffer's elements and their bits. A masked view counts as the tile it is cut from."""
        while line := self.lines.get(name):
            types = _MEMREF.findall(line)
            for dims, bits in reversed(types):
                if "?" not in dims:
                    return math.prod(int(n) for n in dims.split("x") if n), int(bits)
            source = re.search(r"%[\w-]+", line)
            name = source[0] if source and types else ""
        return 0, 0

    def call(self, name: str, operands: list[str]) -> tuple[str, str, float]:
        sizes = [size for size in map(self.size, operands) if size[0]]
        if name.startswith("mma_tile"):
            result = next(x for x in operands if "address_space<cc>" in self.lines.get(x, ""))
            a, b, c = (self.size(x)[0] for x in (operands[0], operands[1], result))
            kind = "int8" if "int8_t_to" in name else "float" if "float_to" in name else "half"
            return "cube", kind, 2 * math.sqrt(a * b * c)  # mk * kn * mn = (mnk)^2
        if name.startswith(_TRANSFERS):
            return "bytes", "", min((n * bits / 8 for n, bits in sizes), default=0)
        if len(sizes) > 2 and not name.startswith("transpose"):
            sizes = (
                sizes[:-1] if "reduce" in name else sizes
            )  # A reduction ends with scratch space.
        return "vector", "", max((n for n, _ in sizes), default=0)


def _read_function(text: str) -> tuple[list[tuple[str, str, float, bool]], int]:
    """The work inside a function's task loop, and its number of scalar loops."""
    function, stack, scalar_loops = _Function(), [_Block()], 0
    for line in map(str.strip, text.splitlines()[1:]):
        if line.startswith("}") and len(stack) > 1:
            block, parent = stack.pop(), stack[-1]
            if block.is_loop and block.scalar_accesses:
                many = block.trips is not None and block.trips >= _SCALAR_LOOP_TRIPS
                scalar_loops += many or not block.calls
            elif not block.is_loop:
                parent.scalar_accesses += block.scalar_accesses
            parent.calls += block.calls
            inner = block.trips is None and any(outer.trips is None for outer in stack)
            if "unlikely_condition" not in line:
                parent.work += [
                    (kind, operand, amount * (block.trips or 1), looped or inner)
                    for kind, operand, amount, looped in block.work
                ]
        function.define(line)
        if line.endswith("{"):
            block = _Block(is_loop="scf.for" in line or "scf.while" in line)
            if block.is_loop:
                bounds = _LOOP.search(line)
                start, stop, step = map(function.constant, bounds.groups() if bounds else ("",) * 3)
                known = start is not None and stop is not None and step
                block.trips = len(range(start, stop, step)) if known else None  # type: ignore[arg-type]
            stack.append(block)
        elif found := re.search(r"call @(\w+)\(([^)]*)\)", line):
            stack[-1].calls += 1
            if len(stack) > 1:
                stack[-1].work.append((*function.call(found[1], found[2].split(", ")), False))
        elif re.search(r"\bmemref\.(load|store)\b", line):
            stack[-1].scalar_accesses += 1
    return stack[0].work, scalar_loops


def read_listing(module: str) -> Listing:
    per_task, per_trip, scalar_loops = Work(), Work(), 0
    for text in re.split(r"\n\s*func\.func ", module)[1:]:
        header = text.partition("\n")[0]
        if header.startswith("private") or "function_kind<HOST>" in header:
            continue
        on_cube = "func_core_type<AIC>" in header
        items, loops = _read_function(text)
        scalar_loops += loops
        for kind, operand, amount, looped in items:
            work = per_trip if looped else per_task
            if kind == "cube":
                work.cube_flops[operand] = work.cube_flops.get(operand, 0) + amount
            elif kind == "bytes" and on_cube:
                work.cube_bytes += amount
            elif kind == "bytes":
                work.vector_bytes += amount
            elif not on_cube:
                work.vector_ops += amount
    has_cube = "func_core_type<AIC>" in module
    shared = "limit_sub_block_id0" not in module and (not has_cube or "get_sub_block_idx" in module)
    pipelined = "multibuffer_unroll_factor" in module
    return Listing(per_task, per_trip, has_cube, 2 if shared else 1, pipelined, scalar_loops)
