"""Run by test_mock_gpu.py. Values mean nothing here: tests/runtime/test_replays.py checks those."""

import contextlib
import ctypes
import gc
import os
from collections import Counter
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Net, kernel_names
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import agspeed_oss
from agspeed_oss import _torch
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._frontend.optimize import record_of
from agspeed_oss._runtime import Executable
from agspeed_oss._runtime.autotune import benchmark, forgetting
from agspeed_oss._runtime.cuda_graphs import capturable, manager
from agspeed_oss._targets.gpu import graphs
from agspeed_oss._torch.aot.tracing import trace_with_autograd
from agspeed_oss._trace import tracing
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.settings import Settings
from benchmarks.harness.trainer import Trainer

aten = torch.ops.aten

MOCK = ctypes.CDLL(os.environ["LD_PRELOAD"])
COUNTERS = ("launches", "graph_launches", "captures", "captured_launches", "waits")
ATTENTION = [
    f"_scaled_dot_product_{k}_attention{way}"
    for k in ("flash", "cudnn", "efficient")
    for way in ("", "_backward")
]


def variable(name):
    return ctypes.c_long.in_dll(MOCK, name)


@contextlib.contextmanager
def switched_on(name):
    variable(name).value = 1
    try:
        yield
    finally:
        variable(name).value = 0


def counted(function, *args):
    before = {name: variable(name).value for name in COUNTERS}
    function(*args)
    return Counter({name: variable(name).value - before[name] for name in COUNTERS})


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """Fused attention needs a real GPU. Each of its calls becomes one launch."""

    def on(device, tensors):
        def blank(t):
            return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)

        return tree_map_only(torch.Tensor, blank, tensors)

    def call(op, *args, **kwargs):
        MOCK.launch_on(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        results = on("cuda", op(*on("meta", args), **kwargs))
        # This one keeps its seed on the host, unless it is being captured.
        home = "cuda" if torch.cuda.is_current_stream_capturing() else "cpu"
        if op is aten._scaled_dot_product_efficient_attention.default:
            return *results[:2], *on(home, results[2:])
        if op is aten._scaled_dot_product_efficient_attention_backward.default:
            assert args[7].device.type == args[8].device.type == home
        return results

    library = torch.library.Library("aten", "IMPL")
    for op in (getattr(aten, name).default for name in ATTENTION):
        library.impl(op, torch.compiler.disable(partial(call, op)), "CUDA")
    yield


@pytest.fixture(autouse=True)
def launches_for_a_clock(monkeypatch, tmp_path):
    def wall_time(function, _device):
        counts = counted(function)
        return float(counts["launches"] + counts["graph_launches"])

    monkeypatch.setattr(TARGETS["cuda"], "wall_time", wall_time)
    monkeypatch.setattr(benchmark, "LEAST_SECONDS", 0)
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    manager.release_all()


def network():
    layers = (layer for _ in range(3) for layer in (nn.Linear(32, 32, bias=False), nn.Tanh()))
    return nn.Sequential(*layers, nn.Dropout(0.5)).cuda()


def optimized(backend="triton"):
    return agspeed_oss.optimize(network(), backend=backend, strict=True)


def batch(rows=16):
    return torch.empty(rows, 32, device="cuda")


def step(model, rows=16):
    model.zero_grad()
    model(batch(rows)).backward(batch(rows))


def warmed_up(model):
    for _ in range(2):
        step(model)
    return model


@pytest.fixture(scope="module")
def shared():
    return optimized()


@pytest.fixture
def model(shared):
    """Each of its programs has a graph."""
    assert counted(step, warmed_up(shared))["graph_launches"] == 2
    return shared


def replays_in(function, *args):
    counts = counted(function, *args)
    assert counts["captures"] == counts["waits"] == 0
    return counts["graph_launches"]


def why_not_replayed(model):
    graph = agspeed_oss.report(model).to_dict()["graphs"][-1]
    assert graph["replayed"] == (graph["not_replayed_because"] is None)
    return graph["not_replayed_because"]


def memory_in_pools():
    gc.collect()
    torch.cuda.empty_cache()
    return sum(s["total_size"] for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] != (0, 0))


