"""Collections of quantized tables, and the ways into and out of them."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NoReturn, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from jagged import Encoder, IdMap
from jagged._arguments import ArrayLike, as_array
from jagged._storage.blocks import host_blocks
from jagged.backend.devices import CPU, Device, follows_data, get_device
from jagged.backend.dtypes import FLOAT32, Array, row_dtype_name
from jagged.backend.runtime.memory import require_memory
from tbe._collections.base import PooledLookups, UnpooledLookups
from tbe._collections.copying import Copyable
from tbe._collections.encoding import Encodes
from tbe._collections.trainable import EmbeddingBagCollection, EmbeddingCollection
from tbe._tables.encoders import EncodersByTable, checked_encoders
from tbe._tables.packing import decode, encode, from_layout, parameters_of, to_layout
from tbe._tables.quantized import BITS, Quantized
from tbe._tables.schema import checked_tables, listed
from tbe._tables.store import BoundsCheck, Contents, Store, by_name, checked_settings
from tbe._tables.table import Table

Value = TypeVar("Value")
Layout = Literal["intnbit", "fused"]
Bits = int | Mapping[str, int]


def _by_table(values: Mapping[str, Value], tables: Sequence[Table], argument: str) -> list[Value]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{argument} must be a dict by table name, got {type(values).__name__}")
    names = [table.name for table in tables]
    named = {key.name if isinstance(key, Table) else key: value for key, value in values.items()}
    if set(named) != set(names) or len(values) != len(names):
        missing = [name for name in names if name not in named]
        raise ValueError(
            f"{argument} must name each of the tables {listed(names)} once, got {listed(named)}"
            + (f", which lacks {listed(missing)}" if missing else "")
        )
    return [named[name] for name in names]


def _checked_bits(bits: Bits, tables: Sequence[Table]) -> list[int]:
    widths = _by_table(bits, tables, "bits") if isinstance(bits, Mapping) else [bits] * len(tables)
    for table, width in zip(tables, widths):
        if not hasattr(width, "__index__") or width not in BITS:
            error = ValueError if hasattr(width, "__index__") else TypeError
            raise error(f"table {table.name!r}: bits must be the integer 8, 4 or 2, got {width!r}")
    return [operator.index(width) for width in widths]


def _converted(
    source: Array,
    width: int,
    dtype: DTypeLike,
    device: Device,
    convert: Callable[[np.ndarray, int], np.ndarray],
) -> Array:
    """A new array of `convert(block, first_row)` for each block of `source`."""
    if device is CPU:
        require_memory(len(source) * width * np.dtype(dtype).itemsize, f"{len(source)} converted rows")
    out = device.rows((len(source), width), dtype, zeroed=True)
    for start, block in host_blocks(source):
        device.call(out.__setitem__, slice(start, start + len(block)), device.put(convert(block, start)))
    return out


def _frozen(table: Table) -> Table:
    return dataclasses.replace(table, init="uniform", optimizer=None, trainable=False)


def _quantized_store(store: Store, bits: int, encoder: Encoder | None, device: Device) -> Store:
    name = store.table.name
    dim = store.table.embedding_dim
    packed = Quantized.of(dim, bits)
    weights = _converted(
        store.weights, packed.row_bytes(dim), np.uint8, device, lambda rows, at: encode(rows, bits, name, at)
    )
    table = _frozen(store.table)
    return Store(
        table,
        weights,
        packed=packed,
        encoder=encoder,
        outgrown_encoders=store.outgrown_encoders,
        retired_encoders=store.retired_encoders,
    )


def _imported_store(
    table: Table, given: ArrayLike, bits: int, encoder: Encoder | None, layout: str, device: Device
) -> Store:
    name = table.name
    packed = Quantized.of(table.embedding_dim, bits, parameters_of(layout, bits))
    source = as_array(given, f"the rows of table {name!r}")
    shape = (table.num_embeddings, packed.row_bytes(table.embedding_dim))
    if source.dtype != np.uint8:
        raise TypeError(f"table {name!r}: rows must be uint8, got {source.dtype}; tbe.quantize takes floats")
    if source.shape != shape:
        raise ValueError(
            f"table {name!r}: {bits}-bit rows of dim {table.embedding_dim} in the {layout!r} layout "
            f"must have shape {shape}, got {source.shape}"
        )
    weights = _converted(
        source, shape[1], np.uint8, device, lambda rows, at: from_layout(rows, layout, packed, name, at)
    )
    return Store(_frozen(table), weights, packed=packed, encoder=encoder)


class _QuantizedTables(Encodes, Copyable):
    @follows_data
    def __init__(
        self,
        tables: Iterable[Table],
        rows: Mapping[str, ArrayLike],
        bits: Bits,
        *,
        layout: Layout = "intnbit",
        output_dtype: DTypeLike = "float32",
        device: str = "cpu",
        bounds_check: BoundsCheck = "raise",
        encoders: EncodersByTable | None = None,
    ) -> None:
        tables = checked_tables(tables)
        home = get_device(device)
        settings = checked_settings(output_dtype, bounds_check, False, 0)
        coders = checked_encoders(encoders, tables)
        sources = zip(tables, _by_table(rows, tables, "rows"), _checked_bits(bits, tables), coders)
        stores = [_imported_store(*source, layout, home) for source in sources]
        self._start(Contents(by_name(stores), self._pooled, settings), home)

    def _packed(self, table: str | Table) -> Quantized:
        packed = self._contents.store(table).packed
        assert isinstance(packed, Quantized)
        return packed

    def bits(self, table: str | Table) -> int:
        """The bits of each element of a table."""
        return self._packed(table).bits

    def weights(self, table: str | Table) -> Array:
        """A live uint8 view of a table's packed rows: scale, bias, codes. `dequantize` gives floats."""
        return super().weights(table)

    def dequantize(self, table: str | Table) -> Array:
        """The values that lookups see, as a new float32 (rows, dim) array on the collection's device."""
        store = self._contents.store(table)
        packed = self._packed(table)
        dim = store.table.embedding_dim
        return _converted(store.weights, dim, FLOAT32, self._device, lambda b, _: decode(b, packed, dim))

    def export(self, table: str | Table, layout: Layout = "intnbit") -> np.ndarray:
        """A table as a new uint8 host array in one of FBGEMM's layouts, "intnbit" or "fused"."""
        store = self._contents.store(table)
        packed = self._packed(table)
        name = store.table.name
        dim = store.table.embedding_dim
        width = Quantized.of(dim, packed.bits, parameters_of(layout, packed.bits)).row_bytes(dim)
        return _converted(
            store.weights, width, np.uint8, CPU, lambda rows, at: to_layout(rows, layout, packed, name, at)
        )

    def update(self, *arguments: object, **options: object) -> NoReturn:
        """Quantized tables cannot be trained."""
        raise TypeError("a quantized collection is for inference only; train the original, then quantize it")

    minimize = gradients = apply = sample_weight_gradients = reset_rows = resize = set_optimizer = update


