"""Tensor parallelism: linear layers sharded across ranks."""
