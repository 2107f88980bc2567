"""Defines the errors and the warning that reach the user."""


class CompileError(RuntimeError):
    """Code that should have been compiled was not. The user sees this only under `strict=True`."""


class MismatchError(RuntimeError):
    """`verify` found a result that differs from eager's by more than rounding explains."""


class FallbackWarning(UserWarning):
    """Some code runs eagerly instead of compiled."""
