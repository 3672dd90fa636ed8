"""The vector unit's calls that move values between lanes: scans, gathers and sorts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ascend_attn.tools.emulator.core import Core
from ascend_attn.tools.emulator.elements import Array
from ascend_attn.tools.emulator.library.symbols import CALLS
from ascend_attn.tools.emulator.library.vector import instruction, numbers
from ascend_attn.tools.emulator.memory import MemRef, Tile


def _move(
    core: Core, x: MemRef, result: MemRef, rest: Sequence[Any], move: Callable[[Array], Array]
) -> None:
    """Whether a value is undefined moves with it."""

    def compute() -> Tile:
        return Tile(*(None if each is None else move(each).copy() for each in numbers(core, x, x)))

    instruction(core, result, rest, compute)


def _along(undefined: Array | None, axis: int) -> Array | None:
    return None if undefined is None else undefined.any(axis, keepdims=True)


@CALLS(r"cum(?P<op>sum|prod)_(?P<axes>a?ra)_(?P<reverse>reverse_)?\w+")
def scan(core: Core, x: MemRef, result: MemRef, op: str, axes: str, reverse: str | None) -> None:
    """Cumulative/Cum*.cpp. It goes along the "r" of `axes`, and rounds after each step."""
    axis, function = axes.index("r"), np.add if op == "sum" else np.multiply

    def run(step: Any, values: Array) -> Array:
        turned = np.flip(values, axis) if reverse else values
        done = step.accumulate(turned, axis, values.dtype)
        return np.flip(done, axis) if reverse else done

    def compute() -> Tile:
        values, marks = numbers(core, x, result)
        return Tile(run(function, values), None if marks is None else run(np.logical_or, marks))

    instruction(core, result, (), compute)


@CALLS(r"gather_1d_\w+")
def gather(core: Core, x: MemRef, indices: MemRef, result: MemRef, *rest: Any) -> None:
    """Gather/Gather1D.cpp. An index outside `x` picks whatever lies there, which is undefined."""

    def compute() -> Tile:
        (values, marks), (places, unknown) = numbers(core, x, x), numbers(core, indices, result)
        inside = np.clip(places, 0, len(values) - 1)
        undefined = (inside != places) & (len(values) > 1)
        undefined |= (unknown is not None and unknown) | (marks is not None and marks[inside])
        return Tile(values[inside], undefined)

    instruction(core, result, rest, compute)


@CALLS(r"flip_1d_\w+")
def flip(core: Core, x: MemRef, result: MemRef) -> None:
    """Gather/Flip1D.cpp. It steps through the result with the source's stride."""
    _move(core, x, result._replace(sizes=x.sizes, strides=x.strides), (), np.flip)


@CALLS(r"interleave_1d_\w+")
def interleave(core: Core, a: MemRef, b: MemRef, result: MemRef, *rest: Any) -> None:
    """Interleave/Interleave1D.cpp."""

    def compute() -> Tile:
        tiles = [numbers(core, x, a) for x in (a, b)]
        marks = [np.broadcast_to(x is not None and x, a.sizes) for _, x in tiles]
        return Tile(np.stack([x for x, _ in tiles], 1).ravel(), np.stack(marks, 1).ravel())

    instruction(core, result._replace(sizes=(2 * a.sizes[0],)), rest, compute)


@CALLS(r"deinterleave_channel_(?P<channel>[01])_from_(?P<of>[2n])_channels_\dd_\w+")
def deinterleave(core: Core, x: MemRef, result: MemRef, channel: str, of: str) -> None:
    """Deinterleave/Deinterleave*.cpp. Without a count of channels, the sizes give it."""
    step = x.strides[-1] * (2 if of == "2" else x.sizes[-1] // (result.sizes[-1] or 1))
    picked = x.at(x.offset + int(channel) * x.strides[-1], result.sizes, (*x.strides[:-1], step))
    _move(core, picked, result, (), np.asarray)


@CALLS(r"sort_1d_\w+")
def sort(core: Core, x: MemRef, result: MemRef, *rest: Any) -> None:
    """Sort/Sort1D.cpp."""

    def compute() -> Tile:
        values, undefined = numbers(core, x, x)
        return Tile(np.sort(values)[:: -1 if rest[-1] else 1], _along(undefined, 0))

    instruction(core, result, rest, compute)


@CALLS(
    r"reduce_(?P<op>max|min)_with_index_(?P<tie>left|right)"
    r"_(?P<given>with_specified_index_)?(?P<axes>a?ra?)_\w+"
)
def reduce_with_index(
    core: Core, x: MemRef, *rest: Any, op: str, tie: str, given: str | None, axes: str
) -> None:
    """Reduction/Reduce*_With_Index.cpp. Of equal values, `tie` says which one's index is kept."""
    best, where, *scratch = rest[1:] if given else rest
    axis, found = axes.index("r"), []

    def compute() -> Tile:
        values, undefined = numbers(core, x, x)
        search = np.argmax if op == "max" else np.argmin
        places = search(values if tie == "left" else np.flip(values, axis), axis, keepdims=True)
        places = places if tie == "left" else x.sizes[axis] - 1 - places
        labels = np.take_along_axis(numbers(core, rest[0], x)[0], places, axis) if given else places
        found.append(Tile(labels.astype(np.int32), _along(undefined, axis)))
        return Tile(np.take_along_axis(values, places, axis), found[0].undefined)

    instruction(core, best, scratch, compute)
    for tile in found:
        core.write(where, tile)
