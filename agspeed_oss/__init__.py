"""A graph-level optimizer for PyTorch training: `model = agspeed_oss.optimize(model)`."""

from ._check.report import report
from ._check.verify import verify
from ._frontend.optimize import optimize, restore
from ._parallel.distribute import distribute

__all__ = ["distribute", "optimize", "report", "restore", "verify"]
