"""Trainer, PEFT, Accelerate, Lightning and timm: the real packages, on tiny models with random weights."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import block, kernel_names

from agspeed_oss import optimize, report, verify
from agspeed_oss._frontend import graph
from benchmarks.harness.scripts import run_example

transformers = pytest.importorskip("transformers")
slow = pytest.mark.slow
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

compiled = partial(optimize, strict=True)


@pytest.fixture(autouse=True)
def always_faster(monkeypatch):
    """The default back end, as a user has it, but tiny models are not left to eager."""
    monkeypatch.setattr(graph.Graph, "is_slower", lambda *_: False)


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)


def assert_same_training(ours, eager, start, tolerance=1e-3):
    """Compares how far the weights moved, under SGD."""
    moves = [
        torch.cat([(p - p0).flatten() for p, p0 in zip(m.parameters(), start.parameters(), strict=True)])
        for m in (ours, eager)
    ]
    assert (moves[0] - moves[1]).norm() < tolerance * moves[1].norm()
    assert kernel_names(ours)


def assert_whole(model, most_graphs):
    found = report(model).to_dict()
    assert found["graph_breaks"] == [] and 0 < len(found["graphs"]) <= most_graphs, report(model)


def padded(examples):
    batch = torch.utils.data.default_collate(
        [{k: v for k, v in e.items() if k != "input_ids"} for e in examples]
    )
    ids = torch.nn.utils.rnn.pad_sequence([example["input_ids"] for example in examples], batch_first=True)
    return batch | {"input_ids": ids, "attention_mask": (ids > 0).long()}


def question_answering():
    config = transformers.BertConfig(vocab_size=99, **SMALL, **NO_DROPOUT)
    data = [
        {"input_ids": torch.randint(1, 99, (5 + n,)), "start_positions": n % 3, "end_positions": 4}
        for n in range(22)
    ]
    return transformers.BertForQuestionAnswering(config), data, padded


def image_classification():
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=3, **SMALL)
    data = [{"pixel_values": torch.randn(3, 16, 16), "labels": n % 3} for n in range(22)]
    return transformers.ViTForImageClassification(config), data, None


@pytest.mark.parametrize(
    ("task", "precision"),
    [
        (question_answering, "fp32"),
        (image_classification, "bf16"),
        pytest.param(question_answering, "bf16", marks=slow),
        pytest.param(image_classification, "fp32", marks=slow),
        pytest.param(
            image_classification,
            "fp16",
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        ),
    ],
)
def test_trainer_accumulates_clips_evaluates_saves_and_resumes(task, precision, tmp_path):
    start, data, collator = task()
    ours, eager, losses = compiled(copy.deepcopy(start)), copy.deepcopy(start), []
    for model, folder in (ours, tmp_path / "ours"), (eager, tmp_path / "eager"):
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=6,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.1,
            save_steps=3,
            use_cpu=precision != "fp16",
            bf16=precision == "bf16",
            fp16=precision == "fp16",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collator, data, data)
        trainer.train()
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3"))
        losses.append(trainer.evaluate()["eval_loss"])

    tolerance = 1e-3 if precision == "fp32" else 5e-2
    assert_same_training(ours.cpu(), eager.cpu(), start, tolerance)
    assert losses[0] == pytest.approx(losses[1], rel=tolerance)
    assert_whole(ours, most_graphs=3 if collator else 2)  # ViT sets its `problem_type` in the first step
    assert not any(
        b"agspeed" in path.read_bytes().replace(bytes(tmp_path), b"") for path in tmp_path.rglob("*.*")
    )


def gpt2():
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=99, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **no_dropout
    )
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=slow)])
def test_lora_with_checkpointing_is_one_graph_and_generate_compiles_nothing(reentrant):
    peft = pytest.importorskip("peft")

    def adapted():
        torch.manual_seed(0)
        base = gpt2()
        base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)).train()

    ours, eager, tokens = compiled(adapted()), adapted(), torch.randint(99, (3, 2, 12))
    for model in ours, eager:
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for ids in tokens:
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_training(ours, eager, adapted())
    assert torch.equal(
        *(model.eval().generate(input_ids=tokens[0], max_new_tokens=6) for model in (ours, eager))
    )
    if torch.__version__ >= "2.14":  # before that, Dynamo breaks at `requires_grad_()`
        assert_whole(ours, most_graphs=1)
    assert any(
        {"aten.amax", "aten.log"} <= set(kernel["ops"]) for kernel in report(ours).to_dict()["kernels"]
    )


@pytest.mark.parametrize("training", [False, True])
def test_generate_compiles_nothing(training):
    eager, prompt = gpt2().train(training), torch.randint(1, 99, (2, 5))
    ours = optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    assert torch.equal(*(model.generate(prompt, max_new_tokens=6) for model in (ours, eager)))
    assert report(ours).to_dict()["graphs"] == []


@pytest.mark.parametrize("first", [True, False], ids=["before prepare", "after prepare"])
def test_accelerate(first):
    accelerator = pytest.importorskip("accelerate").Accelerator(mixed_precision="bf16", cpu=True)
    start, x = block(), torch.randn(8, 37)
    ours, eager = copy.deepcopy(start), accelerator.prepare(copy.deepcopy(start))
    ours = accelerator.prepare(compiled(ours)) if first else compiled(accelerator.prepare(ours))
    for model in ours, eager:
        optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
        accelerator.backward(model(x).square().mean())
        accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    assert_same_training(ours, eager, start, tolerance=5e-2)
    torch.testing.assert_close(
        *(accelerator.unwrap_model(m, keep_fp32_wrapper=False)(x) for m in (ours, eager)), rtol=0, atol=2e-2
    )


@pytest.mark.filterwarnings("ignore:.*many workers")
def test_lightning_logs_without_recompiling(tmp_path):
    lightning, torchmetrics = pytest.importorskip("lightning"), pytest.importorskip("torchmetrics")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.accuracy = block(), torchmetrics.Accuracy("multiclass", num_classes=37)

        def training_step(self, batch, index):
            logits = self.layers(batch[0])
            loss = F.cross_entropy(logits, batch[1])
            self.log("loss", loss, on_epoch=True)
            self.log_dict({"accuracy": self.accuracy(logits, batch[1]), "index": float(index)})
            return loss

        def validation_step(self, batch, index):
            self.log("held_out", F.cross_entropy(self.layers(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    data = torch.utils.data.DataLoader(
        list(zip(torch.randn(99, 37), torch.randint(37, (99,)), strict=True)), 8
    )
    start, logged = Classifier(), []
    ours, eager = compiled(copy.deepcopy(start)), copy.deepcopy(start)
    for model in ours, eager:
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            logger=False,
            default_root_dir=tmp_path,
            enable_progress_bar=False,
        )
        trainer.fit(model, data, data)
        logged.append(trainer.callback_metrics)
    assert_same_training(ours, eager, start)
    torch.testing.assert_close(*logged)
    assert len(report(ours).to_dict()["graphs"]) == 1, report(ours)


def test_timm_with_checkpointing_and_stochastic_depth():
    model = pytest.importorskip("timm").create_model("test_vit", img_size=32, depth=2, drop_path_rate=0.2)
    model.set_grad_checkpointing()
    assert max(verify(compiled(model), torch.randn(4, 3, 32, 32)).values()) < 1e-4
    assert_whole(model, most_graphs=2)


def test_a_saved_model_loads_where_this_library_is_absent(tmp_path):
    model = compiled(block())
    model(torch.randn(8, 37)).sum().backward()
    torch.save(model, tmp_path / "model.pt")
    code = "import sys, torch; sys.modules['agspeed_oss'] = None; "
    code += "torch.load(sys.argv[1], weights_only=False)(torch.ones(37))"
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)


@slow
@pytest.mark.parametrize(
    "name", ["trainer_qa", "trainer_vit", "peft_lora", "accelerate_gpt2", "lightning_timm", "digits_convnet"]
)
def test_the_examples_run_on_their_pretrained_models(name):
    found = run_example(name, optimized=True, steps=4)
    assert len(found.losses) == 4 and "is tuned" in found.log and "runs eagerly" not in found.log
