"""Kernels whose sources differ only in their numbers are compiled once.

A ConvNet has the same few kernels at dozens of shapes, and compiling is most of its start-up. The numbers
on which a family of kernels disagrees become an argument. The others, and all those of a kernel that has no
relatives, stay compile-time constants.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from string import Template

_MARK = "\0"


def shareable(number: float) -> str:
    """How the renderer spells a number.

    0 and 1 stay as they are, since as strides they choose the kind of load. So does a huge integer.
    """
    is_fixed = isinstance(number, int) and (abs(number) <= 1 or abs(number) > 2**53)
    return repr(number) if is_fixed else f"{_MARK}{number!r}{_MARK}"


@dataclass(frozen=True)
class Family:
    name: str  # of the one function that serves all members
    source: str
    numbers: dict[str, tuple[float, ...]]  # by member


def families(sources: Mapping[str, str]) -> list[Family]:
    """Takes each kernel's source by its name. It has `$name` for that, and `$numbers` where to read them."""
    groups: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for name, source in sources.items():
        pieces = source.split(_MARK)
        literals = pieces[1::2]
        pieces[1::2] = map(_type_of, literals)
        groups.setdefault(tuple(pieces), {})[name] = literals
    return [_family(list(pieces), members) for pieces, members in groups.items()]


def _type_of(literal: str) -> str:
    return "i64" if literal.lstrip("-").isdigit() else "f64"


def _family(pieces: list[str], members: dict[str, list[str]]) -> Family:
    columns = list(zip(*members.values(), strict=True))  # for each literal, what the members have there
    varying = {c: n for n, c in enumerate(dict.fromkeys(c for c in columns if len(set(c)) > 1))}
    pieces[1::2] = (f"n{varying[column]}" if column in varying else column[0] for column in columns)
    reads = "".join(f"\n  const {_type_of(c[0])} n{n} = settings.numbers[{n}];" for c, n in varying.items())
    name = next(iter(members))
    source = Template("".join(pieces)).substitute(name=name, numbers=reads)
    numbers = {member: tuple(float(c[m]) for c in varying) for m, member in enumerate(members)}
    return Family(name, source, numbers)
