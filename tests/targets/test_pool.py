"""The CPU buffer pool of csrc/pool.cpp."""

import copy
import gc
import multiprocessing
import pickle
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness import resident_bytes

from agspeed_oss import _extension, optimize
from agspeed_oss._support.cache import Cache

ops = torch.ops.agspeed
MB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory accounting")


@pytest.fixture(scope="module", autouse=True)
def extension():
    _extension.load(Cache.open(None))
    gc.collect()  # So that no earlier test's tensors die in the middle of a count.


def pooled_bytes(count):
    return ops.pooled_empty([count], [1], torch.uint8)


def stat(name):
    return ops.pool_stats()[name]


def churn(seed, rounds=400):
    """Allocates and frees at random, checking that no block is written through another."""
    rng, live = random.Random(seed), []
    for _ in range(rounds):
        mark = rng.randrange(256)
        block = pooled_bytes(int(2 ** rng.uniform(0, 20))).numpy()
        block.fill(mark)
        live.append((block, mark))
        if len(live) > 20:
            block, mark = live.pop(rng.randrange(len(live)))
            assert (block == mark).all()


@pytest.mark.parametrize(
    ("size", "stride"),
    [
        ((), ()),
        ((0, 3), (3, 1)),
        ((5, 7), (1, 5)),
        ((5, 7), (16, 2)),
        ((4, 9), (0, 1)),
        ((999, 999), (999, 1)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64])
def test_a_pooled_tensor_is_laid_out_like_empty_strided(size, stride, dtype):
    ours, expected = ops.pooled_empty(size, stride, dtype), torch.empty_strided(size, stride, dtype=dtype)
    assert (ours.shape, ours.stride(), ours.dtype) == (size, stride, dtype)
    assert ours.untyped_storage().nbytes() == expected.untyped_storage().nbytes()
    assert ours.data_ptr() % 64 == 0


@pytest.mark.parametrize(
    ("size", "stride", "message"),
    [
        ([-1], [1], "negative dimension"),
        ([2], [-1], "negative strides"),
        ([2, 2], [1], "dimensionality"),
        ([1 << 62, 8], [8, 1], "overflow"),
        ([1 << 60], [1], "out of memory"),
    ],
)
def test_a_bad_request_raises(size, stride, message):
    with pytest.raises(RuntimeError, match=message):
        ops.pooled_empty(size, stride, torch.float32)


def test_a_block_returns_when_its_last_view_dies():
    before = stat("used_bytes")
    view = pooled_bytes(MB)[10:20]
    assert stat("used_bytes") >= before + MB
    del view
    assert stat("used_bytes") == before


def test_the_storage_behaves_like_any_other():
    before, expected = stat("used_bytes"), torch.arange(100, dtype=torch.uint8)
    tensor = pooled_bytes(100).copy_(expected)
    assert torch.equal(pickle.loads(pickle.dumps(tensor)), expected)
    assert torch.equal(copy.deepcopy(tensor), expected)
    assert torch.equal(tensor.resize_(MB)[:100], expected)
    assert torch.equal(tensor.share_memory_()[:100], expected)
    assert tensor.is_shared()
    assert stat("used_bytes") == before


def test_free_neighbours_merge():
    ops.pool_trim()
    size = stat("mapped_bytes") + 300 * MB  # More than any free block, and never touched.
    start = pooled_bytes(size).data_ptr()
    parts = [pooled_bytes(size // 5) for _ in range(4)]
    mapped = stat("mapped_bytes")
    for index in (0, 2, 1, 3):
        parts[index] = None
    assert pooled_bytes(size).data_ptr() == start
    assert stat("mapped_bytes") == mapped


def test_equal_blocks_are_spread_over_the_cache_sets():
    blocks = [pooled_bytes(MB) for _ in range(16)]
    assert len({block.data_ptr() % 4096 for block in blocks}) >= 8


@linux_only
def test_a_steady_step_takes_no_page_faults():
    def faults_in_step():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        blocks = [pooled_bytes(size * MB).numpy() for size in (40, 3, 64, 17)]
        for block in blocks:
            block.fill(1)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    ops.pool_trim()
    first, *later = [faults_in_step() for _ in range(5)]
    assert min(later) < 5 < first


def test_memory_stays_bounded_as_sizes_grow():
    ops.pool_trim()
    addresses, losses = [], []
    for size in range(100, 500, 5):
        activations = [pooled_bytes(size * MB) for _ in range(2)]
        losses.append(pooled_bytes(4))
        addresses += [block.data_ptr() for block in activations]
        del activations
    assert max(addresses) - min(addresses) < 1500 * MB  # Keeping every size would take 24,000.


@linux_only
def test_trim_gives_back_free_pages_and_spares_the_rest():
    left, middle, right = (pooled_bytes(size).fill_(7) for size in (MB + 1, 64 * MB, MB + 1))
    del middle
    before = resident_bytes()
    ops.pool_trim()
    assert resident_bytes() < before - 48 * MB
    assert (left == 7).all() and (right == 7).all()


def step(*sizes):
    """Returns the page faults that it took."""
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for block in [pooled_bytes(size).numpy() for size in sizes]:
        block[::4096] = 1
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@linux_only
@pytest.mark.parametrize("usual", [MB // 8, MB])
def test_what_one_huge_step_took_is_given_back(usual):
    ops.pool_trim()
    kept = pooled_bytes(MB + 1).fill_(7)
    before = resident_bytes()
    step(*[64 * MB] * 4)
    assert resident_bytes() > before + 200 * MB
    for _ in range(150):
        step(*[usual] * 4)
    assert resident_bytes() < before + 32 * MB and (kept == 7).all()


@linux_only
@pytest.mark.parametrize(("period", "cycles_to_learn"), [(2, 1), (30, 1), (400, 5)])
def test_steps_that_alternate_in_size_take_no_page_faults(period, cycles_to_learn):
    def cycle():
        for _ in range(period - 1):
            step(*[MB] * 4)
        return step(*[32 * MB] * 4)

    ops.pool_trim()
    faults = [cycle() for _ in range(cycles_to_learn + 600 // period + 3)]
    assert max(faults[cycles_to_learn:]) < 10 < faults[0]


@linux_only
def test_the_pool_leaves_room_under_a_limit_on_address_space():
    script = """
import resource, torch
from agspeed_oss import _extension, optimize
from agspeed_oss._support.cache import Cache
_extension.load(Cache.open(None))
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (5 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
pooled = [torch.ops.agspeed.pooled_empty([size << 20], [1], torch.uint8) for size in (1, 300)]
torch.empty(4 << 30, dtype=torch.uint8)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == 0


def test_threads_never_share_a_block():
    before = stat("used_bytes")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert stat("used_bytes") == before


def test_a_forked_child_has_a_pool_of_its_own():
    inherited = pooled_bytes(MB).fill_(1).numpy()

    def child():
        inherited.fill(2)
        churn(seed=0, rounds=50)

    with ThreadPoolExecutor(1) as threads:
        busy = threads.submit(churn, seed=1, rounds=2000)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(timeout=60)
        busy.result()
    assert process.exitcode == 0
    assert (inherited == 1).all()


@pytest.mark.parametrize(("rows", "is_served"), [(1024, True), (128, False)])
def test_the_loss_of_a_large_result_comes_from_the_pool(rows, is_served):
    model = optimize(torch.nn.Linear(4, 256), backend="cpp", strict=True)
    ops.pool_serves_aten(False)  # an earlier test's forward may have had no backward
    squares = model(torch.randn(rows, 4)).square()
    assert ops.pool_owns(squares) == is_served
    squares.sum().backward()
    assert not ops.pool_owns(torch.empty(MB))
