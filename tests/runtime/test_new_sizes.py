"""The executor computes all that depends on a call's sizes, so new sizes are right and need no Python."""

import itertools
import operator
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, check_calls, library_calls, ours_at_any_size
from torch import nn
from torch.testing import assert_close

from agspeed_oss import _extension, optimize
from agspeed_oss._compiler.ir.formulas import NumberTable, apply
from agspeed_oss._compiler.ir.sizes import Symbol
from agspeed_oss._compiler.lower import symbols
from agspeed_oss._runtime import Executable
from agspeed_oss._runtime.executor import executable
from agspeed_oss._runtime.executor.encoding import flattened
from agspeed_oss._support.cache import Cache


@pytest.fixture
def in_python():
    """Lists the instructions that go to Python. None does so to be timed, or because time has passed."""
    _extension.load(Cache.open(None))
    torch.classes.agspeed_executor.Run.script_clock(0)
    with (
        mock.patch.object(executable, "TIMED_RUNS", (0,)),
        mock.patch.object(Executable, "_do", autospec=True, side_effect=Executable._do) as spy,
    ):
        yield lambda: [(call.args[1], call.args[3].sizes) for call in spy.call_args_list]
    torch.classes.agspeed_executor.Run.script_clock(None)


def sets_of_sizes(visits):
    """Counts the sets of sizes at which a dynamic program needed Python, for the instruction with most."""
    distinct = {(inst, *sizes.values.values()) for inst, sizes in visits if sizes.values}
    instructions = [inst for inst, *_ in distinct]
    return max(map(instructions.count, instructions))


def check_ours(model, calls, threads=5):
    """Our routines run, cut for several threads. The first two calls must differ in all that will vary."""
    with ours_at_any_size(), mock.patch("torch.get_num_threads", lambda: threads):
        return check_calls(model, calls)


def winners(report, op):
    return {choice["winner"] for choice in report["tuning"]["choices"] if op in choice["name"]}


