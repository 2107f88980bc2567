"""From a Dynamo graph to a forward and a backward graph of ATen ops.

tracing           runs AOTAutograd, or restores what it gave from `stored_graphs`
passes            every pass, in order
draws             keeps random ops where eager has them
results           how the results depend on each other in autograd
linearity         whether the user's own derivatives are linear
branches          which results need which saved tensors
saved_inputs      which inputs backward may read
partial_backward  backward for some of the results
"""
