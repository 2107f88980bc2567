"""Miniatures of workloads, for a dry run of the GPU commands on a CPU. Their times mean nothing."""

import torch
from torch import nn

from benchmarks.harness.workload_file import Batch, Loss
from benchmarks.workloads.standard import classifier


def llama(scale: int, device: str, layers: int = 1) -> tuple[nn.Module, Batch]:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        use_cache=False,
    )

    def batch() -> Loss:
        ids = torch.randint(64, (2 * scale, 16), device=device)
        return lambda net: net(input_ids=ids, labels=ids).loss

    return LlamaForCausalLM(config), batch


def efficientnet_b0(scale: int, device: str) -> tuple[nn.Module, Batch]:
    from timm.models.efficientnet import EfficientNet, decode_arch_def

    one_block = decode_arch_def([["ir_r1_k3_s2_e2_c8_se0.25"]])
    model = EfficientNet(one_block, num_classes=10, num_features=16, stem_size=8, act_layer=nn.SiLU)
    return classifier(model, (4 * scale, 3, 16, 16), 10, device)


WORKLOADS = [llama, efficientnet_b0]
