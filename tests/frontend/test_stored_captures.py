"""A warm start replays Dynamo's capture, unless anything that tracing has read is different.

A "run" here executes the script's source anew, so all its classes, functions and code objects are new, as in
another process. Where kernels do not matter, the captured graph runs op by op, and so has eager's bits.
"""

import contextlib
import json
import logging
import re
import subprocess
import sys
import textwrap
from types import ModuleType

import pytest
import torch
from harness import kernel_names
from torch._dynamo.output_graph import OutputGraph
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from agspeed_oss import optimize, report
from agspeed_oss._frontend import backend
from agspeed_oss._frontend.stored_captures import StoredCaptures
from agspeed_oss._support.routes import Reason
from agspeed_oss._trace import tracing

LIBRARY = """
__version__ = "1.0"
GAIN = 2.0

def shift(x, by=1.0, *, times=1):
    return x + by * times
"""
SCRIPT = """
import abc, dataclasses, enum, logging, os, torch, library
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

SCALE, NAMES = 3.0, ["a", "b"]
ACTIVATION = torch.Tensor.sin

class Gated(abc.ABC):
    pass

class Mode(enum.Enum):
    SOFT = 0.5

@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    weight: float = 0.25

class Base(nn.Module):
    offset = 0.125

    @property
    def slope(self):
        return 1.5

    def finish(self, x):
        return x * 1.0

def scaled_by(factor):
    return lambda x: x * factor

def helper(x):
    return x.tanh()

class Model(Base):
    halve = staticmethod(scaled_by(0.5))

    def __init__(self):
        super().__init__()
        self.one, self.two, self.eps = nn.Linear(8, 8), nn.Linear(8, 8), 0.01

    def forward(self, x):
        x = F.silu(helper(self.one(x))) * SCALE + self.offset + self.eps
        pair = Pair(library.shift(x) * library.GAIN * getattr(library, "EXTRA", 1.0))
        x = self.halve(ACTIVATION(pair.first) * pair.weight) * self.slope * Mode.SOFT.value
        x = x * len(NAMES) * abs(-2) * float(os.environ.get("TEST_GAIN", "1"))
        return self.finish(self.two(x)) * (2 if isinstance(self.one, Gated) else 1)

def build():
    model = Model()
    return model
"""


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.setattr(tracing, "WORTH_STORING_FROM", 0)
    return Runs(monkeypatch)


