"""Sets an attribute for the duration of a `with` block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def set_temporarily(holder: object, name: str, value: object) -> Iterator[None]:
    earlier = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, earlier)
