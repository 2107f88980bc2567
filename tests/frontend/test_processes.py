"""Forks, and Ctrl-C as a real signal. Each scene plays in a process of its own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from harness import block, kernel_names, run

from agspeed_oss import optimize
from agspeed_oss._support import toolchain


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
