"""Mixtures of experts: the grouped product."""
