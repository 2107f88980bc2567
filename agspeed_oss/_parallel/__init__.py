"""`distribute`: parallel plans on torch.distributed, which does all the communication and sharding.

distribute  the public function, which imports the rest when it is called
apply       turns a plain model into a distributed one
choose      picks a plan where none is given, by the estimate in `memory`, which compiles through `dry_run`
driver      runs each call of the distributed model
splitter    decides how each block is split under `tensor/` and `context`
pipeline/   pipeline parallelism
context     context parallelism: the sequence is split across ranks
tensor/     tensor parallelism
gradients   reduces the gradients that DDP and FSDP would miss
weights     materializes a meta model, and gives every rank the weights of rank 0
analysis/   runs the model on fake tensors, and proves along which axes it can be cut
blocks, plan, rng, world    the model's repeated blocks, the device mesh, RNG state, the process group

No batch, sequence or feature axis is cut without a proof. Without one, a plan falls back to a slower form
that is right for any code.
"""
