"""The rules of csrc/gradient_rules.cpp, and the pass that swaps them into a Dynamo graph."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import gradcheck, gradgradcheck
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from agspeed_oss import _extension
from agspeed_oss._ops.gradient_rules import swap_in_gradient_rules
from agspeed_oss._support.cache import Cache
from agspeed_oss._trace.tracing import copy_of

ops = torch.ops.agspeed


@pytest.fixture(scope="module", autouse=True)
def extension():
    _extension.load(Cache.open(None))


def row(name, *values):
    return pytest.param(*values, id=name)


# Each rule as a function of a namespace, ours or eager's, with the shapes of its inputs.
EAGER = SimpleNamespace(silu=F.silu, swiglu=lambda a, b: F.silu(a) * b, gelu=F.gelu, rms_norm=F.rms_norm)
each_rule = pytest.mark.parametrize(
    ("rule", "shapes"),
    [
        row("silu", lambda f, x: f.silu(x), [(3, 5)]),
        row("swiglu", lambda f, a, b: f.swiglu(a, b), [(3, 5), (3, 5)]),
        row("gelu", lambda f, x: f.gelu(x), [(3, 5)]),
        row("gelu_tanh", lambda f, x: f.gelu(x, approximate="tanh"), [(3, 5)]),
        row("rms_norm", lambda f, x, w: f.rms_norm(x, w.shape, w, 0.1), [(2, 3, 5), (5,)]),
        row("rms_norm_two_dims", lambda f, x, w: f.rms_norm(x, w.shape, w), [(2, 3, 5), (3, 5)]),
        row("rms_norm_one_row", lambda f, x, w: f.rms_norm(x, w.shape, w), [(5,), (5,)]),
        row("rms_norm_no_weight", lambda f, x: f.rms_norm(x * 1e-4, (5,)), [(3, 5)]),
    ],
)


def random_inputs(shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [(2 * torch.randn(shape, generator=generator)).to(dtype).requires_grad_() for shape in shapes]


def result_and_gradients(function, inputs):
    result = function(*inputs)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    wanted = [x for x in inputs if x.requires_grad]
    return [result, *torch.autograd.grad(result, wanted, upstream.to(result.dtype))]


def assert_rule_is_eagers(rule, inputs):
    torch.testing.assert_close(*(result_and_gradients(partial(rule, f), inputs) for f in (ops, EAGER)))


class Traced:
    """Compiles a function with the rules swapped in, and keeps what AOTAutograd made of it."""

    def __init__(self, function, dynamic=False):
        torch.compiler.reset()
        self.rules, self.graphs = [], []
        self.function = torch.compile(function, backend=self.backend, fullgraph=True, dynamic=dynamic)

    def backend(self, graph_module, inputs):
        self.rules += swap_in_gradient_rules(graph_module)
        graph_module.graph.lint()
        return aot_autograd(fw_compiler=self.keep)(graph_module, inputs)

    def keep(self, graph_module, inputs):
        self.graphs.append([node for node in graph_module.graph.nodes if node.op == "call_function"])
        return make_boxed_func(graph_module)


def dynamo_graph(function, *inputs):
    graphs = []
    torch.compiler.reset()
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(*inputs)
    return graphs[0]


@each_rule
def test_first_and_second_derivatives(rule, shapes):
    inputs = random_inputs(shapes, torch.float64)
    assert gradcheck(lambda *xs: rule(ops, *xs), inputs)
    assert gradgradcheck(lambda *xs: rule(ops, *xs), inputs)


@each_rule
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_values_and_gradients_are_eagers(rule, shapes, dtype):
    assert_rule_is_eagers(rule, random_inputs(shapes, dtype))


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize(
    ("rule", "shapes"),
    [
        row("swiglu", lambda f, a, b: f.swiglu(a, b), [(3, 5), (3, 5)]),
        row("rms_norm", lambda f, x, w: f.rms_norm(x, (5,), w), [(3, 5), (5,)]),
    ],
)
def test_one_input_may_be_frozen(rule, shapes, frozen):
    inputs = random_inputs(shapes)
    inputs[frozen].requires_grad_(False)
    assert_rule_is_eagers(rule, inputs)


def test_an_fp16_overflow_inside_swiglu_still_reaches_the_gradient():
    gate = torch.tensor([-5.0], dtype=torch.float16, requires_grad=True)
    up = torch.tensor([1000.0], dtype=torch.float16)
    for f in (ops, EAGER):
        assert torch.autograd.grad(f.swiglu(gate, up), gate, up)[0].isinf()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.silu(x.long()), "floating-point"),
        (lambda x: ops.swiglu(x, x[0]), "agree in dtype and shape"),
        (lambda x: ops.gelu(x, "fast"), "'none' or 'tanh'"),
        (lambda x: ops.rms_norm(x, (3,)), "cannot normalize"),
        (lambda x: ops.rms_norm(x, (5,), x), "weight of shape"),
    ],
)
def test_a_bad_argument_raises(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(3, 5))


def block(x, weight):
    x = F.rms_norm(x, x.shape[-1:], weight)
    return F.silu(F.gelu(x) * F.silu(x)) + F.gelu(x, approximate="tanh")


def test_the_traced_backward_is_the_rules_arithmetic():
    traced, inputs = Traced(block), random_inputs([(3, 5), (5,)], torch.bfloat16)
    result_and_gradients(traced.function, inputs)
    assert sorted(traced.rules) == ["gelu", "gelu", "rms_norm", "silu", "swiglu"]

    forward, backward = traced.graphs
    assert {node.target.namespace for node in forward + backward} == {"aten"}
    # Autograd's own derivatives would be silu_backward, a second gelu_backward, and pow.
    names = [node.target.overloadpacket.__name__ for node in backward]
    names.remove("gelu_backward")
    assert {*names} - {"detach"} == {"_to_copy", "add", "sub", "mul", "sigmoid", "mean", "sum"}
    assert all("F.silu" in node.stack_trace for node in forward if node.target is torch.ops.aten.silu.default)


def test_one_trace_serves_every_shape():
    traced = Traced(block, dynamic=True)
    for rows, width in [(3, 5), (7, 12)]:
        inputs = random_inputs([(rows, width), (width,)])
        torch.testing.assert_close(*(result_and_gradients(f, inputs) for f in (traced.function, block)))
    assert len(traced.rules) == 5
    assert len(traced.graphs) == 2


def write_between(a, b):
    gate = a + 1
    activation = F.silu(gate)
    gate.data.mul_(2)
    return activation * b


def in_place_and_seen(a, b):
    hidden = a + b
    F.silu(hidden, inplace=True)
    return hidden


def in_place_on_a_view(a, b):
    hidden = a + b
    return F.silu(hidden[0], inplace=True) + hidden


def under_autocast(a, b):
    with torch.autocast("cpu", torch.bfloat16):
        return F.silu(a @ a.detach()) * (b @ b.detach())


def without_grad(a, b):
    with torch.no_grad():
        activation = F.silu(a)
    return activation * b + a


def channels_last_norm(a, b):
    image = (a + b).view(1, 2, 2, 4).contiguous(memory_format=torch.channels_last)
    return F.rms_norm(image, (4,))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(
    ("function", "rules"),
    [
        row("swiglu", lambda a, b: F.silu(a) * (b @ b), ["swiglu"]),
        row("commuted", lambda a, b: b.mul(torch.ops.aten.silu(a)), ["swiglu"]),
        row("halves", lambda a, b: F.silu((x := a + b)[:, :2]) * x[:, 2:], ["swiglu"]),
        row("two_activations", lambda a, b: F.silu(a) * F.silu(b), ["silu", "swiglu"]),
        row("autocast", under_autocast, ["swiglu"]),
        row("shared_activation", lambda a, b: (s := F.silu(a)) * b + s, ["silu"]),
        row("squared", lambda a, b: (s := F.silu(a + b)) * s, ["silu"]),
        row("broadcast", lambda a, b: F.silu(a) * b[0], ["silu"]),
        row("promotion", lambda a, b: F.silu(a.bfloat16()) * b, ["silu"]),
        row("scalar", lambda a, b: F.silu(a + b) * 2, ["silu"]),
        row("other_layout_first", lambda a, b: b.t() * F.silu(a), ["silu"]),
        row("in_place", lambda a, b: F.silu(a + b, inplace=True), ["silu"]),
        row("in_place_and_seen", in_place_and_seen, []),
        row("in_place_on_a_view", in_place_on_a_view, []),
        row("without_grad", without_grad, []),
        row(
            "keywords",
            lambda a, b: torch.rms_norm(a, eps=0.5, weight=b[0], normalized_shape=[4]),
            ["rms_norm"],
        ),
        row("wide_weight", lambda a, b: F.rms_norm(a.bfloat16(), (4,), b[0]), ["rms_norm"]),
        row("transposed_norm", lambda a, b: F.rms_norm(a.t(), (4,), b[0]), ["rms_norm"]),
        row("channels_last_norm", channels_last_norm, []),
        row("checkpoint", lambda a, b: checkpoint(EAGER.swiglu, a, b, use_reentrant=False), ["swiglu"]),
        row("vmap", lambda a, b: torch.vmap(lambda x: x * F.silu(b))(a), []),
    ],
)
def test_a_swap_happens_only_where_it_changes_nothing(function, rules):
    traced, inputs = Traced(function), random_inputs([(4, 4), (4, 4)])
    ours, expected = result_and_gradients(traced.function, inputs), result_and_gradients(function, inputs)
    assert traced.rules == rules
    torch.testing.assert_close(ours, expected)
    assert ours[0].stride() == expected[0].stride()


def test_modules_are_recognised():
    model = torch.nn.Sequential(torch.nn.RMSNorm(4), torch.nn.SiLU(inplace=True), torch.nn.GELU("tanh"))
    graph = dynamo_graph(lambda x: model(x), torch.ones(2, 4))
    assert swap_in_gradient_rules(graph) == ["rms_norm", "silu", "gelu"]


def test_an_activation_is_not_moved_past_a_write_to_its_input():
    assert swap_in_gradient_rules(dynamo_graph(write_between, *random_inputs([4, 4]))) == ["silu"]


def test_a_write_to_an_argument_is_kept():
    (x,) = random_inputs([4])
    assert swap_in_gradient_rules(dynamo_graph(lambda x: F.silu(x, inplace=True), x.clone())) == []


def test_a_tensor_subclass_is_left_alone():
    x = TwoTensor(torch.ones(4), torch.ones(4)).requires_grad_()
    assert swap_in_gradient_rules(dynamo_graph(lambda x: F.silu(x), x)) == []


def test_rms_norm_keeps_the_dtype_that_autocast_gave_it():
    (x,) = random_inputs([(2, 4)], torch.bfloat16)
    graph = dynamo_graph(lambda x: F.rms_norm(x, (4,)), x)
    (norm,) = graph.graph.find_nodes(op="call_function", target=torch.rms_norm)
    norm.meta["example_value"] = norm.meta["example_value"].float()  # As under CUDA's autocast.
    swap_in_gradient_rules(graph)
    torch.testing.assert_close(graph(x)[0], F.rms_norm(x.float(), (4,)))


def test_a_copy_is_rewritten_without_touching_the_originals_subgraphs():
    original = dynamo_graph(
        lambda x: checkpoint(lambda y: F.silu(y), x, use_reentrant=False), *random_inputs([4])
    )
    duplicate = copy_of(original)
    assert swap_in_gradient_rules(duplicate) == ["silu"]
    assert "agspeed" in duplicate.print_readable(print_output=False).partition("class wrap_body")[2]
    assert "agspeed.silu" not in original.print_readable(print_output=False)
