"""How a row lies in memory, and how its pieces become float32 and back."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jagged.backend.compiler.emitter import Emitter, Piece, Vector
from jagged.backend.dtypes import ROW_ITEMSIZES

_HALF_SMALLEST_NORMAL = 2.0**-14


class Format(Hashable, Protocol):
    """What a kernel needs to read rows."""

    @property
    def itemsize(self) -> int:
        """The bytes of one element, rounded up."""

    def row_bytes(self, dim: int) -> int: ...

    def reader(self, m: Emitter, address: Vector) -> Callable[[Piece], Vector]:
        """A function from a `Piece` of the row at `address` to its float32 vector."""


@dataclass(frozen=True)
class Dense:
    """Rows of float32, float16 or bfloat16 that start at multiples of `alignment` bytes."""

    dtype: str
    alignment: int
    streamed: bool = False  # whether stores go around the cache

    @staticmethod
    def on(device: str, dtype: str, *byte_offsets: int) -> "Dense":
        """The format of rows whose addresses are sums of `byte_offsets`. Only CUDA cares."""
        return Dense(dtype, ROW_ITEMSIZES[dtype] if device == "cpu" else math.gcd(16, *byte_offsets))

    @property
    def itemsize(self) -> int:
        return ROW_ITEMSIZES[self.dtype]

    def row_bytes(self, dim: int) -> int:
        return dim * self.itemsize

    def reader(self, m: Emitter, address: Vector) -> Callable[[Piece], Vector]:
        def read(piece: Piece) -> Vector:
            stored = np.float32 if self.dtype == "float32" else np.uint16
            alignment = min(self.alignment, piece.width * self.itemsize)
            value = m.load(address + piece.column * self.itemsize, stored, piece.width, alignment)
            if self.dtype == "bfloat16":
                return (m.cast(value, np.uint32) << 16).view(np.float32)
            return m.from_half(value) if self.dtype == "float16" else value

        return read

    def store(
        self, m: Emitter, address: Vector, piece: Piece, value: Vector, noise: Vector | None = None
    ) -> None:
        """Round to nearest even, or stochastically if `noise` holds 16 random bits per element."""
        value = m.spread(value, piece.width)
        if self.dtype == "bfloat16":
            value = _to_bfloat16(m, value, noise)
        elif self.dtype == "float16":
            value = m.to_half(value if noise is None else _onto_half_grid(m, value, noise))
        alignment = min(self.alignment, piece.width * self.itemsize)
        for _ in piece.if_live(m):
            m.store(address + piece.column * self.itemsize, value, alignment, self.streamed)


def _to_bfloat16(m: Emitter, value: Vector, noise: Vector | None) -> Vector:
    bits = value.view(np.uint32)
    rounded = bits + (((bits >> 16) & 1) + 0x7FFF if noise is None else noise)
    return m.cast(m.where(value != value, 0x7FC0, rounded >> 16), np.uint16)


def _onto_half_grid(m: Emitter, value: Vector, noise: Vector) -> Vector:
    """One of the two float16 values around `value`, each as likely as it is near."""
    # Lifted into the lowest normal binade, a subnormal keeps its spacing and has 13 bits to drop too.
    magnitude = m.abs(value)
    lift = m.where(magnitude < _HALF_SMALLEST_NORMAL, m.constant(_HALF_SMALLEST_NORMAL, np.float32), 0.0)
    bits = ((magnitude + lift).view(np.uint32) + (noise >> 3)) & 0xFFFF_E000
    signed = (bits.view(np.float32) - lift).view(np.uint32) | (value.view(np.uint32) & 0x8000_0000)
    return m.where(value != value, value, signed.view(np.float32))
