"""Defines the error with which a collective fails."""


class HorovodInternalError(RuntimeError):
    """The ranks disagree about an operation, or one of them is gone or late."""
