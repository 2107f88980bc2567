"""Real processes on torch.distributed: gloo over loopback, or NCCL where there are two GPUs."""

import datetime
import multiprocessing
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import jobs
import pytest
import torch
import torch.distributed as dist
from jobs import PATIENCE_SECONDS

CHECKS = re.findall(
    r"^(?:def )?check_(\w+)", Path(__file__).with_name("distributed_checks.py").read_text(), re.M
)
EXAMPLE = Path(__file__).parents[2] / "examples" / "ddp.py"

pytestmark = pytest.mark.xdist_group("distributed")  # so that one job serves all


def serve(rank, store, pipe):
    import distributed_checks

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    on_gpus = distributed_checks.DEVICE.type == "cuda"
    if on_gpus:
        torch.cuda.set_device(rank)
    patience = datetime.timedelta(seconds=PATIENCE_SECONDS)
    dist.init_process_group("nccl" if on_gpus else "gloo", store.as_uri(), patience, rank=rank, world_size=2)
    while True:
        name, folder = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send(getattr(distributed_checks, f"check_{name}")(folder))
        except BaseException:
            pipe.send(traceback.format_exc())


class Job(jobs.Job):
    def run(self, name, folder):
        if not self.ranks:
            self.launch(multiprocessing.get_context("spawn"), 2, serve, folder / "store")
        self.send((name, folder / "shared"))
        self.expect_no_failure()


@pytest.fixture(scope="module")
def two_ranks():
    yield (job := Job())
    job.end()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.endswith("_example")) for name in CHECKS]
)
def test_on_two_ranks(name, two_ranks, tmp_path):
    two_ranks.run(name, tmp_path)


@pytest.fixture
def launch(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    variables = {
        "AGSPEED_CACHE_DIR": str(tmp_path / "cache"),
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_PORT": port,
    }
    return lambda *command: subprocess.Popen(
        [str(word).format(port=port) for word in command],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_the_example_under_mpirun_logs_on_one_rank(launch):
    flags = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    output, _ = (job := launch("mpirun", *flags, "-n", 2, sys.executable, EXAMPLE)).communicate(timeout=600)
    assert job.returncode == 0 and "step 15: loss" in output and output.count("is tuned") == 1, output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_torchrun_restarts_a_killed_job_from_its_checkpoint_with_a_warm_cache(launch, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        "--master-port={port}",
    ]
    job = launch(
        *torchrun,
        "--nproc-per-node=2",
        "--max-restarts=1",
        EXAMPLE,
        "--steps=200",
        "--checkpoint",
        tmp_path / "run.pt",
    )
    assert any("step 10: loss" in line for line in job.stdout)
    entries = set(tmp_path.glob("cache/*/*.so")) | set(tmp_path.glob("cache/*/*.record"))
    os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[-1]), signal.SIGKILL)
    output = job.stdout.read()
    assert job.wait() == 0 and "resumes at step 1" in output and "step 195: loss" in output, output
    assert entries and entries == set(tmp_path.glob("cache/*/*.so")) | set(tmp_path.glob("cache/*/*.record"))
