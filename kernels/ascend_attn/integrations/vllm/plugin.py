"""Making vLLM's platform choose our backend.

Registering a backend is not enough: vllm-ascend resets `--attention-backend`, and the CPU platform
ignores it. So the platform's own choice is replaced.
"""

import importlib.metadata
from typing import Any

from packaging.version import Version

# Neither project keeps its backend interface from one minor release to the next.
RELEASE = (0, 35)


def check_release(package: str) -> None:
    found = importlib.metadata.version(package)
    if Version(found).release[:2] != RELEASE:
        raise RuntimeError(
            f"{package} is {found}; ascend-attn's backend accepts {RELEASE[0]}.{RELEASE[1]}.x"
        )


def install(variable: str) -> None:
    """Send this process's decoder attention to ascend-attn; `variable` is what asked for it."""
    check_release("vllm")
    from vllm import envs
    from vllm.logger import init_logger
    from vllm.platforms import current_platform

    device = current_platform.device_type
    if current_platform.device_name not in ("npu", "cuda", "cpu"):
        raise RuntimeError(
            f"vLLM's platform is {current_platform.device_name!r}; ascend-attn's backend accepts "
            "npu, cuda and cpu"
        )
    if device == "npu":
        check_release("vllm-ascend")

    def choose(selected_backend: Any, attn_selector_config: Any, **_: Any) -> str:
        # Imported late, since vllm-ascend's modules expect its patches to be in place.
        if device == "npu":
            from ascend_attn.integrations.vllm.npu import AscendAttnNpuBackend as Backend
        else:
            from ascend_attn.integrations.vllm.backend import (  # type: ignore[assignment]
                AscendAttnBackend as Backend,
            )

        if reasons := Backend.refusals(attn_selector_config):
            raise ValueError(
                f"ascend-attn cannot serve this configuration: {'; '.join(reasons)}. "
                f"Unset {variable} to use the platform's own attention."
            )
        init_logger("vllm.ascend_attn").info_once("Using the ascend-attn attention backend.")
        return f"{Backend.__module__}.{Backend.__name__}"

    type(current_platform).get_attn_backend_cls = staticmethod(choose)
    # vLLM's variables are part of the key of its compile cache, whose graphs depend on the backend.
    envs.environment_variables[variable] = lambda: True
