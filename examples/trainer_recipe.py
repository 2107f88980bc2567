"""The part of the two `Trainer` examples that is the same in any script."""

import argparse
import tempfile
from typing import Any

import torch
from recipe import Steps
from torch import nn
from transformers import ProgressCallback, Trainer, TrainerCallback, TrainingArguments


class StepLogger(TrainerCallback, Steps):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.add(logs["loss"])


def train_and_evaluate(model: nn.Module, flags: argparse.Namespace, batch_size: int, **data: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=flags.steps,
            per_device_train_batch_size=batch_size,
            bf16=flags.precision == "bf16",
            fp16=flags.precision == "fp16",
            use_cpu=not torch.cuda.is_available(),
            seed=flags.seed,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = Trainer(model, arguments, callbacks=[logger := StepLogger()], **data)
        trainer.remove_callback(ProgressCallback)
        trainer.train()
        print(f"held-out loss {trainer.evaluate()['eval_loss']:.3f}")
    logger.finish(flags.json)
