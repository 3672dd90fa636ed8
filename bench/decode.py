"""Decode through the SDPA drop-in and through transformers, against PyTorch's SDPA.

python bench/decode.py               # on an NPU or a GPU
python bench/decode.py --modelled    # an Ascend 910B3's modelled time, on any machine
"""

import argparse
import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_attn import devices, paged_attention, testing
from ascend_attn.compat import scaled_dot_product_attention
from ascend_attn.tools import reference
from ascend_attn.tools.cli.common import table
from ascend_attn.tools.timing import device_name, median_seconds

SIZES = ((1, 32768), (1, 4096), (8, 8192))
"""Batch and keys, at 32/8 heads and D128."""
Call = Callable[[], Tensor]


def calls(batch: int, keys: int, mask: str, device: torch.device) -> tuple[Call, Call, Call]:
    """The drop-in, SDPA and `paged_attention`. The last takes no mask."""
    q = torch.randn(batch, 32, 1, 128, dtype=torch.bfloat16, device=device)
    k, v = torch.randn(2, batch, 8, keys, 128, dtype=q.dtype, device=device)
    keep = (torch.arange(keys, device=device) >= 100).repeat(batch, 1, 1, 1)
    masks = {"none": None, "bool": keep, "float": (~keep).to(q) * torch.finfo(q.dtype).min}
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=device)
    return (
        functools.partial(scaled_dot_product_attention, q, k, v, masks[mask], enable_gqa=True),
        functools.partial(F.scaled_dot_product_attention, q, k, v, masks[mask], enable_gqa=True),
        functools.partial(paged_attention, *(x.transpose(1, 2) for x in (q, k, v)), lengths),
    )


def wall_seconds(call: Callable[[], Any], device: torch.device, repeats: int = 1) -> float:
    """Per call, with the host's time."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def drop_in(device: torch.device) -> str:
    rows = []
    for batch, keys in ((1, 256), *SIZES):
        for mask in ("none", "bool", "float"):
            ours, theirs, _ = calls(batch, keys, mask, device)
            if not reference.relative_error(ours(), theirs().double()) < 0.01:
                raise SystemExit(f"B{batch} with {keys} keys and mask {mask} gives a wrong result")
            cold = [median_seconds(call, device, budget_s=0.005) for call in (ours, theirs)]
            in_loop = [wall_seconds(call, device, 50) for call in (ours, theirs)]
            row = [f"B{batch}, {keys} keys", mask]
            for a, b in (cold, in_loop):
                row += [f"{a * 1e6:.0f}", f"{b * 1e6:.0f}", f"{b / a:.2f}x"]
            rows.append(row)
    heads = ["cold cache, us", "SDPA", "speed", "in a loop, us", "SDPA", "speed"]
    return table(["32/8 heads, D128", "mask", *heads], rows)


def generate(device: torch.device, prompt: int = 512, steps: int = 32) -> str:
    from transformers import LlamaConfig, LlamaForCausalLM

    from ascend_attn.integrations.transformers import register

    register()
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "vocab_size": 4096}
    config = LlamaConfig(
        **sizes, num_hidden_layers=16, num_attention_heads=16, num_key_value_heads=4
    )
    with device:
        model: Any = LlamaForCausalLM(config).to(torch.bfloat16).eval()
    rows = []
    for batch, padding in ((1, 0), (4, 0), (4, 100)):
        tokens = torch.randint(3, config.vocab_size, (batch, prompt), device=device)
        mask = torch.ones_like(tokens)
        mask[0, :padding] = 0
        lengths = {"min_new_tokens": steps, "max_new_tokens": steps}
        run = functools.partial(
            model.generate, tokens, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths
        )
        times: dict[str, list[float]] = {"ascend_attn": [], "sdpa": []}
        for name in [*times] * 4:  # The first round compiles.
            model.set_attn_implementation(name)
            times[name].append(wall_seconds(run, device))
        ours, theirs = (min(x) / steps for x in times.values())
        cells = f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}x"
        rows.append([f"B{batch}" + ", padded" * bool(padding), *cells])
    return table(["generate, 16 layers", "ms per token", "SDPA", "speed"], rows)


def modelled() -> str:
    rows = []
    for batch, keys in SIZES:
        for mask in ("none", "bool", "float"):
            call, _, paged = calls(batch, keys, mask, torch.device("cpu"))
            if mask == "none":
                theirs = testing.modelled_time(paged)
            ours = testing.modelled_time(call)
            cells = f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{ours / theirs:.2f}"
            rows.append([f"B{batch}, {keys} keys", mask, *cells])
    return table(["32/8 heads, D128", "mask", "modelled us", "paged_attention", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Benchmark decode through the drop-ins.")
    parser.add_argument("--modelled", action="store_true", help="use the Ascend timeline")
    if parser.parse_args().modelled:
        print(modelled())
        return
    device = devices.best()
    if device.type == "cpu":
        parser.error("measuring needs an NPU or a GPU; --modelled needs neither")
    print(f"{device_name(device)}, torch {torch.__version__}\n\n{drop_in(device)}\n", flush=True)
    has_models = importlib.util.find_spec("transformers") is not None
    print(generate(device) if has_models else "generate is left out: it needs transformers")


if __name__ == "__main__":
    main()
