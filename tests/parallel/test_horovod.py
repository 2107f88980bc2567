"""Horovod's API on three real processes, over loopback."""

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

RANKS = 3
CHECKS = re.findall(r"^def check_(\w+)", Path(__file__).with_name("horovod_checks.py").read_text(), re.M)
EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.xdist_group("horovod")  # so that one job serves all


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def serve(rank, port, pipe):
    place = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": RANKS, "LOCAL_SIZE": RANKS}
    os.environ |= {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in place.items()}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    import horovod_checks

    horovod_checks.hvd.init()
    while True:
        name = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send(getattr(horovod_checks, name)(rank))
        except BaseException:
            pipe.send(traceback.format_exc())


class Job(jobs.Job):
    def run(self, name, survivors=RANKS):
        if not self.ranks:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch._dynamo", "pytest"])  # once, for all ranks
            self.launch(context, RANKS, serve, free_port())
        self.send(name)
        self.expect_no_failure(survivors)


@pytest.fixture(scope="module")
def job():
    yield (job := Job())
    job.end()


@pytest.mark.parametrize("name", CHECKS)
def test_on_three_ranks(name, job):
    job.run(f"check_{name}")


def test_a_killed_rank_ends_the_others_with_an_error(job):
    job.run("train_until_the_last_rank_is_killed", survivors=RANKS - 1)
    (killed := list(job.ranks.values())[-1]).join()
    job.end()
    assert killed.exitcode == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_the_example_reports_the_losses_of_one_process(launcher):
    if launcher == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    port = free_port()
    if launcher == "mpirun":
        flags = "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 2"
        command = ["mpirun", *flags.split(), sys.executable]
    else:
        flags = f"--master-addr=127.0.0.1 --master-port={port} --nproc-per-node=2"
        command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]

    def losses(command):
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": port}
        output = subprocess.check_output([*command, EXAMPLES / "horovod_api.py"], env=variables, timeout=600)
        return [float(loss) for loss in re.findall(rb"loss (\S+)", output)]

    alone = losses([sys.executable])
    assert len(alone) == 4 and losses(command) == pytest.approx(alone, abs=2e-3)
