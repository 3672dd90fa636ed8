"""A machine with an NPU, as the gate sees it: the stand-in driver, with a real NPU's rules."""

import dataclasses
import os
import time

import pytest
import torch
import triton
import triton.language as tl

from ascend_attn import devices
from ascend_attn.config.shapes import ShapeClass
from ascend_attn.devices import ascend, gate
from ascend_attn.tools import isolation
from ascend_attn.tools.cli import check
from ascend_attn.tools.toolchain.parts import PARTS
from ascend_attn.tools.toolchain.standin import StandInNpu
from ascend_attn.tools.workloads.base import Workload

OWN_SYNC = {"disable_auto_inject_block_sync": True}
_serve = isolation._serve


class HostNpu(StandInNpu):
    """It hangs in a hand-scheduled kernel if the environment has HANGS."""

    stack = ascend.AscendDevice.stack
    allows_scheduled = ascend.AscendDevice.allows_scheduled

    def __init__(self, part="Ascend910B3", cann="9.1.0"):
        super().__init__(PARTS[part])
        self.driver.get_cann_version = {"CANN": cann}.get

    def on_launch(self, launch):
        super().on_launch(launch)
        if "HANGS" in os.environ and launch.source.options["disable_auto_inject_block_sync"]:
            time.sleep(3600)


def install(patch):
    """Make CPU tensors go to a `HostNpu`, and keep the doctor out of `check`."""
    npu = HostNpu()
    patch.setattr(devices, "of", lambda device: npu)
    patch.setattr(check, "examine", list)
    return npu


def serve(*arguments):
    """A worker on that machine."""
    install(pytest.MonkeyPatch())
    _serve(*arguments)


@triton.jit
def touch(x_ptr):
    tl.store(x_ptr, 0.0)


@dataclasses.dataclass(frozen=True)
class Toy(Workload):
    """Launches as a hand-scheduled case does, and then claims the error that it was given."""

    op: str
    claimed: float = 0.5
    can_serve: bool = True

    @property
    def shape(self):
        return ShapeClass(self.op, "bf16", 128, "none", "long")

    def prepare(self, device, values=True):
        def call():
            with gate.using("scheduled"):
                options = OWN_SYNC if self.can_serve and gate.setting() == "scheduled" else {}
                devices.of(device).bind(touch, "cube", options)(x=torch.empty(1))

        return call

    def error(self, device):
        self.prepare(device)()
        return self.claimed

    def small(self):
        return self

    def peer(self, device):
        return "the vendor's", lambda: time.sleep(0.001)