def test_a_transformer_block(in_python):
    """The sizes range from one task to many, and to a weight's gradient whose depth is shared out."""

    def forward(net, x, bias):
        query, key, value = net.qkv(net.norm(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, bias.detach())
        return net.out(torch.cat([mixed.transpose(1, 2).flatten(2), x.tanh()], 2))

    model = Net(forward, norm=nn.LayerNorm(32), qkv=nn.Linear(32, 96), out=nn.Linear(64, 600))
    shapes = [(4, 20), (3, 33), (2, 2), (5, 7), (2, 301), (23, 97), (7, 64)]
    report = check_ours(model, [(torch.randn(b, n, 32), torch.randn(b, 1, n, n)) for b, n in shapes])
    assert winners(report, "mm") == winners(report, "attention") == {"ours"}
    assert sets_of_sizes(in_python()) == 1


def convolutions():
    layers = nn.Conv2d(3, 16, 5, stride=2), nn.Conv2d(16, 24, 3), nn.Conv2d(24, 24, 3, padding=1, groups=24)
    return nn.Sequential(*layers, nn.Conv2d(24, 8, 1))


def test_convolutions_at_any_batch(in_python):
    report = check_ours(convolutions(), [[torch.randn(batch, 3, 21, 19)] for batch in (4, 6, 2, 37, 9)])
    assert winners(report, "aten.convolution") == {"ours", "winograd"}
    assert sets_of_sizes(in_python()) == 1


def test_a_convolution_is_laid_out_anew_for_each_size_of_image(in_python):
    report = check_ours(nn.Conv1d(5, 8, 3, stride=2), [[torch.randn(3, 5, n)] for n in (20, 31, 64, 9)])
    assert winners(report, "aten.convolution") == {"ours"}
    assert sets_of_sizes(in_python()) == 3


def test_a_recurrence(in_python):
    model = Net(lambda net, x: net.gru(x)[0], gru=nn.GRU(8, 64))
    calls = [[torch.randn(length, batch, 8)] for length, batch in [(5, 3), (7, 4), (2, 2), (9, 70), (30, 11)]]
    with mock.patch("agspeed_oss._runtime.autotune.site.AutotuneSite._measure", ours_alone):
        report = check_calls(model, calls)
    assert winners(report, "recurrence") == {"ours"}
    assert sets_of_sizes(in_python()) == 1


def ours_alone(_site, trials):
    return {name: 1.0 if name == "ours" else 2.0 for name in trials}


def test_calls_of_aten(in_python):
    def function(x):
        return x.sort(0)[0].sin().topk(x.shape[0] // 2, 0)[0]

    report = check_calls(function, [[torch.randn(n, 3)] for n in (8, 11, 30, 17)], fallbacks=None)
    assert {"sort", "topk"} <= library_calls(report)
    assert sets_of_sizes(in_python()) == 1


def test_quotients_and_remainders_are_computed_by_the_executor():
    def function(x):
        return x[: x.shape[0] // 3].exp() * ((5 - x.shape[0]) // 4) + torch.sym_max(x.shape[0] % 4, 2)

    with mock.patch.object(symbols._Derived, "__call__", side_effect=AssertionError):
        check_calls(function, [[torch.randn(n)] for n in (9, 14, 23, 16)])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednns_gemms(in_python, monkeypatch):
    monkeypatch.setattr(
        "agspeed_oss._runtime.autotune.autotuner.winner", lambda times: max(times, key="onednn".__eq__)
    )
    found = check_calls(nn.Linear(80, 70), [(torch.randn(rows, 80),) for rows in (60, 71, 90, 65)])
    assert winners(found, "aten.addmm") == winners(found, "aten.mm") == {"onednn"}
    assert sets_of_sizes(in_python()) == 1


def test_a_size_that_is_a_rounded_float_is_computed_by_python():
    real = symbols._Derived.__call__
    with mock.patch.object(symbols._Derived, "__call__", autospec=True, side_effect=real) as spy:
        calls = [[torch.randn(n)] for n in (9, 14, 23, 16)]
        check_calls(lambda x: x[: int(x.shape[0] * 0.7)].exp() * (x.shape[0] // 2), calls)
    assert spy.called


@pytest.mark.parametrize("name", ["add", "mul", "floordiv", "mod", "max", "min"])
def test_the_executors_arithmetic_is_pythons(name):
    _extension.load(Cache.open(None))
    executor, (a, b) = torch.classes.agspeed_executor, (Symbol(each, 2, None) for each in "ab")
    table = NumberTable([a, b])
    result = table.position(apply(name, 3 * a.size * a.size * b.size - a.size + 1, b.size))
    program = executor.Program(*flattened((*[()] * 6, table.encoded(), (result,))))
    function = {"max": max, "min": min}.get(name) or getattr(operator, name)
    for x, y in itertools.product(range(-4, 5), [-3, -1, 1, 2, 2**20]):
        assert executor.Binding(program, [x, y], []).symbols() == [function(3 * x * x * y - x + 1, y)]


def test_an_index_out_of_range_is_told_the_size_of_this_call(in_python):
    ours = optimize(lambda x, rows: x[rows] * 2, backend="cpp", strict=True)
    for size in (5, 6, 7):
        assert_close(ours(x := torch.randn(size, 4), torch.tensor([0, 4])), x[[0, 4]] * 2)

    with pytest.raises(IndexError, match="index 12 is out of bounds for dimension 0 with size 9"):
        ours(torch.randn(9, 4), torch.tensor([0, 12]))
    assert sets_of_sizes(in_python()) == 1


def test_work_is_cut_anew_for_another_number_of_threads(in_python):
    ours = optimize(lambda x: x.sin() + 1, backend="cpp", strict=True)
    for size, threads in [(50, 2), (60, 2), (70, 2), (80, 3), (90, 3), (100, 2)]:
        with mock.patch("torch.get_num_threads", return_value=threads):
            assert_close(ours(x := torch.randn(size)), x.sin() + 1)
    assert [[*sizes.values.values()] for _, sizes in in_python()] == [[], [60], [80]]
