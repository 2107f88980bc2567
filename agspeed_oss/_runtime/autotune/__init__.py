"""Benchmarks equivalent candidates, and remembers the fastest."""
