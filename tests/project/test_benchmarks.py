import fcntl
import io
import json
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from harness import device_for

from benchmarks.__main__ import main
from benchmarks.gpu import check
from benchmarks.harness import gradients, workload_file
from benchmarks.harness.arm import Arm
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.settings import Settings
from benchmarks.harness.trainer import Trainer

TINY = """
import torch
from torch import nn

def tiny(scale, device):
    def batch():
        x = torch.randn(8 * scale, 16, device=device)
        return lambda net: net(x).square().mean()

    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)), batch

WORKLOADS = [tiny]
"""


def test_a_users_workload_gives_a_table_json_and_a_chart(tmp_path):
    workloads, saved = tmp_path / "mine.py", tmp_path / "results.json"
    workloads.write_text(TINY)
    command = [sys.executable, "-m", "benchmarks", "--workloads", workloads, "--json", saved]
    command += ["--arms", "agspeed", "--precision", "fp32", "--steps", "3"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)

    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"fp32 geometric mean over eager: agspeed [\d.]+x", run.stdout)
    results = json.loads(saved.read_text())
    assert results["machine"]["torch"] == torch.__version__
    [row] = results["rows"]
    assert row["workload"] == "tiny"
    assert list(row["arms"]) == ["eager", "agspeed"]
    assert row["arms"]["agspeed"]["error"] < 0.1
    assert saved.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_one_by_one_an_interrupted_run_keeps_the_arms_that_ended(tmp_path, monkeypatch, capsys):
    def eager_only(arm, *rest):
        if arm != "eager":
            raise KeyboardInterrupt
        return Arm(arm, *rest)

    workloads, saved = tmp_path / "mine.py", tmp_path / "results.json"
    workloads.write_text(TINY)
    monkeypatch.setattr("benchmarks.harness.measure.Arm", eager_only)
    with pytest.raises(KeyboardInterrupt):
        main([f"--workloads={workloads}", f"--json={saved}", "--one-by-one", "--precision=fp32"])

    [row] = json.loads(saved.read_text())["rows"]
    assert row["arms"]["eager"]["valid"] and row["floor_ms"] > 0
    assert main(["--show", str(saved)]) == 1
    assert "agspeed FAILED: the run ended before it did" in capsys.readouterr().out


@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_named_back_end_counts_only_if_its_kernels_ran(tmp_path, has_kernels):
    workloads = tmp_path / "mine.py"
    only_a_matmul = re.sub(r"nn.Sequential\(.*\), batch", "nn.Linear(16, 4, bias=False), batch", TINY)
    workloads.write_text(TINY if has_kernels else only_a_matmul)
    settings = Settings(workloads, ("eager", "agspeed"), device_for("triton"), 1, 1, 1, "triton", False)
    trainer = Trainer("agspeed", "tiny", "fp32", settings)
    trainer.warm_up(1)
    with nullcontext() if has_kernels else pytest.raises(BenchmarkError, match="no triton kernel ran"):
        trainer.require_kernels()
    assert trainer.tuned()


def test_a_gpu_command_stops_at_its_first_failure():
    log = io.StringIO()
    commands = [["-c", "print(6 * 7)"], ["-c", "exit(3)"], ["-c", "print(7 * 7)"]]
    assert check.run_all(commands, {}, log, 600) == 3
    assert "\n42\n" in log.getvalue() and "7 * 7" not in log.getvalue()


def test_at_the_limit_a_gpu_command_keeps_its_output_and_leaves_no_process(tmp_path, monkeypatch):
    stubborn = f"""
import fcntl, os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
fcntl.flock(held := open({str(tmp_path / "lock")!r}, "w"), fcntl.LOCK_EX)
print(6 * 7)
os.fork()
time.sleep(600)
"""
    monkeypatch.setattr(check, "GRACE_SECONDS", 0)
    log = io.StringIO()
    assert check.run_all([["-c", stubborn]], {}, log, 3) == check.TIMED_OUT
    assert "\n42\n" in log.getvalue() and log.getvalue().endswith("stopped at the time limit\n")
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # free once the child and its child are gone


def test_the_gpu_commands_name_tests_and_models_that_exist():
    assert all((check.ROOT / "tests" / f"{name}.py").exists() for name in check.TESTS)
    for file, name in check.MODELS.values():
        assert name in workload_file.load(check.ROOT / "benchmarks/workloads" / f"{file}.py")


def test_the_gpu_commands_time_all_three_modes_of_torch_compile(monkeypatch, tmp_path):
    command, modes = check._benchmark("transformer", "cuda", tmp_path, []), []
    monkeypatch.setattr(torch, "compile", lambda _, mode: modes.append(mode))
    (tmp_path / "mine.py").write_text(TINY)
    for peer in (word for word in command if word.startswith("inductor")):
        Trainer(peer, "tiny", "fp32", Settings(tmp_path / "mine.py", (), "cpu", 1, 1, 1, "auto", False))
    assert modes == ["reduce-overhead", None, "max-autotune"]


def arm(ms, valid=True):
    return {"ms": ms, "worst_ms": ms, "start_s": 1, "peak_mb": 9, "error": 0, "valid": valid}


def show(folder, *rows):
    saved = folder / "rows.json"
    saved.write_text(
        json.dumps([{"workload": "w", "precision": "fp32", "floor_ms": 1, "arms": r} for r in rows])
    )
    return main(["--show", str(saved)])


def test_saved_rows_are_shown_and_a_void_arm_gets_no_mean(tmp_path, capsys):
    rows = [
        {"eager": arm(8), "inductor": arm(8), "agspeed": arm(1)},
        {"eager": arm(8), "inductor": arm(2), "agspeed": arm(1, valid=False)},
    ]
    assert show(tmp_path, *rows) == 1
    assert "inductor 2.00x, agspeed void" in capsys.readouterr().out


def test_plain_eager_is_the_best_peer_where_it_beats_the_others(tmp_path, capsys):
    assert show(tmp_path, {"eager": arm(6), "inductor": arm(8), "agspeed": arm(2)}) == 0
    assert "3.00x the best peer" in capsys.readouterr().out


@pytest.mark.parametrize(("factor", "passes"), [(1.0001, True), (1.1, False), (0, False), (torch.nan, False)])
def test_the_gradient_check_catches_one_wrong_parameter(factor, passes):
    exact = [torch.linspace(-1, 1, 300), torch.ones(5)]
    error = gradients.error([exact[0], exact[1] * factor], exact, [exact] * 3)
    assert (error <= gradients.LARGEST_ERROR) == passes


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"x = 1", "must define WORKLOADS"),
        (b"\ndef f(:", "line 2"),
        (b"\n\nimport no_such_module", "line 3: ModuleNotFoundError"),
        (b"WORKLOADS = ['resnet50']", "must be a named function, not str"),
        (b"def f(): ...\nWORKLOADS = [f]", r"f must take the arguments \(scale, device\)"),
        (TINY.encode("utf-16"), "save it as Python source in UTF-8"),
    ],
    ids=["no list", "syntax", "import", "not a function", "arguments", "utf-16"],
)
def test_a_bad_workload_file_names_its_fault(tmp_path, source, message):
    (tmp_path / "mine.py").write_bytes(source)
    with pytest.raises(BenchmarkError, match=message):
        workload_file.load(tmp_path / "mine.py")
