"""Our own ops have a backward, and no rule for torch.func or forward-mode AD. So none goes in under those."""

from torch import fx

_MODULES = ("torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad")


def opens_transform(graph: fx.Graph) -> bool:
    calls = (node for node in graph.nodes if node.op == "call_function")
    return any((getattr(call.target, "__module__", None) or "").startswith(_MODULES) for call in calls)
