"""The timeline's constants. Change one only on evidence from the vendor or from a measurement.

Unless a constant says otherwise, it is from the A2/A3 cost model in hw-native-sys/pto-isa, whose
vector figures were measured on a 910B3. bench/calibrate.py fits the fitted ones, and
docs/timeline.md names the measurements.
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
    """Bandwidths are in bytes per second for one core, and times are in cycles unless named."""

    gm_to_ub: float = 100.9 * _GIB
    ub_to_gm: float = 188.46 * _GIB
    gm_to_l1: float = 135 * _GIB
    l1_to_l0a: float = 441 * _GIB
    l1_to_l0b: float = 220.5 * _GIB
    l1_fill: float = 32 * _GIB
    l0c_to_gm: float = 144 * _GIB
    """86 bytes a cycle, CANN's `l2_write_rate`. Published values run from 70 to about 200 GiB/s."""
    hand_over: float = 375
    """From setting a cross-core flag until the other core sees it, on an idle chip. Fitted."""
    latency: float = 170
    """A round trip to the L2 cache: the 95 ns that a scalar load was measured to take on a miss."""
    issue: float = 20
    """The scalar work inside one library call. Assumed."""
    scalar_op: float = 1
    """One scalar operation, flag or barrier of the kernel's own code. Assumed."""
    scalar_element: float = 10
    """One element from the unified buffer or the scalar cache. Measured: 6 ns for the cache."""

    launch_seconds: float = 4.25e-6
    """What a launch takes on the device, apart from its programs. Fitted."""
    flag_seconds: float = 19e-9
    """The chip passes one cross-core flag in this time, whichever core sets it. Fitted."""
    l2_over_hbm: float = 5
    """The shared cache's bandwidth, against HBM's (`l2BW` in Huawei's ops-transformer)."""
    hbm_share: float = 0.91
    """The share of HBM's peak that reads alone, or writes alone, can reach. Fitted."""
    hbm_turn: float = 0.55
    """The bytes' worth of time that HBM loses for each byte read while one is written. Fitted."""
    hbm_overlap: float = 2.25
    """The order of the norm that joins the cores' time and HBM's: 1 adds them. Fitted."""


FAST = Rates(l0c_to_gm=200 * _GIB, hand_over=250)
SLOW = Rates(l0c_to_gm=70 * _GIB, hand_over=1000)
"""The ends of the range that is given with a modelled time. They vary the disputed constants."""
