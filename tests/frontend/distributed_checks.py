"""What each of two ranks checks. `test_distributed.py` runs these, in one job that they all share."""

import copy
from functools import partial
from unittest import mock

import context_parallel
import ddp
import fsdp
import job
import pipeline
import pytest
import tensor_parallel
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zero
from harness import Net, block, kernel_names
from small_llama import batch, seeded_model
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import agspeed_oss
from agspeed_oss import report
from agspeed_oss._support import toolchain

compiled = partial(agspeed_oss.optimize, backend="cpp", strict=True)
DEVICE = torch.device("cuda" if torch.cuda.device_count() >= 2 else "cpu")
if DEVICE.type == "cuda":
    compiled = partial(compiled, backend="triton")


def own_rows(count=8):
    generator = torch.Generator().manual_seed(100 * count + dist.get_rank())
    return torch.randn(count, 37, generator=generator).to(DEVICE)


def twins(model, after=False, **how):
    """Ours and eager, both under DDP."""
    wrap = partial(DistributedDataParallel, **how)
    ours, eager = copy.deepcopy(model).to(DEVICE), copy.deepcopy(model).to(DEVICE)
    return compiled(wrap(ours)) if after else wrap(compiled(ours)), wrap(eager)


def step(model, rows=8):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(own_rows(rows)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_alike(ours, eager, atol=1e-5):
    """Our weights are eager's up to rounding, and the other rank's to the bit."""
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=0, atol=atol)
    weights = nn.utils.parameters_to_vector(ours.parameters()).detach()
    dist.all_gather(gathered := [torch.empty_like(weights) for _ in range(2)], weights)
    assert torch.equal(*gathered) and kernel_names(ours)


def train_alike(models, steps=3, **how):
    for model in models:
        for _ in range(steps):
            step(model)
    assert_alike(*models, **how)


def check_ddp_before_and_after_the_wrap(_folder):
    for after in (False, True):
        train_alike(twins(block(), after))


def check_a_whole_step_under_ddp(_folder):
    model = Net(lambda net, x: net.layers(x), layers=block()).to(DEVICE)
    ours, eager = map(DistributedDataParallel, (model, copy.deepcopy(model)))
    optimizer = torch.optim.SGD(ours.parameters(), 0.1)

    @compiled
    def whole_step(rows):
        ours(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(5):
        whole_step(own_rows())
        step(eager)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=0, atol=1e-5)
    directions = {kernel["direction"] for kernel in report(whole_step).to_dict()["kernels"]}
    assert directions == {"forward", "backward", "step"}, str(report(whole_step))


def check_the_first_bucket_starts_before_backward_ends(_folder):
    layers = nn.Sequential(*(block(width=4096) for _ in range(3))).to(DEVICE)
    model, events = DistributedDataParallel(compiled(layers), bucket_cap_mb=1), []
    model.register_comm_hook(
        None, lambda _, bucket: events.append("bucket") or default_hooks.allreduce_hook(None, bucket)
    )
    for _ in range(2):
        step(model)
    events.clear()
    with vars(layers)["forward"].session.observed_by(lambda visit: events.append("compute") or visit.run()):
        step(model)
    assert "compute" in events[events.index("bucket") :] and kernel_names(model)


def check_no_sync(_folder):
    models = twins(block())
    for model in models:
        with model.no_sync():
            model(own_rows()).square().mean().backward()
        step(model)
    assert_alike(*models)


def check_unused_parameters(_folder):
    def forward(net, x):
        return (net.left if net.rank == 0 else net.right)(x)

    model = Net(forward, left=block(), right=block(), never=block(), rank=dist.get_rank())
    train_alike(twins(model, find_unused_parameters=True))


def check_static_graph(_folder):
    train_alike(twins(Net(lambda net, x: net.used(x), used=block(), never=block()), static_graph=True))


