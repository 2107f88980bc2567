"""How kernels reach the driver, and which kernels a GPU gets. It is run by test_mock_gpu.py."""

import contextlib
import ctypes
import os
import threading
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from harness import Net, as_module, kernel_names, run
from ops.test_kernels import DTYPES, ROWS
from torch import nn

import agspeed_oss
from agspeed_oss._compiler.ir.index import points
from agspeed_oss._compiler.ir.values import Apply
from agspeed_oss._compiler.routine import BoundRoutine
from agspeed_oss._compiler.target import TARGETS, BuiltKernel, Layout
from agspeed_oss._runtime import Executable
from agspeed_oss._runtime.autotune import autotuner
from agspeed_oss._runtime.cuda_graphs.validation import REPLAY
from agspeed_oss._support import workers
from agspeed_oss._targets.gpu import graphs
from agspeed_oss._targets.gpu.kernel import TritonKernel
from agspeed_oss._targets.gpu.launch import Launcher
from benchmarks.gpu import mock_gpu

MOCK = ctypes.CDLL(os.environ["LD_PRELOAD"])


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        *(("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3)),
        *(("shared", ctypes.c_uint), ("stream", ctypes.c_size_t)),
    )


@contextlib.contextmanager
def driver_launches(pointers=0):
    """Records the launches of Triton kernels, and their first arguments."""
    seen = []

    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.POINTER(LaunchConfig), ctypes.c_long, ctypes.POINTER(ctypes.c_void_p)
    )
    def on_launch(config, function, arguments):
        addresses = [ctypes.c_size_t.from_address(arguments[n]).value for n in range(pointers)]
        where = {"device": function - 1, "stream": config[0].stream}
        seen.append(SimpleNamespace(programs=config[0].grid[0], addresses=addresses, **where))
        return 0

    mock_gpu.variable("on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    try:
        yield seen
    finally:
        mock_gpu.variable("on_launch").value = 0


@pytest.fixture(scope="module", autouse=True)
def libraries():
    yield mock_gpu.replace_libraries()


@pytest.fixture
def no_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "capturer", lambda _: None)


@pytest.fixture
def replays_win(monkeypatch):
    monkeypatch.setattr(autotuner, "winner", lambda times: REPLAY if REPLAY in times else next(iter(times)))


def optimized(function, device="cuda"):
    return agspeed_oss.optimize(as_module(function).to(device), backend="triton", strict=True)


def batch(*sizes, device="cuda"):
    return torch.empty(sizes, device=device, requires_grad=True)


def step(model, *inputs):
    result = model(*inputs)
    result.backward(torch.empty_like(result))


def settled(model, *inputs):
    for _ in range(7):
        step(model, *inputs)
    return model


def visits_to_python():
    return mock.patch.object(Executable, "_do", autospec=True, side_effect=Executable._do)


# Launches


@pytest.mark.usefixtures("no_graphs")
def test_a_steady_step_and_new_sizes_are_launched_without_python():
    def autocast(net, x):  # the weights are cast together, which is no kernel of ours
        with torch.autocast("cuda", torch.bfloat16):
            return net.layers(x)

    layers = nn.Sequential(nn.Linear(32, 48), nn.Linear(48, 48), nn.LayerNorm(48))
    with torch._dynamo.config.patch(assume_static_by_default=False):
        model = settled(optimized(Net(autocast, layers=layers)), batch(64, 32))
    count = sum(kernel["launches"] for kernel in agspeed_oss.report(model).to_dict()["kernels"])
    grids = []
    for rows in 64, 6400:
        with visits_to_python() as visits, driver_launches() as seen:
            step(model, batch(rows, 32))
        assert (visits.call_count, len(seen)) == (0, count)
        grids.append(seen[0].programs)
    assert grids[1] == 100 * grids[0]


@pytest.mark.usefixtures("no_graphs")
def test_an_unaligned_input_gets_its_binary_once_even_in_the_native_node():
    model, x = settled(optimized(torch.sin), batch(4096)), batch(4097)[1:].detach().requires_grad_()
    loads = mock.patch.object(Launcher, "binary", autospec=True, side_effect=Launcher.binary)
    with visits_to_python() as visits, loads as binary, driver_launches(pointers=2) as seen:
        results = model(x), model(x)
    assert visits.call_count == 0 and "Compiled" in results[0].grad_fn.name()
    assert [call.args[2].unaligned for call in binary.call_args_list] == [(0,)]
    assert [each.addresses[0] for each in seen] == [x.data_ptr()] * 2


