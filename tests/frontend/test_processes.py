"""Forks, and Ctrl-C as a real signal. Each scene plays in a process of its own."""

import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from harness import block, kernel_names, run

from agspeed_oss import optimize, report
from agspeed_oss._frontend.optimize import record_of
from agspeed_oss._support import locks, toolchain


def play(scene, tmp_path):
    """A scene that hangs is ended, along with the compilers that it started."""
    code = f"import pathlib, test_processes as t; t.{scene.__name__}(pathlib.Path({str(tmp_path)!r}))"
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"AGSPEED_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": paths}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, start_new_session=True) as process:
        try:
            return process.wait(300)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def compiled():
    return optimize(block(), backend="cpp", strict=True)


def train(model):
    assert run(model, [torch.randn(8, 37)])["gradient of 1.weight"].any() and kernel_names(model)


def fork_while_another_thread_compiles(_):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    model, compiling, compile_library = compiled(), threading.Event(), toolchain.compile_library
    toolchain.compile_library = lambda *arguments: (compiling.set(), compile_library(*arguments))
    threading.Thread(target=model, args=[torch.randn(8, 37)]).start()
    compiling.wait()
    (child := multiprocessing.get_context("fork").Process(target=train, args=[model])).start()
    child.join()
    sys.exit(child.exitcode)


def interrupt_a_compiler_that_never_ends(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    train(optimize(torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(37, 2)), backend="cpp", strict=True))
    (script := folder / "cxx").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exit\n'
        f"mkdir {folder}/once 2> /dev/null && kill -INT $PPID\nexec sleep 1000\n"
    )
    script.chmod(0o700)
    model = optimize(block(width=8), backend="cpp", strict=True)  # too narrow for our own product
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("CXX", str(script))
        train(model)
    train(model)  # and then the process exits, while that compiler still runs


def train_until_built(model):
    while not report(model).to_dict()["tuning"]["done"]:
        run(model, [torch.randn(8, 37)])
        time.sleep(0.05)
    assert record_of(model).graphs[0].benchmark and not record_of(model).fallbacks


def leave_a_build_in_the_background(folder):
    """The first compilers stall. A child trains on, Ctrl-C ends them, and the process exits during more."""
    del os.environ["AGSPEED_BACKGROUND"]
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    locks.LONGEST_WAIT_SECONDS = 0.5  # for the stalled ones
    (script := folder / "cxx").write_text(
        f'#!/bin/sh\n[ -e {folder}/stall-$PPID ] && [ "$1" != --version ] && touch {folder}/stalled '
        f'&& exec sleep 1000\nexec {shlex.join(toolchain.compiler())} "$@"\n'
    )
    script.chmod(0o700)
    os.environ["CXX"], stall = str(script), folder / f"stall-{os.getpid()}"

    def stalled(model):
        stall.touch(), (folder / "stalled").unlink(missing_ok=True)
        while not ((folder / "stalled").exists() and record_of(model).calls > 3):
            run(model, [torch.randn(8, 37)])
        return model

    model = stalled(optimize(torch.nn.LayerNorm(37)))
    (child := multiprocessing.get_context("fork").Process(target=train_until_built, args=[model])).start()
    child.join()
    assert child.exitcode == 0
    stall.unlink()
    with pytest.raises(KeyboardInterrupt):
        os.killpg(0, signal.SIGINT), time.sleep(60)
    train_until_built(model)
    stalled(optimize(torch.nn.RMSNorm(37)))


def use_the_cache_that_it_left(folder):
    os.environ["CXX"] = str(folder / "cxx")
    train_until_built(optimize(torch.nn.RMSNorm(37)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, autograd's threads rule out a fork")
def test_a_fork_ctrl_c_and_an_exit_during_a_background_build_do_no_harm(tmp_path):
    assert play(leave_a_build_in_the_background, tmp_path) == 0
    assert play(use_the_cache_that_it_left, tmp_path) == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, autograd's threads rule out a fork")
def test_a_forked_child_trains(tmp_path):
    assert play(fork_while_another_thread_compiles, tmp_path) == 0


def test_neither_ctrl_c_nor_exit_waits_for_a_compiler(tmp_path):
    assert play(interrupt_a_compiler_that_never_ends, tmp_path) == 0


# The last lines force what is otherwise chance: Dynamo's code objects die just after its module is emptied.
TRAINING = """
import os, sys, torch, agspeed_oss

model = agspeed_oss.optimize(torch.nn.Linear(8, 8), backend="cpp", strict=True)
model(torch.randn(4, 8))
sys.kept, utils = os, torch._dynamo.utils
os.kept = utils, [code() for code in utils.CleanupManager.instance.refs.values()]
assert os.kept[1]
del utils
torch.compiler.reset()
"""


def test_python_exits_without_a_traceback():
    ran = subprocess.run([sys.executable, "-c", TRAINING], capture_output=True, text=True, check=True)
    assert "Exception ignored" not in ran.stderr
