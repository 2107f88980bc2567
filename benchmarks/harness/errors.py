"""The failures that the benchmark reports as a message, not a traceback."""


class BenchmarkError(Exception):
    """Something that the user can mend: a bad file, a missing device, a workload that does not train."""


class ArmError(BenchmarkError):
    """An arm's process raised or died."""
