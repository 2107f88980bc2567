"""Computes the weights with which the microbatches' results add up to the whole batch's.

A mean over the labels that count depends on the batch, so weights are expressions that every step evaluates.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .graph import Node


class Unequal(Exception):
    """No weights make this batch's parts add up."""


class Batch(Protocol):
    count: int

    def argument(self, node: Node, twin: Node, name: str) -> list[Tensor]:
        """Computes a node's argument on the whole batch, and then its twin's on each part."""


class LossWeights(ABC):
    @abstractmethod
    def of(self, batch: Batch) -> list[float]:
        """Returns one weight for each part."""


@dataclass(frozen=True)
class Constant(LossWeights):
    weight: float

    def of(self, batch: Batch) -> list[float]:
        return [self.weight] * batch.count


@dataclass(frozen=True)
class Counted(LossWeights):
    """A cross-entropy's mean is over the labels that are not ignored, each with its class's weight."""

    node: Node
    twin: Node

    def of(self, batch: Batch) -> list[float]:
        given = self.node.arguments
        targets = batch.argument(self.node, self.twin, "target")[1:]
        labels = [target[target != given["ignore_index"]] for target in targets]
        counts: list[float] = [len(each) for each in labels]
        if given["weight"] is not None:
            weight = batch.argument(self.node, self.twin, "weight")[0]
            counts = [weight[each].sum().item() for each in labels]
            if any(len(each) and not count for each, count in zip(labels, counts, strict=True)):
                raise Unequal(f"{self.node} has a microbatch whose classes have no weight")
        # Without any label, every part gives the NaN that the whole would.
        return [count / sum(counts) if any(counts) else 1 / batch.count for count in counts]


@dataclass(frozen=True)
class Divided(LossWeights):
    """Each part divides by a number of its own, such as its length or the sum of its mask."""

    dividend: LossWeights
    node: Node
    twin: Node

    def of(self, batch: Batch) -> list[float]:
        divisors = batch.argument(self.node, self.twin, "other")
        if divisors[0].numel() != 1:
            raise Unequal(f"{self.node} divides by several numbers that depend on the batch")
        whole, *parts = (float(divisor) for divisor in divisors)
        if not (whole and all(parts)):
            raise Unequal(f"{self.node} would divide by zero in a microbatch")
        return [weight * part / whole for weight, part in zip(self.dividend.of(batch), parts, strict=True)]


@dataclass(frozen=True)
class Added(LossWeights):
    """The terms of a sum need equal weights, and those must add up to 1 if every part has some term whole."""

    terms: tuple[LossWeights, ...]
    has_a_whole_term: bool
    node: Node

    def of(self, batch: Batch) -> list[float]:
        first, *others = (term.of(batch) for term in self.terms)
        pairs = [pair for other in others for pair in zip(first, other, strict=True)]
        pairs += [(sum(first), 1.0)] * self.has_a_whole_term
        if not all(math.isclose(*pair, rel_tol=1e-6) for pair in pairs):
            raise Unequal(f"{self.node} joins terms that weigh the microbatches differently")
        return first
