"""The compiler proper, which turns an ATen graph into a program. It asks a `Target` about the device.

pipeline     the stages, in order
ir           kernels, plans and programs, as data
lower        the walk over a graph, and the vocabulary of the rules that `_ops` registers
fuse         fewer kernels
overwrite    which results go straight into an input
schedule     a kernel's loop nest, or the reason why it has none
online       which sums of a softmax share their maximum's pass
memory_plan  where temporaries lie, and when each variable dies
reference    what a kernel should compute, by ATen
target       what a kind of device must provide
routine      what an implementation of an instruction must provide, and the candidates for autotuning
"""
