"""How we explain ourselves: the report and its page, progress, profiler names, NaNs, and the command line."""

import html
import inspect
import io
import json
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from harness import Net, block, kernel_names
from torch import nn

from agspeed_oss import optimize, report
from agspeed_oss.__main__ import main
from agspeed_oss._support import logs, workers
from agspeed_oss._targets.cpu import Cpu


def gated(net, x):
    hidden = net.layers(x)
    return hidden.sigmoid() * hidden


def trained(model, rows=(64, 64)):
    for count in rows:
        model(torch.randn(count, 37)).sum().backward()
    return model


def line_of(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def test_times_lines_and_recompiles():
    model = trained(optimize(Net(gated, layers=block()), backend="cpp", strict=True), rows=(64, 64, 9, 9))
    found = json.loads(json.dumps(report(model).to_dict()))
    first, second = found["graphs"]
    assert first["recompiled_because"] is None and "expected 64, actual 9" in second["recompiled_because"]
    assert second["location"] == line_of(gated, 1) and f"recompile: {line_of(gated, 1)}" in str(report(model))
    assert all(item["seconds"] > 0 for key in ("graphs", "kernels", "library_calls") for item in found[key])
    assert all(line_of(gated, 2) in k["lines"] for k in found["kernels"] if "aten.sigmoid" in k["ops"])
    assert any("aten.sigmoid" in k["ops"] for k in found["kernels"])


def test_what_is_left_to_aten_is_ranked_by_its_share(our_routines_win, monkeypatch, tmp_path):
    def forward(x):
        return (
            F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sort()[0] + x.kthvalue(2, keepdim=True)[0]
        )

    monkeypatch.setattr(Cpu, "stopwatch", lambda *_: lambda: lambda: 1.0)
    model, x = optimize(lambda x: forward(x).sort(2)[0], backend="cpp"), torch.randn(2, 4, 64, 32)
    model(x)
    assert {call["aten_share"] for call in report(model).to_dict()["library_calls"]} == {None}
    model(x)
    shares = {call["op"]: call["aten_share"] for call in report(model).to_dict()["library_calls"]}
    assert shares["agspeed_graph.attention"] == 0 < 2 * shares["aten.kthvalue"] == shares["aten.sort"] < 0.5
    report(model).save(tmp_path / "report.html")
    for shown in str(report(model)), (tmp_path / "report.html").read_text():
        ranking = shown.partition("eft to ATen")[2]
        assert (
            ranking.index("aten.sort") < ranking.index(f"{shares['aten.sort']:.1%}") < ranking.index("kthv")
        )


def test_the_page_stands_alone_and_escapes_the_users_text(tmp_path):
    name = '<script src="x">&'
    model = trained(optimize(type(name, (Net,), {})(gated, layers=block()), backend="cpp", strict=True))
    report(model).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<link" not in page and name in html.unescape(page)
    assert 'class="bar kernel"' in page and "return hidden.sigmoid() * hidden" in page
    assert all(kernel["source"] in html.unescape(page) for kernel in report(model).to_dict()["kernels"])
    assert html.escape(page) in report(model)._repr_html_()


def test_kernels_have_names_in_a_profile():
    model = trained(optimize(block(), backend="cpp", strict=True))
    with torch.profiler.profile() as profile:
        trained(model, rows=[64])
    assert {f"agspeed::{name}" for name in kernel_names(model)} <= {event.name for event in profile.events()}


@pytest.mark.parametrize(("rank", "speaks"), [("0", True), ("1", False)])
def test_progress_goes_to_the_log_of_the_first_rank(rank, speaks, caplog, monkeypatch):
    monkeypatch.setattr(logs, "LEAST_SECONDS_APART", 0)
    monkeypatch.setenv("RANK", rank)
    with caplog.at_level(logging.INFO, "agspeed_oss"):
        trained(optimize(block(), backend="cpp", strict=True))
    assert (
        ("building the backward kernels of graph 0" in caplog.text) == ("is tuned" in caplog.text) == speaks
    )


def test_a_terminal_gets_one_line_that_is_erased(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logs, "LEAST_SECONDS_APART", math.inf)
    trained(optimize(block(), backend="cpp", strict=True))
    assert "building the forward kernels" in terminal.getvalue()
    left_on_screen = [line.rpartition("\r\x1b[K")[2] for line in terminal.getvalue().split("\n")]
    assert [
        "will be compiled" in left_on_screen[0],
        "is tuned" in left_on_screen[1],
        *left_on_screen[2:],
    ] == [True, True, ""]


def singular(net, x):
    hidden = (net.linear(x) * 0).exp() - 1
    roots = hidden.sqrt()
    return (roots.sin() * 0).sum()


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_a_nan_in_a_fused_backward_is_traced_to_its_forward_line():
    model = optimize(Net(singular, linear=nn.Linear(37, 37)), backend="cpp", strict=True)
    with torch.autograd.detect_anomaly():
        trained(optimize(block(), backend="cpp", strict=True))
        with pytest.raises(
            RuntimeError, match=r"(?s)returned nan values.*test_report.py.*roots = hidden.sqrt\(\)"
        ):
            trained(model)
    assert any(len(kernel["lines"]) == 3 for kernel in report(model).to_dict()["kernels"])


def test_the_doctor_runs_a_kernel(capsys):
    assert main(["doctor"]) == 0
    assert "kernels ran" in capsys.readouterr().out


def test_the_doctor_gives_a_remedy(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["doctor"]) == 1
    assert "PROBLEM  compiler: CXX names" in (out := capsys.readouterr().out) and "remedy: install g++" in out


def test_clearing_the_cache_spares_the_users_files(tmp_path, monkeypatch, capsys):
    trained(optimize(block(), backend="cpp", strict=True))  # loads the extension
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").touch()
    trained(optimize(block(), backend="cpp", strict=True))
    assert not workers.are_busy(patience=600)  # a routine that was started early may not have been needed
    assert [main(["cache", action]) for action in ("info", "clear", "info")] == [0, 0, 0]
    assert [": 0 files" in line for line in capsys.readouterr().out.splitlines()] == [False, False, True]
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
