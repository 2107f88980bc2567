"""Takes a call of the user's model to Dynamo's graphs, and decides how each runs. Start at `dispatch`.

optimize        the public functions, and the back end that `torch.compile` finds by name
attachment      puts an `entry` in the place of `model.forward`
dispatch        chooses the route of each call, graph and step
call, history   what it knows about this call, and about the earlier ones
evaluation      when evaluation repays compiling
admission       which fragments between graph breaks repay compiling
frames          which frames Dynamo traces
dynamic_shapes  which sizes are traced as symbols from the start
backend         receives Dynamo's graphs
background      spreads their build over calls that run eagerly
graph           traces, compiles and benchmarks one; `programs` has its forward and backward
step            compiles one that holds a whole training step
autograd        gives a compiled graph eager's behaviour in autograd
overlaps        guards inputs that share memory
hidden_writes   hides writes that eager does not count
session         what one model's graphs share, and how failures are reported
everything      `optimize_all`
search          finds the modules and methods that training calls
bypass          starts that search when training goes past a model's entries
step_timer      times a few real steps for the report
headline        sums up the gain in one line
"""
