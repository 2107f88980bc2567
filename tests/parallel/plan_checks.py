"""What each rank checks. `test_plans.py` runs these, in jobs that they share."""

import contextlib
import copy
import dataclasses
import os
import re
import signal
import time
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import plan_hazards
import plan_models as models
import pytest
import random_plans
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from plan_hazards import from_all
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor

import agspeed_oss
from agspeed_oss._parallel.memory import Estimate
from agspeed_oss._parallel.plan import Meshes, Plan
from agspeed_oss._support.options import Options
from benchmarks.studies.estimate import measured_peak

ROWS = 8
TOLERANCE = 1e-4  # of the norm of a weight's change


def distribute(model, compiled=False, **how):
    with mock.patch.dict(os.environ, AGSPEED_DISABLE=str(not compiled)):
        return agspeed_oss.distribute(model, **how, **{"backend": "cpp", "strict": True} if compiled else {})


def built(make, seed=0):
    torch.manual_seed(seed)
    return make()


def own_part(batch, data=1, shard=1, tensor=1, context=1, **_):
    rank = dist.get_rank() // (tensor * context) % (data * shard)
    args, kwargs = batch
    part = lambda x: x.chunk(data * shard)[rank].clone()  # noqa: E731
    return tuple(map(part, args)), {name: part(x) for name, x in kwargs.items()}


def squared(output, target):
    return F.mse_loss(output, target.expand_as(output))


def loss_of(model, batch, has_loss_function=False):
    args, kwargs = batch
    if has_loss_function:
        return model(*args, target=torch.tensor(1.0))
    output = model(*args, **kwargs)
    if torch.is_tensor(output):
        return squared(output, torch.tensor(1.0))
    return output[1] if isinstance(output, tuple) else output.loss


def train(model, batch, plan=None, steps=range(2), optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, foreach=True)
    for step in steps:
        loss = loss_of(model, own_part(batch(step, ROWS), **plan or {}), "loss" in (plan or {}))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.detach()


def whole(model):
    state = model.state_dict().items()
    return {name: (x.full_tensor() if isinstance(x, DTensor) else x).clone() for name, x in state}


def assert_changed_alike(ours, eager, start):
    """Returns the worst error, as a share of that weight's change."""
    found, errors = whole(ours), {}
    assert set().union(*from_all(set(found))) == set(start)
    largest = max((x - start[name]).norm() for name, x in eager.state_dict().items())
    for name, x in found.items():
        expected = eager.state_dict()[name]
        errors[name] = ((x - expected).norm() / ((expected - start[name]).norm() + 1e-2 * largest)).item()
    assert largest > 0 and max(errors.values()) < TOLERANCE, errors
    return max(errors.values())


@contextlib.contextmanager
def announcements():
    """Gives a function that returns what was logged or warned of."""
    with (
        mock.patch("agspeed_oss._support.logs.announce") as announce,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        yield lambda: "\n".join(
            [c.args[0] for c in announce.call_args_list] + [str(w.message) for w in caught]
        )


def check_training(_folder, name, plan, says="", compiled=False, with_example=False):
    """Each rank starts with other weights, and must end with those of rank 0 trained alone."""
    (eager, batch), (ours, _) = (built(getattr(models, name), seed) for seed in (0, dist.get_rank()))
    start, plan = whole(eager), dict(plan)
    if "pipeline" in plan and name in ("mlp", "vit"):
        plan["loss"] = squared
    example = partial(loss_of, batch=batch(0, 1)) if with_example else None
    with announcements() as said:
        assert distribute(ours, compiled, example=example, **plan) is ours
        loss = train(ours, batch, plan)
    torch.testing.assert_close(torch.stack(from_all(loss)).mean(), train(eager, batch))
    error = assert_changed_alike(ours, eager, start)
    assert says in said(), said()
    if plan.keys() & {"shard", "tensor", "pipeline"}:
        held = sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in ours.parameters())
        assert held < sum(p.numel() for p in eager.parameters())
    if compiled and plan.keys() <= {"tensor", "context"}:  # no wrapper of ours breaks the graph
        assert len(agspeed_oss.report(ours).to_dict()["graphs"]) == 1, agspeed_oss.report(ours)
    if compiled:
        report = agspeed_oss.report(ours)
        fused = {op for kernel in report.to_dict()["kernels"] for op in kernel["ops"]}
        assert fused & {"aten.silu", "aten.gelu", "aten._softmax"}, str(report)
    return error


