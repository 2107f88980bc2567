"""Capture: from a model's forward to graphs, and the life of each graph.

entry      the callable that replaces `model.forward`
attachment how it sits on the model
routing    which of its calls are left to eager
bypass     training that never reaches it
session    what one model's graphs share, and how failures are reported
graph      one Dynamo graph: traced, raced against eager, then called
overlaps   a trace for each way in which its written inputs overlap
tracing    its forward and backward graphs, traced or restored from `stored_graphs`
programs   those two, compiled when they first run
first_run  a kernel's launch, compared with `reference`
anomaly    the source line of a NaN in backward
"""

from .attachment import attach, detach
from .entry import Entry, Owner
from .first_run import fault_in
from .graph import compile_graph
from .session import Session

__all__ = ["Entry", "Owner", "Session", "attach", "compile_graph", "detach", "fault_in"]
