"""A fake CUDA graph for CPUs. It runs a program on the addresses it saw, and spoils what a real one might."""

from unittest import mock

import torch

from agspeed_oss._compiler.target import GraphCapturer, Layout
from agspeed_oss._runtime import Executable
from agspeed_oss._torch.compat.cuda_graphs import unowned_storage, users_of


def pointer_to(value):
    if not torch.is_tensor(value):
        return value
    storage = unowned_storage(value.untyped_storage())
    return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())


def storages_of(values):
    return {value.untyped_storage() for value in values if torch.is_tensor(value)}


def spoil(blocks):
    for block in blocks:
        block.fill_(255)  # NaN, or -1


class Pool(set):
    """It has all the blocks that its graphs' inputs and outputs have had, and they end with it."""

    def __del__(self):
        spoil(self)


class FakeGraph:
    """A replay spoils each block of its pool, unless that was still allocated when its capture ended."""

    def __init__(self, capturer, function, pool):
        def allocate(layout, device, empty=Layout.empty):
            tensor = empty(layout, device).zero_()
            pool.add(tensor.untyped_storage())
            return tensor

        def spy(executable, inputs, run=Executable.run):
            program, self.executable, self.inputs = executable.program, executable, [*map(pointer_to, inputs)]
            known = storages_of([*inputs, *program.constants.values()])
            self.intact = storages_of(inputs[program.inputs.index(v)] for v in program.written_inputs) & pool
            outputs = run(executable, inputs)
            pool.update(storages_of(outputs) - known)
            return outputs

        with mock.patch.object(Executable, "run", spy), mock.patch.object(Layout, "empty", allocate):
            self.results = function()
        self.capturer, self.pool, self.outputs = capturer, pool, [*map(pointer_to, self.results)]
        self.intact |= set(filter(users_of, pool))

    def replay(self):
        self.capturer.replays += 1
        for output, result in zip(self.outputs, self.executable.run(list(self.inputs)), strict=True):
            if torch.is_tensor(output) and output.data_ptr() != result.data_ptr():
                output.untyped_storage().copy_(result.untyped_storage())
        spoil(self.pool - self.intact)
        self.capturer.tamper(self.outputs)


class FakeCapturer(GraphCapturer):
    def __init__(self):
        self.replays = self.captures = self.pools = 0
        self.result_blocks = []

    def tamper(self, outputs):
        pass

    def capture_state(self):
        return ()

    def obstacle(self):
        return None

    def capture(self, function, beside, least_bytes):
        self.captures, self.pools = self.captures + 1, self.pools + (beside is None)
        graph = FakeGraph(self, function, Pool() if beside is None else beside.pool)
        return graph, vars(graph).pop("results")

    def result_pool(self):
        return lambda layouts: [*map(self._allocate, layouts)]

    def _allocate(self, layout):
        """Takes the first free block of that size, as a caching allocator does."""
        size = (fresh := layout.empty("cpu")).untyped_storage().nbytes()
        block = next((b for b in self.result_blocks if b.nbytes() == size and not users_of(b)), None)
        if block is None:
            self.result_blocks.append(block := fresh.untyped_storage())
        spoil([block])
        return fresh.set_(block, 0, layout.sizes, layout.strides)
