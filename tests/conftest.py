"""The suite runs on this machine's NPU or GPU, or else in the interpreter.

A test that takes the `backend` fixture also runs on the Ascend-lowered IR, and on a CPU also with
NVIDIA's tile primitives.
"""

import contextlib
import functools
import importlib.util
import math
import os

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import HealthCheck, settings

from ascend_attn import devices
from ascend_attn.config import lookup
from ascend_attn.devices.cuda import cuda_target
from ascend_attn.tools.toolchain.install import ToolchainError, find_compiler
from ascend_attn.tools.toolchain.parts import DEFAULT_PART, PARTS
from support import lowered
from support.attention import DEVICE
from support.strict import strict

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--require-ascend",
        action="store_true",
        help="fail, and do not skip, when the Ascend toolchain or MLIR 19 is missing",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The short pass is what depends on the versions of torch and Triton, and a sample."""
    for index, item in enumerate(items):
        sensitive = item.path.stem in ("test_ops", "test_interpreter", "test_nvidia_builds")
        if sensitive or index % 12 == 0:
            item.add_marker("short")


def _missing_for_ascend(needs_mlir):
    try:
        find_compiler()
    except ToolchainError as error:
        return str(error)
    if needs_mlir and (tools := lowered.missing_tools()):
        return f"{', '.join(tools)} missing: install Debian's {lowered.PACKAGES}"
    return None


def pytest_runtest_setup(item):
    marked = item.get_closest_marker
    if marked("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")
    if (marked("ascend") or marked("lowered")) and (why := _missing_for_ascend(marked("lowered"))):
        (pytest.fail if item.config.getoption("--require-ascend") else pytest.skip)(why)
    if marked("lowered") and DEVICE.type != "cpu":
        pytest.skip("the lowered IR stands in for a device, and this machine has one")
    if marked("upstream") and "nvidia" not in triton.backends.backends:
        pytest.skip("needs upstream Triton")
    if marked("accelerator") and DEVICE.type == "cpu":
        pytest.skip("needs an NPU or a GPU")
    if marked("models") and importlib.util.find_spec("transformers") is None:
        pytest.skip("needs transformers")


@functools.cache
def _backend(name):
    if name == "lowered":
        return lowered.LoweredNpu(PARTS[DEFAULT_PART])
    if name == "nvidia":
        return strict(cuda_target(90, 6), descriptors=False, gathers=hasattr(tl, "gather"))
    return strict()


@pytest.fixture(scope="session", autouse=True)
def _own_inductor_cache(tmp_path_factory):
    """Inductor's keys leave out an op's fake, so a shared cache serves other commits' graphs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def _isolated(request, monkeypatch):
    """A fixed seed, poisoned outputs, the shipped configs, and bounds checks in the interpreter."""
    torch.manual_seed(0)
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        x = new_empty(self, *args, **kwargs)
        if type(x) is torch.Tensor and not x.is_meta:
            x.fill_(math.nan if x.is_floating_point() else 0x55)
        return x

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    monkeypatch.delenv(lookup.USER_FILE_VARIABLE, raising=False)
    on_cpu = (
        devices.using(_backend("default")) if DEVICE.type == "cpu" else contextlib.nullcontext()
    )
    with lookup.using(lookup.shipped()), on_cpu:
        yield


@pytest.fixture(
    params=[
        "default",
        *(["nvidia"] if DEVICE.type == "cpu" else []),
        pytest.param("lowered", marks=pytest.mark.lowered),
    ]
)
def backend(request, _isolated):
    if request.param == "default":
        yield request.param
    else:
        with devices.using(_backend(request.param)):
            yield request.param
