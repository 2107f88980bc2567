"""Runs a call under TorchDynamo, with our patches to it."""
