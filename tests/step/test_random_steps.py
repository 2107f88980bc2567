"""Seeded random steps: a model, an optimizer, a schedule, clipping and accumulation, against eager."""

from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler
from training import frozen, network, train

LAYERS = [
    "nn.GELU()",
    "nn.ReLU()",
    "nn.LayerNorm(7)",
    "nn.BatchNorm1d(7)",
    "nn.Linear(7, 7)",
    "nn.Softplus()",
]
# An adaptive update with a tiny `eps` turns the rounding of a gradient that is zero into a whole step.
OPTIMIZERS = {
    "SGD": ["momentum=0.9", "dampening=0.2", "weight_decay=0.1", "maximize=True"],
    "Adam": ["amsgrad=True", "weight_decay=0.1", "betas=(0.5, 0.9)", "maximize=True"],
    "AdamW": ["amsgrad=True", "weight_decay=0.3", "betas=(0.0, 0.9)"],
    "RMSprop": ["momentum=0.5", "centered=True", "weight_decay=0.1", "alpha=0.9"],
    "Adagrad": ["lr_decay=0.1", "weight_decay=0.1", "initial_accumulator_value=0.5"],
}
SCHEDULES = [
    "StepLR({}, 3)",
    "CosineAnnealingLR({}, 20)",
    "LinearLR({})",
    "LambdaLR({}, lambda n: 1 / (1 + n))",
]
CLIPS = [
    "norm_({}, 0.2)",
    "norm_({}, 0.1, float('inf'))",
    "norm_({}, 0.5, 1, foreach=True)",
    "value_({}, 0.05)",
]
LOSSES = ["functional.cross_entropy(model({x}), {y})", "(model({x})[:, 0] - {y}).square().mean()"]


def draw_job(random):
    def sometimes(*lines):
        return [*lines] if random.random() < 0.5 else []

    name = random.choice([*OPTIMIZERS])
    options = [option for option in OPTIMIZERS[name] if random.random() < 0.4] + ["eps=1e-3"] * (
        name != "SGD"
    )
    options += random.choice([[], ["foreach=True"], ["fused=True"] * (name != "RMSprop")])
    groups = "[{'params': model[0].parameters(), 'lr': 0.1}, {'params': model[1:].parameters()}]"
    set_up = [
        f"model = network({', '.join(random.sample(LAYERS, random.randint(0, 2)))})",
        *sometimes("model[0].bias.requires_grad_(False)"),
        f"trained = {random.choice([groups, 'model.parameters()'])}",
        f"optimizer = optim.{name}(trained, 0.05, {', '.join(options)})",
        "del trained",
        f"schedule = lr_scheduler.{random.choice(SCHEDULES).format('optimizer')}",
        "average = frozen(model)",
    ]
    loss, zero = random.choice(LOSSES), f"optimizer.zero_grad(set_to_none={random.random() < 0.7})"
    parts = random.choice([[""], ["[:3]", "[3:]"]])
    step = [
        *(f"(loss := {loss.format(x='x' + part, y='y' + part)}).backward()" for part in parts),
        *sometimes(f"nn.utils.clip_grad_{random.choice(CLIPS).format('model.parameters()')}"),
        "optimizer.step()",
        *sometimes("schedule.step()"),
        *sometimes("for a, b in zip(average.parameters(), model.parameters()): a.lerp_(b.detach(), 0.1)"),
    ]
    step = [zero, *step] if random.random() < 0.5 else [*step, zero]
    body = [*set_up, "def step(x, y):", *(f"    {line}" for line in (*step, "return loss.detach()"))]
    return "\n    ".join(["def job():", *body, "return locals()"])


def test_random_steps_match_eager(exhaustive):
    @settings(
        max_examples=40 if exhaustive else 4,
        derandomize=not exhaustive,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def holds(random):
        note(source := draw_job(random))
        scope = {each.__name__.split(".")[-1]: each for each in (nn, optim, functional, lr_scheduler)}
        exec(source, scope := scope | {"network": network, "frozen": frozen})
        ours = train(scope["job"], calls=7)
        assert set(ours.programs) == {"step"} and ours.compiled_calls >= 3, ours.report

    holds()
