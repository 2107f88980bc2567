"""Traces a Dynamo graph into a forward and a backward graph of ATen ops, and analyses those.

tracing           runs AOTAutograd with the passes of `_passes/order.py`, or loads its result from the cache
stored_programs   keeps in that cache what the compiler makes of the two graphs
results           finds how the results depend on each other in autograd
linearity         finds whether the user's own derivatives are linear
branches          finds which results need which saved tensors
partial_backward  specialises backward to some of the results
"""
