"""Computes Inductor's column of `counts`. Inductor schedules its kernels over the mock GPU, and runs none."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu import mock_gpu
from benchmarks.gpu.counter import Count, Counter
from benchmarks.harness import workload_file


def count(workloads: Path, name: str, scale: int, precision: str) -> Count:
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | mock_gpu.build(folder) | {"TORCHINDUCTOR_CACHE_DIR": folder}
        command = [sys.executable, "-m", __spec__.name, str(workloads), name, str(scale), precision]
        printed = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    return Count(**json.loads(printed.splitlines()[-1]))


def _count_here(workloads: str, name: str, scale: str, precision: str) -> Count:
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import NopKernelSchedulerNode

    counter = Counter()

    def schedule_only(graph: GraphLowering) -> Any:
        graph.init_wrapper_code()
        graph._update_scheduler()
        nodes = [node for node in graph.scheduler.nodes if not isinstance(node, NopKernelSchedulerNode)]
        moved = list(filter(None, (node.get_read_write_buffers_sizes() for node in nodes)))
        examples = [node and node.meta["val"] for node in graph.module.graph.output_node().args[0]]

        def call(_arguments: Any) -> list[Any]:
            for each in moved:
                counter.count.add(each)
            return [_blank(example) if isinstance(example, torch.Tensor) else example for example in examples]

        return SimpleNamespace(call=call, key="", __file__="")

    model, batch = workload_file.select(Path(workloads), [name])[name](int(scale), "cuda")
    options = {"compile_threads": 1, "shape_padding": False, "fx_graph_cache": False}
    model, loss_of = torch.compile(model.cuda().train(), options=options), batch()
    with mock.patch.object(GraphLowering, "compile_to_module", schedule_only):
        for observer in (torch.enable_grad(), counter):  # so that tracing is not counted
            counter.count = Count()
            model.zero_grad()
            with observer:
                with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
                    loss = loss_of(model)
                loss.backward()
    return counter.count


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


if __name__ == "__main__":
    print(json.dumps(vars(_count_here(*sys.argv[1:]))))
