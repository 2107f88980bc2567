"""How work is cut for many threads, and for the caches. Tasks are counted, and not timed."""

import ctypes
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import Net, check
from torch import nn

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._ops.gemm import cpu as gemm
from agspeed_oss._ops.gemm.problem import plain_gemm
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.options import Options
from agspeed_oss._targets.cpu import caches
from benchmarks.studies import threads


def parts_of(total, size):
    return -(-total // size)


def filled(tasks, workers):
    return tasks / (parts_of(tasks, workers) * workers)


def awkward_shapes(net, flat, planes, table):
    """A flat map, a few long rows on several axes, and wide columns with few rows."""
    return (flat * net.scale).sin(), (planes * net.scale).sum((0, 2, 3)), (table * net.scale).sum(0)


def awkward_inputs():
    return torch.randn(300_007), torch.randn(3, 5, 97, 1031), torch.randn(120, 4096)


def test_large_steps_have_even_tasks_for_64_threads():
    def workload(scale, device):
        def forward(net, image, *others):
            pooled = F.max_pool2d(image * net.scale, 2).flatten(1)
            return sum(each.square().sum() for each in (net.head(pooled), *awkward_shapes(net, *others)))

        inputs = torch.randn(96, 16, 16, 16), *awkward_inputs()
        model = Net(forward, scale=nn.Parameter(torch.ones(())), head=nn.Linear(1024, 384))
        return model, lambda: lambda net: net(*inputs)

    large = [cut for cut in threads.count(workload, 64) if cut.elements >= 200_000]
    assert {"aten.addmm", "aten.mm"} <= {cut.name.split()[0] for cut in large} and len(large) >= 6
    assert {cut.name: cut.tasks for cut in large if filled(cut.tasks[0], 64) < threads.WELL_CUT} == {}


def test_kernels_that_are_cut_for_many_threads_are_right(every_configuration):
    with mock.patch("torch.get_num_threads", lambda: 48):
        check(Net(awkward_shapes, scale=nn.Parameter(torch.ones(()))), *awkward_inputs())


@functools.cache
def gemm_binary():
    return gemm.SOURCE.compile(DType.F32, Cache.open(Options.read("cpp", True).cache_directory))


def gemm_of(rows, columns, depth, workers, left_across=False):
    left = (rows, depth), (1, rows) if left_across else (depth, 1)
    with mock.patch("torch.get_num_threads", lambda: workers):
        problem = plain_gemm(left, ((depth, columns), (columns, 1)))
    gemm_binary().loaded.gemm_prepare(ctypes.byref(problem))
    return problem


@pytest.mark.parametrize("workers", [16, 48, 64, 96])
@pytest.mark.parametrize(
    "sizes", [(1576, 192, 768), (256, 688, 1024), (192, 192, 1576), (64, 64, 65536)], ids=str
)
def test_gemms_are_shared_out_evenly(sizes, workers):
    for left_across in (False, True):
        cut = gemm_of(*sizes, workers, left_across)
        tasks = 1
        for whole, part in zip(sizes, (cut.task_rows, cut.task_columns, cut.task_depth), strict=True):
            tasks *= parts_of(whole, part)
        assert filled(tasks, workers) >= threads.WELL_CUT


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(*levels, siblings="3"):
        files = {"topology/thread_siblings": siblings}
        for number, level in enumerate(levels):
            names = (f"cache/index{number}/{name}" for name in ("level", "type", "size", "shared_cpu_map"))
            files.update(zip(names, level, strict=True))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        caches.cache_bytes.cache_clear()

    monkeypatch.setattr(caches, "FIRST_CORE", tmp_path)
    yield describe
    caches.cache_bytes.cache_clear()


def test_a_shared_cache_is_divided_among_its_cores(machine):
    machine((1, "Instruction", "64K", "3"), (1, "Data", "48K", "3"), (2, "Unified", "2M", "0000,000000ff"))
    assert (caches.cache_bytes(1), caches.cache_bytes(2)) == (48 << 10, 512 << 10)


@pytest.mark.parametrize("levels", [[], [(2, "Unified", "", "3")], [(2, "Unified", "0K", "3")]], ids=str)
def test_a_machine_that_does_not_tell_has_the_usual_caches(machine, levels):
    machine(*levels)
    assert caches.cache_bytes(2) == caches.USUAL_BYTES[2]


@pytest.mark.parametrize("kilobytes", [256, 512, 2048])
def test_a_gemms_block_fills_much_of_l2(machine, kilobytes):
    machine((1, "Data", "48K", "3"), (2, "Unified", f"{kilobytes}K", "3"))
    cut = gemm_of(4096, 4096, 4096, workers=2)
    assert 0.4 < 4 * cut.task_columns * cut.block_depth / (kilobytes << 10) < 0.7
