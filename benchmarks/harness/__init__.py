"""The parts of `python -m benchmarks`, and what the other commands share. Nothing here is a command."""
