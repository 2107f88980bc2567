"""Times training steps under eager, torch.compile and agspeed_oss. Run `python -m benchmarks --help`."""
