"""Models with their batches. Each file can be given to a command as `--workloads FILE`."""
