"""The Python in the manual runs, and its links lead somewhere."""

import os
import re
import textwrap
from pathlib import Path

import pytest
import torch

import agspeed_oss
from agspeed_oss._compiler import pipeline
from agspeed_oss._compiler.ir.listing import listing
from agspeed_oss._passes import order
from agspeed_oss._runtime.executor import link
from agspeed_oss._support.routes import Reason, Route

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_in(page):
    """Blocks that make up a program. The others are excerpts from our source."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    return [b for b in blocks if "@on_floats" not in b] if blocks and "import torch" in blocks[0] else []


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
@pytest.mark.filterwarnings("error::agspeed_oss._support.errors.FallbackWarning")
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "manual"}
    exec(compile("\n".join(examples_in(page)), page.name, "exec"), scope)
    assert any(parameter.grad is not None for parameter in scope["model"].parameters())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\w\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor


def test_the_table_of_routes_has_every_route_and_reason():
    table = (
        (ROOT / "docs" / "architecture.md").read_text().partition("## How a call runs")[2].split("\n## ")[0]
    )
    watchers = {"ANOMALY_MODE", "SAVED_TENSOR_HOOKS", "DISPATCH_MODE"}
    assert set(re.findall(r"`([A-Z_]+)`", table)) | watchers == {*Route.__members__, *Reason.__members__}


def calls_in(module):
    """Without the `del`s that fx adds, and with short names for the inputs."""
    lines = (line.partition(";")[0].strip() for line in module.code.strip().splitlines()[1:])
    kept = (
        re.sub(r"\w+_modules_0_parameters_(\w+?)_\b|l_args_0_", lambda m: m[1] or "x", line) for line in lines
    )
    return "\n".join(line.replace("torch.ops.", "") for line in kept if "(" in line)


@pytest.mark.skipif(
    not torch.__version__.startswith("2.14."), reason="each torch traces a little differently"
)
def test_the_walkthrough_shows_each_stages_real_output(monkeypatch):
    """With AGSPEED_TEST_REWRITE_DOCS=1, it rewrites the page."""
    page, shown = ROOT / "docs" / "architecture.md", {}

    def spy(owner, name, before=None, after=None):
        real = getattr(owner, name)

        def function(*args, **kwargs):
            seen = before(*args) if before else {}
            result = real(*args, **kwargs)
            shown.update(seen | (after(result, *args) if after else {}) | shown)  # forward comes first
            return result

        monkeypatch.setattr(owner, name, function)

    def outline(program):
        titles = dict.fromkeys(program.instructions, "kernel")
        return listing(program, titles, lambda _: None, kernels=False)

    spy(
        order,
        "before_autograd",
        lambda m: {"captured": calls_in(m)},
        lambda _, m: {"before autograd": calls_in(m)},
    )
    spy(
        pipeline,
        "lower",
        lambda m, _: {"traced": calls_in(m)},
        lambda found, *_: {"lowered": outline(found[0])},
    )
    spy(link, "_listing", after=lambda text, *_: {"linked": text})
    monkeypatch.setattr(link.log, "isEnabledFor", lambda _: True)
    exec(examples_in(page)[0], scope := {})
    source = agspeed_oss.report(scope["model"]).to_dict()["kernels"][0]["source"]
    shown["rendered"] = textwrap.dedent(re.search(r"^( +)for_lanes.*?^\1\}\);", source, re.M | re.S)[0])

    text = re.sub(
        r"```text ([\w ]+)\n.*?```",
        lambda m: f"```text {m[1]}\n{shown.pop(m[1])}\n```",
        page.read_text(),
        flags=re.S,
    )
    if os.environ.get("AGSPEED_TEST_REWRITE_DOCS"):
        page.write_text(text)
    assert text == page.read_text() and not shown
