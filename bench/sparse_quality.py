"""The error of block-sparse attention on real tensors, in plain PyTorch on the CPU.

It reads what sparse_tensors.py saved.
"""

import argparse
import collections
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from sparse_tensors import PATCHES
from torch import Tensor

from ascend_attn import select_blocks, video_order
from ascend_attn.tools.activations import Layer
from ascend_attn.tools.cli.common import table

SHARES = (0.5, 0.3, 0.2, 0.1)
MASSES = (0.99, 0.95, 0.9)
QUERY_BLOCKS = 8  # How many are sampled per head.


class QueryBlock:
    """One head's attention for one block of queries, split by key block."""

    def __init__(self, layer: Layer, head: int, index: int, side: int) -> None:
        q, k, v = (x[0, head].float() for x in (layer.q, layer.k, layer.v))
        rows = torch.arange(index * side, (index + 1) * side)
        if layer.causal:
            k, v = k[: rows[-1] + 1], v[: rows[-1] + 1]
        scores = q[rows] @ k.T * (layer.scale or q.shape[1] ** -0.5)
        if layer.causal:
            scores[torch.arange(len(k)) > rows[:, None]] = -math.inf
        padding = -len(k) % side
        scores = F.pad(scores, (0, padding), value=-math.inf).unflatten(1, (-1, side))
        values = F.pad(v, (0, 0, 0, padding)).unflatten(0, (-1, side))
        # [queries, key blocks]. The floor keeps a product of two weights within float64.
        self.weights = scores.logsumexp(2).double().log_softmax(1).clamp(min=-300).exp()
        parts = torch.einsum("qbk,bkd->qbd", scores.softmax(2), values).double()
        exact = torch.einsum("qb,qbd->qd", self.weights, parts)
        pulls = self.weights[..., None] * (parts - exact[:, None])
        self._gram = pulls @ pulls.mT
        self.size, self.blocks = float(exact.square().sum()), scores.shape[1]

    def error(self, kept: Tensor) -> float:
        """The squared error of the output."""
        x = kept.double()
        return float(((self._gram @ x) @ x / (self.weights @ x).square()).sum().clamp(min=0))

    def _best_addition(self, kept: Tensor) -> Tensor:
        x = kept.double()
        cross = self._gram @ x
        squares = (cross @ x)[:, None] + 2 * cross + self._gram.diagonal(0, 1, 2)
        errors = (squares / ((self.weights @ x)[:, None] + self.weights).square()).sum(0)
        return errors.masked_fill(kept, math.inf).argmin()

    def best(self, start: Tensor) -> Tensor:
        """Exchange blocks, one at a time, until no exchange lowers the true error."""
        kept, is_settled = start.clone(), False
        while not is_settled:
            before = self.error(kept)
            for block in kept.nonzero()[:, 0]:
                kept[block] = False
                kept[self._best_addition(kept)] = True
            is_settled = self.error(kept) >= before * (1 - 1e-6)
        return kept


def top(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True).argsort() < count


def query_blocks(layer: Layer, side: int) -> Iterator[tuple[int, int, QueryBlock]]:
    for head in range(layer.q.shape[1]):
        for n in range(QUERY_BLOCKS):
            index = (2 * n + 1) * (layer.q.shape[2] // side) // (2 * QUERY_BLOCKS)
            yield head, index, QueryBlock(layer, head, index, side)


def measure(layer: Layer, side: int) -> dict[tuple[float, str], float]:
    """By budget and figure: the relative errors, the share of blocks kept, and their true mass."""
    options = {"causal": layer.causal, "scale": layer.scale, "block_size": (side, side)}
    masks = {x: select_blocks(layer.q, layer.k, keep=x, **options).keep for x in SHARES}  # type: ignore[arg-type]
    masks |= {x: select_blocks(layer.q, layer.k, mass=x, **options).keep for x in MASSES}  # type: ignore[arg-type]
    sums: dict[tuple[float, str], float] = collections.defaultdict(float)
    size, blocks, samples = 0.0, 0, 0
    for head, index, block in query_blocks(layer, side):
        size, blocks, samples = size + block.size, blocks + block.blocks, samples + 1
        true_mass = block.weights.mean(0)
        for budget, mask in masks.items():
            ours = mask[0, head, index, : block.blocks]
            count = int(ours.sum())
            sums[budget, "selected"] += block.error(ours)
            sums[budget, "kept"] += count
            sums[budget, "mass"] += float(true_mass[ours].sum())
            if budget in SHARES:
                start = min(ours, top(true_mass, count), key=block.error)
                sums[budget, "best"] += block.error(block.best(start))
                sums[budget, "random"] += block.error(top(torch.rand(block.blocks), count))
    totals = {"kept": blocks, "mass": samples}
    return {
        key: x / totals[key[1]] if key[1] in totals else math.sqrt(x / size)
        for key, x in sums.items()
    }


def in_tiles(layer: Layer) -> Layer:
    """DINOv2's patches in tiles of 8 by 16, and then its class token."""
    order = torch.cat([video_order(1, *PATCHES, tile=(1, 8, 16))[0] + 1, torch.tensor([0])])
    return layer._replace(q=layer.q[:, :, order], k=layer.k[:, :, order], v=layer.v[:, :, order])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=Path, default=Path("build/long-layers"), metavar="FOLDER")
    folder = parser.parse_args().layers
    if not (folder / "smollm2.pt").exists():
        parser.error(f"{folder} has no tensors; run sparse_tensors.py first")
    dinov2, whisper, smollm2 = (
        [Layer(*saved) for saved in torch.load(folder / f"{name}.pt")]
        for name in ("dinov2", "whisper", "smollm2")
    )
    cases = {
        "DINOv2, row by row": (dinov2, 128),
        "DINOv2, in tiles": ([in_tiles(layer) for layer in dinov2], 128),
        "Whisper": (whisper, 64),
        "SmolLM2": (smollm2, 128),
    }
    torch.manual_seed(0)
    by_share: list[list[str | None]] = []
    by_mass: list[list[str | None]] = []
    for name, (layers, side) in cases.items():
        found = [measure(layer, side) for layer in layers]
        mean = {key: f"{statistics.mean(x[key] for x in found):.1%}" for key in found[0]}
        for budget in (*SHARES, *MASSES):
            worst = max(x[budget, "selected"] for x in found)
            row = [
                name,
                str(budget),
                mean[budget, "kept"],
                mean[budget, "selected"],
                f"{worst:.1%}",
            ]
            if budget in SHARES:
                by_share.append([*row, mean[budget, "best"], mean[budget, "random"]])
            else:
                by_mass.append([*row, mean[budget, "mass"]])
    common = ["blocks kept", "error", "worst layer"]
    print(table(["tensors", "`keep`", *common, "best found", "random"], by_share))
    print(f"\n{table(['tensors', '`mass`', *common, 'true mass'], by_mass)}")


if __name__ == "__main__":
    main()
