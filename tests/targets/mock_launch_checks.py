"""How kernels reach the driver, and which kernels a GPU gets. It is run by test_mock_gpu.py."""

import contextlib
import ctypes
import os
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from harness import Net, as_module, kernel_names
from torch import nn

import agspeed_oss
from agspeed_oss._runtime import Executable
from agspeed_oss._targets.gpu import graphs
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
