"""Batch, layer, group, instance and RMS norms: `decompositions` while tracing, and then `kernels`."""
