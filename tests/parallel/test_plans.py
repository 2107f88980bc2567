"""`distribute`, in real processes on gloo over loopback. Most checks run uncompiled, for speed."""

import datetime
import multiprocessing.connection
import os
import traceback

import jobs
import pytest
import torch
import torch.distributed as dist
from jobs import PATIENCE_SECONDS

pytestmark = pytest.mark.xdist_group("plans")  # so that one job serves all
slow = pytest.mark.slow


def serve(rank, ranks, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    import plan_checks

    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=PATIENCE_SECONDS)
    dist.init_process_group("gloo", store.as_uri(), patience, rank=rank, world_size=ranks)
    while True:
        name, args, kwargs = pipe.recv()
        try:
            pipe.send((None, getattr(plan_checks, f"check_{name}")(*args, **kwargs)))
        except BaseException:
            pipe.send((traceback.format_exc(-8), None))


class Job(jobs.Job):
    def __init__(self, ranks, folders):
        super().__init__()
        self.size, self.folders = ranks, folders

    def start(self, name, *args, **kwargs):
        folder = self.folders.mktemp("job")
        if not self.ranks:
            self.launch(multiprocessing.get_context("spawn"), self.size, serve, self.size, folder / "store")
        self.send((name, (folder, *args), kwargs))

    def check(self, name, *args, **kwargs):
        self.start(name, *args, **kwargs)
        if failures := [failure for failure in self.outcomes(list(self.ranks)) if failure]:
            pytest.fail(failures[0], pytrace=False)

    def outcomes(self, waiting):
        failures = []
        while waiting:
            ready = multiprocessing.connection.wait(waiting, 5 if any(failures) else PATIENCE_SECONDS)
            if not ready:
                self.end()
                return [*failures, "the ranks are deadlocked"]
            failure, figure = ready[0].recv()
            print(figure or "", end=" ")
            failures.append(failure)
            waiting.remove(ready[0])
        return failures


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    yield (job := Job(2, tmp_path_factory))
    job.end()


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    yield (job := Job(4, tmp_path_factory))
    job.end()


def degrees(names):
    return {name: True if name == "offload" else 2 for name in names.split()}


ALONE = ["data", "shard", "tensor", "context", "pipeline", "shard offload", "data offload"]
QUICK_MODELS = ["qwen", "encoder", "residual", "conditioned", "checkpointed", "mlp"]
SLOW_MODELS = ["gpt2", "bert", "vit"]
COMBINED = [
    "shard tensor",
    "data pipeline",
    "data shard",
    "data tensor",
    "data context",
    "shard context",
    "shard pipeline",
    "tensor context",
    "tensor pipeline",
    "context pipeline",
]
# A cut that was not proven would still train correctly, so the tests also assert which ones were made.
SAYS = {
    ("llama", "tensor"): "14 of the blocks' 14 split layers are paired",
    ("qwen", "tensor"): "14 of the blocks' 14",
    ("gpt2", "tensor"): "8 of the blocks' 8",
    ("bert", "tensor"): "12 of the blocks' 12",
    ("vit", "tensor"): "8 of the blocks' 8",
    ("handwritten", "tensor"): "6 of the blocks' 8",
    ("mlp", "tensor"): "2 of the blocks' 3",
    ("llama", "pipeline"): "a batch is cut into 8 microbatches",
    ("bert", "pipeline"): "a batch is cut into 8 microbatches",
    ("gpt2", "pipeline"): "a batch is cut into 8 microbatches",
    ("checkpointed", "pipeline"): "a batch is cut into 8 microbatches",
    ("vit", "pipeline"): "a batch is cut into 8 microbatches",
    ("llama", "context"): "2 blocks use an all-to-all",
    ("bert", "context"): "2 blocks use an all-to-all",
    ("vit", "context"): "2 blocks use an all-to-all",
    ("handwritten", "context"): "and 2 a gather",
}


@pytest.mark.parametrize("plan", ALONE)
@pytest.mark.parametrize("model", ["llama", "handwritten"])
def test_each_plan_trains_as_one_process(two, model, plan):
    two.check("training", model, degrees(plan), SAYS.get((model, plan), ""))


