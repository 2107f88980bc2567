"""The ways in which compilation declines or fails."""


class CompileError(RuntimeError):
    """Code that should have been compiled was not. Raised to the user only under `strict=True`."""


class MismatchError(RuntimeError):
    """`verify` found a result that differs from eager's by more than rounding explains."""


class FallbackWarning(UserWarning):
    """Some code runs eagerly instead of compiled."""
