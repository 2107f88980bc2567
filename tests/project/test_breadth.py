"""The study of breadth tells its four outcomes apart."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

# The study forks, so it gets a process that has started no threads. These arms build no kernel.
WITH_OTHER_ARMS = """
import os
from benchmarks.studies import breadth

def bend(model):
    next(model.parameters()).register_hook(lambda gradient: gradient * 1.1)

breadth.ARMS = {
    "traced": lambda model: model.compile(backend="aot_eager"),
    "eager": lambda model: None,
    "bent": bend,
    "dead": lambda model: os._exit(1),
}
breadth.main()
"""


def study(*arguments):
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_each_outcome_is_counted_and_a_model_that_eager_cannot_train_is_not():
    output = study("-c", WITH_OTHER_ARMS, "gpt2", "mamba2")
    assert output.count("mamba2") == output.count("mamba2: left out") == 1
    assert output.splitlines()[-4:] == [
        "| traced | 1 | 0 | 0 | 0 |",
        "| eager | 0 | 1 | 0 | 0 |",
        "| bent | 0 | 0 | 1 | 0 |",
        "| dead | 0 | 0 | 0 | 1 |",
    ]


@pytest.mark.slow
def test_a_checkpointed_llama_is_right_and_compiled():
    output = study("-m", "benchmarks.studies.breadth", "llama", "--arms", "agspeed", "--checkpointing")
    assert output.splitlines()[-1] == "| agspeed | 1 | 0 | 0 | 0 |"