def assert_nothing_is_left_of_a_capture(model, because):
    offset = torch.cuda.default_generators[0].get_offset()
    counts = counted(step, model)
    assert counts["launches"] and counts.total() == counts["launches"] and kernel_names(model)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.cuda.default_generators[0].get_offset() > offset
    assert memory_in_pools() == variable("live_graphs").value == 0
    assert because in why_not_replayed(model) and because in str(agspeed_oss.report(model))


def test_a_steady_step_is_two_graph_launches():
    step(model := optimized())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        plain = counted(step, model)
    capturing, steady = counted(step, model), counted(step, model)
    # A plain run also sends dropout's seed to the device.
    assert (capturing["captures"], capturing["captured_launches"]) == (2, plain["launches"] - 1)
    # Each graph has one copy in and one copy out, and two fills set the generator.
    assert +steady == {"graph_launches": 2, "launches": 6}
    assert why_not_replayed(model) is None and "replayed as CUDA graphs" in str(agspeed_oss.report(model))


@pytest.mark.parametrize("fused", [False, True])
def test_a_whole_step_is_one_graph_launch(fused):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

    @partial(agspeed_oss.optimize, backend="triton", strict=True)
    def whole_step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    for _ in range(6):
        whole_step(batch())
    steady = counted(whole_step, batch())
    assert (steady["graph_launches"], steady["captures"], steady["waits"]) == (1, 0, 0), steady
    assert steady["launches"] <= 10, steady  # copies in and out, and the generator's two fills


def test_a_replay_advances_the_generator_as_a_plain_run_does():
    model, generator, offsets = optimized(), torch.cuda.default_generators[0], []
    for _ in range(3):
        torch.manual_seed(0)
        step(model)
        offsets.append(generator.get_offset())
    assert offsets[0] == offsets[1] == offsets[2] > 0


def test_held_outputs_and_gradients_are_no_part_of_a_graph(model):
    held = []

    def accumulate():
        held.append(model(batch()))
        held[-1].backward(batch())

    assert [replays_in(accumulate) for _ in range(3)] == [2, 2, 2]
    assert len({output.data_ptr() for output in held}) == 3
    pools = [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] != (0, 0)]
    for tensor in (*held, *(parameter.grad for parameter in model.parameters())):
        assert pools and not any(0 <= tensor.data_ptr() - s["address"] < s["total_size"] for s in pools)


def test_a_replay_is_refused_while_the_last_one_is_held(model):
    outputs = []
    assert [replays_in(lambda: outputs.append(model(batch()))) for _ in range(2)] == [1, 0]
    assert replays_in(outputs[1].backward, batch()) == 0
    assert replays_in(partial(outputs[0].backward, retain_graph=True), batch()) == 0
    assert why_not_replayed(model) == "an earlier call still holds its saved tensors"
    assert replays_in(outputs[0].backward, batch()) == 1
    assert replays_in(step, model) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_no_graph_of_its_activations(shared, reentrant):
    for _ in range(3):
        checkpoint(shared, batch().requires_grad_(), use_reentrant=reentrant).backward(batch())
    assert variable("live_graphs").value == 0


def test_a_moved_parameter_or_another_stream_gets_new_graphs(model):
    old = model[0].weight.data
    model[0].weight.data = old.clone()
    assert replays_in(step, model) == 0
    assert why_not_replayed(model) == "a parameter or a buffer has moved"
    assert sum(counted(step, model)["captures"] for _ in range(8)) == 2
    assert replays_in(step, model) == 2
    with torch.cuda.stream(torch.cuda.Stream()):
        assert replays_in(step, model) == 0


