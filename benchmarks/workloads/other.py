"""Workloads of other families than those in standard.py. Run `make bench ARGS='--workloads <this file>'`."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.harness.workload_file import Built, Loss
from benchmarks.workloads.standard import timm_classifier


class UNet(nn.Module):
    def __init__(self, rank: int, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        convolution = nn.Conv2d if rank == 2 else nn.Conv3d

        def block(inputs: int, outputs: int) -> nn.Module:
            layers = [
                (convolution(width, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())
                for width in (inputs, outputs)
            ]
            return nn.Sequential(*layers[0], *layers[1])

        self.pool = nn.MaxPool2d(2) if rank == 2 else nn.MaxPool3d(2)
        self.enlarge = nn.Upsample(scale_factor=2, mode="bilinear" if rank == 2 else "trilinear")
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(
            block(widths[level] + widths[level + 1], widths[level]) for level in range(len(widths) - 1)[::-1]
        )
        self.head = convolution(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = []
        for level, block in enumerate(self.down):
            x = block(self.pool(x) if level else x)
            skipped.append(x)
        for block, skip in zip(self.up, skipped[-2::-1], strict=True):
            x = block(torch.cat([self.enlarge(x), skip], 1))
        return self.head(x)


def segmenter(widths: tuple[int, ...], size: int, pixels: tuple[int, ...], device: str) -> Built:
    def batch() -> Loss:
        x = torch.randn(size, 3, *pixels, device=device)
        y = torch.randint(4, (size, *pixels), device=device)
        return lambda net: F.cross_entropy(net(x), y)

    return UNet(len(pixels), widths, 4), batch


def unet(scale: int, device: str) -> Built:
    return segmenter((32, 64, 128), 4 * scale, (96, 96), device)


def unet_3d(scale: int, device: str) -> Built:
    return segmenter((16, 32, 64), scale, (32, 32, 32), device)


def resnet18(scale: int, device: str) -> Built:
    return timm_classifier("resnet18", 16 * scale, 128, device)


def convnext(scale: int, device: str) -> Built:
    return timm_classifier("convnext_atto", 16 * scale, 160, device)


def t5(scale: int, device: str) -> Built:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=8000,
        d_model=256,
        d_kv=32,
        d_ff=1024,
        num_layers=3,
        decoder_start_token_id=0,
        use_cache=False,
    )

    def batch() -> Loss:
        ids, labels = (torch.randint(8000, (8 * scale, length), device=device) for length in (192, 64))
        return lambda net: net(input_ids=ids, labels=labels).loss

    return T5ForConditionalGeneration(config), batch


WORKLOADS = [unet, unet_3d, resnet18, convnext, t5]