@pytest.mark.usefixtures("no_graphs")
def test_a_launch_goes_to_the_tensors_device_and_its_current_stream():
    model = settled(optimized(torch.sin), batch(64, device="cuda:1"))
    stream = torch.cuda.Stream(1)
    with torch.cuda.stream(stream), torch.cuda.device(0), driver_launches() as seen:
        step(model, batch(64, device="cuda:1"))
        assert torch.cuda.current_device() == 0
    assert [(each.device, each.stream) for each in seen] == [(1, stream.cuda_stream)] * 2


@pytest.mark.usefixtures("no_graphs")
def test_a_thread_without_a_context_gets_one():
    model, x = settled(optimized(torch.sin), batch(64)), batch(64)
    with driver_launches() as seen:
        (thread := threading.Thread(target=model, args=[x])).start()
        thread.join()
    assert [each.device for each in seen] == [0]


@pytest.mark.usefixtures("no_graphs")
def test_a_scatters_result_is_filled_before_its_launch():
    x, index = batch(4096, 64), torch.empty(4096, dtype=torch.int64, device="cuda")
    model = settled(optimized(lambda x, index: x.index_select(0, index)), x, index)
    assert [name.split("_")[0] for name in kernel_names(model)] == ["map", "scatter"]
    result, x.grad = model(x, index), None
    before = mock_gpu.variable("launches").value
    with visits_to_python() as visits, driver_launches() as seen:
        result.backward(torch.empty_like(result))
    assert (visits.call_count, len(seen), mock_gpu.variable("launches").value - before) == (0, 1, 2)


# Building


def test_training_goes_on_while_the_workers_compile_all_that_the_build_will_load(monkeypatch, tmp_path):
    monkeypatch.setenv("AGSPEED_BACKGROUND", "1")
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path / "ours"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "tritons"))
    monkeypatch.setattr(autotuner, "winner", lambda times: next(iter(times)))  # ours, against eager
    may_go_on, compiled_by = threading.Event(), []

    def held_back(*args, compile=TritonKernel.compile):
        assert may_go_on.wait(120)
        return compile(*args)

    def listen(*, cache_hit, **_):
        compiled_by.extend([] if cache_hit else [threading.current_thread()])

    monkeypatch.setattr(TritonKernel, "compile", held_back)
    monkeypatch.setattr(triton.knobs.compilation, "listener", listen)
    model = agspeed_oss.optimize(nn.LayerNorm(32).cuda())
    try:
        with driver_launches() as seen:
            settled(model, batch(64, 32))
        assert workers.are_busy() and not seen
    finally:
        may_go_on.set()
    assert not workers.are_busy(patience=60)
    in_the_background = len(compiled_by)
    with driver_launches() as seen:
        settled(model, batch(64, 32))
    assert seen and len(compiled_by) == in_the_background == len(kernel_names(model))
    assert threading.main_thread() not in compiled_by


# What a GPU gets


