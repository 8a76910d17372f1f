"""Collections of quantized tables, and the ways into and out of them."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jagged._storage.blocks import host_blocks
from jagged.backend.devices import CPU, Device, device_of, get_device
from jagged.backend.dtypes import FLOAT32, Array, row_dtype_name
from jagged.backend.runtime.memory import require_memory
from tbe._bags import EmbeddingBagCollection, PooledLookup
from tbe._collection import Collection
from tbe._sequences import EmbeddingCollection, UnpooledLookup
from tbe._tables.packing import decode, encode, from_layout, parameters_of, to_layout
from tbe._tables.quantized import BITS, Quantized
from tbe._tables.store import Store
from tbe._tables.table import Table
from tbe._trainable import checked_settings, checked_tables

Bits = int | Mapping[str, int]


def _by_table(values: Any, tables: Sequence[Table], argument: str) -> list[Any]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{argument} must be a dict by table name, got {type(values).__name__}")
    names = [table.name for table in tables]
    by_name = {key.name if isinstance(key, Table) else key: value for key, value in values.items()}
    if set(by_name) != set(names) or len(values) != len(names):
        raise ValueError(f"{argument} must name each of the tables {names} once, got {list(by_name)}")
    return [by_name[name] for name in names]


def _checked_bits(bits: Any, tables: Sequence[Table]) -> list[int]:
    widths = _by_table(bits, tables, "bits") if isinstance(bits, Mapping) else [bits] * len(tables)
    for table, width in zip(tables, widths):
        if not hasattr(width, "__index__") or width not in BITS:
            error = ValueError if hasattr(width, "__index__") else TypeError
            raise error(f"table {table.name!r}: bits must be the integer 8, 4 or 2, got {width!r}")
    return [operator.index(width) for width in widths]


def _converted(
    source: Array, width: int, dtype: Any, device: Device, convert: Callable[[np.ndarray, int], np.ndarray]
) -> Array:
    """A new array of `convert(block, first_row)` for each block of `source`."""
    if device is CPU:
        require_memory(len(source) * width * np.dtype(dtype).itemsize, f"{len(source)} converted rows")
    out = device.rows((len(source), width), dtype, zeroed=True)
    for start, block in host_blocks(source):
        out[start : start + len(block)] = device.put(convert(block, start))
    return out


def _frozen(table: Table) -> Table:
    return dataclasses.replace(table, init="uniform", optimizer=None, trainable=False)


def _quantized_store(store: Store, bits: int, device: Device) -> Store:
    name, dim = store.table.name, store.table.embedding_dim
    packed = Quantized.of(dim, bits)
    weights = _converted(
        store.weights, packed.row_bytes(dim), np.uint8, device, lambda rows, at: encode(rows, bits, name, at)
    )
    return Store(_frozen(store.table), weights, packed=packed)


def _imported_store(table: Table, source: Any, bits: int, layout: str, device: Device) -> Store:
    name, packed = table.name, Quantized.of(table.embedding_dim, bits, parameters_of(layout, bits))
    source = np.asarray(source) if device_of(source) is CPU else source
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
    return Store(_frozen(table), weights, packed=packed)


class _QuantizedTables(Collection):
    def __init__(
        self,
        tables: Iterable[Table],
        rows: Mapping[str, Array],
        bits: Bits,
        *,
        layout: str = "intnbit",
        output_dtype: Any = "float32",
        device: str = "cpu",
        bounds_check: str = "raise",
    ) -> None:
        tables, home = checked_tables(tables), get_device(device)
        settings = checked_settings(output_dtype, bounds_check, False, 0)
        sources = zip(tables, _by_table(rows, tables, "rows"), _checked_bits(bits, tables))
        self._assemble([_imported_store(*source, layout, home) for source in sources], home, settings)

    def _packed(self, table: str | Table) -> Quantized:
        packed = self._store(table).packed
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
        store, packed = self._store(table), self._packed(table)
        dim = store.table.embedding_dim
        return _converted(store.weights, dim, FLOAT32, self._plan.device, lambda b, _: decode(b, packed, dim))

    def export(self, table: str | Table, layout: str = "intnbit") -> np.ndarray:
        """A table as a new uint8 host array in one of FBGEMM's layouts, "intnbit" or "fused"."""
        store, packed = self._store(table), self._packed(table)
        name, dim = store.table.name, store.table.embedding_dim
        width = Quantized.of(dim, packed.bits, parameters_of(layout, packed.bits)).row_bytes(dim)
        return _converted(
            store.weights, width, np.uint8, CPU, lambda rows, at: to_layout(rows, layout, packed, name, at)
        )

    def update(self, *arguments: Any, **options: Any) -> NoReturn:
        """Quantized tables cannot be trained."""
        raise TypeError("a quantized collection is for inference only; train the original, then quantize it")

    gradients = apply = sample_weight_gradients = update


class QuantizedEmbeddingBagCollection(PooledLookup, _QuantizedTables):
    """Pooled lookups in quantized tables. `tbe.quantize` makes one from floats.

    The constructor copies rows that are quantized already: `rows` maps each table's name to a uint8
    array in one of FBGEMM's layouts, "intnbit" (scale and bias first) or "fused" (last).

    >>> from jagged import KeyedJaggedTensor
    >>> row = np.r_[np.array([0.5, -1], "float16").view("uint8"), np.array([0x40, 0x0F], "uint8")]
    >>> bags = QuantizedEmbeddingBagCollection([Table("items", 1, 3)], {"items": row[None]}, bits=4)
    >>> bags(KeyedJaggedTensor.from_lists({"items": [[0]]})).values()
    array([[-1. ,  1. ,  6.5]], dtype=float32)
    """


class QuantizedEmbeddingCollection(UnpooledLookup, _QuantizedTables):
    """Unpooled lookups in quantized tables. It takes the arguments of `QuantizedEmbeddingBagCollection`."""


def quantize(
    bags: EmbeddingBagCollection | EmbeddingCollection, bits: Bits, *, output_dtype: Any = None
) -> Any:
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
    widths, device, settings = _checked_bits(bits, bags.tables), bags._plan.device, bags._settings
    if output_dtype is not None:
        settings = dataclasses.replace(settings, output_dtype=row_dtype_name(output_dtype, "output_dtype"))
    with bags._writing():
        stores = [
            _quantized_store(store, width, device) for store, width in zip(bags._stores.values(), widths)
        ]
    cls = QuantizedEmbeddingBagCollection if bags._pooled else QuantizedEmbeddingCollection
    return cls._from_stores(stores, device, settings)
