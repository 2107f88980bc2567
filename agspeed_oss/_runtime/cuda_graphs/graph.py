"""A captured CUDA graph, and who owns its memory, which every replay uses again.

inputs that stay put   (parameters, buffers) are used where they lie, and their addresses are checked
other inputs           are copied in, and copied back if the program writes to them
outputs and gradients  are copied out, so the user never holds the graph's memory
tensors for backward   are lent, and there is no replay until the last of them is back
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from agspeed_oss import _torch
from agspeed_oss._compiler.target import DeviceGraph
from agspeed_oss._runtime.dry_run import blank_like
from agspeed_oss._torch.compat.cuda_graphs import users_of

# Gives an output, from a replay's inputs and the copies that it has made.
Maker = Callable[[Sequence[Any], Sequence[Tensor]], Any]


class NotReplayable(Exception):
    pass


class StaticInputs:
    """The addresses at which a CUDA graph reads its inputs. It keeps none of the caller's tensors alive."""

    def __init__(
        self, inputs: Sequence[Any], read: Iterable[int], in_place: Collection[int], written: Collection[int]
    ) -> None:
        self._in_place = [n for n in read if n in in_place]
        self._addresses = [inputs[n].data_ptr() for n in self._in_place]
        self._copies = {n: blank_like(inputs[n]) for n in read if n not in in_place}
        self._written = [n for n in self._copies if n in written]

    def fits(self, inputs: Sequence[Any]) -> bool:
        return self._addresses == [inputs[n].data_ptr() for n in self._in_place] and all(
            inputs[n].stride() == copy.stride() for n, copy in self._copies.items()
        )

    def staged(self, inputs: Sequence[Any]) -> list[Any]:
        return [self._copies.get(n, value) for n, value in enumerate(inputs)]

    def copy_in(self, inputs: Sequence[Any]) -> None:
        _copy((_unexpanded(copy), _unexpanded(inputs[n])) for n, copy in self._copies.items())

    def copy_back(self, inputs: Sequence[Any]) -> None:
        _copy((inputs[n], self._copies[n]) for n in self._written)


class CudaGraph:
    def __init__(
        self,
        device_graph: DeviceGraph,
        static: StaticInputs,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        visible: int,
        constants: Iterable[Tensor],
    ) -> None:
        """Outputs past the first `visible` are for backward."""
        self.device_graph, self.static = device_graph, static
        self._copied: list[Tensor] = []
        self._same_as: dict[int, int] = {}  # outputs that are one object
        self._makers: list[Maker] = [partial(_constant, None)] * len(outputs)

        given = defaultdict[UntypedStorage, dict[int, Tensor]](dict)
        for n, value in enumerate(static.staged(inputs)):
            if isinstance(value, Tensor) and not _torch.is_zero_tensor(value):
                given[value.untyped_storage()][n] = value
        lasting = {constant.untyped_storage() for constant in constants}
        returned = defaultdict[UntypedStorage, dict[int, Tensor]](dict)
        lent: list[Tensor] = []
        first = dict[int, int]()
        for n, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                self._makers[n] = partial(_constant, output)
            elif not _torch.is_plain_tensor(output) or output.is_conj() or output.is_neg():
                raise NotReplayable("it returns a tensor that is more than its memory")
            elif n < visible and first.setdefault(id(output), n) != n:
                self._same_as[n] = first[id(output)]
            elif (storage := output.untyped_storage()) in given:
                self._makers[n] = _alias_among(given[storage], output)
            elif n < visible:
                returned[storage][n] = output.detach()
            else:
                self._makers[n] = partial(_lend, kept := output.detach())
                lent += [kept] * (storage not in lasting)
        for storage, sharing in returned.items():
            self._copy_out(storage, sharing)

        # Counted, not measured: a stray reference must cost a replay, and never hide a loan.
        self.lent = dict.fromkeys((tensor.untyped_storage() for tensor in lent), 0)
        for tensor in (*lent, *self._copied):
            if tensor.untyped_storage() in self.lent:
                self.lent[tensor.untyped_storage()] += 1

    @property
    def is_on_loan(self) -> bool:
        return any(users_of(storage) > ours for storage, ours in self.lent.items())

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            self.static.copy_in(inputs)
            self.device_graph.replay()
            self.static.copy_back(inputs)
            copies = [*map(torch.empty_like, self._copied)]
            _copy(zip(copies, self._copied, strict=True))
            outputs = [make(inputs, copies) for make in self._makers]
        for n, earlier in self._same_as.items():
            outputs[n] = outputs[earlier]
        return outputs

    def _copy_out(self, storage: UntypedStorage, sharing: dict[int, Tensor]) -> None:
        """Arranges to copy one storage out after a replay. Outputs that share it go on sharing the copy."""
        number, ((position, tensor), *others) = len(self._copied), sharing.items()
        if not others and tensor.nbytes == storage.nbytes() == _span(tensor) * tensor.itemsize:
            self._copied.append(tensor)
            self._makers[position] = lambda _inputs, copies: copies[number]
            return
        self._copied.append(tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0).detach())
        for n, each in sharing.items():
            layout = each.shape, each.stride(), each.storage_offset()
            self._makers[n] = partial(_part_of_copy, number, each.dtype, layout)


def _constant(value: Any, *_: Any) -> Any:
    return value


def _lend(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.detach()


def _part_of_copy(number: int, dtype: torch.dtype, layout: Any, _: Any, copies: Sequence[Tensor]) -> Tensor:
    return copies[number].view(dtype).as_strided(*layout).detach()


def _alias_among(candidates: dict[int, Tensor], output: Tensor) -> Maker:
    """The output is made as a view of the caller's own input, so autograd still notices a write to that."""
    for n, source in candidates.items():
        if output is source:
            return lambda inputs, _copies: inputs[n]
    for n, source in candidates.items():
        skipped = int(output.storage_offset() - source.storage_offset())
        if output.dtype == source.dtype and 0 <= skipped <= _span(source) - _span(output):
            return partial(_part_of_input, n, output.shape, output.stride(), skipped)
    raise NotReplayable("it returns memory that lies beside an input")


def _part_of_input(n: int, sizes: Any, strides: Any, skipped: int, inputs: Sequence[Any], _: Any) -> Tensor:
    return inputs[n].as_strided(sizes, strides, inputs[n].storage_offset() + skipped).detach()


def _span(tensor: Tensor) -> int:
    extents = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in extents)


def _unexpanded(tensor: Tensor) -> Tensor:
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    by_type = defaultdict[torch.dtype, list[tuple[Tensor, Tensor]]](list)
    for pair in pairs:
        by_type[pair[0].dtype].append(pair)
    for alike in by_type.values():
        _torch.copy_together(*zip(*alike, strict=True))
