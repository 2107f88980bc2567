"""Gathers and scatters: what fuses, what a bad index does, and that a CPU's sums keep their order."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from harness import Net, as_module, check, check_calls, device_for, launches, library_calls, run
from torch import nn

import agspeed_oss

pytestmark = pytest.mark.usefixtures("every_configuration")


def messages(x, edges):
    """A mean over each node's neighbours, as PyTorch Geometric writes it."""
    sent, receivers = x.index_select(0, edges[0]), edges[1]
    degrees = x.new_zeros(len(x)).scatter_add_(0, receivers, x.new_ones(len(receivers)))
    total = torch.zeros_like(x).scatter_add_(0, receivers[:, None].expand_as(sent), sent)
    return total / degrees.clamp(min=1)[:, None]


def weighted_messages(x, edges):
    """The gradient of a weight needs the row that was sent."""
    x = x.sin()
    weights = x.mean(1, keepdim=True).index_select(0, edges[1]).sigmoid()
    return torch.zeros_like(x).index_add(0, edges[1], x.index_select(0, edges[0]) * weights)


@pytest.mark.parametrize("function", [messages, weighted_messages])
def test_message_passing_builds_no_tensor_of_edges_by_features(function, backend, caplog):
    with caplog.at_level("DEBUG", "agspeed_oss"):
        report = check(function, torch.randn(11, 19), torch.randint(11, (2, 30)), backend=backend)
    assert not library_calls(report)
    assert "f32[11 19;" in caplog.text and not re.search(r"f32\[(30 19|570);", caplog.text)


@pytest.mark.slow
def test_a_graph_that_keeps_changing_is_compiled_twice():
    calls = [(torch.randn(nodes, 37), torch.randint(nodes, (2, 101 + nodes))) for nodes in (19, 23, 50, 2)]
    assert len(check_calls(messages, calls)["graphs"]) == 2


def test_indices_may_be_negative_equal_or_absent(backend):
    def function(x, indices, source):
        return x[:, indices], x.index_fill(1, indices, 2.0), x.index_put((indices,), source, accumulate=True)

    x, source = torch.randn(12, 19), torch.randn(7, 19)
    check(function, x, torch.tensor([-1, 11, -12, 0, 3, 3, -9]), source, backend=backend)
    check(function, x, torch.zeros(0, dtype=torch.int64), source[:0], backend=backend, fallbacks=None)


IDS, OFFSETS = torch.tensor([4, 4, 0, 11, 2, 2, 4, 7, 2, 9, 1]), torch.tensor([0, 0, 3, 4, 6, 6, 11, 11])


def test_bags_may_be_empty_weighted_or_padded():
    def function(table, ids, offsets, scales):
        return (
            F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=scales),
            F.embedding_bag(ids, table, offsets, include_last_offset=True, padding_idx=-10),
        )

    assert not library_calls(check(function, torch.randn(12, 19), IDS, OFFSETS, torch.randn(11)))


def test_padding_in_a_bag_takes_no_part_in_any_gradient():
    def function(table, ids, scales):
        return F.embedding_bag(ids, table, mode="sum", per_sample_weights=scales, padding_idx=0)

    table, ids, scales = torch.randn(12, 19), torch.tensor([[1, 2, 0], [0, 0, 0]]), torch.randn(2, 3)
    scales[ids == 0], table[0] = math.nan, math.inf
    assert not library_calls(check(function, table, ids, scales))


@pytest.mark.parametrize("has_last", [False, True])
def test_the_number_of_bags_may_be_dynamic(has_last):
    calls = [(torch.randint(12, (3 * bags,)), 3 * torch.arange(bags + has_last)) for bags in (5, 6, 9, 4)]
    report = check_calls(nn.EmbeddingBag(12, 19, include_last_offset=has_last), calls)
    assert len(report["graphs"]) == 2 and not library_calls(report)


def test_sparse_gradients_stay_sparse():
    eager = Net(
        lambda net, ids, offsets: (net.bag(ids, offsets), net.words(ids).tanh()),
        bag=nn.EmbeddingBag(12, 19, sparse=True),
        words=nn.Embedding(12, 19, sparse=True),
    )
    ours = agspeed_oss.optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    torch.testing.assert_close(run(ours, (IDS, OFFSETS)), run(eager, (IDS, OFFSETS)))
    assert ours.bag.weight.grad.is_sparse
    assert library_calls(agspeed_oss.report(ours).to_dict()) == {"_sparse_coo_tensor_with_dims_and_tensors"}


