"""Runs row primitives in NumPy, for the CUDA simulator. It mirrors `emitter.Emitter`."""

import bisect
import queue
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


class _Memory:
    """The arrays whose addresses kernels were given. Any other access is a fault, as on a GPU."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._owners: list[weakref.ref[np.ndarray]] = []
        self._lock = threading.Lock()

    def expose(self, array: np.ndarray) -> None:
        while isinstance(array.base, np.ndarray):
            array = array.base
        with self._lock:
            live = {start: owner for start, owner in zip(self._starts, self._owners) if owner() is not None}
            if array.size:
                live[array.ctypes.data] = weakref.ref(array)
            self._starts = sorted(live)
            self._owners = [live[start] for start in self._starts]

    def view(self, address: int, dtype: Any, width: int, alignment: int) -> np.ndarray:
        with self._lock:
            index = bisect.bisect(self._starts, address) - 1
            owner = self._owners[index]() if index >= 0 else None
            offset = int(address) - self._starts[index]
        size = width * np.dtype(dtype).itemsize
        if owner is None or offset + size > owner.nbytes or address % alignment:
            raise RuntimeError(f"illegal or misaligned access of {size} bytes at {address:#x}")
        return owner.ravel("K").view(np.uint8)[offset : offset + size].view(dtype)


MEMORY = _Memory()
MAILBOXES: dict[tuple[int, int], queue.SimpleQueue[Any]] = {}  # by (sender, receiver)
_ATOMIC = threading.Lock()


class Interpreter:
    """Vectors are NumPy arrays, and lanes are the simulator's threads."""

    sqrt, exp, log, abs, power = np.sqrt, np.exp, np.log, np.abs, np.power
    where = staticmethod(np.where)

    def constant(self, values: Any, dtype: Any) -> Any:
        return np.array(values, dtype)

    def cast(self, value: Any, dtype: Any) -> Any:
        return np.asarray(value).astype(dtype)

    def spread(self, value: Any, width: int) -> Any:
        return np.broadcast_to(value, width)

    def take(self, vector: Any, positions: Sequence[int]) -> Any:
        return np.atleast_1d(vector)[list(positions)]

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return a * b + c

    def from_half(self, bits: Any) -> Any:
        return bits.view(np.float16).astype(np.float32)

    def to_half(self, value: Any) -> Any:
        return value.astype(np.float16).view(np.uint16)

    def load(self, address: Any, dtype: Any, width: int, alignment: int) -> Any:
        return MEMORY.view(int(np.asarray(address).item()), dtype, width, alignment).copy()

    def store(self, address: Any, value: Any, alignment: int, stream: bool = False) -> None:
        MEMORY.view(int(np.asarray(address).item()), value.dtype, value.size, alignment)[:] = value

    def prefetch(self, address: Any, level: int = 1) -> None:
        pass

    def atomic_add(self, array: Any, index: Any, amount: Any) -> int:
        with _ATOMIC:
            array[index] += amount
            return int(array[index] - amount)

    def buffer(self, size: int) -> Any:
        return np.full(size, np.nan, np.float32)

    def read(self, buffer: Any, slot: Any, width: int) -> Any:
        return buffer[slot : slot + width].copy()

    def write(self, buffer: Any, slot: Any, value: Any) -> None:
        buffer[slot : slot + value.size] = value

    def loop(self, count: int) -> Iterator[Any]:
        return iter(range(count))

    def when(self, condition: Any) -> Iterator[None]:
        if condition:
            yield

    def lane(self, lanes: int) -> Any:
        return threading.current_thread().thread_id % lanes  # type: ignore[attr-defined]

    def synchronize(self, lanes: int) -> None:
        for bit in range(lanes.bit_length() - 1):
            self.exchange(None, 1 << bit, lanes)

    def exchange(self, value: Any, distance: int, lanes: int) -> Any:
        me = threading.current_thread().thread_id  # type: ignore[attr-defined]
        MAILBOXES.setdefault((me, me ^ distance), queue.SimpleQueue()).put(value)
        # A time-out means that the other lane never came: a GPU would hang or read garbage.
        return MAILBOXES.setdefault((me ^ distance, me), queue.SimpleQueue()).get(timeout=30)
