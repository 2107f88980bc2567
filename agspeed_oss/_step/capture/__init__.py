"""Teaches Dynamo to capture backward, clipping and the optimizer in one graph."""
