"""A small causal transformer and its training loop, with the attention function left open."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ascend_attn import flash_attention, flash_attention_varlen

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Causal attention on [B, S, H, D] tensors."""
VOCABULARY = 64
_HEAD_DIM = 64


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = flash_attention(q, k, v, causal=True, layout="BSHD")
    return out


def packed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    batch, length = q.shape[:2]
    cu = torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=q.device)
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out: Tensor = flash_attention_varlen(q, k, v, cu, cu, causal=True)
    return out.view(batch, length, *q.shape[1:])


class _Layer(nn.Module):
    def __init__(self, heads: int, attend: Attend) -> None:
        super().__init__()
        width = heads * _HEAD_DIM
        self.heads, self.attend = (heads, heads // 2, heads // 2), attend
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, _HEAD_DIM)).split(self.heads, 2)
        x = x + self.out(self.attend(q, k, v).flatten(2))
        return x + self.mlp(x)


def _tokens(batch: int, length: int, generator: torch.Generator) -> Tensor:
    """Random tokens that repeat after a quarter of the length, with a tenth of them replaced.

    Only attention can predict one, so a loss under log(VOCABULARY) shows that it has been learnt.
    """
    shape = batch, length + 1
    motif = torch.randint(VOCABULARY, (batch, length // 4), generator=generator)
    noise = torch.randint(VOCABULARY, shape, generator=generator)
    replaced = torch.rand(shape, generator=generator) < 0.1
    return torch.where(replaced, noise, motif.repeat(1, 5)[:, : length + 1])


def losses(
    attend: Attend,
    device: torch.device,
    dtype: torch.dtype,
    *,
    steps: int,
    batch: int = 32,
    length: int = 200,
    heads: int = 4,
) -> Tensor:
    """The loss at each step, from the same weights and data every time. 16 bits means autocast."""
    torch.manual_seed(0)
    width, data = heads * _HEAD_DIM, torch.Generator().manual_seed(1)
    words, places = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)
    layers = [_Layer(heads, attend) for _ in range(2)]
    body = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
    model = nn.ModuleList([words, places, body]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    found = []
    for _ in range(steps):
        tokens = _tokens(batch, length, data).to(device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits = body(words(tokens[:, :-1]) + places.weight)
        loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found).cpu()
