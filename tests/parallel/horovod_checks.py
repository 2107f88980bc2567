"""What each of three ranks checks. `test_horovod.py` runs these, in one job that they all share."""

import contextlib
import copy
import math
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import Net, block, kernel_names
from torch import nn
from torch.testing import assert_close

import agspeed_oss
import agspeed_oss.horovod as hvd
from agspeed_oss.horovod import _buckets, _transfers

RANKS = range(3)


def of_rank(rank, *shape):
    """Any rank can make any rank's tensor."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))


def of_all(*shape):
    return torch.stack([of_rank(rank, *shape) for rank in RANKS])


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


def check_places(rank):
    assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (rank, 3, rank, 3)
    hvd.shutdown()
    assert not hvd.is_initialized() and not dist.is_initialized()
    with pytest.raises(ValueError, match=r"hvd\.init"):
        hvd.rank()
    with mock.patch("socket.gethostname", lambda: "aab"[rank]), mock.patch.dict(os.environ):
        del os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]
        hvd.init()
    places = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
    assert places == [(0, 2, 0, 2), (1, 2, 0, 1), (0, 1, 1, 2)][rank] and not hvd.is_homogeneous()


def check_reductions(rank):
    x, rows = of_rank(rank, 7, 2), slice(*[(0, 3), (3, 5), (5, 7)][rank])
    ops = {hvd.Average: torch.mean, hvd.Sum: torch.sum, hvd.Min: torch.amin, hvd.Max: torch.amax}
    for op, combine in (ops | {hvd.Product: torch.prod}).items():
        how = {"op": op, "prescale_factor": 2, "postscale_factor": 5}
        expected = combine(of_all(7, 2) * 2, 0) * 5
        assert_close(hvd.allreduce(x, **how), expected)
        assert_close(hvd.reducescatter(x, **how), expected[rows])
    assert torch.equal(x, of_rank(rank, 7, 2))
    assert hvd.reducescatter(x[:2]).shape == (rank < 2, 2)

    # Integers round towards zero, and large ones stay exact.
    group = [torch.tensor([-rank * rank, 2**60 + 1]), x.t(), torch.tensor(rank, dtype=torch.int16), x.clone()]
    expected = [torch.tensor([-1, 2**60 + 1]), of_all(7, 2).mean(0).t(), torch.tensor(1).short()]
    expected.append(expected[1].t())
    assert_close(hvd.grouped_allreduce(group), expected)
    hvd.grouped_allreduce_(group)
    assert_close(group, expected)
    with torch.inference_mode():
        assert hvd.allreduce_(torch.tensor(float(rank)), average=False) == 3
        assert hvd.broadcast_(torch.tensor(rank), 1) == 1
    assert hvd.allreduce(torch.tensor(1 + 2**-20), compression=hvd.Compression.fp16) == 1


def check_moving_data(rank):
    assert_close(hvd.allgather(of_rank(rank, rank, 2)), torch.cat([of_rank(n, n, 2) for n in RANKS]))
    gathered = hvd.grouped_allgather([torch.tensor(rank == 1), torch.zeros(0, 2), of_rank(rank, 2, 3)[:1, 1]])
    assert_close(gathered, [torch.tensor([False, True, False]), torch.zeros(0, 2), of_all(2, 3)[:, 0, 1]])
    x = of_rank(rank, 4, 3).bfloat16()
    assert_close(hvd.broadcast(x, 2), of_rank(2, 4, 3).bfloat16())
    assert_close(x, of_rank(rank, 4, 3).bfloat16())
    hvd.broadcast_(x.t(), 1)
    assert_close(x, of_rank(1, 4, 3).bfloat16())

    assert_close(hvd.alltoall(of_rank(rank, 3, 2)), of_all(3, 2)[:, rank])
    splits = [[0, 1, 2], [3, 0, 0], [1, 1, 1]]
    received, counts = hvd.alltoall(of_rank(rank, 3, 2), splits[rank])
    assert_close(received, torch.cat([of_rank(n, 3, 2).split(splits[n])[rank] for n in RANKS]))
    assert counts.tolist() == [sent[rank] for sent in splits]
    assert hvd.allgather_object("x" * rank) == ["", "x", "xx"]
    assert hvd.broadcast_object({rank: [0] * 999 * rank}, 2) == {2: [0] * 1998}


def check_gradients(rank):
    def gradient(collective, rows):
        result = collective(x := of_rank(rank, rows, 2).requires_grad_())
        return torch.autograd.grad(result, x, of_rank(rank, *result.shape))[0]

    assert_close(
        gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2), 4), of_all(4, 2).sum(0) * 2
    )
    assert_close(gradient(hvd.allgather, rank + 1), of_all(6, 2).mean(0).split([1, 2, 3])[rank])
    assert_close(gradient(lambda x: hvd.broadcast(x, 1), 4), of_all(4, 2).mean(0) * (rank == 1))
    assert_close(gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum), 6), of_all(2, 2).flatten(0, 1) * 3)
    unsent = torch.zeros(1, 2)
    assert_close(
        gradient(lambda x: hvd.alltoall(x, [1] * 3)[0], 4), torch.cat([of_all(3, 2)[:, rank], unsent])
    )
    with pytest.raises(NotImplementedError, match="Max has no gradient"):
        gradient(lambda x: hvd.allreduce(x, op=hvd.Max), 1)


def check_names_match_in_any_order(rank):
    order = torch.randperm(40, generator=torch.Generator().manual_seed(rank)).tolist()
    handles = {n: hvd.allreduce_async(torch.tensor(n * rank), name=f"{n}", op=hvd.Sum) for n in order}
    assert all(hvd.synchronize(handle) == 3 * n for n, handle in handles.items())

    if rank == 0:
        early = hvd.allgather_async(torch.tensor(rank), "late on the others")
        with pytest.raises(ValueError, match="still waiting"):
            hvd.allgather_async(torch.tensor(rank), "late on the others")
        assert not hvd.poll(early)
    hvd.barrier()
    handle = early if rank == 0 else hvd.allgather_async(torch.tensor(rank), "late on the others")
    wait_until(lambda: hvd.poll(handle))
    assert hvd.synchronize(handle).tolist() == [0, 1, 2]


def check_a_stall_is_logged(rank):
    with mock.patch.multiple("agspeed_oss.horovod._handles", _STALL_SECONDS=0, log=(log := mock.Mock())):
        if rank == 0:  # the others wait for this rank's warning
            log.warning.side_effect = lambda *_: dist.barrier()
        else:
            dist.barrier()
        assert hvd.allreduce(torch.tensor(rank), name="late") == 1
    assert rank or log.warning.call_args.args[1] == "allreduce 'late'"


def check_disagreements_raise_on_every_rank(rank):
    x, odd = torch.ones(2), rank == 2
    for message, call in {
        r"shapes \[\(2,\)\] on rank 0, but \[\(1, 2\)\] on rank 2": lambda: hvd.allreduce(
            x[None] if odd else x
        ),
        "type torch.float32": lambda: hvd.allgather(x.int() if odd else x),
        "reduction": lambda: hvd.allreduce(x, average=odd),
        "root 0": lambda: hvd.broadcast(x, rank),
        "ranks": lambda: hvd.add_process_set([rank]),
    }.items():
        with pytest.raises(hvd.HorovodInternalError, match=message):
            call()
    with pytest.raises(NotImplementedError, match=r"hvd\.Average"):
        hvd.DistributedOptimizer(torch.optim.SGD(block().parameters()), op=hvd.Adasum)
    with pytest.raises(NotImplementedError, match="torchrun"):
        hvd.elastic.run(print)
    assert hvd.allreduce(x, op=hvd.Sum).tolist() == [3, 3]


def check_process_sets(rank):
    outer = hvd.add_process_set([2, 0])
    if rank == 1:
        with pytest.raises(ValueError, match="rank 1 is not in"):
            hvd.barrier(outer)
    else:
        assert (outer.rank(), outer.size()) == (rank // 2, 2)
        assert hvd.allreduce(torch.tensor(rank + 0.5), process_set=outer) == 1.5
        assert hvd.broadcast_object(rank, 2, process_set=outer) == 2
    model = nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), process_set=outer)
    model(torch.tensor([rank**2.0])).backward()
    optimizer.step()
    assert model.weight.grad == [2, 1, 2][rank]

    if rank != 1:  # these names never meet
        outer.coordinator._timeout_seconds = 0.1 if rank == 0 else math.inf
        handle = hvd.allreduce_async(torch.ones(1), name=f"of {rank}", process_set=outer)
    if rank == 0:
        with pytest.raises(hvd.HorovodInternalError, match=r"'of 0' was waiting for ranks \[2\]"):
            hvd.synchronize(handle)
    with mock.patch("agspeed_oss.horovod._coordinator._GRACE_SECONDS", 0):
        assert hvd.remove_process_set(outer) and outer.size() is None


def check_join(rank):
    """Rank n has n batches."""
    model = nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()))
    for step in range(rank):
        optimizer.zero_grad()
        model(torch.tensor([3.0 * rank])).backward()
        optimizer.step()
        assert model.weight.grad == [3, 2][step]
        assert hvd.allreduce(torch.tensor(rank), op=hvd.Min) == step + 1
    if rank == 2:
        with pytest.raises(hvd.HorovodInternalError, match=r"ranks \[0, 1\], which have called join"):
            hvd.allgather(torch.ones(1))
    assert hvd.join() == 2
    assert hvd.allreduce(torch.tensor(rank)) == 1


def check_large_tensors_take_turns_on_several_groups(rank):
    def groups_used():
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            handles = [hvd.allreduce_async(torch.full((1 << 20,), float(n + rank))) for n in range(4)]
            assert all(hvd.synchronize(handle).eq(n + 1).all() for n, handle in enumerate(handles))
        return len({call.args[2] for call in spy.call_args_list[-4:]})

    assert len(set(hvd.allgather_object(groups_used()))) == 1  # as measured
    streams = hvd.global_process_set.coordinator._streams
    streams._counts.clear()
    # Rank 0 alone would choose four, but the slowest rank counts.
    with mock.patch.object(streams, "_seconds", lambda _, count: {1: 9, 2: 5, 4: 6 if rank else 1}[count]):
        assert groups_used() == 2


def assert_trains_as_one_process(rank, model, loss_of, *, prepare=None, make=None, rtol=1e-4, **how):
    """`loss_of(model, rank, number)` is one rank's loss in one backward pass."""
    make = make or (lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1))
    passes, alone = how.get("backward_passes_per_step", 1), copy.deepcopy(model)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    for parameter in model.parameters():
        parameter.data += rank
    model = prepare(model) if prepare else model
    plain = make(alone.parameters())
    with mock.patch.dict(os.environ, HOROVOD_FUSION_THRESHOLD="2000"):
        ours = hvd.DistributedOptimizer(make(model.parameters()), model.named_parameters(), **how)
    hvd.broadcast_parameters(model.state_dict(), 0)
    for step in range(3):
        for optimizer, net, ranks in ((ours, model, [rank]), (plain, alone, RANKS)):
            optimizer.zero_grad()
            for number in range(step * passes, (step + 1) * passes):
                (sum(loss_of(net, n, number) for n in ranks) / len(ranks)).backward()
            optimizer.step()
    change, expected = (
        nn.utils.parameters_to_vector(m.parameters()).detach() - start for m in (model, alone)
    )
    assert (change - expected).norm() < rtol * expected.norm()
    assert all(torch.equal(change, other) for other in hvd.allgather(change[None]))
    return model