@pytest.mark.parametrize(
    ("model", "plan"),
    [
        pytest.param(model, plan, marks=[slow] * (model in SLOW_MODELS))
        for model in [*QUICK_MODELS, *SLOW_MODELS]
        for plan in ["shard", "tensor", "context", "pipeline"]
        if (model, plan) != ("mlp", "context")
    ],
)
def test_other_models(two, model, plan):
    two.check("training", model, degrees(plan), SAYS.get((model, plan), ""), with_example=model == "qwen")


@pytest.mark.parametrize("plan", ALONE[:5])
def test_the_rest_of_a_loop(two, plan):
    two.check("the_rest_of_a_loop", degrees(plan))


@pytest.mark.parametrize("plan", ALONE[1:5])
def test_autocast_and_checkpointed_blocks(two, plan):
    two.check("autocast_and_checkpointed_blocks", degrees(plan), SAYS.get(("llama", plan), ""))


@pytest.mark.parametrize("name", ["checkpoints", "meta_models"])
def test_across_plans(two, name, exhaustive):
    two.check(name, [*map(degrees, ALONE if exhaustive else ["tensor", "shard", "pipeline"])])


@pytest.mark.parametrize(
    "name",
    [
        "errors_reach_every_rank",
        "a_copy_is_an_ordinary_model",
        "dropout_keeps_a_tensor_group_alike",
        "a_meta_tensor_without_an_initialiser",
        "stages_are_balanced_by_time",
        "the_simplest_plan_that_fits_is_chosen",
        pytest.param("blocks_of_torchs_own_layers_are_compiled", marks=slow),
    ],
)
def test_on_two_ranks(two, name):
    two.check(name)


@pytest.mark.parametrize("plan", ["data", "shard", "pipeline", "tensor", "context"])
def test_what_a_plan_could_get_silently_wrong(two, plan):
    two.check("hazards", plan, compiled=False)


@slow
@pytest.mark.parametrize("plan", ["data", "shard", "pipeline", "tensor", "context"])
def test_what_a_plan_could_get_silently_wrong_compiled(two, plan):
    two.check("hazards", plan, compiled=True)


@pytest.mark.parametrize("plan", ["data", "shard", "pipeline", "tensor", "context"])
def test_random_models_match_one_process_or_are_refused(two, plan, exhaustive):
    first = int.from_bytes(os.urandom(3), "little") if exhaustive else 0
    two.check("random_models", plan, range(first, first + (16 if exhaustive else 3)))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("plan", ["tensor", "context"])
def test_bert_with_dropout(two, plan, compiled):
    two.check("bert_with_dropout", degrees(plan), SAYS["bert", plan], compiled)


def test_every_group_has_the_jobs_timeout(two):
    two.check("every_group_has_the_jobs_timeout", degrees("pipeline"))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("plan", ALONE[:2])
def test_the_estimate_is_within_a_fifth(two, plan, compiled):
    two.check("the_estimate", degrees(plan), compiled)


@slow
@pytest.mark.parametrize("plan", ALONE[:6])
@pytest.mark.parametrize("model", ["llama", "handwritten"])
def test_compiled(two, model, plan):
    two.check("training", model, degrees(plan), SAYS.get((model, plan), ""), compiled=True)


@slow
@pytest.mark.parametrize("plan", COMBINED)
@pytest.mark.parametrize("model", ["llama", "handwritten"])
def test_degrees_combine(four, model, plan):
    settings = "llama_with_four_keys" if (model, plan) == ("llama", "tensor context") else model
    four.check("training", settings, degrees(plan))


@slow
@pytest.mark.parametrize("plan", COMBINED[:2])
@pytest.mark.parametrize("model", ["llama", "handwritten"])
def test_degrees_combine_compiled(four, model, plan):
    four.check("training", model, degrees(plan), compiled=True)


@slow
def test_combined_degrees_with_checkpoints_meta_models_and_loops(four):
    four.check("checkpoints", [degrees(plan) for plan in COMBINED[:4]])
    four.check("meta_models", [degrees(plan) for plan in COMBINED[2::-1]])
    for plan in ("shard tensor", "data pipeline", "shard pipeline", "tensor pipeline"):
        four.check("the_rest_of_a_loop", degrees(plan))


@pytest.mark.parametrize("plan", [pytest.param(plan, marks=[slow] * (plan != "shard")) for plan in ALONE[:5]])
def test_a_killed_rank_ends_the_other_with_an_error(two, plan):
    two.start("a_killed_rank", degrees(plan))
    try:
        assert two.outcomes(list(two.ranks)[:1]) == [None]
    finally:
        two.end()
