"""Interprets a kernel in whole-tensor ops. It ignores the plan, and checks every address."""

import operator

import torch

from agspeed_oss._compiler.ir import values as ir
from agspeed_oss._compiler.ir.index import Lookup, Window
from agspeed_oss._compiler.ir.sizes import hint
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES

OPS = {
    "fast_exp": torch.exp,
    "fast_erf": torch.erf,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "rint": torch.round,
}
SCANS = {"add": torch.cumsum, "mul": torch.cumprod, "logaddexp": torch.logcumsumexp}
REDUCTIONS = {"add": torch.sum, "maximum": torch.amax, "minimum": torch.amin}
UNDEFINED = 77  # for a load outside its window, which nothing may depend on


def interpret(kernel, *arguments):
    """Runs the kernel on its tensors. Symbols must have their example values."""
    shape = [hint(axis.extent) for axis in kernel.axes]
    grids = torch.meshgrid(*map(torch.arange, shape), indexing="ij") if shape else ()
    coordinates = dict(zip(kernel.axes, grids, strict=True))

    def position(index):
        return sum((hint(s) * coordinate(a) for a, s in index.terms), torch.full(shape, hint(index.offset)))

    def coordinate(atom):
        if isinstance(atom, Lookup):
            return known[atom.position].long()
        return position(atom.position) if isinstance(atom, Window) else coordinates[atom]

    def inside(index):
        result = torch.full(shape, True)
        for window in index.windows:
            result &= (position(window.position) >= 0) & (position(window.position) < hint(window.extent))
        return result

    def memory(parameter, addresses):
        tensor = arguments[parameter.number]
        length = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
        assert ((addresses >= 0) & (addresses < length)).all(), f"{parameter} is overrun in\n{kernel}"
        return tensor.as_strided([length], [1])

    def reduce(combine, tensor, axes):
        dims = [kernel.axes.index(axis) for axis in axes]
        return REDUCTIONS[combine](tensor, dims, keepdim=True).expand(shape)

    def evaluate(value, *operands):
        match value:
            case ir.Constant():
                dtype = torch.float64 if value.dtype.is_float else None
                return torch.tensor(value.number, dtype=dtype).expand(shape)
            case ir.Position():
                return position(value.index)
            case ir.Inside():
                return inside(value.index)
            case ir.Load():
                addresses = position(value.index) * (is_inside := inside(value.index))
                return memory(value.parameter, addresses)[addresses].masked_fill(~is_inside, UNDEFINED)
            case ir.Checked():
                assert operands[1].all(), f"a good index is refused in\n{kernel}"
                return operands[0]
            case ir.Scan():
                dim = kernel.axes.index(*value.index.axes)
                return SCANS[value.combine](operands[0].expand(shape), dim)
            case ir.Cast():
                return operands[0]
            case ir.Reduce():
                return reduce(value.combine, operands[0], value.over)
            case ir.Apply():
                return (OPS.get(value.op) or getattr(torch, value.op))(*operands)
        raise NotImplementedError(type(value).__name__)

    known = {}
    for value in kernel.values:
        known[value] = evaluate(value, *map(known.get, value.operands)).to(TORCH_DTYPES[value.dtype])
    for store in kernel.stores:
        addresses, result = position(store.index), known[store.value]
        if partial := store.partial:  # the first chunk may as well take all rows
            arguments[store.parameter.number].fill_(ir.identity(partial.combine, store.value.dtype).number)
            result = reduce(partial.combine, result, partial.across).to(result.dtype)
        if scatter := store.scatter:
            at = known[scatter.position].long()
            counts = (at >= 0) & (at < hint(scatter.extent))
            addresses = (addresses + at * hint(scatter.stride))[counts]
            start = ir.identity(scatter.combine, store.value.dtype).number
            total = memory(store.parameter, addresses).fill_(start)
            total.scatter_reduce_(0, addresses, result[counts], REDUCTIONS[scatter.combine].__name__)
        else:
            memory(store.parameter, addresses)[addresses] = result
