"""The suite runs on this machine's NPU or GPU, or else in the interpreter.

A test that takes the `backend` fixture also runs on the emulator, and on a CPU also with NVIDIA's
tile primitives. The emulator needs a compilation per kernel variant, so only a sample of those
tests runs without `--slow`.
"""

import contextlib
import functools
import hashlib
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
from ascend_attn.testing import emulate
from ascend_attn.tiles.vendor import FOR_ASCEND
from ascend_attn.tools.toolchain.install import ToolchainError, find_compiler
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
        help="fail, and do not skip, when the Ascend toolchain is missing",
    )
    parser.addoption(
        "--require-triton-3-6",
        action="store_true",
        help="stop, and do not skip tests, when Triton is not upstream's 3.6 or later",
    )


def pytest_configure(config):
    has_it = "nvidia" in triton.backends.backends and cuda_target(90, 1).lowering.assembly
    if config.getoption("--require-triton-3-6") and not has_it:
        raise pytest.UsageError(f"{triton.__file__} is not upstream Triton 3.6 or later")


def _sampled(item, one_in):
    """Whether a test is in a sample. Adding or moving other tests never changes the answer."""
    return int(hashlib.sha256(item.nodeid.encode()).hexdigest(), 16) % one_in == 0


def _is_emulated(item):
    return hasattr(item, "callspec") and item.callspec.params.get("backend") == "emulated"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The short pass is what depends on the versions of torch and Triton, and a sample."""
    for item in items:
        sensitive = item.path.stem in ("test_ops", "test_interpreter", "test_nvidia_builds")
        if sensitive or _sampled(item, 12):
            item.add_marker("short")
        if _is_emulated(item) and not _sampled(item, 13):
            item.add_marker("slow")


def _missing_for_ascend():
    try:
        find_compiler()
    except ToolchainError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    marked = item.get_closest_marker
    if marked("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")
    if marked("emulated") and not (
        item.config.option.slow or "emulated" in item.config.option.markexpr
    ):
        pytest.skip("needs -m emulated or --slow")
    if marked("ascend") and (why := _missing_for_ascend()):
        (pytest.fail if item.config.getoption("--require-ascend") else pytest.skip)(why)
    if _is_emulated(item) and DEVICE.type != "cpu":
        pytest.skip("the emulator stands in for a device, and this machine has one")
    if marked("upstream") and "nvidia" not in triton.backends.backends:
        pytest.skip("needs upstream Triton")
    if marked("triton_ascend_3_6") and not (FOR_ASCEND and triton.__version__.startswith("3.6")):
        (pytest.fail if "triton_ascend_3_6" in item.config.option.markexpr else pytest.skip)(
            "needs Triton-Ascend 3.6"
        )
    if marked("accelerator") and DEVICE.type == "cpu":
        pytest.skip("needs an NPU or a GPU")
    if marked("models") and importlib.util.find_spec("transformers") is None:
        pytest.skip("needs transformers")


@functools.cache
def _backend(name):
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

    def poisoning(empty):
        def poisoned(*args, **kwargs):
            x = empty(*args, **kwargs)
            if type(x) is torch.Tensor and not x.is_meta:
                x.fill_(math.nan if x.is_floating_point() else 0x55)
            return x

        return poisoned

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    guards = torch._C._dynamo.guards
    monkeypatch.setattr(guards, "_empty_strided_cuda", poisoning(guards._empty_strided_cuda))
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
        pytest.param("emulated", marks=pytest.mark.ascend),
    ]
)
def backend(request, _isolated):
    if request.param == "default":
        yield request.param
    else:
        with emulate() if request.param == "emulated" else devices.using(_backend("nvidia")):
            yield request.param
