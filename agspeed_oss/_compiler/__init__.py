"""The compiler proper, from an ATen graph to a program. It names no op family and no device.

pipeline     the stages, in order
ir           kernels, plans and programs, as data
lower        the walk over a graph, and the vocabulary of the rules that `_ops` registers
fuse         fewer kernels
overwrite    which results go straight into an input
schedule     a kernel's loop nest, or the reason why it has none
memory_plan  where temporaries lie, and when each variable dies
reference    what a kernel should compute, by ATen
target       what a kind of device must provide
routine      what a way of doing a step must provide
"""