def check_the_rest_of_a_loop(_folder, plan):
    """Accumulation, clipping, a short batch, evaluation, and a direct call of forward."""
    (eager, batch), (ours, _) = built(models.handwritten), built(models.handwritten)
    start, norms, logits = whole(eager), [], []
    distribute(ours, **plan)
    for model, how in ((eager, {}), (ours, plan)):
        with model.no_sync() if how else contextlib.nullcontext():
            (loss_of(model, own_part(batch(0, ROWS), **how)) / 4).backward()
        (loss_of(model.forward, own_part(batch(1, 2), **how)) * 3).backward()
        clip = model.clip_grad_norm_ if how else partial(nn.utils.clip_grad_norm_, model.parameters())
        norms.append(clip(0.5))
        torch.optim.SGD(model.parameters(), 0.1).step()
        with torch.no_grad():
            logits.append(model.eval()(models.tokens(5, 3))[0])
    assert norms[0] > 0.5
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(*logits)
    assert_changed_alike(ours, eager, start)


def check_autocast_and_checkpointed_blocks(_folder, plan, says):
    gradients = []
    for how in ({}, plan):
        model, batch = built(partial(models.llama, use_cache=False))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        if how:
            distribute(model, **how)
        with torch.autocast("cpu"), announcements() as said:
            loss = loss_of(model, own_part(batch(0, ROWS), **how))
        assert says in said() or not how, said()
        loss.backward()
        found = {name: p.grad for name, p in model.named_parameters()}
        gradients.append({n: g.full_tensor() if isinstance(g, DTensor) else g for n, g in found.items()})
    for name, gradient in gradients[1].items():
        assert (gradient - gradients[0][name]).norm() < 0.05 * gradient.norm(), name


def check_a_copy_is_an_ordinary_model(_folder):
    ours, batch = built(models.handwritten)
    duplicate = copy.deepcopy(distribute(ours, data=2))
    if dist.get_rank() == 0:  # so a collective would hang
        loss_of(duplicate, batch(0, 2)).backward()
        assert duplicate.positions.grad is not None and ours.positions.grad is None


def check_dropout_keeps_a_tensor_group_alike(_folder):
    model, batch = built(lambda: (models.Language([models.Block(between=nn.Dropout)]), models.text))
    model.blocks[0].norm = nn.Sequential(nn.LayerNorm(models.WIDTH), nn.Dropout())
    torch.manual_seed(dist.get_rank())
    train(distribute(model, tensor=2), batch, {"tensor": 2})
    assert torch.equal(*from_all(whole(model)["positions"]))


def check_bert_with_dropout(_folder, plan, says, compiled):
    """Its attention draws parts of masks, and its residual branches draw whole ones under `tensor`."""
    sizes = {"intermediate_size": 48, "num_hidden_layers": 10 if compiled else 2}
    model, batch = built(partial(models.from_transformers, "Bert", **sizes))
    torch.manual_seed(dist.get_rank())
    with announcements() as said:
        loss = train(distribute(model, compiled, **plan), batch, plan)
    if compiled:  # the RNG streams break the graph, and the blocks share its pieces
        assert len(agspeed_oss.report(model).to_dict()["graphs"]) < 10, agspeed_oss.report(model)
    assert (compiled or says in said()) and torch.equal(*from_all(loss)), said()
    assert torch.equal(*from_all(whole(model)["bert.embeddings.word_embeddings.weight"]))


