"""What the framework examples share: their flags, data that needs no download, and a record of the steps."""

import argparse
import json
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def flags(description: str | None, model: str | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, epilog="AGSPEED_DISABLE=1 gives eager's run.")
    if model:
        parser.add_argument("--model", default=model, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="write each step's loss and seconds here")
    return parser.parse_args()


def autocast(device: str, precision: str) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device, dtype, precision != "fp32")


def paragraphs() -> list[str]:
    """The text comes from Python's language reference."""
    found = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return list(dict.fromkeys(paragraph for paragraph in found if 200 < len(paragraph) < 600))


def token_blocks(tokenizer: Any, length: int) -> Tensor:
    tokens = torch.tensor([token for ids in tokenizer(paragraphs())["input_ids"] for token in ids])
    return tokens.unfold(0, length, length).contiguous()


class Digits(torch.utils.data.Dataset):
    """Serves scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak), enlarged."""

    def __init__(self, pixels: int) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        self.images, self.labels = torch.tensor(digits.images).float() / 8 - 1, torch.tensor(digits.target)
        self.pixels = pixels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image = F.interpolate(self.images[index][None, None], self.pixels, mode="bilinear")[0]
        return {"pixel_values": image.repeat(3, 1, 1), "labels": self.labels[index]}


class Steps:
    def __init__(self) -> None:
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self._last = time.perf_counter()

    def add(self, loss: float) -> None:
        before, self._last = self._last, time.perf_counter()
        self.losses.append(loss)
        self.seconds.append(self._last - before)

    def finish(self, path: Path | None) -> None:
        half = len(self.losses) // 2
        loss, seconds = statistics.mean(self.losses[half:]), statistics.median(self.seconds[half:])
        print(f"loss {self.losses[0]:.3f} at first; then {loss:.3f}, at {seconds * 1e3:.0f} ms a step")
        if path:
            path.write_text(json.dumps({"losses": self.losses, "seconds": self.seconds}))
