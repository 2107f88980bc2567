"""Commands that each measure one thing. Run one as `python -m benchmarks.studies.NAME`."""
