"""The Ascend parts that we compile for, and their published rates.

Core counts are from AscendNPU-IR's NPUTargetSpec.td. Rates are from the device profiles of Huawei's
msmodeling, which names servers and not parts, so the mapping is inferred; it has no profile for the
910B1 or the 910B2C, which take the 910B2's. The 910B4-1 takes the 910B4's.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    name: str
    cube_cores: int
    cube_flops: float
    """In fp16 or bf16. Int8 is twice as fast."""
    cube_flops_fp32: float
    vector_flops: float
    """In fp32, counting a multiply-add as two."""
    hbm_bytes_per_s: float = 1.6 * 2**40

    @property
    def vector_cores(self) -> int:
        return 2 * self.cube_cores


PARTS = {
    part.name: part
    for part in (
        Part("Ascend910B1", 24, 376e12, 99.5e12, 11e12),
        Part("Ascend910B2", 24, 376e12, 99.5e12, 11e12),
        Part("Ascend910B2C", 24, 376e12, 99.5e12, 11e12),
        Part("Ascend910B3", 20, 313e12, 83e12, 9e12),
        Part("Ascend910B4", 20, 280e12, 75e12, 8e12, 0.8 * 2**40),
        Part("Ascend910B4-1", 20, 280e12, 75e12, 8e12, 0.8 * 2**40),
        Part("Ascend910_9362", 20, 280e12, 75e12, 8e12),
        Part("Ascend910_9372", 20, 280e12, 75e12, 8e12),
        Part("Ascend910_9381", 24, 376e12, 99.5e12, 11e12),
        Part("Ascend910_9382", 24, 376e12, 99.5e12, 11e12),
        Part("Ascend910_9391", 24, 376e12, 99.5e12, 11e12),
        Part("Ascend910_9392", 24, 376e12, 99.5e12, 11e12),
    )
}
CHECKED_PARTS = ("Ascend910B1", "Ascend910B3", "Ascend910B4", "Ascend910_9382")
DEFAULT_PART = "Ascend910B3"
