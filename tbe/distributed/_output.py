"""Output distribution: pooled rows go to the ranks that own the samples, and gradients come back."""

import numpy as np

from jagged.backend.devices import CPU
from jagged.backend.dtypes import FLOAT32
from tbe.distributed._input import Transit
from tbe.distributed._ranks import Message, Ranks
from tbe.distributed._routes import Routes

_LARGE = 1 << 19  # bytes. A buffer this large is rounded up to get huge pages, which MPI copies faster.
_HUGE = 4 << 20


class OutputDist:
    """It keeps its buffers between steps, because fresh pages cost more than the copy into them."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._buffers: dict[str, np.ndarray] = {}

    def _scratch(self, name: str, size: int, dtype: np.dtype) -> np.ndarray:
        needed = size * dtype.itemsize
        if name not in self._buffers or len(self._buffers[name]) < needed:
            room = max(needed + needed // 8, _HUGE if needed >= _LARGE else 0)
            self._buffers[name] = CPU.rows((room,), np.uint8, zeroed=True)
        return self._buffers[name][:needed].view(dtype)

    def joined_rows(self, routes: Routes, transit: Transit, dtype: np.dtype) -> np.ndarray:
        """Room for this rank's columns of all samples. Pooled rows and gradients take turns in it."""
        samples = sum(transit.samples)
        width = routes.widths[self._ranks.rank]
        return self._scratch("joined", samples * width, dtype).reshape(samples, width)

    def _blocks(self, samples: int, routes: Routes, dtype: np.dtype) -> tuple[np.ndarray, list[np.ndarray]]:
        """A buffer, and in it a matrix for each rank's columns of this rank's samples."""
        flat = self._scratch("blocks", samples * sum(routes.widths), dtype)
        blocks = []
        start = 0
        for width in routes.widths:
            blocks.append(flat[start : start + samples * width].reshape(samples, width))
            start += samples * width
        return flat, blocks

    def _own_samples(self, joined: np.ndarray, transit: Transit) -> np.ndarray:
        first = sum(transit.samples[: self._ranks.rank])
        return joined[first : first + transit.own_samples]

    @np.errstate(all="ignore")  # NaN and infinity pass through, as they do in kernels.
    def forward(self, routes: Routes, transit: Transit, pooled: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """From this rank's columns for all samples, to all columns for this rank's samples."""
        flat, blocks = self._blocks(transit.own_samples, routes, pooled.dtype)
        # Each rank's rows of `pooled` are contiguous, so they are sent from where they lie.
        sizes = [samples * pooled.shape[1] for samples in transit.samples]
        self._ranks.exchange(Message(pooled, sizes, flat, [block.size for block in blocks]), copy_own=False)
        blocks[self._ranks.rank] = self._own_samples(pooled, transit)

        out = CPU.rows((transit.own_samples, routes.schema.width), pooled.dtype)
        for block, copies in zip(blocks, routes.copies):
            for shard, whole, adds in copies:
                if adds:
                    out[:, whole] += block[:, shard]
                else:
                    out[:, whole] = block[:, shard]
        for key, columns in routes.means.items():
            out[:, columns] /= transit.divisors[key]
        return out.astype(dtype, copy=False)

    @np.errstate(all="ignore")
    def backward(
        self, routes: Routes, transit: Transit, gradient: np.ndarray, max_gradient: float | None
    ) -> np.ndarray:
        """The way back. The result is valid until the next call."""
        if routes.means:
            gradient = gradient.astype(FLOAT32)
        for key, columns in routes.means.items():
            block = gradient[:, columns]
            if max_gradient is not None:  # It clamps before the division. The shard's then changes nothing.
                np.clip(block, -max_gradient, max_gradient, out=block)
            block /= transit.divisors[key]

        joined = self.joined_rows(routes, transit, gradient.dtype)
        flat, blocks = self._blocks(len(gradient), routes, gradient.dtype)
        blocks[self._ranks.rank] = self._own_samples(joined, transit)
        for block, copies in zip(blocks, routes.copies):
            for shard, whole, _ in copies:
                block[:, shard] = gradient[:, whole]
        sizes = [samples * joined.shape[1] for samples in transit.samples]
        self._ranks.exchange(Message(flat, [block.size for block in blocks], joined, sizes), copy_own=False)
        return joined
