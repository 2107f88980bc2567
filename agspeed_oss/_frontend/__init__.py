"""From `optimize` to Dynamo's graphs, and the life of each.

optimize    the public functions, and the back end that `torch.compile` finds by name
entry       the callable that replaces `model.forward`
attachment  how it sits on the model
routing     which of its calls are left to eager
bypass      training that never reaches it
session     what one model's graphs share, and how failures are reported
graph       one Dynamo graph: traced, raced against eager, then called
overlaps    a trace for each way in which its written inputs overlap
programs    its forward and backward, compiled when they first run
hidden_writes  writes that eager does not count
backward    its nodes in autograd, and how each backward pass runs
branch_nodes  nodes for the parts of backward that only some results lead to
rerun       its forward once more in eager, for a pass that the compiled one cannot serve
step        one Dynamo graph that holds a training step, and its programs
headline    the gain, in one line
"""
