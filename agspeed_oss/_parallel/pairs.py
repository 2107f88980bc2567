"""Finds split layers that can hand their parts straight to the next: the two halves of an MLP or attention.

All that lies between them then works on this rank's features alone, and one all-reduce ends the pair.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from agspeed_oss._torch.distributed import tensors_in

from .heads import head_attributes
from .tensor import COLUMNS, ROWS, Split, features, set_split, split_module, sum_gradients_of
from .trial import Trial


@dataclass(frozen=True)
class Pair:
    """Modules go by their names in the block."""

    columns: tuple[str, ...]
    row: str
    between: tuple[str, ...]  # those with parameters
    parts: int = 1
    counts: tuple[tuple[str, str, int], ...] = ()  # attributes that count heads or features, and new values

    def apply(self, block: nn.Module) -> None:
        for name in self.columns:
            set_split(block.get_submodule(name), Split(COLUMNS, is_paired=True, parts=self.parts))
        set_split(block.get_submodule(self.row), Split(ROWS, is_paired=True))
        for name in self.between:
            sum_gradients_of(block.get_submodule(name))
        for name, attribute, count in self.counts:
            setattr(block.get_submodule(name), attribute, count)


def pairs_in(trial: Trial, layers: Collection[str]) -> list[Pair]:
    """Those that pass the trial, each by itself and all together."""
    passed: list[Pair] = []

    def rewrite(pairs: list[Pair], replica: nn.Module) -> None:
        sides = {name: COLUMNS for pair in pairs for name in pair.columns} | {
            pair.row: ROWS for pair in pairs
        }
        made: dict[Tensor, Tensor] = {}
        for name, module in replica.named_modules():
            split_module(module, sides.get(name), trial.mesh, made)
        for pair in pairs:
            pair.apply(replica)

    replica = trial.replica()
    for found in _from_the_graph(trial, replica, layers):
        for pair in _variants(found, replica, trial.mesh.size()):
            if trial.passes(partial(rewrite, [*passed, pair]), gradients=True):
                passed.append(pair)
                break
    return passed


def _from_the_graph(trial: Trial, replica: nn.Module, layers: Collection[str]) -> list[Pair]:
    """A layer ends a pair if, in autograd's graph, its input comes only from layers that end none."""
    inputs: dict[str, Any] = {}
    makers: dict[Any, str | None] = {}  # by node. None stands for the block's input.

    def note(name: str, _layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        inputs[name], makers[output.grad_fn] = tensors_in((args, kwargs))[0].grad_fn, name

    for name in layers:
        replica.get_submodule(name).register_forward_hook(partial(note, name), with_kwargs=True)
    with trial.running(gradients=True):
        args, kwargs = trial.inputs()
        makers |= {x.grad_fn: None for x in tensors_in((args, kwargs))[:1] if x.grad_fn}
        replica.requires_grad_()(*args, **kwargs)

    owners = {weight: name.rpartition(".")[0] for name, weight in replica.named_parameters()}
    pairs, taken = [], set[str | None]([None])
    for row, node in inputs.items():
        ends = list(_ends_from(node, makers))
        columns = {makers[end] for end in ends if end in makers}
        if columns and not columns & taken:
            between = {owners.get(getattr(end, "variable", None)) for end in ends}  # type: ignore[arg-type]
            pairs.append(Pair(_in_order(columns), row, _in_order(between)))
            taken |= {row, *columns}
    return pairs


def _in_order(names: Collection[str | None]) -> tuple[str, ...]:
    return tuple(sorted(name for name in names if name is not None))


def _ends_from(start: Any, stops: Collection[Any]) -> Iterator[Any]:
    waiting, seen = [start], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if node in stops or not node.next_functions:
                yield node
            else:
                waiting += (earlier for earlier, _ in node.next_functions)


def _variants(pair: Pair, block: nn.Module, ranks: int) -> Iterator[Pair]:
    """Code that reshapes to `self.heads` needs that number divided. So may code that names the width."""
    width = features(block.get_submodule(pair.row))[0]
    outputs = [features(block.get_submodule(name))[1] for name in pair.columns]
    parts = outputs[0] // width if len(outputs) == 1 and outputs[0] % width == 0 else 1
    if width % ranks or any(count % (parts * ranks) for count in outputs):
        return
    parents = _in_order({name.rpartition(".")[0] for name in (*pair.columns, pair.row)})
    heads, widths = [], []
    for name in parents:
        parent = block.get_submodule(name)
        heads += [(name, key, n // ranks) for key, n in head_attributes(parent).items() if n % ranks == 0]
        widths += [
            (name, key, n // ranks) for key, n in vars(parent).items() if type(n) is int and n == width
        ]
    for counts in dict.fromkeys([(), tuple(heads), (*heads, *widths)]):
        for each in dict.fromkeys([parts, 1]):
            yield replace(pair, parts=each, counts=counts)
