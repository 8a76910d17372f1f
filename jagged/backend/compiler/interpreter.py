"""Runs row primitives in NumPy, for the CUDA simulator. It mirrors `emitter.Emitter`."""

import bisect
import queue
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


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

    def view(self, address: int, dtype: DTypeLike, width: int, alignment: int) -> np.ndarray:
        with self._lock:
            index = bisect.bisect(self._starts, address) - 1
            owner = self._owners[index]() if index >= 0 else None
            offset = int(address) - self._starts[index]
        size = width * np.dtype(dtype).itemsize
        if owner is None or offset + size > owner.nbytes or address % alignment:
            raise RuntimeError(f"illegal or misaligned access of {size} bytes at {address:#x}")
        return owner.ravel("K").view(np.uint8)[offset : offset + size].view(dtype)


MEMORY = _Memory()
MAILBOXES: dict[tuple[int, int], queue.SimpleQueue[np.ndarray]] = {}  # by (sender, receiver)
_ATOMIC = threading.Lock()


class Interpreter:
    """Vectors are NumPy arrays, and lanes are the simulator's threads."""

    sqrt = np.sqrt
    exp = np.exp
    log = np.log
    abs = np.abs
    power = np.power
    where = staticmethod(np.where)

    def constant(self, values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
        return np.array(values, dtype)

    def cast(self, value: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        return np.asarray(value).astype(dtype)

    def spread(self, value: np.ndarray, width: int) -> np.ndarray:
        return np.broadcast_to(value, width)

    def take(self, vector: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        return np.atleast_1d(vector)[list(positions)]

    def multiply_add(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        return a * b + c

    def from_half(self, bits: np.ndarray) -> np.ndarray:
        return bits.view(np.float16).astype(np.float32)

    def to_half(self, value: np.ndarray) -> np.ndarray:
        return value.astype(np.float16).view(np.uint16)

    def load(self, address: ArrayLike, dtype: DTypeLike, width: int, alignment: int) -> np.ndarray:
        return MEMORY.view(int(np.asarray(address).item()), dtype, width, alignment).copy()

    def store(self, address: ArrayLike, value: np.ndarray, alignment: int, stream: bool = False) -> None:
        MEMORY.view(int(np.asarray(address).item()), value.dtype, value.size, alignment)[:] = value

    def prefetch(self, address: ArrayLike, level: int = 1) -> None:
        pass

    def atomic_add(self, array: np.ndarray, index: int, amount: int) -> int:
        with _ATOMIC:
            array[index] += amount
            return int(array[index] - amount)

    def buffer(self, size: int) -> np.ndarray:
        return np.full(size, np.nan, np.float32)

    def read(self, buffer: np.ndarray, slot: int, width: int) -> np.ndarray:
        return buffer[slot : slot + width].copy()

    def write(self, buffer: np.ndarray, slot: int, value: np.ndarray) -> None:
        buffer[slot : slot + value.size] = value

    def loop(self, count: int) -> Iterator[int]:
        return iter(range(count))

    def when(self, condition: bool) -> Iterator[None]:
        if condition:
            yield

    def lane(self, lanes: int) -> int:
        return threading.current_thread().thread_id % lanes  # type: ignore[attr-defined]

    def synchronize(self, lanes: int) -> None:
        for bit in range(lanes.bit_length() - 1):
            self.exchange(np.empty(0), 1 << bit, lanes)

    def exchange(self, value: np.ndarray, distance: int, lanes: int) -> np.ndarray:
        me = threading.current_thread().thread_id  # type: ignore[attr-defined]
        MAILBOXES.setdefault((me, me ^ distance), queue.SimpleQueue()).put(value)
        # A time-out means that the other lane never came: a GPU would hang or read garbage.
        return MAILBOXES.setdefault((me ^ distance, me), queue.SimpleQueue()).get(timeout=30)
