"""Gives a compiled graph eager's behaviour in autograd."""