def squares(model, rank, number):
    return model(of_rank(10 * number + rank, 8, 37)).square().mean()


def check_training(rank):
    assert_trains_as_one_process(rank, block(), squares)
    assert_trains_as_one_process(rank, block(), squares, backward_passes_per_step=2, groups=2)
    how = {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 2}
    assert_trains_as_one_process(rank, block(), squares, rtol=2e-3, **how)


def check_training_an_optimized_model(rank):
    def optimize(model):
        return agspeed_oss.optimize(model, backend="cpp", strict=True)

    # Nothing is timed, and so no routine is built only to be benchmarked.
    torch.use_deterministic_algorithms(True)
    assert kernel_names(assert_trains_as_one_process(rank, block(), squares, prepare=optimize))
    torch.use_deterministic_algorithms(False)


def check_ranks_that_take_different_paths(rank):
    """Equal layers come in another order on each rank, and one that no rank uses must not decay."""

    def loss_of(layers, rank, number):
        path = [(0, 1, 2), (2, 1, 0), (1,)][(rank + number) % 3]
        return squares(nn.Sequential(*(layers[n] for n in path)), rank, number)

    assert_trains_as_one_process(rank, nn.ModuleList(nn.Linear(37, 37) for _ in range(4)), loss_of)


def check_sparse_gradients(rank):
    def loss_of(model, rank, number):
        skips_the_table = rank == number == 1
        rows = torch.tensor([rank, 3, 3 + number])
        return model.scale * (1 if skips_the_table else model.table(rows).sum())

    for as_dense in (False, True):
        model = Net(None, table=nn.Embedding(9, 2, sparse=True), scale=nn.Parameter(torch.tensor(2.0)))
        how = {"make": lambda parameters: torch.optim.SGD(parameters, 0.1), "sparse_as_dense": as_dense}
        assert assert_trains_as_one_process(rank, model, loss_of, **how).table.weight.grad.is_sparse


