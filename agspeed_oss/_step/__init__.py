"""A whole training step as one program: forward, backward, clipping and the update.

Dynamo's graph of a step is a *transcript*: straight-line code, in which backward and the optimizer are single
calls. It has settled all of the user's Python, and running it does what eager does. Here it is played once
more, on fake tensors and below autograd, so that those calls dissolve into ordinary ops.

transcript  the graph, and its arithmetic on Python's numbers, which stays in Python
reading     all else that a call depends on: optimizers, scalers and their tensors
situation   one such call, to be played on other tensors
numbers     Python's numbers as tensors, so that a new learning rate is only a new input
tracing     the ATen graph of one situation
staging     its scalars on the host, apart from its work on a device
program     what was traced, ready to run
rehearsal   runs on copies, to tune the program and to race it against eager
"""