def check_checkpoints(folder, plans):
    """One run hands over from plan to plan, each built on the meta device, and ends in the plain model."""
    eager, batch = built(models.qwen)
    start, options = whole(eager), StateDictOptions(flatten_optimizer_state_dict=True)
    with_momentum = lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)  # noqa: E731
    for step, plan in enumerate([*plans, None]):
        with torch.device("meta" if step and plan else "cpu"):
            model, _ = built(models.qwen, seed=step)
        optimizer = with_momentum(distribute(model, **plan) if plan else model)
        if step:
            weights, moments = get_state_dict(model, optimizer, options=options)
            dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(step - 1))
            set_state_dict(
                model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options
            )
        train(model, batch, plan, [step], optimizer)
        weights, moments = get_state_dict(model, optimizer, options=options)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(step))
    train(eager, batch, steps=range(len(plans) + 1), optimizer=with_momentum(eager))
    return assert_changed_alike(model, eager, start)


def check_meta_models(_folder, plans):
    """The same weights under every plan, drawn as the model draws them, and never all on one rank."""
    states = []
    for plan in plans:
        with torch.device("meta"):
            model, batch = built(models.qwen)
        torch.manual_seed(dist.get_rank())
        whole_blocks = []

        def count_whole_blocks(module, model=model, initialise=model.model._init_weights, seen=whole_blocks):
            weights = (dict(b.mlp.up_proj.named_parameters()).get("weight") for b in model.model.layers)
            seen.append(sum(type(weight) is nn.Parameter and not weight.is_meta for weight in weights))
            initialise(module)

        model.model._init_weights = count_whole_blocks
        states.append(whole(distribute(model, **plan)))
        assert max(whole_blocks) == 1 or not plan.keys() & {"shard", "tensor"}
        assert model.lm_head.weight is model.model.embed_tokens.weight
        (plain, _) = built(models.qwen)
        plain.load_state_dict(states[0])
        start = whole(plain)
        train(model, batch, plan), train(plain, batch)
        assert_changed_alike(model, plain, start)
    assert 0.18 < states[0]["model.layers.1.mlp.up_proj.weight"].std() < 0.22


def check_a_meta_tensor_without_an_initialiser(_folder):
    with torch.device("meta"):
        model, batch = models.handwritten()
    distribute(model, shard=2)
    with pytest.raises(ValueError, match="no values, such as positions"):
        train(model, batch)
    nn.init.zeros_(model.positions)
    assert train(model, batch).isfinite()


def check_errors_reach_every_rank(_folder):
    is_last = dist.get_rank() == 1
    for make, plan, message in [
        (models.mlp, {"data": 2, "tensor": 3}, "data=2 x tensor=3 multiply to 6, but the world size is 2"),
        (models.mlp, {"data": 1}, "multiply to 1, but the world size is 2"),
        (models.mlp, {"data": 0 if is_last else 2}, "data must be at least 1, not 0"),
        (models.mlp, {"shard" if is_last else "data": 2}, "rank 0 has data=2, and rank 1 has shard=2"),
        (models.mlp if is_last else models.handwritten, {"data": 2}, "need the same model"),
        (models.mlp, {"data": 2, "memory_budget": 2}, "memory_budget must be"),
        (models.mlp, {"data": 2, "microbatches": 2}, "are for a pipeline"),
        (models.mlp, {"pipeline": 2}, "needs the loss"),
        (models.mlp, {"context": 2}, "context=2 found no block"),
        (partial(models.handwritten, 1), {"tensor": 2}, "tensor=2 does not divide the 1 attention heads"),
        (partial(models.llama, num_key_value_heads=1), {"context": 2}, "does not divide the 1 attention"),
        (partial(models.llama, intermediate_size=47), {"tensor": 2}, "does not divide the 47 features"),
        (partial(models.llama, num_hidden_layers=1), {"pipeline": 2}, "has 0 between its 1 blocks"),
        (models.handwritten, {"pipeline": 2, "microbatches": 3}, "3 does not divide the batch of 8"),
        (
            models.skipping,
            {"pipeline": 2},
            "pipeline=2 cannot be cut before blocks.1, .* add at .*plan_models.py",
        ),
    ]:
        model, batch = built(make)
        with pytest.raises(ValueError, match=message):
            train(distribute(model, **plan), batch)
    model = distribute(built(models.llama)[0], context=2)
    with pytest.raises(ValueError, match="context=2 does not divide the sequence of 7 tokens"):
        model(models.tokens(0, 2)[:, :7])
    with pytest.raises(ValueError, match="distributed already"):
        distribute(model, data=2)