class QuantizedEmbeddingBagCollection(_QuantizedTables, PooledLookups):
    """Pooled lookups in quantized tables. `tbe.quantize` makes one from floats.

    The constructor copies rows that are quantized already: `rows` maps each table's name to a uint8
    array in one of FBGEMM's layouts, "intnbit" (scale and bias first) or "fused" (last).

    >>> from jagged import KeyedJaggedTensor
    >>> row = np.r_[np.array([0.5, -1], "float16").view("uint8"), np.array([0x40, 0x0F], "uint8")]
    >>> bags = QuantizedEmbeddingBagCollection([Table("items", 1, 3)], {"items": row[None]}, bits=4)
    >>> bags(KeyedJaggedTensor.from_lists({"items": [[0]]})).values()
    array([[-1. ,  1. ,  6.5]], dtype=float32)
    """


class QuantizedEmbeddingCollection(_QuantizedTables, UnpooledLookups):
    """Unpooled lookups in quantized tables. It takes the arguments of `QuantizedEmbeddingBagCollection`."""


@overload
def quantize(
    bags: EmbeddingBagCollection, bits: Bits, *, output_dtype: DTypeLike | None = None
) -> QuantizedEmbeddingBagCollection: ...


@overload
def quantize(
    bags: EmbeddingCollection, bits: Bits, *, output_dtype: DTypeLike | None = None
) -> QuantizedEmbeddingCollection: ...


@follows_data
def quantize(
    bags: EmbeddingBagCollection | EmbeddingCollection, bits: Bits, *, output_dtype: DTypeLike | None = None
) -> QuantizedEmbeddingBagCollection | QuantizedEmbeddingCollection:
    """An inference-only copy of `bags`, on the same device and called the same way.

    `bits` is 8, 4 or 2, or a dict of those by table. Each row gets its own float16 scale and bias,
    and each element lands within half a step of its value. `output_dtype` defaults to that of `bags`.

    >>> from jagged import KeyedJaggedTensor
    >>> bags = EmbeddingBagCollection([Table("items", 1, 4, init=[[0, 0.9, 2.2, 3]])])
    >>> quantize(bags, 2)(KeyedJaggedTensor.from_lists({"items": [[0]]})).values()
    array([[0., 1., 2., 3.]], dtype=float32)
    """
    if not isinstance(bags, EmbeddingBagCollection | EmbeddingCollection):
        raise TypeError(
            f"bags must be an EmbeddingBagCollection or EmbeddingCollection, got {type(bags).__name__}"
        )
    widths = _checked_bits(bits, bags.tables)
    device = bags._device
    settings = bags._contents.settings
    if output_dtype is not None:
        settings = dataclasses.replace(settings, output_dtype=row_dtype_name(output_dtype, "output_dtype"))

    def quantized(contents: Contents) -> Contents:
        # The original's maps may go on learning. Other encoders never change.
        memo: dict[int, object] = {}
        stores = []
        for store, width in zip(contents.stores.values(), widths):
            encoder = (
                copy.deepcopy(store.encoder, memo) if isinstance(store.encoder, IdMap) else store.encoder
            )
            stores.append(_quantized_store(store, width, encoder, device))
        return Contents(by_name(stores), contents.pooled, settings, arrays=contents.arrays)

    cls = QuantizedEmbeddingBagCollection if bags._pooled else QuantizedEmbeddingCollection
    return cls._around(bags._read(quantized), device)
