"""vLLM's plugin entry point.

vLLM calls this in every process, whether or not the user wants ascend-attn. It lives outside the
package so that nothing is imported until they ask. An import that then fails stops the start-up,
whereas vLLM only logs one that fails while it loads an entry point.
"""

import os

VARIABLE = "VLLM_USE_ASCEND_ATTN"


def load() -> None:
    value = os.environ.get(VARIABLE, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE} is {value!r}; accepted: 0 or 1")
    if value == "1":
        from ascend_attn.integrations.vllm.plugin import install

        install(VARIABLE)
