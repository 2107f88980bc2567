"""Runs AOTAutograd, with our patches to it."""
