"""Tiny models, written in the ways that plans must cope with. Each gives a model and `batch(step, rows)`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH, HEADS, LENGTH = 40, 32, 4, 8


def tokens(step, rows):
    return torch.randint(WORDS, (rows, LENGTH), generator=torch.Generator().manual_seed(step))


def text(step, rows):
    return (tokens(step, rows), tokens(step + 100, rows)), {}


def from_transformers(family, **settings):
    """Its labels are padded. Each pair of rows has as many, since ranks' losses are averaged."""
    import transformers

    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2, "vocab_size": WORDS}
    config = getattr(transformers, f"{family}Config")(**sizes | settings, initializer_range=0.2)
    kind = transformers.AutoModelForMaskedLM if family == "Bert" else transformers.AutoModelForCausalLM

    def batch(step, rows):
        mask = torch.ones(rows, LENGTH, dtype=torch.long)
        mask[::2, -2:] = step % 2  # so a mask is built in some steps and not in others
        ids = tokens(step, rows)
        lengths = torch.tensor([8, 1, 7, 2, 6, 3, 5, 4])
        labels = ids.masked_fill(torch.arange(LENGTH) >= lengths[:rows, None], -100)
        return (), {"input_ids": ids, "labels": labels, "attention_mask": mask}

    return kind.from_config(config), batch


def llama(**settings):
    """Its heads are as wide as its sequence is long, which invites a split along the wrong dimension."""
    return from_transformers("Llama", **{"intermediate_size": 48, "num_key_value_heads": 2} | settings)


def llama_with_four_keys():
    return llama(num_key_value_heads=4)


def qwen():
    """Tied embeddings, and a norm between the projections and attention."""
    return from_transformers(
        "Qwen3", intermediate_size=48, num_key_value_heads=2, head_dim=12, tie_word_embeddings=True
    )


def gpt2():
    return from_transformers(
        "GPT2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0
    )


def bert():
    return from_transformers(
        "Bert", intermediate_size=48, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )


class Attention(nn.Module):
    """One projection for three, a count of heads, and positions that it counts itself."""

    def __init__(self, heads):
        super().__init__()
        self.n_head = heads
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = self.qkv(x).view(rows, length, 3, self.n_head, -1).permute(2, 0, 3, 1, 4)
        k = k * torch.arange(length, device=x.device).cos()[:, None]
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, heads=HEADS, between=nn.GELU):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(heads)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), between(), nn.Linear(64, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Language(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.embedding, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList(blocks)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids, targets=None):
        logits = self.head(self.body(self.embedding(ids) + self.positions)) / 8
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def handwritten(heads=HEADS):
    """Its second MLP has a softmax across the features that a pair would split."""
    return Language([Block(heads), Block(heads, lambda: nn.Softmax(-1))]), text


def encoder():
    layers = (nn.TransformerEncoderLayer(WIDTH, HEADS, 48, dropout=0, batch_first=True) for _ in range(2))
    return Language(layers), text


class Residual(Language):
    def body(self, x):
        for block in self.blocks:
            x = x + block(x).tanh()
        return x


def residual():
    """The model's own loop reads each block's input and output."""
    return Residual([Block(), Block()]), text


class Conditioned(Language):
    def body(self, x):
        condition = x.mean(1, keepdim=True)
        for block in self.blocks:
            x = block(x, condition)
        return x * condition


class Modulated(Block):
    def forward(self, x, condition):
        return super().forward(x * condition.tanh())


def conditioned():
    """A second tensor reaches every block, and the end."""
    return Conditioned([Modulated(), Modulated()]), text


class Checkpointed(Language):
    def body(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def checkpointed():
    return Checkpointed([Block(), Block()]), text


class Skipping(Language):
    def body(self, x):
        return x + super().body(x)


def skipping():
    return Skipping([Block(), Block()]), text


def mlp():
    """It returns no loss."""
    layers = nn.Linear(6, 16), nn.ReLU(inplace=True), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)

    def batch(step, rows):
        return (torch.randn(rows, 6, generator=torch.Generator().manual_seed(step)),), {}

    return nn.Sequential(*layers), batch


def vit():
    import timm

    def batch(step, rows):
        return (torch.randn(rows, 3, 4, 12, generator=torch.Generator().manual_seed(step)),), {}

    sizes = {"img_size": (4, 12), "patch_size": 4, "embed_dim": WIDTH, "depth": 2, "num_heads": HEADS}
    return timm.models.VisionTransformer(**sizes, num_classes=3), batch