@pytest.fixture
def plans(monkeypatch):
    """Collects the plans that would be built. Each becomes a launch of nothing, which saves compiling it."""
    found = []

    def build(named, *_):
        found.extend(named.values())
        launch = BoundRoutine(
            lambda _: MOCK.launch_on(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        )
        return [BuiltKernel(name, name, {"only": lambda _: launch}) for name in named]

    monkeypatch.setattr(TARGETS["cuda"], "build", build)
    monkeypatch.setattr(TARGETS["cuda"], "checks_first_launch", False)
    return found


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
@pytest.mark.usefixtures("plans", "no_graphs")
def test_the_kernel_table_has_a_gpus_launches(row, exhaustive):
    for dtype in DTYPES.values() if exhaustive else [torch.bfloat16]:
        model, inputs = row.instantiate(dtype)
        run(model := optimized(model), [x.cuda() for x in inputs])
        row.assert_launched(found := agspeed_oss.report(model).to_dict(), "triton")
        assert not found["fallbacks"]


def whole_step(layers, width, rows, **options):
    """Returns the report of a step that has run often."""
    model = nn.Sequential(
        *(each for _ in range(layers) for each in (nn.Linear(width, width), nn.Tanh()))
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    @partial(agspeed_oss.optimize, backend="triton", strict=True)
    def take(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for _ in range(4):
        take(torch.empty(rows, width, device="cuda"))
    return agspeed_oss.report(take).to_dict()


@pytest.mark.parametrize("option", ["fused", "capturable"])
def test_the_betas_are_raised_once_for_each_count_and_not_in_each_thread(plans, option):
    whole_step(6, 256, 64, **{option: True})
    raising = (
        p.kernel for p in plans if any(isinstance(v, Apply) and v.op == "pow" for v in p.kernel.values)
    )
    assert [points(kernel.axes) for kernel in raising] == [12]


@pytest.mark.parametrize("fused", [False, True])
def test_more_layers_add_no_kernel_to_a_whole_step(plans, fused):
    counts = []
    for layers in 4, 8:
        whole_step(layers, 256, 64, fused=fused)
        counts.append(len(plans))
        plans.clear()
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("width", "rows", "is_whole"), [(4096, 64, True), (256, 1 << 16, True), (256, 1 << 18, False)], ids=str
)
@pytest.mark.usefixtures("plans")
def test_a_whole_step_may_be_as_large_as_a_share_of_the_gpus_memory(width, rows, is_whole):
    directions = {kernel["direction"] for kernel in whole_step(2, width, rows)["kernels"]}
    assert directions == ({"step"} if is_whole else {"forward", "backward"})


@pytest.mark.usefixtures("plans", "no_graphs")
def test_a_convolutions_other_layout_is_judged_by_the_gpus_time_alone(monkeypatch):
    def device_time(function, _device):
        before = mock_gpu.variable("launches").value
        function()
        has_transposes = mock_gpu.variable("launches").value > before + 1
        return 100e-6 if has_transposes else 200e-6

    monkeypatch.setattr(TARGETS["cuda"], "device_time", device_time)
    model = optimized(nn.Conv2d(32, 32, 3, groups=32, bias=False).bfloat16())
    step(model, batch(8, 32, 16, 16).bfloat16())
    choices = agspeed_oss.report(model).to_dict()["tuning"]["choices"]
    assert [choice["winner"] for choice in choices] == ["channels first"] * 2


def assign_to_a_column(x):
    x[:, 0] = 1


def assign_to_an_element(x):
    x[0, 0] = 1


def assign_to_rows(x):
    x[x[0].long()] = 1


@pytest.mark.parametrize("assign", [assign_to_a_column, assign_to_an_element, assign_to_rows])
@pytest.mark.usefixtures("plans", "replays_win")
def test_an_assigned_number_costs_no_replay(assign):
    def forward(x):
        assign(y := x.sin())
        return y.cos()

    model = settled(optimized(forward), batch(64, 32))
    assert [graph["not_replayed_because"] for graph in agspeed_oss.report(model).to_dict()["graphs"]] == [
        None
    ]


@pytest.mark.usefixtures("plans", "replays_win")
def test_t5_is_two_graph_launches():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 128, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    model, ids = optimized(model.train()), torch.zeros(2, 16, dtype=torch.int64, device="cuda")
    for _ in range(7):
        mock_gpu.variable("graph_launches").value = mock_gpu.variable("waits").value = 0
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
    launches, waits = (mock_gpu.variable(name).value for name in ("graph_launches", "waits"))
    count = len(agspeed_oss.report(model).to_dict()["graphs"])
    assert (launches, waits) == (2 * count, 0)
    assert count == 1 or torch.__version__ < "2.14"  # older Dynamos break the graph in transformers' own code


@pytest.mark.usefixtures("plans", "no_graphs")
def test_the_host_waits_for_a_scalar_that_is_assigned_to_its_tensor():
    def forward(x, on_the_host):
        (log := on_the_host.sin())[0] = x.detach().sum()
        return x.cos(), log

    model, inputs = optimized(forward), (batch(64), torch.zeros(3))
    for _ in range(8):
        mock_gpu.variable("waits").value = 0
        model(*inputs)
    assert mock_gpu.variable("waits").value == 1


def test_no_step_waits_for_the_line_that_tells_the_gain(no_graphs, caplog):
    model = agspeed_oss.optimize(nn.Tanh(), backend="triton", strict=True)
    x = torch.empty(64, 64, device="cuda", requires_grad=True)
    waits, is_behind = mock_gpu.variable("waits"), mock_gpu.variable("events_are_pending")

    def lines_after(steps):
        for _ in range(steps):
            model(x).backward(x)
        return caplog.text.count("forward and backward take")

    with caplog.at_level("INFO", "agspeed_oss"):
        lines_after(1)
        waits.value, is_behind.value = 0, 1
        try:
            assert lines_after(8) == 0
        finally:
            is_behind.value = 0
        assert (lines_after(1), lines_after(24), waits.value) == (1, 1, 0)


def test_a_large_result_gets_the_memory_that_the_allocator_has_cached():
    device, block = torch.device("cuda", 0), Layout([100 << 20], [1], torch.uint8)
    allocate = graphs.capturer(device).result_pool()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (250 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        block.empty(device), block.empty(device)
        assert len(allocate([block])) == 1
        with pytest.raises(torch.OutOfMemoryError):
            allocate(3 * [block])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
