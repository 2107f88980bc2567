import contextlib
import logging
import os

# Parallel workers share the cores, so their threads must not spin. OpenMP reads this when torch loads.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Tests assert what a call has compiled, so none may end before that is built.
os.environ.setdefault("AGSPEED_BACKGROUND", "0")

import pytest
import torch

from benchmarks.harness.levers import LEVERS

# Triton reads this when it is imported. Without a GPU, its kernels run on CPU tensors.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# pytest gives a handler to each logger that does not propagate, and with one here torch renders every graph.
# torch's own handler lets one record through before it removes itself, and that one would reach stderr.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").handlers.clear()

SLOW = "it is slow"


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="the slow tests, many random programs, and all of torch's samples",
    )
    parser.addoption("--arm", metavar="CPU", help="run kernels and routines under qemu, as on that processor")


def pytest_collectstart(collector):
    """Tables of cases make their weights at import, before any fixture has run."""
    torch.manual_seed(0)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--exhaustive"):
            item.add_marker(pytest.mark.skip(SLOW))


def pytest_terminal_summary(terminalreporter):
    if count := sum(SLOW in str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])):
        terminalreporter.write_line(f"{count} slow tests were skipped: `make test-slow` runs them")


@pytest.fixture
def exhaustive(request):
    return request.config.getoption("--exhaustive")


@pytest.fixture
def every_configuration():
    from harness import running_every_configuration

    with running_every_configuration():
        yield


@pytest.fixture(scope="session", autouse=True)
def cold_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGSPEED_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def emulated_arm(request, tmp_path_factory):
    if not (processor := request.config.getoption("--arm")):
        yield
        return
    import arm

    with arm.emulated(processor, tmp_path_factory.mktemp("arm")) as guest:
        yield
    assert guest.calls, "nothing ran under qemu"


@pytest.fixture(autouse=True)
def unpooled_for_the_sanitizer(monkeypatch):
    """It sees the edges of malloc's blocks, and not those of our pool's."""
    if os.environ.get("AGSPEED_TEST_UNPOOLED"):
        for name, replacement in LEVERS["no_pool"].items():
            monkeypatch.setattr(f"agspeed_oss.{name}", replacement)


@pytest.fixture(autouse=True)
def programs_of_its_own(request, monkeypatch):
    """Tests patch the compiler, which no key covers."""
    monkeypatch.setattr("agspeed_oss._trace.stored_programs.code_version", lambda: request.node.nodeid)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """It remembers graphs and changing sizes by code object, and tests share code, such as torch.nn's."""
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def default_log_level():
    """The doctor raises it, for the rest of its process."""
    logging.getLogger("agspeed_oss").setLevel(logging.NOTSET)


@pytest.fixture(params=["cpp", "triton"])
def backend(request):
    from harness import lowered_as_for_a_gpu

    with lowered_as_for_a_gpu() if request.param == "triton" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def our_routines_win(monkeypatch):
    """Wherever one is offered. Every other choice takes its default."""
    monkeypatch.setattr(
        "agspeed_oss._runtime.autotune.autotuner.winner",
        lambda times: "ours" if "ours" in times else next(iter(times)),
    )