def check_buckets_leave_during_backward(rank):
    first, last = nn.Linear(4, 4), nn.Linear(4, 4)
    groups = [[*layer.parameters()] for layer in (first, last)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([*groups[0], *groups[1]]), groups=groups)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        hidden = first(torch.ones(4))
        hidden.register_hook(lambda _: wait_until(lambda: spy.called))
        last(hidden).sum().backward()
        optimizer.step()
    assert spy.call_count == 2


def check_mistakes_in_the_loop_raise(rank):
    model = block()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters())
    squares(model, rank, 0).backward()
    with pytest.raises(AssertionError, match=r"zero_grad\(\) came while"):
        optimizer.zero_grad()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(RuntimeError, match="before you clip or unscale"):
        optimizer.step()

    with pytest.raises(AssertionError, match=r"step\(\) came while"), optimizer.skip_synchronize():
        optimizer.step(lambda: squares(model, rank, 0).backward())
    optimizer.synchronize()

    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(squares(model, rank, 0)).backward()
    with pytest.raises(AssertionError, match=r"GradScaler\.step\(\) came while"):
        scaler.step(optimizer)
    with pytest.warns(match="reduced twice"):
        optimizer.synchronize()
        optimizer.step()
    squares(model, rank, 0).backward()
    with pytest.raises(AssertionError, match="backward_passes_per_step"):
        squares(model, rank, 0).backward()
    hvd.barrier()


