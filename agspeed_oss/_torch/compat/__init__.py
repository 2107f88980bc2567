"""Shims that read or call torch's private modules, and change nothing in them."""
