"""Output distribution: pooled rows go to the ranks that own the samples, and gradients come back."""

import itertools
from collections.abc import Sequence

import numpy as np

from jagged.backend.devices import CPU
from jagged.backend.dtypes import FLOAT32
from tbe.distributed._ranks import Message, Ranks
from tbe.distributed._routes import Columns, Routes

_LARGE, _HUGE = 1 << 19, 4 << 20  # a large buffer is rounded up to get huge pages, which MPI copies faster


class OutputDist:
    """`samples` is each rank's batch size; `divisors` the bag sizes of row-sharded means, by key."""

    def __init__(self, ranks: Ranks, routes: Routes, buffers: dict[str, np.ndarray]) -> None:
        self._ranks, self._routes, self._buffers = ranks, routes, buffers

    def _scratch(self, name: str, size: int, dtype: np.dtype) -> np.ndarray:
        """Memory that is kept between steps, because fresh pages cost more than the copy into them."""
        size *= dtype.itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            room = size + size // 8 if size < _LARGE else max(size + size // 8, _HUGE)
            self._buffers[name] = CPU.rows((room,), np.uint8, zeroed=True)
        return self._buffers[name][:size].view(dtype)

    def joined(self, samples: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Room for this rank's columns of all samples. Pooled rows and gradients take turns in it."""
        shape = sum(samples), self._routes.everything.widths[self._ranks.rank]
        return self._scratch("joined", shape[0] * shape[1], dtype).reshape(shape)

    def _blocks(self, samples: int, columns: Columns, dtype: np.dtype) -> tuple[np.ndarray, list[np.ndarray]]:
        """A buffer, and in it a matrix for each rank's columns of this rank's samples."""
        starts = [0, *itertools.accumulate(samples * width for width in columns.widths)]
        flat = self._scratch("blocks", starts[-1], dtype)
        return flat, [
            flat[at : at + samples * w].reshape(samples, w) for at, w in zip(starts, columns.widths)
        ]

    def _own(self, joined: np.ndarray, samples: Sequence[int]) -> np.ndarray:
        first = sum(samples[: self._ranks.rank])
        return joined[first : first + samples[self._ranks.rank]]

    def _collect(self, pooled: np.ndarray, columns: Columns, samples: Sequence[int], out: np.ndarray) -> None:
        """Each rank's rows of `pooled` are contiguous, so they are sent from where they lie."""
        flat, blocks = self._blocks(len(out), columns, pooled.dtype)
        sent, got = [n * pooled.shape[1] for n in samples], [block.size for block in blocks]
        self._ranks.exchange([Message(pooled, sent, flat, got)], own=False)
        blocks[self._ranks.rank] = self._own(pooled, samples)
        for block, copies in zip(blocks, columns.copies):
            for shard, whole, adds in copies:
                if adds:
                    out[:, whole] += block[:, shard]
                else:
                    out[:, whole] = block[:, shard]

    @np.errstate(all="ignore")  # NaN and infinity pass through, as they do in kernels
    def forward(
        self, pooled: np.ndarray, samples: Sequence[int], divisors: dict[str, np.ndarray], dtype: np.dtype
    ) -> np.ndarray:
        """From this rank's columns for all samples, to all columns for this rank's samples."""
        routes, rank = self._routes, self._ranks.rank
        out = CPU.rows((samples[rank], routes.width), dtype)
        # Partial sums travel as float32, so that the output is rounded only once.
        sums = out if dtype == FLOAT32 or not routes.sums else np.empty(out.shape, FLOAT32)
        if sums is out:
            self._collect(pooled, routes.everything, samples, out)
        else:
            finished, partial = np.hsplit(pooled, [routes.finished.widths[rank]])
            self._collect(finished.astype(dtype, order="C"), routes.finished, samples, out)
            self._collect(np.ascontiguousarray(partial), routes.partial, samples, sums)
        for key, columns in routes.means.items():
            sums[:, columns] /= divisors[key]
        for columns in routes.sums if sums is not out else ():
            out[:, columns] = sums[:, columns]
        return out

    @np.errstate(all="ignore")
    def backward(
        self,
        gradient: np.ndarray,
        samples: Sequence[int],
        divisors: dict[str, np.ndarray],
        limit: float | None,
    ) -> np.ndarray:
        """The way back. The result is valid until the next call."""
        routes, rank = self._routes, self._ranks.rank
        if routes.means:
            gradient = gradient.copy()
        for key, columns in routes.means.items():
            block = gradient[:, columns]
            if limit is not None:  # the clamp comes before the division; the shard's then changes nothing
                np.clip(block, -limit, limit, out=block)
            block /= divisors[key]

        joined, width = self.joined(samples, gradient.dtype), routes.everything.widths[rank]
        flat, blocks = self._blocks(len(gradient), routes.everything, gradient.dtype)
        blocks[rank] = self._own(joined, samples)
        for block, copies in zip(blocks, routes.everything.copies):
            for shard, whole, _ in copies:
                block[:, shard] = gradient[:, whole]
        sent, got = [block.size for block in blocks], [n * width for n in samples]
        self._ranks.exchange([Message(flat, sent, joined, got)], own=False)
        return joined
