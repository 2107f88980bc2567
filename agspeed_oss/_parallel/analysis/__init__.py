"""Runs a model on fake tensors, and proves along which axes its computation can be cut."""
