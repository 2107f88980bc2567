"""Compiles a whole training step into one program: forward, backward, clipping and the update.

Dynamo captures a *step graph*: straight-line code in which backward and the optimizer are single calls. It is
traced again on fake tensors and below autograd, so that those calls dissolve into ordinary ops.

capture/        teaches Dynamo to capture a step graph
graph           the step graph, and its arithmetic on Python's numbers, which stays in Python
arguments       a call's run-time arguments: optimizers, scalers and their tensors
specialization  one such call and its guards
numbers         Python's numbers as tensors, so that a new learning rate is only a new input
tracing         the ATen graph of a specialization
counts          a GPU's arithmetic on the step counts, once for all parameters
staging         splits the host's scalar arithmetic from the device's work
program         runs what was traced
dry_run         autotunes the program and benchmarks it against eager, on copies
"""