def check_sync_batch_norm(_folder):
    """torch's module takes only GPU tensors. On a CPU, a stand-in makes the same kind of collective calls."""

    class AllReduce(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            dist.all_reduce(x := x.clone())
            return x / 2

        backward = forward

    def normalize(_, x):
        centred = x - AllReduce.apply(x.mean(0))
        return centred * (AllReduce.apply(centred.square().mean(0)) + 1e-5).rsqrt()

    norm = nn.SyncBatchNorm(37) if DEVICE.type == "cuda" else Net(normalize)
    train_alike(twins(nn.Sequential(block(), norm, block())))


def check_uneven_inputs_and_shapes(_folder):
    models = twins(block())
    for model in models:
        with model.join():
            for rows in [8, 8, 8] if dist.get_rank() else [5, 5, 9, 7, 1]:
                step(model, rows)
    assert_alike(*models)


def check_ranks_whose_benchmarks_differ(_folder):
    """One rank's graph loses to eager, and the other's wins."""
    model, is_slower = block().to(DEVICE), dist.get_rank() == 0
    ours, eager = (DistributedDataParallel(m) for m in (agspeed_oss.optimize(copy.deepcopy(model)), model))
    with mock.patch("agspeed_oss._frontend.graph.Graph.is_slower", return_value=is_slower):
        for model in (ours, eager) * 3:
            step(model)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert report(ours).to_dict()["graphs"][0]["compiled"] == (not is_slower)


def check_communication_hooks(_folder):
    def low_rank():
        """Exact for 16 rows, so that the order of the parameters in a bucket does not matter."""
        return powerSGD_hook.PowerSGDState(None, 16, start_powerSGD_iter=2, min_compression_rate=1)

    for hook, state in [
        (default_hooks.fp16_compress_hook, lambda: None),
        # By its own name, DDP accepts it only with NCCL.
        (lambda group, bucket: default_hooks.bf16_compress_hook(group, bucket), lambda: None),
        (powerSGD_hook.powerSGD_hook, low_rank),
    ]:
        models = twins(block())
        for model in models:
            model.register_comm_hook(state(), hook)
        train_alike(models, steps=4, atol=1e-4)


def check_per_parameter_hooks(_folder):
    """As Horovod's optimizers use them."""
    start = block().to(DEVICE)
    models = compiled(copy.deepcopy(start)), start
    for parameter in (p for model in models for p in model.parameters()):
        parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad.div_(2)) and None)
    train_alike(models)


def check_each_kernel_is_built_once(_folder):
    model = nn.Sequential(nn.Linear(37, 41), nn.Hardswish(), nn.Softmax(-1))
    with mock.patch.object(toolchain, "compile_library", wraps=toolchain.compile_library) as builds:
        step(agspeed_oss.optimize(model.to(DEVICE), backend=compiled.keywords["backend"], strict=True))
    dist.all_gather_object(built := [None, None], [call.args[1].name for call in builds.call_args_list])
    assert not set(built[0]) & set(built[1]) and (built != [[], []] or DEVICE.type == "cuda")


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class TwoResults(nn.Module):
    def forward(self, x, y):
        return x.sin() * 2, y.cos() * 3


def check_a_graph_may_return_dtensors(folder):
    """The gradient of each comes with its mesh."""
    mesh, model = init_device_mesh(DEVICE.type, (2,)), compiled(TwoResults())
    x, y = (DTensor.from_local(own_rows(), mesh, [Shard(0)]).requires_grad_() for _ in "xy")
    sum(result.to_local().sum() for result in model(x, y)).backward()
    torch.testing.assert_close(x.grad.to_local(), 2 * own_rows().cos())
    torch.testing.assert_close(y.grad.to_local(), -3 * own_rows().sin())
    x.grad = y.grad = None
    model(x, y)[0].to_local().sum().backward()
    torch.testing.assert_close((x.grad.to_local(), y.grad), (2 * own_rows().cos(), None))
    assert {"aten.sin", "aten.cos"} <= {
        op for each in report(model).to_dict()["kernels"] for op in each["ops"]
    }


def matches_one_eager_process(example, folder, atol=1e-5, steps=3):
    with mock.patch.object(agspeed_oss, "distribute", partial(agspeed_oss.distribute, **compiled.keywords)):
        ours = example.train(DEVICE, steps)
    eager = seeded_model(DEVICE)
    optimizer = torch.optim.SGD(eager.parameters(), job.LEARNING_RATE)
    for number in range(steps):
        eager(*batch(number, job.BATCH, DEVICE)).backward()
        job.update(optimizer, number, None)

    found = {name: whole(tensor) for name, tensor in ours.state_dict().items()}
    torch.testing.assert_close(found, {name: eager.state_dict()[name] for name in found}, rtol=0, atol=atol)
    fused = {op for kernel in report(ours).to_dict()["kernels"] for op in kernel["ops"]}
    assert {"aten.silu", "aten.rsqrt"} <= fused or pytest.fail(str(report(ours)))

    dcp.save(ours.state_dict(), checkpoint_id=folder)
    for tensor in ours.state_dict().values():
        tensor.zero_()
    dcp.load(ours.state_dict(), checkpoint_id=folder)
    dcp.load(reloaded := seeded_model(DEVICE).state_dict(), checkpoint_id=folder)
    torch.testing.assert_close(reloaded, eager.state_dict(), rtol=0, atol=atol)
    assert all(whole(tensor).any() for tensor in ours.state_dict().values())


check_the_ddp_example = partial(matches_one_eager_process, ddp)
check_fsdp = partial(matches_one_eager_process, fsdp)
check_tensor_parallelism = partial(matches_one_eager_process, tensor_parallel)
check_pipeline_stages = partial(matches_one_eager_process, pipeline)
check_the_context_example = partial(matches_one_eager_process, context_parallel)
check_zero = partial(matches_one_eager_process, zero)