def test_five_lengths_in_turn_are_all_replayed_from_one_pool():
    model, lengths = warmed_up(optimized()), (48, 64, 80, 96, 112)
    assert sum(counted(step, model, rows)["captures"] for rows in 2 * lengths) == 0
    assert variable("live_graphs").value == 0, "the graphs for the first shape are of no more use"
    assert why_not_replayed(model) == "its shapes have not come up often enough"
    assert sum(counted(step, model, rows)["captures"] for rows in lengths) == 10
    assert [counted(step, model, rows)["graph_launches"] for rows in (*lengths, 128)] == [2, 2, 2, 2, 2, 0]
    assert len({segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} - {(0, 0)}) == 1


def test_blocks_that_share_a_graph_are_all_replayed():
    blocks = nn.ModuleList(network() for _ in range(6))
    apply = agspeed_oss.optimize(lambda block, x: block(x), backend="triton", strict=True)

    def through_all():
        blocks.zero_grad()
        x = batch().requires_grad_()
        for block in blocks:
            x = apply(block, x)
        x.backward(batch())

    assert [counted(through_all)["captures"] for _ in range(4)] == [0, 12, 0, 0]
    assert counted(through_all)["graph_launches"] == 12


def test_fsdp_is_captured_once():
    dist.init_process_group("fake", rank=0, world_size=2, store=dist.HashStore())
    try:
        model, held = nn.Sequential(optimized(), optimized()), []
        for module in (*model, model):
            fully_shard(module)
        captures = []
        for _ in range(16):
            held.append(torch.empty(32, 32, device="cuda"))  # so the gathered weights get another address
            captures.append((counts := counted(step, model))["captures"])
        assert (sum(captures[:3]), sum(captures[3:]), counts["graph_launches"]) == (4, 0, 4)
    finally:
        dist.destroy_process_group()


def test_logits_are_lent_and_never_overwritten(monkeypatch):
    model = nn.Sequential(network(), nn.Linear(32, 1 << 15, bias=False).cuda())
    model = agspeed_oss.optimize(
        Net(lambda net, x: ((y := net.model(x)).square().mean(), y), model=model),
        backend="triton",
        strict=True,
    )
    held, copied = [None], mock.Mock(wraps=torch._foreach_copy_)

    def language_step():
        model.zero_grad()
        loss, logits = model(batch(2048))
        assert logits.nbytes >= capturable.LARGE_RESULT_BYTES
        assert held[0] is None or held[0].data_ptr() != logits.data_ptr()
        held[0] = logits
        loss.backward()

    for _ in range(5):
        language_step()
    monkeypatch.setattr(torch, "_foreach_copy_", copied)
    assert [replays_in(language_step) for _ in range(2)] == [2, 2]
    assert (
        max(tensor.nbytes for call in copied.call_args_list for tensor in call.args[0]) < held[0].nbytes / 8
    )
    assert memory_in_pools() < 4 * held[0].nbytes  # two sets of logits, their gradient, and the rest
    assert held[0].detach().untyped_storage().resizable()


def test_backward_reuses_the_memory_of_saved_tensors():
    model, rows = optimized(), 1 << 18
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with mock.patch.object(graphs.Graphs, "obstacle", lambda _: "these steps are the reference"):
        for _ in range(2):
            step(model, rows)
    plain = torch.cuda.max_memory_reserved()
    for _ in range(6):
        step(model, rows)
    # The batch and the gradient are copied in, so they exist twice.
    assert (
        why_not_replayed(model) is None and torch.cuda.max_memory_reserved() <= plain + 2 * batch(rows).nbytes
    )


