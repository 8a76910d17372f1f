"""What memory allows: a streaming read, and a gather that only touches rows."""

import platform
from collections.abc import Callable
from pathlib import Path

import numpy as np

import jagged
from jagged.backend import rows
from jagged.backend.devices import CPU
from jagged.backend.formats import Dense
from jagged.backend.kernels import item_kernel

_BLOCK = 1024
_AHEAD = 32


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    model = next((line.split(":")[1].strip() for line in info if "model name" in line), platform.machine())
    return f"{model}, {jagged.get_num_threads()} threads, {32 * rows.CPU_VECTOR_WIDTH}-bit vectors"


def gather(table: np.ndarray, ids: list[np.ndarray]) -> Callable[[int], None]:
    """Sums the rows `ids[batch]` in blocks, with prefetch and no checks: the least a lookup must do."""
    shape, dense, size = rows.RowShape.on("cpu", table.shape[1]), Dense("float32", 4), table.strides[0]
    new_row, add_row = rows.new_row(shape), rows.add_row(shape, dense)
    store_row, prefetch_row = rows.store_row(shape, dense), rows.prefetch_row(size)

    @item_kernel
    def sum_block(item, lane, lanes, table, ids, out):
        total = new_row()
        for i in range(item * _BLOCK, min((item + 1) * _BLOCK, len(ids))):
            prefetch_row(table + ids[np.uint64(min(i + _AHEAD, len(ids) - 1))] * size)
            add_row(total, table + ids[np.uint64(i)] * size, np.float32(1))
        store_row(total, out + item * size)

    out = CPU.rows((max(map(len, ids)) // _BLOCK + 1, table.shape[1]), np.float32)

    def call(batch: int) -> None:
        arguments = (CPU.address(table), ids[batch], CPU.address(out))
        CPU.launch(sum_block, -(-len(ids[batch]) // _BLOCK), *arguments, work=len(ids[batch]) * size)

    return call


def streaming_read() -> tuple[Callable[[int], None], int]:
    """A call that reads consecutive rows, none of them cached, and the bytes that it reads."""
    table = CPU.rows((8 << 17, 128), np.float32, zeroed=True)
    table += 1
    return gather(table, np.split(np.arange(len(table)), 8)), table.nbytes // 8
