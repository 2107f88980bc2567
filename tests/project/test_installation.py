"""Installed from a wheel, an sdist or a git URL, the package trains a model outside the checkout."""

import importlib.metadata
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._support.errors import CompileError

ROOT = Path(__file__).parents[2]
TRAINING = """
import pathlib, sys, torch
sys.modules["triton"] = None  # as if it were not installed
import agspeed_oss
package = pathlib.Path(agspeed_oss.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()

model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.SiLU(), torch.nn.LayerNorm(32))
model = torch.compile(model, backend="agspeed", options={"backend": "cpp", "strict": True})
model(torch.randn(8, 32)).square().sum().backward()
found = agspeed_oss.report(model).to_dict()
assert found["kernels"] and found["graphs"][0]["gradient_rules"] == ["silu"], found
agspeed_oss.report(model).save("report.html")
"""


def test_importing_compiles_nothing_and_leaves_dynamo_and_triton_alone(tmp_path):
    code = "import sys, agspeed_oss; assert not {'triton', 'torch._dynamo'} & sys.modules.keys()"
    variables = {"CXX": "false", "AGSPEED_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, cwd=ROOT, check=True)
    assert not any(tmp_path.iterdir())


def test_no_triton_is_required_beside_the_one_that_torch_brings():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    assert [name for group in groups for name in group if "triton" in name] == []


@pytest.mark.parametrize(
    ("required", "hip", "remedy"),
    [
        (['triton==3.6.0; platform_system == "Linux"'], None, "`pip install 'triton==3.6.0'`"),
        (["triton==3.9.0+git1a2b"], None, "'triton==3.9.0+git1a2b'` with the index that torch came from"),
        (["triton-rocm==3.6.0"], "7.1", "'triton-rocm==3.6.0'` with the index that torch came from"),
        ([], "7.1", "'triton-rocm'` with the index that torch came from"),
        ([], None, "`pip install 'triton'`"),
    ],
    ids=["cuda", "nightly", "rocm", "rocm from source", "cpu"],
)
def test_without_triton_the_error_names_the_one_that_suits_torch(required, hip, remedy, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(importlib.metadata, "requires", lambda _: ["filelock", *required])
    with pytest.raises(CompileError, match=re.escape(remedy) + "$"):
        TARGETS["cuda"].build({}, None, [])


@pytest.mark.slow
@pytest.mark.parametrize(("source", "compiler"), [("wheel", "g++"), ("sdist", "clang++"), ("git", "g++")])
def test_a_fresh_environment(source, compiler, tmp_path):
    if not (shutil.which(compiler) and (ROOT / ".git").exists()):
        pytest.skip(f"needs {compiler} and a git checkout")
    variables = os.environ | {"CXX": compiler, "AGSPEED_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": ""}

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=variables, check=True)

    run("git", "clone", "-q", ROOT, "clone")
    target = f"git+{(tmp_path / 'clone').as_uri()}"
    if source != "git":
        run(sys.executable, "-m", "build", f"--{source}", "--outdir=dist", "clone")
        (target,) = (tmp_path / "dist").iterdir()
    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "-q", "--no-deps", target)
    shutil.rmtree(tmp_path / "clone")
    # torch takes gigabytes, so it is borrowed. A path file does not bring our editable install along.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(python, "-c", TRAINING)
