"""Lowering: each ATen node becomes small kernels, a view, or a library call with the reason why.

The rules are in `_ops`. They choose the memory layout of every intermediate. Only what the user can see
keeps the strides that eager would give it.
"""

from .graph import Layouts, lower, require_functional
from .symbols import SymbolTable

__all__ = ["Layouts", "SymbolTable", "lower", "require_functional"]
