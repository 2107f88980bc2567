"""`distribute`: parallel plans on torch.distributed, which does all the communication and sharding.

distribute  the public function. It imports the rest when it is called.
apply       the steps from a plain model to a distributed one
driver      what a call of that model does
choose      a plan, where none is given
memory      the peak of a step under a plan, from a run on fake tensors
dry_run     compiling for that run
splitter    how each block is split, settled by the first batch
schedule    a pipeline's step, and its gradients
stages      where a pipeline is cut, and how one stage runs alone
context     the sequence split across ranks
pairs       which split layers hand their parts straight to the next
tensor      linear layers split across ranks
survey      what reads what, and at what cost, from a run on fake tensors
trial       whether a rewritten block still computes what it did
heads       where modules count their attention heads
weights     filling a meta model, and starting all ranks alike
skeleton    copies of a model without its weights
blocks      a model's repeated blocks
plan        the degrees, and their mesh
job         this rank's device, and failing on all ranks at once

A split inside a block rests on a guess about code that we did not write. So it is first tried on a copy of
that block, and where the results differ, a slower way that is right for any code takes its place.
"""