def check_writes_that_bump_no_version_raise(rank):
    for unscales in (True, False):
        x, scaler = nn.Parameter(torch.zeros(3)), torch.amp.GradScaler("cpu")
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([x]))
        scaler.scale(x @ torch.tensor([1, math.nan, 2])).backward()
        scaler.unscale_(optimizer) if unscales else x.grad.data.clamp_(max=1)
        with pytest.raises(RuntimeError, match="before you clip or unscale"):
            optimizer.synchronize()


def check_a_clamp_that_first_bites_in_a_later_step_raises(rank):
    x = nn.Parameter(torch.zeros(4))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([x]))
    for slope in (0.5, 0.5, 9.0):
        optimizer.zero_grad()
        (x * slope).sum().backward()
        x.grad.data.clamp_(max=1)
        with pytest.raises(RuntimeError, match="synchronize") if slope > 1 else contextlib.nullcontext():
            optimizer.step()


def check_loading_a_state_gives_up_the_step(rank):
    for passes in (1, 2):
        x = nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([x], 1.0), backward_passes_per_step=passes)
        (x * 100).backward()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.zero_grad()
        for _ in range(passes):
            (x * rank).backward()
        hvd.broadcast_optimizer_state(optimizer, 0)
        optimizer.step()
        assert x == -passes


