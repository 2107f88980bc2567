"""Trains transformers' text architectures at a tiny size, and counts those that are right and compiled.

Each architecture has a process of its own, in which every arm takes two steps with dropout off. The second
step's gradients are compared with eager's, and the profiler counts the autograd nodes that it runs.
"""

import argparse
import copy
import multiprocessing
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable
from enum import Enum
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

import agspeed_oss
from benchmarks.harness import machine

TOLERANCE = 2e-3  # of all gradients together, in the 2-norm
NODES_LEFT = 0.1  # of eager's
MOST_WEIGHTS = 30_000_000
PATIENCE = 600  # seconds for one architecture
VOCABULARY = 128

# A setting of the configuration whose name matches gets that value.
SHRUNK = {
    r"vocab_size": VOCABULARY,
    r"(hidden|embedding)_size|d_model|n_embd|word_embed_proj_dim": 64,
    r"(num_(hidden_|decoder_)?|(en|de)coder_)layers|num_experts_per_tok|eos_token_id": 2,
    r"(num|(en|de)coder)_(attention|key_value)_heads|(num(_local)?|n_routed)_experts": 4,
    r"head_dim|d_kv": 16,
    r"rotary_dim": 8,
    r"(moe_)?intermediate_size|d_ff|((en|de)coder_)?ffn_dim": 96,
    r"n_group|topk_group|(bos|decoder_start)_token_id": 1,
    r"pad_token_id": 0,
    r"use_cache": False,
}
HEADS = {
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
ARCHITECTURES = {name: head for head, names in HEADS.items() for name in names}
ARMS: dict[str, Callable[[nn.Module], object]] = {
    "agspeed": lambda model: agspeed_oss.optimize(model, backend="cpp"),
    "inductor": nn.Module.compile,
}


class Outcome(str, Enum):
    COMPILED = "right and compiled"
    PARTLY = "right, partly compiled"
    WRONG = "wrong"
    FAILED = "raised, died or hung"


def tiny_model(architecture: str) -> nn.Module:
    stock = transformers.AutoConfig.for_model(architecture)
    known = stock.to_dict()
    settings: dict[str, Any] = {name: 0.0 for name in known if "drop" in name and type(known[name]) is float}
    for pattern, value in SHRUNK.items():
        settings |= {name: value for name in (*known, *stock.attribute_map) if re.fullmatch(pattern, name)}
    config, head = type(stock)(**settings), ARCHITECTURES[architecture]
    with torch.device("meta"):
        if head.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("its configuration has sizes that we do not know")
    return head.from_config(config).float().train()


def second_step(model: nn.Module) -> tuple[Tensor, int]:
    """Returns all gradients as one vector, and how many autograd nodes computed them."""
    torch.manual_seed(0)
    tokens = torch.randint(3, VOCABULARY, (3, 32))
    is_text = torch.arange(32) < torch.tensor([[32], [21], [11]])

    def loss() -> Tensor:
        model.zero_grad()
        return model(input_ids=tokens, attention_mask=is_text.long(), labels=tokens.where(is_text, -100)).loss

    loss().backward()
    second = loss()
    with torch.profiler.profile() as profile:
        second.backward()
    names = (event.name for event in profile.events())
    nodes = sum("evaluate_function" in name and "AccumulateGrad" not in name for name in names)
    gradients = (torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters())
    return nn.utils.parameters_to_vector(gradients), nodes


def judge(architecture: str, arm: str, checkpointing: bool, answers: Connection) -> None:
    """Sends whether eager can train the architecture, and then the arm's outcome."""
    torch.manual_seed(0)
    try:
        model = tiny_model(architecture)
        if checkpointing:
            model.gradient_checkpointing_enable()
        expected, eager_nodes = second_step(copy.deepcopy(model))
    except Exception:
        return
    answers.send(bool(0 < expected.norm() < torch.inf))
    ARMS[arm](model)
    found, nodes = second_step(model)
    if not (found - expected).norm() <= TOLERANCE * expected.norm():
        answers.send(Outcome.WRONG)
    else:
        answers.send(Outcome.COMPILED if nodes <= NODES_LEFT * eager_nodes else Outcome.PARTLY)


def outcome_of(architecture: str, arm: str, checkpointing: bool) -> Outcome | None:
    """Returns None where eager cannot train the architecture at this size."""
    answers, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=judge, args=(architecture, arm, checkpointing, sender)
    )
    child.start()
    sender.close()

    def answer() -> Any:
        try:
            return answers.recv() if answers.poll(PATIENCE) else None
        except EOFError:
            return None

    try:
        return (answer() or Outcome.FAILED) if answer() else None
    finally:
        child.kill()
        child.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help="such as llama or t5; by default, all")
    parser.add_argument("--every", type=int, default=1, help="take a sample, in the alphabet's order")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=[*ARMS])
    parser.add_argument("--checkpointing", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.architectures) - ARCHITECTURES.keys():
        parser.error(f"transformers has no text architecture {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # a forked child cannot use its parent's threads
    print(*machine.describe("cpu").values(), sep=", ")
    counts = {arm: Counter[Outcome]() for arm in args.arms}
    for architecture in args.architectures or sorted(ARCHITECTURES)[:: args.every]:
        for arm in args.arms:
            start = time.perf_counter()
            if not (outcome := outcome_of(architecture, arm, args.checkpointing)):
                print(f"{architecture}: left out, since eager cannot train it at this size", flush=True)
                break
            counts[arm][outcome] += 1
            print(f"{architecture}, {arm}: {outcome.value} ({time.perf_counter() - start:.0f} s)", flush=True)
    print("\n| |", *(f"{outcome.value} |" for outcome in Outcome))
    print("| --- |" + " ---: |" * len(Outcome))
    for arm, count in counts.items():
        print(f"| {arm} |", *(f"{count[outcome]} |" for outcome in Outcome))


if __name__ == "__main__":
    main()