@pytest.fixture
def op_by_op(monkeypatch, tmp_path):
    """No kernel is built then, so an empty cache costs nothing."""
    monkeypatch.setenv("AGSPEED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backend, "refusal_before_tracing", lambda _: Reason.TOO_SMALL)


class Runs:
    def __init__(self, monkeypatch):
        self.traces, self._monkeypatch, stock = 0, monkeypatch, OutputGraph.compile_subgraph

        def end_of_a_trace(*args, **kwargs):
            self.traces += 1
            return stock(*args, **kwargs)

        monkeypatch.setattr(OutputGraph, "compile_subgraph", end_of_a_trace)

    def start(self, script=SCRIPT, library=LIBRARY, **options):
        """Returns the optimized model and its eager twin."""
        for name, source in ("library", library), ("__main__", script):
            self._monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            exec(compile(source, f"{name}.py", "exec"), vars(module))
        self.traces, self.script = 0, module
        ours, eager = (torch.manual_seed(0) and module.build() for _ in range(2))
        return optimize(ours, **{"backend": "cpp", "strict": True} | options), eager

    def count_traces(self, *sources, shapes=((4, 8),), **options):
        ours, eager = self.start(*sources, **options)
        for shape in shapes:
            assert torch.equal(ours(x := torch.randn(shape)), eager(x))
        return self.traces

    def store_only_the_first(self):
        assert self.count_traces() == 1
        self._monkeypatch.setattr(StoredCaptures, "wants", lambda *_: False)


def with_forward(body, members=""):
    head = SCRIPT[: SCRIPT.index("    def forward")] + textwrap.indent(textwrap.dedent(members), " " * 4)
    forward = "    def forward(self, x, *more):\n" + textwrap.indent(textwrap.dedent(body), " " * 8)
    return f"{head}\n{forward}\n{SCRIPT[SCRIPT.index('def build') :]}"


def in_build(line):
    return "    return model", f"    {line}\n    return model"


def at_the_end(source):
    return "    return model\n", f"    return model\n{source}\n"


EDITS = {
    "the model's code": ("+ self.offset", "- self.offset"),
    "a helper": ("x.tanh()", "x.sinh()"),
    "a global": ("= 3.0,", "= 4.0,"),
    "a method of tensors": ("Tensor.sin", "Tensor.cos"),
    "a global list": ('"a", "b"', '"a"'),
    "a class attribute": ("0.125", "0.375"),
    "an attribute": ("0.01", "0.02"),
    "a property": ("return 1.5", "return 2.5"),
    "a closure": ("scaled_by(0.5)", "scaled_by(0.7)"),
    "an enum": ("SOFT = 0.5", "SOFT = 0.6"),
    "a dataclass's default": ("0.25", "0.75"),
    "a new override": at_the_end("Model.finish = lambda self, x: -x"),
    "a new __post_init__": ("0.25\n\n", "0.25\n    def __post_init__(self): self.weight = 2\n"),
    "a global that hides a builtin": at_the_end("abs = lambda x: 5"),
    "a virtual subclass": at_the_end("Gated.register(nn.Linear)"),
    "a helper from exec": at_the_end("exec('def helper(x): return x.cos()')"),
    "a new attribute of a module": at_the_end("library.EXTRA = 3.0"),
    "a library's global": ("GAIN = 2.0", "GAIN = 2.5"),
    "a library's code": ("x + by", "x - by"),
    "a default": ("by=1.0", "by=2.0"),
    "a keyword's default": ("times=1", "times=2"),
    "a library's version": ('"1.0"', '"1.1"'),
    "a hook": in_build("model.one.register_forward_hook(lambda module, args, y: y * 2)"),
    "a replaced forward": in_build("model.two.forward = torch.sin"),
    "another layer": in_build("model.two = nn.LayerNorm(8)"),
    "tied layers": in_build("model.two = model.one"),
    "a frozen weight": in_build("model.two.weight.requires_grad_(False)"),
}


def test_each_edit_is_traced_and_nothing_else(runs, op_by_op, subtests):
    runs.store_only_the_first()
    for name, (old, new) in EDITS.items():
        with subtests.test(name):
            assert (old in SCRIPT) != (old in LIBRARY)
            assert runs.count_traces(SCRIPT.replace(old, new), LIBRARY.replace(old, new)) == 1
    assert runs.count_traces() == 0


def test_what_is_installed_is_asked_in_each_run(runs, op_by_op):
    script = "import importlib.util\n" + with_forward(
        "return self.one(x) * bool(importlib.util.find_spec('json'))"
    )
    assert [runs.count_traces(script) for _ in range(2)] == [1, 1]


def patched_function(patch):
    patch.setattr(torch.nn.functional, "silu", lambda x: x * 2)


def patched_layer(patch):
    patch.setattr(torch.nn.Linear, "forward", lambda self, x: x @ self.weight)


@contextlib.contextmanager
def toggled(switch):
    switch(True)
    try:
        yield
    finally:
        switch(False)


@contextlib.contextmanager
def with_tf32():
    """Switching it off again chooses "ieee", which is another setting than the default."""
    earlier = torch.backends.cuda.matmul.fp32_precision
    with toggled(torch._C._set_cublas_allow_tf32):
        yield
    torch.backends.cuda.matmul.fp32_precision = earlier


SETTINGS = {
    "a function of torch": patched_function,
    "a layer of torch": patched_layer,
    "the environment": lambda patch: patch.setenv("TEST_GAIN", "2"),
    "torch's version": lambda patch: patch.setattr(torch, "__version__", f"{torch.__version__}.1"),
    "our code": lambda patch: patch.setattr("agspeed_oss._frontend.stored_captures.code_version", str),
}
CONTEXTS = {
    "Dynamo's config": lambda: torch._dynamo.config.patch(specialize_int=True),
    "TF32": with_tf32,
    "determinism": lambda: toggled(torch.use_deterministic_algorithms),
    "autocast": lambda: torch.autocast("cpu"),
    "oneDNN": lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    "attention's kernels": lambda: sdpa_kernel(SDPBackend.MATH),
    "a default device": lambda: torch.device("cpu"),
}
OPTIONS = {"backend": "auto", "strict": False, "memory_budget": 0.5}


def test_each_setting_is_traced(runs, op_by_op, subtests):
    runs.store_only_the_first()
    for name, change in SETTINGS.items():
        with subtests.test(name), pytest.MonkeyPatch.context() as patch:
            change(patch)
            assert runs.count_traces() == 1
    for name, context in CONTEXTS.items():
        with subtests.test(name), context():
            assert runs.count_traces() == 1
    for name, value in OPTIONS.items():
        with subtests.test(name):
            assert runs.count_traces(**{name: value}) == 1
    assert runs.count_traces() == 0


NOT_STORED = {
    "a graph break": ("x = self.one(x); torch._dynamo.graph_break(); return self.two(x)", ""),
    "a constant result": (
        "return self.one(x) * self.gain()",
        "gain = staticmethod(torch.compiler.assume_constant_result(lambda: library.GAIN))",
    ),
    "globals without a module": (
        "return self.f(self.one(x))",
        "f = staticmethod(eval('lambda x: x * g', {'g': 2}))",
    ),
    "an address": ("return self.one(x) * self.gains.get(id(self.one), 1)", "gains = {}"),
}


@pytest.mark.parametrize("name", NOT_STORED)
def test_what_cannot_be_checked_is_traced_in_each_run(name, runs, op_by_op):
    script = with_forward(*NOT_STORED[name])
    assert runs.count_traces(script) == runs.count_traces(script) > 0


def test_a_damaged_capture_is_ignored(runs, op_by_op, tmp_path):
    runs.count_traces()
    largest = max(tmp_path.rglob("*.record"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-100])
    assert [runs.count_traces(), runs.count_traces()] == [1, 0]


def test_a_replayed_capture_is_guarded_and_recompiles_as_a_traced_one(runs):
    causes = []
    for traces in 1, 0:
        (ours, eager), x = runs.start(with_forward("return helper(self.one(x))")), torch.randn(4, 8)
        assert_close(ours(x), eager(x))
        assert runs.traces == traces
        ours.one.bias = eager.one.bias = None
        assert_close(ours(x), eager(x))
        runs.script.helper = torch.cos
        assert_close(ours(x), eager(x))
        causes.append([graph["recompiled_because"] for graph in report(ours).to_dict()["graphs"]])
    for cold, warm in zip(*causes, strict=True):  # a cause may name an address
        assert re.sub(r"\d{9,}", "", str(cold)) == re.sub(r"\d{9,}", "", str(warm))
    assert "bias" in causes[1][1] and len(causes[1]) == 3


def test_dynamic_shapes_keep_their_branches(runs, op_by_op):
    script = with_forward("return self.one(x) * x.shape[0] if x.shape[0] > 10 else self.two(x)[1:]")
    assert runs.count_traces(script, shapes=[(4, 8), (5, 8), (6, 8), (12, 8)]) == 3
    assert runs.count_traces(script, shapes=[(4, 8), (7, 8), (20, 8), (9, 8), (30, 8)]) == 0
    assert runs.count_traces(script, shapes=[(3, 8), (1, 8)]) == 2


def test_side_effects_and_messages_are_replayed(runs, op_by_op, caplog):
    body = """
        LOG.warning("in forward")
        self.last = self.one(x)
        more[0].append(self.last * more[1])
        return x.add_(1)
    """
    for traces in 2, 0:
        ours, eager = runs.start(with_forward(body) + "LOG = logging.getLogger('script')")
        for number in 2, 3, 4:
            x, found, expected = torch.randn(4, 8), [], []
            with caplog.at_level(logging.WARNING):
                assert ours(given := x.clone(), found, number) is given
            assert torch.equal(given, eager(x, expected, number))
            assert torch.equal(found[0], expected[0]) and torch.equal(ours.last, eager.last)
        assert runs.traces == traces
    assert caplog.messages.count("in forward") == 12


def test_a_replayed_graph_undoes_its_writes_and_hands_the_frame_back(runs):
    body = """
        try:
            more[1].add_(1)
            return F.cross_entropy(checkpoint(self.one, x, use_reentrant=False), more[0])
        except IndexError:
            return None
    """
    gradients = []
    for traces in 1, 0:
        (ours, _), count, x = runs.start(with_forward(body)), torch.zeros(()), torch.ones(4, 8)
        ours(x, torch.tensor([0, 1, 2, 3]), count).backward()
        assert ours(x, torch.tensor([0, 1, 2, 99]), count) is None and count == 2
        assert runs.traces == traces and kernel_names(ours)
        gradients.append(ours.one.weight.grad)
    assert torch.equal(*gradients)


JOB = """
import json, torch, transformers, agspeed_oss
from torch._dynamo.output_graph import OutputGraph
from agspeed_oss._trace import tracing

calls = []
def counted(name, stock):
    return lambda *args, **kwargs: calls.append(name) or stock(*args, **kwargs)
OutputGraph.compile_subgraph = counted("Dynamo", OutputGraph.compile_subgraph)
tracing.trace_with_autograd = counted("AOTAutograd", tracing.trace_with_autograd)

torch.manual_seed(0)
sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
agspeed_oss.optimize(model, backend="cpp", strict=True)
for length in 9, 12:
    ids = torch.randint(32, (2, length))
    torch._dynamo.maybe_mark_dynamic(ids, 1)
    model(input_ids=ids, labels=ids).loss.backward()
graphs = [graph["location"] for graph in agspeed_oss.report(model).to_dict()["graphs"]]
print(json.dumps([calls, graphs, [weight.grad.tolist() for weight in model.parameters()]]))
"""


@pytest.mark.slow
def test_a_second_process_traces_nothing_and_gives_the_same_bits():
    pytest.importorskip("transformers")
    cold, warm = (json.loads(subprocess.check_output([sys.executable, "-c", JOB])) for _ in range(2))
    assert cold[0] == ["Dynamo", "AOTAutograd"] and warm[0] == []
    assert cold[1:] == warm[1:]
