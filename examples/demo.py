"""Trains a small language model twice, eager and optimized, and compares the two.

Both runs start from the same weights and see the same batches. The text is Python's own language
reference, which ships with the interpreter, and the tokens are its bytes.
"""

import argparse
import copy
import statistics
import time

import torch
from small_llama import batch, seeded_model
from torch import Tensor, nn
from tqdm import tqdm

import agspeed_oss

TUNING_STEPS = 12  # agspeed_oss traces during these, so they are timed apart


class Run:
    """Holds a model in training, with the loss and duration of each step so far."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: Tensor, targets: Tensor) -> None:
        start = time.perf_counter()
        loss = self.model(tokens, targets)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # on a GPU, this also waits for the step
        self.seconds.append(time.perf_counter() - start)

    @property
    def step_ms(self) -> float:
        return statistics.median(self.seconds[TUNING_STEPS:]) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="training steps (default: %(default)s)")
    steps = parser.parse_args().steps
    if steps <= TUNING_STEPS:
        parser.error(f"--steps must be more than {TUNING_STEPS}, since that many go to autotuning")

    device, batch_size = ("cuda", 512) if torch.cuda.is_available() else ("cpu", 16)
    model = seeded_model(device)
    size = sum(p.numel() for p in model.parameters())
    print(f"Training {size:,} parameters on Python's documentation ({device}).")
    print("Unless the cache is warm, the first steps run eagerly while the kernels are built.")

    eager = Run(copy.deepcopy(model))
    model = agspeed_oss.optimize(model)  # the only change
    optimized = Run(model)

    # The two take turns, so that whatever else the machine is doing slows both alike.
    for step in (progress := tqdm(range(steps), unit="step")):
        tokens, targets = batch(step, batch_size, device)
        eager.step(tokens, targets)
        optimized.step(tokens, targets)
        progress.set_postfix_str(f"loss: eager {eager.losses[-1]:.3f}, optimized {optimized.losses[-1]:.3f}")

    print(f"\n{agspeed_oss.report(model)}\n")
    print(f"{'':9}  first loss  last loss  first {TUNING_STEPS} steps  median step after")
    for name, run in [("eager", eager), ("optimized", optimized)]:
        first, last, start_up = run.losses[0], run.losses[-1], sum(run.seconds[:TUNING_STEPS])
        print(f"{name:9}  {first:10.4f}  {last:9.4f}  {start_up:12.1f} s  {run.step_ms:14.1f} ms")
    print(f"\nThe optimized model trains at {eager.step_ms / optimized.step_ms:.2f}x eager's speed.")


if __name__ == "__main__":
    main()
