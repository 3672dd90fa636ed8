"""Running a test's vLLM in a process of its own, since vLLM patches torch and has one platform."""

import contextlib
import functools
import importlib
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

# Without these, vLLM looks outside the machine for its address and sends usage statistics.
LOCAL = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def require(package):
    if importlib.util.find_spec(package) is None:
        missing = pytest.fail if os.environ.get("ASCEND_ATTN_REQUIRE_VLLM") else pytest.skip
        missing(f"needs {package}; see scripts/setup-vllm")


def _start(variables):
    os.environ.update(variables)


def _call(module, function, *args, **kwargs):
    return getattr(importlib.import_module(module), function)(*args, **kwargs)


@contextlib.contextmanager
def worker(module, folder, **variables):
    """Yields `call(function, ...)`, which runs a function of `module` and raises what it raises."""
    variables = LOCAL | {"VLLM_USE_ASCEND_ATTN": "1", "VLLM_CACHE_ROOT": str(folder)} | variables
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, functools.partial(_start, variables)) as pool:
        yield lambda *args, **kwargs: pool.submit(_call, module, *args, **kwargs).result(600)
