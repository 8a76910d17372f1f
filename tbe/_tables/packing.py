"""Blocks of rows on the host: from floats to codes and back, and between byte layouts."""

import numpy as np

from jagged.backend.dtypes import FLOAT16, FLOAT32
from tbe._tables.quantized import Quantized, code_bytes

LAYOUTS = ("intnbit", "fused")
_HALF_MAX = 65504


def _refuse(bad: np.ndarray, table: str, first_row: int, values: np.ndarray, what: str, why: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        low, high = values[row].tolist()
        raise ValueError(f"table {table!r}, row {first_row + row}: {what.format(low, high)}; {why}")


def _rounded_towards(values: np.ndarray, direction: float) -> np.ndarray:
    """The float16 values at or just beyond `values`, which lie within float16's range."""
    halves = values.astype(FLOAT16)
    short = (values - halves) * direction > 0
    halves[short] = np.nextafter(halves[short], np.float16(direction * np.inf))
    return halves.astype(FLOAT32)


def _scale_and_bias(low: np.ndarray, high: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    bias = low.astype(FLOAT16).astype(FLOAT32)
    scale = ((high - bias) / top).astype(FLOAT16).astype(FLOAT32)
    # That is FBGEMM's choice. Where float16 is coarse next to the row's range it would clip the
    # row's ends, so those rows round outwards, and every element stays within half a step.
    clipped = (bias - low > scale / 2) | (high - bias > scale * (top + 0.5))
    bias[clipped] = _rounded_towards(low[clipped], -1)
    scale[clipped] = _rounded_towards((high[clipped].astype(np.float64) - bias[clipped]) / top, 1)
    scale[scale == 0] = 1
    return scale, bias


def encode(block: np.ndarray, bits: int, table: str, first_row: int) -> np.ndarray:
    """Float rows as `Quantized` bytes with a float16 scale and bias."""
    block = block.astype(FLOAT32)
    top = 2**bits - 1
    per_byte = 8 // bits
    with np.errstate(invalid="ignore", under="ignore"):
        low = block.min(axis=1)
        high = block.max(axis=1)
        bad = ~((low >= -_HALF_MAX) & (high <= _HALF_MAX))
        why = f"quantized rows must be finite and within float16's range, +-{_HALF_MAX}"
        _refuse(bad, table, first_row, np.stack([low, high], 1), "its values run from {:g} to {:g}", why)
        scale, bias = _scale_and_bias(low, high, top)
        block -= bias[:, None]
        block *= (1 / scale)[:, None]
    codes = np.clip(np.rint(block, out=block), 0, top, out=block).astype(np.uint8)

    out = np.zeros((len(block), 4 + code_bytes(block.shape[1], bits)), np.uint8)
    out[:, :4] = np.stack([scale, bias], 1).astype(FLOAT16).view(np.uint8)
    for place in range(per_byte):
        part = codes[:, place::per_byte]
        out[:, 4 : 4 + part.shape[1]] |= part << (place * bits)
    return out


def _parameters(header: np.ndarray, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(header).view(dtype)


def decode(block: np.ndarray, packed: Quantized, dim: int) -> np.ndarray:
    """`Quantized` bytes as float32 rows."""
    scale, bias = _parameters(block[:, : packed.header_bytes], packed.parameters).astype(np.float64).T
    shifts = np.arange(0, 8, packed.bits, dtype=np.uint8)
    codes = (block[:, packed.header_bytes :, None] >> shifts) & (2**packed.bits - 1)
    return (scale[:, None] * codes.reshape(len(block), -1)[:, :dim] + bias[:, None]).astype(FLOAT32)


def parameters_of(layout: str, bits: int) -> str:
    """The dtype of scale and bias in one of FBGEMM's layouts."""
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, got {layout!r}")
    return "float32" if (layout, bits) == ("fused", 8) else "float16"


def from_layout(block: np.ndarray, layout: str, packed: Quantized, table: str, first_row: int) -> np.ndarray:
    """Rows of `layout` as `packed`, whose parameters have the layout's dtype. Nothing is rounded."""
    if layout == "fused":
        block = np.roll(block, packed.header_bytes, axis=1)
    parameters = _parameters(block[:, : packed.header_bytes], packed.parameters)
    why = f"they must be finite. Is the layout really {layout!r}?"
    _refuse(~np.isfinite(parameters).all(1), table, first_row, parameters, "scale is {:g} and bias {:g}", why)
    return block


def to_layout(block: np.ndarray, layout: str, packed: Quantized, table: str, first_row: int) -> np.ndarray:
    """Rows of `packed` in `layout`."""
    parameters = _parameters(block[:, : packed.header_bytes], packed.parameters)
    with np.errstate(over="ignore", under="ignore"):
        converted = parameters.astype(parameters_of(layout, packed.bits))
    why = f"the {layout!r} layout needs them finite as {converted.dtype}"
    _refuse(~np.isfinite(converted).all(1), table, first_row, parameters, "scale is {:g} and bias {:g}", why)
    parts = [converted.view(np.uint8), block[:, packed.header_bytes :]]
    return np.concatenate(parts[::-1] if layout == "fused" else parts, axis=1)
