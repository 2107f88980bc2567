"""Switches for our optimizations, so that an arm can show what each gives. They are no part of the API."""

from unittest import mock

# By the arm's name: what is replaced, and with what.
LEVERS: dict[str, dict[str, object]] = {
    "no_routines": {"_compiler.routine.CANDIDATES": {}},
    "no_pool": {
        "_targets.cpu.memory.POOLED_FROM_BYTES": 2**62,
        "_compiler.memory_plan.ALWAYS_AFFORDABLE": 0,
        "_compiler.memory_plan.AFFORDABLE_SHARE": 0,
    },
    "no_layout": {"_ops.convolution._channels_last_pays": lambda _image: False},
    "no_rewrites": {"_ops.registry.REPLACEMENTS": {}, "_ops.loss_head.built_logits.CHUNK_BYTES": 2**62},
    "no_fusion": {"_compiler.pipeline.fuse": lambda program, _limit: _unfused(program)},
}


def _unfused(program: object) -> object:
    from agspeed_oss._compiler.fuse import fuse

    return fuse(program, limit=0)


def switch_off(lever: str) -> None:
    """For the rest of this process."""
    for name, replacement in LEVERS[lever].items():
        mock.patch(f"agspeed_oss.{name}", replacement).start()
