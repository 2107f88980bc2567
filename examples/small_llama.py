"""A small Llama, and text for it: the bytes of Python's language reference, which ships with Python."""

from functools import cache
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, WIDTH, HIDDEN, HEAD_WIDTH, LAYERS = 256, 128, 352, 32, 2
LENGTH = 128


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary position embedding."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (
            f(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.mlp_norm, self.mlp = nn.RMSNorm(WIDTH), SwiGLU()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        pairs = HEAD_WIDTH // 2
        angles = torch.outer(torch.arange(LENGTH), 10_000 ** (-torch.arange(pairs) / pairs))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        """Returns the loss, or the logits if there are no targets."""
        x = self.embedding(x)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = self.head(self.norm(x))
        return logits if targets is None else loss_of(logits, targets)


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def seeded_model(device: torch.device | str) -> LanguageModel:
    """Builds the model, with the same weights in every process."""
    torch.manual_seed(0)
    return LanguageModel().to(device)


def batch(step: int, size: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Returns tokens and their successors. They depend on the step alone, so a run can resume anywhere."""
    passages = _text().unfold(0, LENGTH + 1, 1)
    chosen = passages[torch.randint(len(passages), (size,), generator=torch.Generator().manual_seed(step))]
    return chosen[:, :-1].contiguous().to(device), chosen[:, 1:].contiguous().to(device)


@cache
def _text() -> Tensor:
    return torch.tensor(list("\n".join(topics.values()).encode()))