def check_launches_follow_nccls_rules(rank):
    """The host stands in for a GPU. Ranks ask two overlapping process sets in opposite orders."""
    runtime, launches, start = mock.MagicMock(), [], _transfers.start
    submitter, pair = threading.get_ident(), hvd.add_process_set([0, 1])

    def record_event():
        assert threading.get_ident() == submitter
        return "ready"

    def launch(streams, payload, match):
        launches.append(name := next(iter(match.values())).name)
        time.sleep(0.002)
        launches.append(name)
        return start(streams, payload, match)

    runtime.current_stream().record_event = record_event
    with (
        mock.patch("torch.accelerator.current_accelerator", lambda: torch.device("cpu")),
        mock.patch("torch.get_device_module", lambda _: runtime),
        mock.patch.object(torch.Tensor, "record_stream"),
        mock.patch.object(_transfers, "start", launch),
    ):
        for number in range(8):
            sets = [(hvd.global_process_set, "all"), (pair, "pair")][: 2 if rank < 2 else 1]
            named = [(each, f"{name} {number}") for each, name in (reversed(sets) if rank else sets)]
            handles = [hvd.allreduce_async(torch.ones(1), name=n, process_set=s) for s, n in named]
            assert all(hvd.synchronize(handle) == 1 for handle in handles)
    assert launches[::2] == launches[1::2]  # no two at once
    first, second, _ = hvd.allgather_object(launches)
    assert first == second
    calls = [
        name for name, *_ in runtime.mock_calls if name in ("set_device", "Stream().wait_event", "stream")
    ]
    assert calls == ["set_device", "Stream().wait_event", "stream"] * (len(launches) // 2)
    runtime.Stream().wait_event.assert_called_with("ready")
    hvd.remove_process_set(pair)


def check_an_optimized_backward_overlaps_its_all_reduces(rank):
    """Only rank 0 compiles. Each layer is larger than a bucket."""
    model, events = nn.Sequential(*(nn.Sequential(nn.Linear(600, 600), nn.SiLU()) for _ in range(2))), []
    twin = copy.deepcopy(model)
    if rank == 0:
        agspeed_oss.optimize(model, backend="cpp", strict=True)
    with mock.patch.dict(os.environ, HOROVOD_FUSION_THRESHOLD=str(1 << 20)):
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()))
    torch.use_deterministic_algorithms(True)
    loss, send = model(of_rank(rank, 4, 600)).sum(), _buckets.Bucket.send
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(_buckets.Bucket, "send", lambda b: events.append("send") or send(b))
        )
        if rank == 0:
            session = vars(model)["forward"].session
            stack.enter_context(session.observed_by(lambda visit: events.append("compute") or visit.run()))
        loss.backward()
    torch.use_deterministic_algorithms(False)
    optimizer.synchronize()
    (twin(of_all(4, 600)).sum() / 3).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert rank or "compute" in events[events.index("send") :]


def check_loss_scaling(rank):
    for fused in (False, True):
        x, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([x], 1.0, fused=fused))
        for slope in (math.inf if rank == 1 else 1, rank):  # one rank's overflow makes all skip the step
            optimizer.zero_grad()
            scaler.scale(x * slope).backward()
            optimizer.synchronize()
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
            scaler.update()
        assert x == -1


