"""The calls through which programs take turns, as the atomics that the hardware lacks do."""

from ascend_attn.tools.emulator.core import Core
from ascend_attn.tools.emulator.faults import EmulationError
from ascend_attn.tools.emulator.library.symbols import CALLS
from ascend_attn.tools.emulator.memory import MemRef, Tile


def _turn(core: Core, by_core: str | None) -> int:
    return 2 * core.program + core.sub_block if by_core else core.program


@CALLS(r"sync_block_lock(?P<by_core>_with_subblock)?")
def lock(core: Core, variable: MemRef, by_core: str | None) -> None:
    """SyncBlockLock.cpp. The variable holds the number of the program whose turn it is."""
    if (turn := int(variable.get().values[0])) != _turn(core, by_core):
        raise EmulationError("deadlock", f"the lock stays at turn {turn}")
    core.acquired.add(variable.address)


@CALLS(r"sync_block_unlock(?P<by_core>_with_subblock)?")
def unlock(core: Core, variable: MemRef, by_core: str | None) -> None:
    """SyncBlockLock.cpp."""
    core.release(variable.address)
    variable.put(Tile(_turn(core, by_core) + 1))


@CALLS(r"free_lock_var(?P<by_core>_with_subblock)?")
def pass_turn(core: Core, variable: MemRef, by_core: str | None) -> None:
    """SyncBlockLock.cpp. A program that took no turn lets the next one have its own."""
    core.pipes.barrier_all()
    if variable.get().values[0] <= core.program:
        lock(core, variable, by_core)
        unlock(core, variable, by_core)
