"""Kernels of every family at sizes that fill a GPU. They are built from the IR, so nothing is allocated."""

import torch

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import Buffer
from agspeed_oss._compiler.ir.sizes import Symbol
from agspeed_oss._compiler.lower.layout import dense_strides
from agspeed_oss._compiler.lower.nest import Nest
from agspeed_oss._compiler.schedule import schedule

GPU = torch.device("cuda", 0)


def symbol(hint, name="s0"):
    return Symbol(name, hint, 2).size


def plan_of(sizes, compute, dtype=DType.BF16, strides=None):
    """The first kernel that `compute(nest, x)` emits."""
    kernels = []
    nest = Nest(sizes, range(len(sizes)), GPU, lambda kernel, _: kernels.append(kernel))
    compute(nest, nest.load(Buffer(dtype, GPU, sizes, strides or dense_strides(sizes)).whole))
    return schedule(kernels[0])


def doubling(*sizes, dtype=DType.BF16, strides=None):
    return plan_of(sizes, lambda nest, x: nest.store(x * 2, dtype), dtype, strides)


def summing(*sizes, dims):
    return plan_of(sizes, lambda nest, x: nest.sum(x, dims))
