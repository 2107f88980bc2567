"""One file or folder for each family of ops, with all that we know about it. Importing it registers it.

A family may have any of these, in the order in which a graph meets them:

`precompiles`           begins to compile its routines as soon as Dynamo has captured a call
`replaces`              swaps a call in a Dynamo graph, before autograd chooses its derivative
`define`                an op of our own, with its fake implementation and its gradient
`decomposes`            splits an op while it is traced, so that the partitioner sees inside
`lowers`                turns an op into kernels or a view, or chooses the layouts of its library call
`leave_to_the_library`  says that its library call is no fallback
`register_candidates`   lists the routines that are autotuned against ATen's for that call, on one device

What is for one kind of device alone lies in a file of that name.
"""

import importlib
import pkgutil

from agspeed_oss import _targets  # noqa: F401  (rules ask for their device's)

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
