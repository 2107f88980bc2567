"""Training workloads, written as users write them. Each returns (model, batch).

batch() draws fresh data and returns a function from the model to its loss. `scale` multiplies the
batch size: 1 suits two CPU cores, 16 fills an H100.

A file of your own, passed as `--workloads FILE`, has the same form and ends with a WORKLOADS list.
Each arm builds the workload in its own process, and all must see the same data: the global generators
of torch, numpy and `random` are seeded for you, any other is yours to seed.
"""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.harness.workload_file import Built, Loss


def classifier(model: nn.Module, shape: tuple[int, ...], classes: int, device: str) -> Built:
    def batch() -> Loss:
        x = torch.randn(shape, device=device)
        y = torch.randint(classes, shape[:1], device=device)
        return lambda net: F.cross_entropy(net(x), y)

    return model, batch


def timm_classifier(name: str, size: int, pixels: int, device: str) -> Built:
    import timm

    model = timm.create_model(name, num_classes=100)
    return classifier(model, (size, 3, pixels, pixels), 100, device)


def language_model(model: nn.Module, shape: tuple[int, int], device: str) -> Built:
    def batch() -> Loss:
        ids = torch.randint(model.config.vocab_size, shape, device=device)
        return lambda net: net(input_ids=ids, labels=ids).loss

    return model, batch


def mnist(scale: int, device: str) -> Built:
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )
    return classifier(model, (256 * scale, 1, 28, 28), 10, device)


def resnet50(scale: int, device: str) -> Built:
    return timm_classifier("resnet50", 16 * scale, 128, device)


def efficientnet_b0(scale: int, device: str) -> Built:
    return timm_classifier("efficientnet_b0", 16 * scale, 160, device)


def vit(scale: int, device: str) -> Built:
    return timm_classifier("vit_tiny_patch16_224", 8 * scale, 224, device)


def bert_qa(scale: int, device: str) -> Built:
    from transformers import BertConfig, BertForQuestionAnswering

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    size, length = 8 * scale, 192

    def batch() -> Loss:
        ids = torch.randint(30000, (size, length), device=device)
        used = torch.randint(length // 2, length, (size, 1), device=device)
        mask = (torch.arange(length, device=device) < used).long()
        start, end = torch.randint(length // 2, (2, size), device=device)
        return lambda net: (
            net(input_ids=ids, attention_mask=mask, start_positions=start, end_positions=end).loss
        )

    return BertForQuestionAnswering(config), batch


def llama(scale: int, device: str) -> Built:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32000,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    return language_model(LlamaForCausalLM(config), (4 * scale, 256), device)


WORKLOADS = [mnist, resnet50, efficientnet_b0, vit, bert_qa, llama]