def check_it_is_still_an_optimizer(rank):
    model, steps = nn.Linear(1, 1), []
    model.bias.requires_grad_(False)
    hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()))  # dropped, along with its hooks
    plain = torch.optim.AdamW(model.parameters(), 1.0 + rank)
    schedule = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
    if rank == 1:
        model(torch.ones(1)).backward()
        plain.step()
    optimizer = hvd.DistributedOptimizer(plain)
    hvd.broadcast_optimizer_state(optimizer, 1)
    assert isinstance(optimizer, torch.optim.AdamW) and len(optimizer.state) == 1
    assert_close(optimizer.state[model.weight]["exp_avg"], torch.tensor([[0.1]]))

    optimizer.register_step_post_hook(lambda *_: steps.append(model.bias.grad.item()))
    model.bias.requires_grad_(True)
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.step(lambda: (model(torch.ones(1)) * rank).backward())
    with mock.patch("warnings.warn"):  # it cannot see the steps of the wrapper
        schedule.step()
    assert steps == [1, 1] and optimizer.param_groups[0]["lr"] == 1

    x = nn.Parameter(torch.zeros(()))
    search = hvd.DistributedOptimizer(torch.optim.LBFGS([x], line_search_fn="strong_wolfe"))

    def closure():
        search.zero_grad()
        (loss := (x - rank**2).square()).backward()
        return loss

    search.step(closure)
    assert_close(x, torch.tensor(5 / 3))


def check_batch_norm(rank):
    sizes = [3, 0, 5]
    for how in ({}, {"momentum": None, "affine": False}):
        ours, alone = hvd.SyncBatchNorm(4, **how), nn.BatchNorm1d(4, **how).double()
        for step in range(2):
            whole, upstream = (of_rank(step, 8, 4, 6) + 100).double().requires_grad_(), of_rank(9, 8, 4, 6)
            own = whole.detach().float().split(sizes)[rank].requires_grad_()
            result, expected = ours(own), alone(whole)
            result.backward(upstream.split(sizes)[rank])
            expected.backward(upstream.double())
            expected = [tensor.float().split(sizes)[rank] for tensor in (expected, whole.grad)]
            assert_close([result, own.grad], expected, atol=1e-4, rtol=0)
        assert_close(ours.state_dict(), alone.float().state_dict())
        for parameter, twin in zip(ours.parameters(), alone.parameters(), strict=True):
            assert_close(hvd.allreduce(parameter.grad, op=hvd.Sum), twin.grad, atol=1e-3, rtol=0)
        assert_close(ours.eval()(own), alone.eval()(own), atol=1e-4, rtol=0)


def check_batch_norm_stays_in_the_graph(rank):
    """Only rank 0 compiles, so a collective that it repeated or reordered would meet the wrong one."""

    def net(norm):
        return Net(lambda net, x: net.a(x).sin() * net.b(x.exp()), a=norm(4), b=norm(4, momentum=None))

    ours, alone = net(hvd.SyncBatchNorm), net(nn.BatchNorm1d)
    if rank == 0:
        agspeed_oss.optimize(ours, backend="cpp", strict=True, memory_budget=0)
    own, whole = of_rank(rank, 5, 4).requires_grad_(), of_all(5, 4).requires_grad_()
    ours(own).backward(of_rank(9, 3, 5, 4)[rank])
    alone(whole.flatten(0, 1)).backward(of_rank(9, 15, 4))
    assert_close(own.grad, whole.grad[rank], atol=1e-4, rtol=0)
    assert_close(ours.state_dict(), alone.state_dict())
    assert rank or (kernel_names(ours) and len(agspeed_oss.report(ours).to_dict()["graphs"]) == 1)


def train_until_the_last_rank_is_killed(rank):
    model = nn.Linear(37, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()))
    with pytest.raises(hvd.HorovodInternalError, match="a rank is gone"):
        for step in range(3):
            if step == rank == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            squares(model, rank, step).backward()
            optimizer.step()
    hvd.shutdown()
