"""Miniatures of workloads, for a dry run of the GPU commands on a CPU. Their times mean nothing."""

from torch import nn

from benchmarks.harness.workload_file import Built
from benchmarks.workloads.standard import classifier, language_model


def llama(scale: int, device: str, layers: int = 1) -> Built:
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
    return language_model(LlamaForCausalLM(config), (2 * scale, 16), device)


def efficientnet_b0(scale: int, device: str) -> Built:
    from timm.models.efficientnet import EfficientNet, decode_arch_def

    one_block = decode_arch_def([["ir_r1_k3_s2_e2_c8_se0.25"]])
    model = EfficientNet(one_block, num_classes=10, num_features=16, stem_size=8, act_layer=nn.SiLU)
    return classifier(model, (4 * scale, 3, 16, 16), 10, device)


WORKLOADS = [llama, efficientnet_b0]