def test_a_bag_refuses_bad_indices_and_offsets():
    eager = nn.EmbeddingBag(12, 19)
    ours = agspeed_oss.optimize(copy.deepcopy(eager), backend="cpp", strict=True)
    unordered = OFFSETS[[0, 1, 4, 3, 2, 5, 6, 7]]
    bad_offsets = OFFSETS.clamp(min=1), OFFSETS * 2, unordered
    for bad in (IDS + 1, OFFSETS), (IDS - 1, OFFSETS), *((IDS, offsets) for offsets in bad_offsets):
        with pytest.raises(RuntimeError) as expected:
            eager(*bad)
        with pytest.raises(RuntimeError, match=re.escape(str(expected.value).splitlines()[0])):
            ours(*bad)
    torch.testing.assert_close(ours(IDS, OFFSETS), eager(IDS, OFFSETS))


def test_rolling_padding_and_interpolating_are_kernels(backend):
    def function(x):
        padded = F.pad(x.roll((1, -3), (2, 3)), (2, 3, 1, 0), mode="reflect")
        return F.interpolate(padded, size=(17, 33), mode="bilinear").flip(1)

    assert not library_calls(check(function, torch.randn(1, 2, 9, 40), backend=backend))


def test_a_pick_from_each_row_fuses_both_ways(backend):
    def log_probability(logits, actions):
        return logits.log_softmax(1).gather(1, actions[:, None]).exp()

    report = check(log_probability, torch.randn(19, 37), torch.randint(37, (19,)), backend=backend)
    assert not library_calls(report) and not any(k["name"].startswith("scatter") for k in report["kernels"])
    assert launches(report) == (1, 1)


def test_nan_and_the_last_writer_win(backend):
    def function(base, indices, source):
        spread = indices[:, None].expand_as(source)
        extremes = [base.scatter_reduce(0, spread, source, how) for how in ("amax", "amin")]
        return [y.detach() for y in (*extremes, base.index_copy(0, indices, source))]

    source = torch.randn(40, 19)
    source[3, 2], source[20, 5], source[7, 0] = math.nan, -math.nan, -math.inf
    with torch._dynamo.config.patch(assume_static_by_default=True):
        check(function, torch.randn(11, 19), torch.randint(10, (40,)), source, backend=backend)


def test_a_sum_has_the_same_bits_on_any_number_of_threads():
    def function(x, indices, source):
        return torch.zeros_like(x).index_add(0, indices, source)

    inputs = torch.randn(50, 67), torch.randint(50, (9000,)), torch.randn(9000, 67)
    threads = torch.get_num_threads()
    expected = torch.zeros(50, 67)
    for index, row in zip(*inputs[1:], strict=True):
        expected[index] += row
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            ours = agspeed_oss.optimize(as_module(function), backend="cpp", strict=True)
            assert torch.equal(ours(*inputs), expected)
    finally:
        torch.set_num_threads(threads)


INDEXED = {
    "a slice of an embedding": lambda x, i: F.embedding(i, x)[:-1] * 2,
    "a table of one row": lambda x, i: F.embedding(i, x[:1]),
    "a constant table": lambda x, i: torch.ones_like(x)[i] + x[0],
    "a broadcast table": lambda x, i: x[0].expand(12, -1)[i, :1],
    "two checks in one kernel": lambda x, i: x[:, 0][i * 0] + x[0].gather(0, i),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:7]),
    "index_fill": lambda x, i: x.index_fill(1, i, 2.0),
    "scatter": lambda x, i: x.scatter(1, i[None].expand(12, -1), 1.0),
    "index_put": lambda x, i: x.index_put((i * 0, i), x[0, :7], accumulate=True),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_raises_what_eager_raises(name):
    function, x = INDEXED[name], torch.randn(12, 19)
    ours = agspeed_oss.optimize(as_module(function), backend="cpp", strict=True)
    for bad in (19, -20, 2**32, -(2**63)):
        indices = torch.tensor([0, 0, 0, 0, 0, 0, bad])
        with pytest.raises((IndexError, RuntimeError)) as expected:
            function(x, indices)
        with pytest.raises(expected.type) as found:
            ours(x, indices)
        assert str(found.value) == str(expected.value)
    torch.testing.assert_close(ours(x, indices * 0), function(x, indices * 0))
    assert not library_calls(agspeed_oss.report(ours).to_dict())


@pytest.mark.skipif(device_for("triton") != "cpu", reason="on a GPU, as in eager, it ends the process")
def test_under_triton_it_is_an_assertion():
    ours = agspeed_oss.optimize(as_module(INDEXED["index_add"]), backend="triton", strict=True)
    with pytest.raises(Exception, match="index is out of bounds for dimension 0 with size 12"):
        ours(torch.randn(12, 19), torch.arange(6, 13))
