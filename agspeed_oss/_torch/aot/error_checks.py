"""Keeps the check with which `torch.linalg` raises for a singular matrix. Torch 2.11 would drop it."""

from __future__ import annotations

from agspeed_oss._torch.patches import Patch

_CHECK = "aten::_linalg_check_errors"
_EFFECTS = "torch._higher_order_ops.effects"
_KEPT = Patch(
    "checks of torch.linalg",
    loss="`torch.linalg` may raise no error for a singular matrix",
    needs=(f"{_EFFECTS}:_get_effect(op)", f"{_EFFECTS}:_register_effectful_op(op, effect)"),
    before=(2, 14),
)


def keep_error_checks() -> None:
    """This lasts, since a traced graph asks again whenever it runs."""
    if _KEPT.is_needed and not _KEPT.obstacle:
        from torch._higher_order_ops import effects

        if effects._get_effect(_CHECK) is None:
            effects._register_effectful_op(_CHECK, effects._EffectType.ORDERED)
