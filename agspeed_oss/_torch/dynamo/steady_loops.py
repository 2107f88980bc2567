"""Reads from a loop's source whether it is *steady*: it runs to its end, with the same calls in each turn."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

_STRAIGHT = (
    ast.Assign,
    ast.AugAssign,
    ast.AnnAssign,
    ast.Expr,
    ast.Assert,
    ast.Delete,
    ast.Pass,
    ast.For,
    ast.With,
)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Loops:
    """Where the source cannot be read, no loop is steady."""

    def __init__(self) -> None:
        self._tree_of = functools.cache(_parsed)

    def are_fors_steady(self, code: CodeType, line: int) -> Iterator[bool]:
        """Answers for each `for` around the line, from the outermost inwards."""
        around = self._around(code, line)
        yield from (_is_steady(node) for node in around if isinstance(node, ast.For))
        if comprehensions := [node for node in around if isinstance(node, _COMPREHENSIONS)]:
            yield all(map(_is_steady, comprehensions))  # the line does not tell which one runs

    def is_a_steady_while(self, code: CodeType, comparison: int, line: int) -> bool:
        """Whether one is around the line, whose whole condition is the comparison on that other line."""
        for node in self._around(code, line):
            match node:
                case ast.While(test=ast.Compare(ops=[_]) as test) if test.lineno == comparison:
                    return _is_steady(node)
        return False

    def _around(self, code: CodeType, line: int) -> list[Any]:
        """Returns the function's nodes that span the line, or none if an exception could end a loop there."""
        spanning = _spanning(self._tree_of(code.co_filename), line)
        around = [node for node in spanning if node.lineno >= code.co_firstlineno]
        return [] if any(getattr(node, "handlers", None) for node in around) else around


def _parsed(file: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.parse("")


def _spanning(parent: ast.AST, line: int) -> Iterator[Any]:
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.stmt | ast.expr):
            yield from _spanning(node, line)
        elif node.lineno <= line <= (node.end_lineno or 0):
            yield node
            yield from _spanning(node, line)


def _is_steady(loop: Any) -> bool:
    """It has no branch, and neither a callee nor an inner loop's items can change from turn to turn."""
    own = loop.generators[0] if isinstance(loop, _COMPREHENSIONS) else loop
    nodes = [node for node in ast.walk(loop) if node is not loop]
    if getattr(loop, "orelse", None) or any(map(_branches, nodes)):
        return False
    inner = [node for node in nodes if isinstance(node, ast.For | ast.comprehension) and node is not own]
    # These take the same values in each turn, provided that their items stay.
    repeated = {part for node in inner for part in ast.walk(node.target)}
    changing = {_root_of(node) for node in map(_changed_by, nodes) if node and node not in repeated}
    callees = (node.func for node in nodes if isinstance(node, ast.Call))
    deciding = [
        *(node.iter for node in inner),
        *(each for each in callees if not isinstance(each, ast.Attribute)),
    ]
    return not any(isinstance(n, ast.Name) and n.id in changing for each in deciding for n in ast.walk(each))


def _branches(node: ast.AST) -> bool:
    if isinstance(node, ast.stmt):
        return not isinstance(node, _STRAIGHT)
    return isinstance(node, ast.IfExp | ast.BoolOp) or bool(getattr(node, "ifs", None))


def _changed_by(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):  # such as `outputs.append(x)`
            return owner
        case ast.expr() if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            return node
    return None


def _root_of(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
