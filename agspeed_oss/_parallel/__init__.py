"""`distribute`: parallel plans on torch.distributed, which does all the communication and sharding.

distribute    the public function. It imports the rest when it is called.
apply         the steps from a plain model to a distributed one
driver        what a call of that model does
choose        a plan, where none is given
memory        the peak of a step under a plan, from a run on fake tensors
splitter      how each block is split, for one kind of call
schedule      a pipeline's step, and its gradients
context       the sequence split across ranks
pairs         which split layers hand their parts straight to the next
dry_run       compiling for the estimate of memory
microbatches  how a pipeline cuts its batch, and joins the results
units         a module and its arguments, for which a split is proven
stages        where a pipeline is cut, and how one stage runs alone
tensor        linear layers split across ranks
gradients     what DDP and FSDP would leave unreduced
weights       filling a meta model, and starting all ranks alike
survey        what reads and writes what, from a run on fake tensors
proof         whether code computes on parts what it computes on the whole
rules         along which dimensions each op works independently
shares        the weights with which parts add up
graph         the ops of a run on fake tensors
variables     the plain values that a forward reads from outside its module
reach         the tensors and settings that an object holds
rng           common and independent random numbers
heads         where modules count their attention heads
skeleton      copies of a model without its weights
blocks        a model's repeated blocks
plan          the degrees, and their mesh
job           this rank's device, and failing on all ranks at once

No batch, sequence or feature axis is cut without a proof. Where there is none, a slower way that is right for
any code takes its place.
"""
