"""Defines the failures that a benchmark reports as a message, not as a traceback."""


class BenchmarkError(Exception):
    """The user can mend this: a bad file, a missing device, or a workload that does not train."""


class ArmError(BenchmarkError):
    """An arm's process raised or died."""
