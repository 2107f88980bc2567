"""Workloads beyond classifiers and dense transformers. Run `make bench ARGS='--workloads <this file>'`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.workload_file import Built, Loss
from benchmarks.workloads.standard import language_model


class GraphNetwork(nn.Module):
    """Each layer averages its neighbours' features, as GraphSAGE does."""

    def __init__(self, width: int, depth: int, classes: int) -> None:
        super().__init__()
        self.own = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.others = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
        self.head = nn.Linear(width, classes)

    def forward(self, x: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        degree = x.new_zeros(len(x)).index_add(0, receivers, x.new_ones(len(receivers))).clamp(min=1)
        for own, others in zip(self.own, self.others, strict=True):
            heard = torch.zeros_like(x).index_add(0, receivers, x[senders]) / degree[:, None]
            x = F.dropout(F.relu(own(x) + others(heard)), 0.3, self.training)
        return self.head(x)


def graph_network(scale: int, device: str) -> Built:
    nodes = 12_000 * scale

    def batch() -> Loss:
        x, labels = torch.randn(nodes, 96, device=device), torch.randint(20, (nodes,), device=device)
        senders, receivers = torch.randint(nodes, (2, 15 * nodes), device=device)
        return lambda net: F.cross_entropy(net(x, senders, receivers), labels)

    return GraphNetwork(96, 3, 20), batch


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(16, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
            for _ in range(2)
        )
        self.of_time = nn.Linear(64, width)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return x + self.second(self.first(x) + self.of_time(time)[:, :, None, None])


class Denoiser(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.leave = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
        self.blocks = nn.ModuleList(map(Residual, (width, 2 * width, 2 * width, width)))
        self.down, self.up = nn.Conv2d(width, 2 * width, 3, 2, 1), nn.Conv2d(3 * width, width, 3, padding=1)
        self.attend = nn.MultiheadAttention(2 * width, 4, batch_first=True)

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        angles = times[:, None] * torch.logspace(0, -4, 32, device=x.device)
        time = torch.cat([angles.sin(), angles.cos()], 1)
        fine = self.blocks[0](self.enter(x), time)
        coarse = self.blocks[1](self.down(fine), time)
        tokens = coarse.flatten(2).mT
        coarse = coarse + self.attend(tokens, tokens, tokens, need_weights=False)[0].mT.reshape(coarse.shape)
        enlarged = F.interpolate(self.blocks[2](coarse, time), scale_factor=2)
        return self.leave(self.blocks[3](self.up(torch.cat([enlarged, fine], 1)), time))


def diffusion(scale: int, device: str) -> Built:
    def batch() -> Loss:
        images, noise = torch.randn(2, 8 * scale, 3, 32, 32, device=device)
        times = torch.randint(1000, (8 * scale,), device=device)
        return lambda net: F.mse_loss(net(images + noise, times), noise)

    return Denoiser(64), batch


class NextWord(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.memory = nn.LSTM(width, width, 2, dropout=0.1)

    def forward(self, text: Tensor) -> Tensor:
        logits = self.head(self.memory(self.words(text[:-1]))[0])
        return F.cross_entropy(logits.flatten(0, 1), text[1:].flatten())


def recurrent(scale: int, device: str) -> Built:
    def batch() -> Loss:
        text = torch.randint(8000, (41, 32 * scale), device=device)
        return lambda net: net(text)

    return NextWord(8000, 320), batch


def detection(scale: int, device: str) -> Built:
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    def objects(count: int) -> dict[str, Tensor]:
        centre = 100 + 120 * torch.rand(count, 2, device=device)
        reach = 20 + 70 * torch.rand(count, 2, device=device)
        labels = torch.randint(1, 10, (count,), device=device)
        return {"boxes": torch.cat([centre - reach, centre + reach], 1), "labels": labels}

    def batch() -> Loss:
        images = [torch.rand(3, 320, 320, device=device) for _ in range(4 * scale)]
        wanted = [objects(3) for _ in images]
        return lambda net: sum(net(images, wanted).values())

    return ssdlite320_mobilenet_v3_large(num_classes=10, weights_backbone=None), batch


class Volumes(nn.Module):
    """It follows nnU-Net: strided and transposed convolutions, with instance norm."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            layers = nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1)
            blocks = ((layer, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()) for layer in layers)
            return nn.Sequential(*(part for block in blocks for part in block))

        self.fine, self.coarse = stage(1, width), stage(width, 2 * width, 2)
        self.enlarge, self.joined = nn.ConvTranspose3d(2 * width, width, 2, 2), stage(2 * width, width)
        self.head = nn.Conv3d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        return self.head(self.joined(torch.cat([self.enlarge(self.coarse(fine)), fine], 1)))


def volumes(scale: int, device: str) -> Built:
    def batch() -> Loss:
        x = torch.randn(2 * scale, 1, 36, 36, 36, device=device)
        labels = torch.randint(4, (2 * scale, 36, 36, 36), device=device)
        return lambda net: F.cross_entropy(net(x), labels)

    return Volumes(16, 4), batch


class Recommender(nn.Module):
    """It embeds bags of items, and has a factorisation machine beside an MLP."""

    def __init__(self, fields: int, items: int, width: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(items, width) for _ in range(fields))
        self.deep = nn.Sequential(nn.Linear(fields * width, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, items: Tensor) -> Tensor:
        fields = torch.stack([bag(chosen) for bag, chosen in zip(self.bags, items, strict=True)], 1)
        crossed = (fields.sum(1).square() - fields.square().sum(1)).mean(1)
        return self.deep(fields.flatten(1))[:, 0] + crossed


def recommender(scale: int, device: str) -> Built:
    def batch() -> Loss:
        items = torch.randint(20_000, (16, 4096 * scale, 6), device=device)
        clicked = (torch.rand(4096 * scale, device=device) < 0.2).float()
        return lambda net: F.binary_cross_entropy_with_logits(net(items), clicked)

    return Recommender(16, 20_000, 32), batch


def experts(scale: int, device: str) -> Built:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 256, "moe_intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 6000}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}
    config = Qwen3MoeConfig(**sizes, **heads, num_experts=16, num_experts_per_tok=4, use_cache=False)
    return language_model(Qwen3MoeForCausalLM(config), (6 * scale, 192), device)


def speech(scale: int, device: str) -> Built:
    from transformers import Speech2TextConfig, Speech2TextForConditionalGeneration

    sizes = {"encoder_ffn_dim": 1024, "decoder_ffn_dim": 1024, "conv_channels": 512, "vocab_size": 5000}
    config = Speech2TextConfig(**sizes, encoder_layers=3, decoder_layers=2, use_cache=False)

    def batch() -> Loss:
        sound = torch.randn(6 * scale, 800, 80, device=device)
        words = torch.randint(4, 5000, (6 * scale, 40), device=device)
        return lambda net: net(sound, labels=words).loss

    return Speech2TextForConditionalGeneration(config), batch


WORKLOADS = [graph_network, diffusion, recurrent, detection, volumes, recommender, experts, speech]
