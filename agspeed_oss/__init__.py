"""A graph-level optimizer for PyTorch training: `model = agspeed_oss.optimize(model)`."""

from ._support import affinity as _affinity  # noqa: F401  # it must come before torch
from ._support import collector as _collector

with _collector.paused():  # so many new objects would set off a collection, which walks all of torch's
    from ._check.report import report
    from ._check.verify import verify
    from ._frontend.everything import optimize_all, restore_all
    from ._frontend.optimize import optimize, restore
    from ._parallel.distribute import distribute

__all__ = ["distribute", "optimize", "optimize_all", "report", "restore", "restore_all", "verify"]
