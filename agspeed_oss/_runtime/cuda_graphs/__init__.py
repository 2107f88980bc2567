"""Captures a program in a CUDA graph, and replays it."""
