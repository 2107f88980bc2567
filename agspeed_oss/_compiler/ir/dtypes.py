"""The element types of the IR."""

from __future__ import annotations

from enum import Enum


class DType(Enum):
    BOOL = "bool"
    U8 = "u8"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"

    @property
    def bits(self) -> int:
        return 8 if self is DType.BOOL else int(self.value.lstrip("buif"))

    @property
    def is_float(self) -> bool:
        return self in (DType.F16, DType.BF16, DType.F32, DType.F64)

    @property
    def widened(self) -> DType:
        """The type that arithmetic on this one is done in, and that holds it in a register."""
        if self is DType.BOOL or self.bits >= 32:
            return self
        return DType.F32 if self.is_float else DType.I32

    def __str__(self) -> str:
        return self.value
