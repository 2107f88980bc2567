"""The parts of `python -m benchmarks`, and what the other commands share. None is run by hand."""
