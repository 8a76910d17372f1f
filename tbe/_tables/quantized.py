"""How a quantized row lies in memory. The ordinary lookup kernels read it through `reader`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jagged.backend.compiler.emitter import Emitter, Piece, Vector

BITS = (8, 4, 2)


def code_bytes(dim: int, bits: int) -> int:
    return -(-dim * bits // 8)


@dataclass(frozen=True)
class Quantized:
    """A scale, a bias, then one unsigned code per element, low bits first: x = scale * code + bias."""

    bits: int
    parameters: str  # the dtype of scale and bias: "float16", or "float32" for rows imported so
    alignment: int  # of every row, up to 4 bytes

    @staticmethod
    def of(dim: int, bits: int, parameters: str = "float16") -> "Quantized":
        if type(bits) is not int or bits not in BITS or parameters not in ("float16", "float32"):
            raise ValueError(f"there are no rows of {bits!r} bits with {parameters!r} scale and bias")
        return Quantized(bits, parameters, math.gcd(4, code_bytes(dim, bits)))

    @property
    def itemsize(self) -> int:
        return 1

    @property
    def header_bytes(self) -> int:
        return 2 * np.dtype(self.parameters).itemsize

    def row_bytes(self, dim: int) -> int:
        return self.header_bytes + code_bytes(dim, self.bits)

    def reader(self, m: Emitter, address: Vector) -> Callable[[Piece], Vector]:
        if self.parameters == "float16":
            header = m.from_half(m.load(address, np.uint16, 2, self.alignment))
        else:
            header = m.load(address, np.float32, 2, self.alignment)
        scale = m.take(header, [0])
        bias = m.take(header, [1])

        def read(piece: Piece) -> Vector:
            codes = self._codes(m, address + self.header_bytes, piece)
            return m.multiply_add(scale, m.cast(codes, np.float32), bias)

        return read

    def _codes(self, m: Emitter, address: Vector, piece: Piece) -> Vector:
        bits = self.bits
        span = piece.width * self.bits
        first_bit = piece.column * self.bits
        size = max(1, span // 8)
        address = address + (first_bit >> 3)
        alignment = min(self.alignment, size)
        if bits == 8:
            return m.load(address, np.uint8, piece.width, alignment)
        # Each lane gets the word that holds its code, and shifts that code down.
        word = min(size, 4)
        words = m.cast(m.load(address, f"uint{8 * word}", size // word, alignment), np.uint32)
        if span < 8:  # the piece may start inside its byte
            words = words >> m.cast(first_bit & 7, np.uint32)
        places = range(0, span, bits)
        shifts = m.constant([place % 32 for place in places], np.uint32)
        return (m.take(words, [place // 32 for place in places]) >> shifts) & (2**bits - 1)
