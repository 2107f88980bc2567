"""A graph-level optimizer for PyTorch training: `model = agspeed_oss.optimize(model)`."""

from ._check.report import report
from ._check.verify import verify
from ._frontend.optimize import optimize, restore

__all__ = ["optimize", "report", "restore", "verify"]