def test_the_users_own_capture_gets_plain_launches(model, monkeypatch):
    monkeypatch.setattr(graphs.capturer(batch().device), "_user_captures", False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        counts = counted(step, model)
    assert counts["captured_launches"] > counts["launches"] == counts["graph_launches"] == 0
    graph.reset()
    model.zero_grad()


def test_ddp_replays_and_still_reduces_every_gradient(monkeypatch):
    monkeypatch.setattr(dist.Reducer, "_rebuild_buckets", lambda _: False)  # it reads their order back
    dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
    try:
        model, buckets = nn.parallel.DistributedDataParallel(optimized(), init_sync=False), []

        def hook(_, bucket):
            buckets.append(len(bucket.gradients()))
            (done := torch.futures.Future()).set_result(bucket.buffer())
            return done

        model.register_comm_hook(None, hook)
        warmed_up(model)
        buckets.clear()
        assert (counted(step, model)["graph_launches"], sum(buckets)) == (2, 3)
    finally:
        dist.destroy_process_group()


def test_graphs_that_lose_to_plain_launches_are_dropped(monkeypatch):
    monkeypatch.setattr(TARGETS["cuda"], "wall_time", lambda f, _: 1.0 + counted(f)["graph_launches"])
    assert_nothing_is_left_of_a_capture(warmed_up(optimized()), "plain launches measured faster")


def test_forward_and_backward_are_timed_together(monkeypatch):
    timed = []

    def wall_time(function, _device):
        timed.append(counts := counted(function))
        return float(counts["launches"])

    monkeypatch.setattr(TARGETS["cuda"], "wall_time", wall_time)
    warmed_up(optimized())
    assert {counts["graph_launches"] for counts in timed} == {0, 2}


@pytest.fixture
def costly_launches(monkeypatch):
    """Here our plain launches cost more than eager's."""
    plain_runs = mock.Mock(side_effect=Executable.run)
    monkeypatch.setattr(Executable, "run", lambda *args: plain_runs(*args))

    def wall_time(function, _device):
        plain_runs.reset_mock()
        launches = counted(function)["launches"]
        programs = [call.args[0].program for call in plain_runs.call_args_list]
        return float(launches + 100 * sum(capturable.device_of(each).type == "cuda" for each in programs))

    monkeypatch.setattr(TARGETS["cuda"], "wall_time", wall_time)


def test_graphs_count_in_the_benchmark_against_eager(costly_launches):
    assert replays_in(step, warmed_up(optimized("auto"))) == 2


def test_a_whole_steps_graph_counts_in_the_benchmark_against_eager(costly_launches):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @partial(agspeed_oss.optimize, strict=True)
    def whole_step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for _ in range(6):
        whole_step(batch())
    assert counted(whole_step, batch())["graph_launches"] == 1


def test_a_first_replay_that_differs_is_the_last():
    step(model := optimized())
    with switched_on("flags_read_false"), mock.patch.object(manager.log, "warning") as warning:
        step(model)
    warning.assert_called_once()
    assert_nothing_is_left_of_a_capture(model, "a replay differed")


def test_global_pooling_in_channels_last_is_replayed():
    def pooled(net, x):
        images = net.layers(x).view(4, 2, 2, 32).permute(0, 3, 1, 2)
        return F.adaptive_avg_pool2d(images, 1).flatten(1).repeat(4, 1)

    model = agspeed_oss.optimize(Net(pooled, layers=network()), backend="triton", strict=True)
    assert replays_in(step, warmed_up(warmed_up(model))) == 2


def test_a_kernel_for_the_host_is_not_given_to_triton_and_costs_no_replay():
    def scaled(net, x):
        return net.layers(x) * (net.on_the_host.sin() + 1).exp()

    model = Net(scaled, layers=network(), on_the_host=torch.tensor(0.5))
    step(warmed_up(agspeed_oss.optimize(model, backend="triton", strict=True)))
    kernels = agspeed_oss.report(model).to_dict()["kernels"]
    assert {kernel["backend"] for kernel in kernels} == {"cpp", "triton"}
    assert replays_in(step, model) == 2


def test_a_float_that_changes_in_every_step_reaches_each_replay(monkeypatch):
    model = Net(lambda net, x: net.layers(x) * (1 / net.temperature), layers=network())
    model, given = agspeed_oss.optimize(model, backend="triton", strict=True), []

    def run_prologue(part, inputs, stock=capturable.Capturable.run_prologue):
        given.extend(x.item() for x in inputs if torch.is_tensor(x) and x.is_cpu)
        return stock(part, inputs)

    monkeypatch.setattr(capturable.Capturable, "run_prologue", run_prologue)
    for number in range(8):
        model.temperature = 2.5 + number
        counts = counted(step, model)
    assert (counts["graph_launches"], counts["captures"], counts["waits"]) == (2, 0, 0)
    assert {8.5, 9.5} <= set(given)


def test_a_graph_whose_host_reads_the_gpu_says_so():
    model = Net(lambda net, x: net.layers(x).cpu().sin().cuda(), layers=network())
    assert counted(step, warmed_up(agspeed_oss.optimize(model, backend="triton")))["graph_launches"] == 0
    assert why_not_replayed(model) == "aten._to_copy mixes the host's tensors with the GPU's"


def test_a_capture_that_fails_halfway_leaves_nothing(monkeypatch):
    def run_and_wait(*args, run=Executable.run):
        outputs = run(*args)
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
        return outputs

    monkeypatch.setattr(Executable, "run", run_and_wait)
    assert_nothing_is_left_of_a_capture(warmed_up(optimized()), "its capture failed")


def test_a_device_that_cannot_capture_goes_without(monkeypatch):
    monkeypatch.setattr(graphs, "capturer", graphs.capturer.__wrapped__)
    with switched_on("capture_is_unsupported"):
        step(model := optimized())
        assert_nothing_is_left_of_a_capture(model, "cannot capture")


def test_a_model_that_fills_half_of_the_memory_gets_no_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    assert_nothing_is_left_of_a_capture(warmed_up(optimized()), "more than half")


@pytest.mark.parametrize(
    "end", [agspeed_oss.restore, nn.Module.cpu, None], ids=["restored", "moved", "deleted"]
)
def test_graphs_end_with_their_model(end):
    model = warmed_up(optimized())
    assert memory_in_pools()
    model = end and end(model)
    assert memory_in_pools() == 0


def test_checks_and_autotuning_need_little_memory_beyond_a_steady_steps(monkeypatch):
    monkeypatch.setattr(graphs, "capturer", lambda _: None)
    model, peaks = agspeed_oss.optimize(nn.LayerNorm(32).cuda(), backend="triton", strict=True), []
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        model(batch(1 << 20).requires_grad_()).backward(batch(1 << 20))
        peaks.append(torch.cuda.max_memory_allocated() >> 20)
    assert peaks[0] - 64 < peaks[1] > 512


@pytest.mark.parametrize("held", ["input", "result", "casts"])
def test_the_benchmark_peaks_no_higher_than_eager_whose_step_drops_what_we_hold(held, monkeypatch):
    monkeypatch.setattr(graphs, "capturer", lambda _: None)
    rows, widths = {
        "input": (1 << 14, [1024] * 8 + [8]),
        "result": (1 << 14, [8] + [1024] * 8),
        "casts": (8, [2048] * 5),
    }[held]
    layers = (layer for pair in pairwise(widths) for layer in (nn.Linear(*pair, bias=False), nn.Tanh()))
    model, peaks = nn.Sequential(*layers)[:-1].cuda(), []

    def run():
        with torch.autocast("cuda"):
            loss = model(torch.empty(rows, widths[0], device="cuda")).mean()
        with torch.autograd.set_multithreading_enabled(False):  # each thread has a workspace for cuBLAS
            loss.backward()
        model.zero_grad()

    def measured(function):
        torch.cuda.reset_peak_memory_stats()
        result = function()
        peaks.append(torch.cuda.max_memory_allocated())
        return result

    def in_turns(ours, run_ours, run_eager, release, stock=benchmark._benchmark_in_turns):
        return stock(ours, run_ours, partial(measured, run_eager), release)

    run()
    measured(run)
    monkeypatch.setattr(benchmark, "_benchmark_in_turns", in_turns)
    agspeed_oss.optimize(model, strict=True)
    run()
    eager, *timed = (peak >> 20 for peak in peaks)
    assert max(timed) <= eager and not _torch.saved_tensor_hooks_are_active()


def test_a_graph_that_refuses_hooks_on_saved_tensors_is_benchmarked():
    def forward(net, x):
        return torch.func.grad(lambda hidden: hidden.sin().sum())(net.layers(x))

    step(model := agspeed_oss.optimize(Net(forward, layers=network()), strict=True))
    assert [bool(graph.benchmark) for graph in record_of(model).graphs] == [True]


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_benchmark_recomputes_nothing_from_zeros(is_checkpointed):
    """Zeros may become an index that is out of range, and a GPU does not recover from that assertion."""

    def picked(hidden):
        return hidden.sin() * hidden.gather(1, hidden.exp().log().reciprocal().long())

    def forward(net, x):
        hidden = net.layers(x)
        return checkpoint(picked, hidden, use_reentrant=False) if is_checkpointed else picked(hidden)

    with mock.patch.object(forgetting._Forgotten, "of", wraps=forgetting._Forgotten.of) as forgotten:
        step(model := agspeed_oss.optimize(Net(forward, layers=network()), strict=True))
    assert record_of(model).graphs[0].benchmark and forgotten.called != is_checkpointed


@pytest.mark.parametrize("kind", ["FLASH", "CUDNN", "EFFICIENT"])
def test_fused_attention_comes_from_the_trace_cache_and_is_replayed(kind, monkeypatch):
    monkeypatch.setattr(tracing, "WORTH_STORING_FROM", 0)
    monkeypatch.setattr(tracing, "trace_with_autograd", ttimed := mock.Mock(wraps=trace_with_autograd))

    def attend(model, during_backward=contextlib.nullcontext):
        x = torch.empty(2, 2, 64, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        with sdpa_kernel(getattr(SDPBackend, f"{kind}_ATTENTION")):
            y = model(x)
        with during_backward():
            y.backward(torch.empty_like(x))

    def forward(_net, x):
        for _ in range(4):
            x = F.scaled_dot_product_attention(x, x, x)
        return x

    for _ in range(2):
        attend(model := agspeed_oss.optimize(Net(forward), backend="triton", strict=True))
    attend(model), attend(model)
    assert (ttimed.call_count, replays_in(attend, model)) == (1, 2)
    assert counted(attend, model, torch.autograd.profiler.profile)["graph_launches"] == 1


def test_the_benchmarks_fail_without_cuda_graphs(monkeypatch):
    def workload(_scale, _device):
        return network(), lambda: lambda net: net(batch()).sum()

    monkeypatch.setattr("benchmarks.harness.workload_file.load", lambda _: {"small": workload})
    trainer = Trainer("agspeed", "small", "fp32", Settings(None, (), "cuda", 1, 3, 1, "triton", False))
    trainer.warm_up(3)
    trainer.require_replays()
    manager.release_all()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    trainer.warm_up(3)
    with pytest.raises(BenchmarkError, match=r"not replayed.*more than half"):
        trainer.require_replays()


def test_a_mixture_of_experts_is_replayed():
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    config = mixtral.MixtralConfig(hidden_size=32, intermediate_size=64, experts_implementation="grouped_mm")
    model = Net(lambda net, x: net.block(x[None])[0], block=mixtral.MixtralSparseMoeBlock(config).cuda())
    step(warmed_up(agspeed_oss.optimize(model, backend="triton", strict=True)))
    assert (why_not_replayed(model), replays_in(step, model)) == (None, 2)


def test_a_recurrent_layer_stays_with_torch():
    def forward(net, x):
        net.layer.flatten_parameters()
        return net.layer(x.sin())[0].cos()

    with torch.backends.cudnn.flags(enabled=False):  # it needs a real GPU
        model = agspeed_oss.optimize(Net(forward, layer=nn.RNN(32, 32)).cuda(), backend="triton")
        step(model)
    found = agspeed_oss.report(model).to_dict()
    assert "RNN" in [fallback["op"] for fallback in found["fallbacks"]]
    assert not any("recurrence" in call["op"] for call in found["library_calls"])
    assert all(any(op in name for name in kernel_names(model)) for op in ("sin", "cos"))
