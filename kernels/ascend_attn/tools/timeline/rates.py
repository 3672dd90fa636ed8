"""The timeline's constants. Change one only on evidence from the vendor or from a measurement.

Unless a constant says otherwise, it is from the A2/A3 cost model in hw-native-sys/pto-isa, whose
vector figures were measured on a 910B3.
"""

from dataclasses import dataclass

_GIB = 2**30

VECTOR_CYCLES = {
    "add": (2.11, 24),
    "sub": (2.11, 24),
    "mul": (2.3, 25),
    "div": (4.03, 31),
    "max": (2.01, 23),
    "min": (2.01, 23),
    "adds": (1, 31),
    "muls": (1, 26),
    "maxs": (1, 23),
    "mins": (1, 30),
    "abs": (1, 29),
    "exp": (2, 31),
    "ln": (2, 33),
    "sqrt": (2, 39),
    "sel": (2, 27),
    "cast": (2, 32),
    "copy": (1, 24),
    "fold sum": (7, 46),
    "other": (2, 20),
}
"""An instruction's cycles for each 256 bytes, and its fixed cycles."""


@dataclass(frozen=True)
class Rates:
    """Bandwidths are in bytes per second for one core, and the rest is in cycles."""

    gm_to_ub: float = 100.9 * _GIB
    ub_to_gm: float = 188.46 * _GIB
    gm_to_l1: float = 135 * _GIB
    l1_to_l0a: float = 441 * _GIB
    l1_to_l0b: float = 220.5 * _GIB
    l1_fill: float = 32 * _GIB
    l0c_to_gm: float = 144 * _GIB
    """Fitted by bench/calibrate.py. Published values run from 70 to about 200 GiB/s."""
    hand_over: float = 750
    """From setting a cross-core flag until the other core sees it. Fitted by bench/calibrate.py."""
    l2_over_hbm: float = 5
    """The shared cache's bandwidth, against HBM's (`l2BW` in Huawei's ops-transformer)."""
    issue: float = 20
    """The scalar work around one library call. Assumed."""
    scalar_element: float = 10
    """One element in the scalar unit, from the unified buffer or global memory. Assumed."""
