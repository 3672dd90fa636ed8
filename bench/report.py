"""The tables and the plot of a speed.json."""

import argparse
import importlib.util
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

from ascend_attn.tools.cli.common import table

Rows = list[dict[str, Any]]
_COLOURS = {
    "flash": "#0b62c4",
    "fast": "#6fb1f5",
    "cuDNN SDPA": "#2e8b57",
    "FlexAttention": "#d9822b",
    "flash SDPA": "#777777",
}


def _label(row: dict[str, Any]) -> str:
    return "B{} H{} S{} D{}".format(*row["shape"]) + " causal" * row["causal"]


def _by_kernel(rows: Rows) -> dict[str, dict[str, dict[str, Any]]]:
    found: dict[str, dict[str, dict[str, Any]]] = {}
    for row in rows:
        found.setdefault(row["kernel"], {})[_label(row)] = row
    return found


def _single(rows: Rows) -> str:
    kernels = _by_kernel(rows)
    base = kernels["flash SDPA"]

    def cell(row: dict[str, Any] | None) -> str | None:
        if row is None:
            return None
        speed = base[_label(row)]["ms"] / row["ms"]
        return f"{row['tflops']:.0f}, {speed:.2f}x, {row['error']:.2%}"

    body = [
        [name, *(cell(results.get(label)) for label in base)] for name, results in kernels.items()
    ]
    return table(["TFLOP/s, speed against flash SDPA, error", *base], body)


def _grid(rows: Rows) -> str:
    kernels = _by_kernel(rows)
    ours = kernels["flash"]
    body = [
        [label, *(f"{results[label]['tflops']:.0f}" for results in kernels.values())]
        for label in ours
    ]
    for name in ("flash", "fast"):
        own = kernels[name]
        means = [
            statistics.geometric_mean(r[x]["ms"] / own[x]["ms"] for x in own)
            for r in kernels.values()
        ]
        body.append([f"{name} against it, geometric mean", *(f"{mean:.2f}x" for mean in means)])
    return table(["TFLOP/s", *kernels], body)


def _plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.1), layout="constrained")
    panels = figure.subplots(1, 4, sharey=True)
    kinds = itertools.product((64, 128), (False, True))
    for panel, (dim, causal) in zip(panels, kinds, strict=True):
        shown = [r for r in results["grid"] if (r["shape"][3], r["causal"]) == (dim, causal)]
        for name, colour in _COLOURS.items():
            if not (rows := [r for r in shown if r["kernel"] == name]):
                continue
            label, width = ("ascend-attn", 2.5) if name == "flash" else (name, 1.2)
            lengths = [f"{r['shape'][2] // 1024}k" for r in rows]
            rates = [r["tflops"] for r in rows]
            panel.plot(lengths, rates, "o-", color=colour, label=label, lw=width, ms=3)
        panel.set(title=f"D={dim}" + ", causal" * causal, xlabel="sequence length")
        panel.grid(alpha=0.25)
    panels[0].set(ylabel="TFLOP/s", ylim=(0, None))
    panels[0].legend(loc="lower right", fontsize=8, ncols=2)
    figure.suptitle(
        f"Flash attention forward in bf16, measured on a GPU ({results['card']}), not on an NPU"
    )
    figure.savefig(path, dpi=110)


def write(results: dict[str, Any], folder: Path) -> None:
    print(f"{results['card']}, torch {results['torch']}, Triton {results['triton']}, bf16\n")
    print(_single(results["single"]))
    if "grid" not in results:
        return
    print(f"\n{_grid(results['grid'])}")
    print(f"\n{_single(results['head_sizes'])}")
    titles = {
        "relative": "relative speed",
        "host_us": "host time, us",
        "extra_mb": "extra memory, MB",
    }
    for key, title in titles.items():
        print(
            f"\n{table(['call', title], [[name, f'{x:.2f}'] for name, x in results[key].items()])}"
        )
    if importlib.util.find_spec("matplotlib"):
        _plot(results, folder / "speed.png")
    else:
        print("\nNo plot: matplotlib is not installed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="FILE", help="what speed.py wrote")
    path = parser.parse_args().results
    write(json.loads(path.read_text()), path.parent)


if __name__ == "__main__":
    main()
