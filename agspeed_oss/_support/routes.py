"""Lists how a call can run, and why. `_frontend/dispatch.py` chooses, and the report and the log read it.

Both enums are strings too, which makes them quick to hash: every call is counted.
"""

from __future__ import annotations

from enum import Enum


class Route(str, Enum):
    """Every route gives eager's values, random numbers, side effects and errors."""

    EAGER = "eager"  # The user's own Python runs, op by op.
    DYNAMO = "dynamo"  # Dynamo's frame hook finds or captures graphs, and each is dispatched in turn.
    DIRECT = "direct"  # We check Dynamo's guards ourselves, and call its one graph without the hook.
    FX_GRAPH = "fx graph"  # A captured graph runs op by op, on ATen.
    COMPILED = "compiled"  # Python hands our programs to the executor, or replays their CUDA graph.
    NATIVE = "native"  # C++ runs our programs, as one autograd node or as one whole step.
    SEGMENT = "segment"  # Backward runs in compiled pieces, one for each result.
    RERUN = "rerun"  # Backward runs forward again in eager, and differentiates that.

    @property
    def is_eager(self) -> bool:
        return self in (Route.EAGER, Route.FX_GRAPH, Route.RERUN)


class Reason(str, Enum):
    """Each value completes "because ..."."""

    USUAL = "nothing stands in the way"

    # These are about a call of the model or function.
    RESTORED = "the model was restored"
    INSIDE_EAGER = "the code that calls it must stay eager"
    OTHER_TRACER = "another tracer is at work, or a tensor has no data"
    NO_GRAPH_PAYS = "none of its graphs is worth running at these shapes"
    DECODING = "it decodes, and so changes its shapes in every call"
    EVALUATION = "evaluation has not run long enough to repay compiling"
    EVALUATION_PAYS = "evaluation has run long enough to repay compiling"
    SETS_UP = "it sets a module up, and so its graph would not fit the next call"
    EAGER_CHECKPOINT = "a checkpoint that ran it eagerly may still recompute"
    SHORT_BATCH = "a rare short batch would not repay compiling"

    # This is about a call, a graph or a whole step.
    BUILDING = "its code is still being built"

    # These are about a graph.
    FAILED = "it could not be compiled"
    TOO_SMALL = "it is too small to repay its start-up"
    KEEPS_CHANGING = "it keeps changing, and has been compiled twice"
    HOOKS_A_RESULT = "it puts a hook on a result, which must run before any that the caller adds"
    EVALUATION_COMMUNICATES = "it is evaluation, and calls custom ops or collectives"
    EAGER_IS_FASTER = "eager is faster"
    KEEPS_LOSING = "eager keeps being faster at the sizes that it gets"
    RERUNS_ARE_USUAL = "its backward has lately needed forward to run again"

    # These are about a backward pass.
    RESULT_IS_WATCHED = "a hook or autograd.grad wants the gradient of an earlier result"
    CREATE_GRAPH = "backward ran with create_graph=True"
    NO_COMPILED_BACKWARD = "a saved result was overwritten, or no compiled piece of backward serves the pass"

    # These are about a whole step.
    TAKEN_APART = "the step cannot be one program"
    FIRST_OF_ITS_KIND = "it is the first step with these settings, and may be the only one"
    WOULD_RAISE = "the step is about to raise, or breaks an assumption of its program"

    # These say who is watching.
    ANOMALY_MODE = "anomaly detection is on"
    SAVED_TENSOR_HOOKS = "there are hooks on saved tensors, as in a checkpoint"
    DISPATCH_MODE = "a dispatch mode or a torch.func transform intercepts each op"
    PROFILER = "the profiler is on"
    VERIFY = "verify checks each kernel"
    TIMED = "this step is timed for the report"


Decision = tuple[Route, Reason]
