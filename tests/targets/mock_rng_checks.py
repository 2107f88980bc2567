"""Run by test_mock_gpu.py. The generator and the host's half of ATen's dropout are the real ones."""

import copy
import ctypes
import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, library_calls
from mock_gpu_checks import counted, launches_for_a_clock, switched_on  # noqa: F401 (a fixture)
from torch import nn

import agspeed_oss
from agspeed_oss import _extension
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._ops.dropout import gpu
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.gpu import tiling

GPU = torch.device("cuda", 0)


@pytest.fixture(scope="module", autouse=True)
def extension():
    _extension.load(Cache.open(None))


@pytest.fixture(autouse=True)
def one_tile_shape(monkeypatch):
    monkeypatch.setattr(tiling, "_EFFORTS", tiling._EFFORTS[:1])


def generator():
    torch.cuda.init()
    return torch.cuda.default_generators[0]


def network(dtype=torch.float32):
    def forward(net, x):
        return F.dropout(F.dropout(x * net.norm.weight, 0.1) + torch.rand_like(x), 0.5)

    return Net(forward, norm=nn.LayerNorm(1024)).to("cuda", dtype)


def drawn_by(model, x):
    before = generator().get_offset()
    model(x).backward(x)
    return generator().get_offset() - before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_generator_moves_as_in_eager_in_plain_runs_and_in_replays(dtype):
    eager = network(dtype)
    model = agspeed_oss.optimize(copy.deepcopy(eager), backend="triton", strict=True)
    # With 1,056 rows, each of the mock's threads draws exactly four numbers.
    for rows in 1056, 1057, 2, 2113, 5000:
        x = torch.empty(rows, 1024, dtype=dtype, device="cuda")
        assert {drawn_by(model, x) for _ in range(5)} == {drawn_by(eager, x)}
        assert counted(drawn_by, model, x)["graph_launches"] == 2
    assert "native_dropout" not in library_calls(agspeed_oss.report(model).to_dict())


@pytest.mark.parametrize("fault", ["another mask", "another offset"])
def test_dropout_stays_with_an_aten_that_draws_otherwise(monkeypatch, fault):
    grid_of = gpu.grid_of.__wrapped__
    before = generator().get_state()
    assert grid_of(GPU, DType.BF16).threads == 132 * 2048
    if fault == "another mask":
        with switched_on("flags_read_false"):
            assert grid_of(GPU, DType.BF16) is None
    else:
        monkeypatch.setattr(gpu, "BLOCK_THREADS", 1025)
        assert grid_of(GPU, DType.BF16) is None
    assert generator().get_state().equal(before)


def test_dropout_stays_with_aten_while_there_is_no_memory_to_compare_them(monkeypatch):
    monkeypatch.setattr(gpu, "grid_of", mock.Mock(side_effect=torch.OutOfMemoryError))
    model = agspeed_oss.optimize(network(), backend="triton", strict=True)
    drawn_by(model, torch.empty(8, 1024, device="cuda"))
    assert "native_dropout" in library_calls(agspeed_oss.report(model).to_dict())


@pytest.fixture(scope="module")
def cudnn_would_seed_anew(tmp_path_factory):
    """Returns the function that cuDNN's recurrent layers ask before each dropout."""
    folder = tmp_path_factory.mktemp("ask")
    source, library = folder / "ask.cpp", folder / "ask.so"
    source.write_text(
        "#include <ATen/cuda/CUDAGeneratorImpl.h>\n"
        'extern "C" int ask(at::CUDAGeneratorImpl* generator) { return generator->reset_rnn_state(); }'
    )
    headers = Path(torch.__file__).with_name("include")
    subprocess.run(
        ["c++", "-std=c++20", "-shared", "-fPIC", "-O1", f"-I{headers}", source, "-o", library], check=True
    )
    return lambda: ctypes.CDLL(library, mode=os.RTLD_LAZY).ask(ctypes.c_void_p(generator()._cdata))


def test_dry_runs_do_not_make_cudnn_seed_its_dropout_anew(cudnn_would_seed_anew):
    torch.manual_seed(1)
    assert [cudnn_would_seed_anew() for _ in range(2)] == [True, False]
    model, x = agspeed_oss.optimize(network(), strict=True), torch.empty(512, 1024, device="cuda")
    for _ in range(4):
        drawn_by(model, x)
    assert counted(drawn_by, model, x)["graph_launches"] == 2
    assert not cudnn_would_seed_anew()


@pytest.mark.parametrize("has_trained", [False, True])
def test_verify_makes_cudnn_seed_its_dropout_anew_in_each_run_but_not_later(
    cudnn_would_seed_anew, has_trained
):
    """cuDNN keeps the state of its dropout to itself, so only a new seed makes two runs drop alike."""
    answers = []

    @torch.compiler.disable
    def recurrent_layer(x):
        answers.append(cudnn_would_seed_anew())
        return x

    eager = Net(lambda net, x: recurrent_layer(net.norm(x)), norm=nn.LayerNorm(64)).cuda()
    torch.manual_seed(1)
    if has_trained:
        cudnn_would_seed_anew()
    agspeed_oss.verify(agspeed_oss.optimize(eager, backend="triton"), torch.empty(8, 64, device="cuda"))
    assert answers == [True] * 3
    assert cudnn_would_seed_anew() != has_trained


@pytest.mark.parametrize("is_due", [False, True])
def test_a_rewind_neither_adds_nor_drops_cudnns_seeding(cudnn_would_seed_anew, is_due):
    torch.manual_seed(1)
    if not is_due:
        cudnn_would_seed_anew()
    target, before = TARGETS["cuda"], generator().get_state()
    torch.rand(8, device="cuda")
    target.set_generator_state(GPU, before)
    assert generator().get_state().equal(before) and cudnn_would_seed_anew() == is_due
