"""A kernel's candidate tile shapes, and how the autotuner picks among them under a scripted clock."""

from types import SimpleNamespace

import pytest
import torch
from gpu_kernels import doubling, summing, symbol
from harness import device_for

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.routine import BoundRoutine, Sizes
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._runtime import Autotuner
from agspeed_oss._runtime.autotune.site import AutotuneSite
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.gpu import budget
from agspeed_oss._targets.gpu.tiling import BUSY_PROGRAMS, Tiling

DEVICE = torch.empty(0, device=device_for("triton")).device

PLANS = {
    "scalar": doubling(1),
    "huge map": doubling(2**33),
    "transpose": doubling(4096, 4096, strides=(1, 4096)),
    "short rows": summing(2**20, 3, dims=[1]),
    "rows of 4096": summing(8192, 4096, dims=[1]),
    "rows longer than any block": summing(512, 2**21 + 1, dims=[1]),
    "rows of any length": summing(512, symbol(100), dims=[1]),
    "narrow columns": summing(2**22, 16, dims=[0]),
    "wide columns": summing(4096, 50257, dims=[0]),
    "outer": summing(64, 512, 49, dims=[0, 2]),
}


@pytest.mark.parametrize("warp_size", [32, 64])
@pytest.mark.parametrize("name", PLANS)
def test_every_configuration_is_within_the_limits(name, warp_size):
    tiling = Tiling.of(PLANS[name])
    for config in tiling.configs(warp_size):
        elements, threads = config.rows * config.columns, config.warps * warp_size
        assert all(n.bit_count() == 1 for n in (config.rows, config.columns, config.warps))
        assert threads <= 1024
        assert elements <= 32 * threads, "a thread has few registers"
        assert elements >= threads or config.warps == 1, "whole warps would idle"
        assert tiling.programs(config) < 2**31


@pytest.mark.parametrize("warp_size", [32, 64])
@pytest.mark.parametrize("shape", [(2**22, 16), (16384, 768), (4096, 4096)])
def test_a_large_column_reduction_fills_a_large_gpu(shape, warp_size):
    tiling = Tiling.of(summing(*shape, dims=[0]))
    assert all(tiling.programs(config) >= BUSY_PROGRAMS for config in tiling.configs(warp_size))


def test_a_transpose_gets_tiles_that_are_long_both_ways():
    assert all(min(config.rows, config.columns) >= 8 for config in Tiling.of(PLANS["transpose"]).configs())


def test_only_kernels_that_outlast_their_launch_are_autotuned():
    def count(size):
        return len(Tiling.of(doubling(size)).candidates(32))

    assert (count(50_000), count(5_000_000), count(symbol(50_000))) == (1, 4, 4)


def test_a_program_spends_its_budget_on_its_largest_kernels(monkeypatch):
    def counts(*sizes):
        return [*map(len, budget.configurations([Tiling.of(doubling(size)) for size in sizes], 32))]

    assert counts(2**22, 2**30, 2**28) == [1, 4, 4]
    monkeypatch.setattr(budget, "MOST_BINARIES", 7)
    assert counts(2**28, 2**30, 2**29) == [1, 4, 1]


class Scripted:
    """A real kernel's site, whose candidates take the given times. None makes one fail, and 0 go wrong."""

    def __init__(self, folder, times):
        plan, cache = doubling(symbol(5000), dtype=DType.F32), Cache.open(folder)
        (built,) = TARGETS["cuda"].build({"double": plan}, cache, [DEVICE])
        self.times, self.ran, self.timed = times, [], []
        (self.symbol,) = plan.kernel.symbols
        candidates = {name: self.scripted(n, f) for n, (name, f) in enumerate(built.configurations.items())}
        self.site = AutotuneSite(
            Autotuner(cache, [], clock=self.clock), "double", built.source, candidates, is_kernel=True
        )

    def scripted(self, number, routine):
        def launch(tensors):
            self.ran.append(number)
            if self.times[number] is None:
                raise RuntimeError("out of resource: shared memory")
            routine(Sizes({self.symbol: 5000 if self.times[number] else 2500})).run(tensors)

        return lambda _sizes: BoundRoutine(launch)

    def clock(self, function, _device):
        function()
        self.timed.append(self.ran[-1])
        return self.times[self.ran[-1]] * 1e-4

    def winner(self):
        x, out = torch.randn(5000, device=DEVICE), torch.empty(5000, device=DEVICE)
        self.site.prepare(SimpleNamespace(operands=[x]), [x, out], Sizes({})).run([x, out])
        assert torch.equal(out, x * 2)
        return self.ran[-1]


@pytest.mark.parametrize(
    ("times", "winner"),
    [((3, 2, 1, 2), 2), ((1, 0.99, 2, 2), 0), ((None, 2, None, 1), 3), ((2, 0, 1, 3), 2)],
    ids=["fastest", "gain within noise", "failures are dropped", "wrong results are dropped"],
)
def test_the_choice(tmp_path, times, winner):
    assert Scripted(tmp_path, times).winner() == winner


def test_hopeless_candidates_are_timed_less_and_a_choice_is_made_once(tmp_path):
    first = Scripted(tmp_path, (1.2, 1, 9, 9))
    assert first.winner() == 1
    assert first.timed.count(2) < first.timed.count(0)

    timings, later = len(first.timed), Scripted(tmp_path, (1, 9, 9, 9))
    assert (first.winner(), later.winner()) == (1, 1)
    assert (len(first.timed), later.timed) == (timings, [])