def check_stages_are_balanced_by_time(_folder):
    """The first block has as many weights as each other one, and more work than all of them."""

    class Slow(models.Block):
        def forward(self, x):
            for _ in range(30):
                x = super().forward(x).tanh()
            return x

    for example, first in [(None, "blocks.2"), (models.text(0, 2)[0], "blocks.1")]:
        model = models.Language([Slow(), *(models.Block() for _ in range(3))])
        with announcements() as said:
            distribute(model, pipeline=2, example=example)
        assert f"stages begin at {first}" in said(), said()


def check_the_simplest_plan_that_fits_is_chosen(_folder):
    def chosen(**how):
        model, batch = built(lambda: (models.Language([models.Block() for _ in range(8)]), models.text))
        with announcements() as said:
            distribute(model, **how)
        assert train(model, batch, {"data": 2}).isfinite()
        return said(), isinstance(model.positions, DTensor)

    example = models.text(0, 1 + dist.get_rank())[0]
    said, is_sharded = chosen(example=example)
    assert "chose data=2" in said and not is_sharded
    memory = int(0.95 * 2**20 * float(re.search(r"data=2 needs (\S+) MB", said)[1]))
    said, is_sharded = chosen(example=example, memory=memory)
    assert re.search("chose shard=2.*data=2 needs.*shard=2 needs", said) and is_sharded
    assert "without activations" in chosen()[0]
    with pytest.raises(ValueError, match="no plan fits"):
        chosen(example=models.text(0, 64)[0], memory=memory)


def check_the_estimate(_folder, plan, compiled):
    model, _ = built(partial(models.llama, vocab_size=2000, use_cache=False))
    ids = models.tokens(0, 64)
    step = lambda model: model(input_ids=ids, labels=ids).loss  # noqa: E731
    options = dataclasses.replace(Options.read(), disabled=not compiled)
    expected = Estimate(model, step, torch.device("cpu"), options).peak(Plan(**plan))
    error = expected / measured_peak(distribute(model, compiled, **plan), step) - 1
    assert abs(error) < 0.2, error
    return error


def check_blocks_of_torchs_own_layers_are_compiled(_folder):
    layers = lambda: nn.Sequential(nn.Linear(6, 6), nn.GELU())  # noqa: E731
    model = distribute(nn.Sequential(layers(), layers()), compiled=True, shard=2)
    train(model, models.mlp()[1])
    assert any("aten.gelu" in kernel["ops"] for kernel in agspeed_oss.report(model).to_dict()["kernels"])


def check_every_group_has_the_jobs_timeout(_folder, plan):
    meshes, host = Meshes(Plan(**plan), torch.device("cpu")), torch.device("cpu")
    groups = [dist.group.WORLD, *meshes.whole.get_all_groups()]
    assert len({group._get_backend(host).options._timeout for group in groups}) == 1


def check_hazards(_folder, plan, compiled):
    for name, hazard in [*vars(plan_hazards).items()]:
        if name.startswith((f"{plan}_", "cuts_" if plan in ("tensor", "context") else "?", "all_")):
            torch.manual_seed(0)
            with announcements() as said:
                hazard(plan_hazards.Job(partial(distribute, compiled=compiled, **{plan: 2}), plan, said))


def check_random_models(_folder, plan, seeds):
    """Returns how many ended in each way."""
    outcomes = Counter()
    for seed in seeds:
        with announcements() as said:
            outcomes[random_plans.outcome(seed, plan, distribute, said)] += 1
    return dict(outcomes)


def check_a_killed_rank(_folder, plan):
    """Returns how long the survivor took to hear of it."""
    model, batch = built(models.handwritten)
    train(distribute(model, **plan), batch, plan)
    dist.barrier()
    if dist.get_rank():
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.perf_counter()
    with pytest.raises(RuntimeError) as failure:
        train(model, batch, plan)
    assert re.search("Connection (closed|reset)|Broken pipe", f"{failure.value} {failure.value.__cause__}")
    return time.perf_counter() - start
