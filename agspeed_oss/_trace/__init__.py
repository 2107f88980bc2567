"""From a Dynamo graph to a forward and a backward graph of ATen ops.

tracing        runs AOTAutograd, or restores what it gave from `stored_graphs`
passes         every pass, in order
"""
