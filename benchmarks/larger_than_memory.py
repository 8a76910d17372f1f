"""Serves and fine-tunes a mapped checkpoint, and reports the memory that this takes. Linux only.

python -m benchmarks.larger_than_memory [--gib 8] [--folder .]

The folder must be on a disk with that much room. Each mode runs in a new process, from a cold file.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import tbe
from benchmarks.timing import markdown, milliseconds, race
from benchmarks.workloads import Workload
from jagged import KeyedJaggedTensor
from jagged._storage.tensor_file import open_tensors
from jagged.backend.runtime.memory import format_bytes
from optim import RowwiseAdagrad

DIM = 64
CHUNK = 1 << 16


def expected_rows(ids: np.ndarray) -> np.ndarray:
    return (ids[:, None] % 1021 + 1).astype("f4") * np.linspace(1e-3, 2e-3, DIM, dtype="f4")


def write(path: Path, rows: int) -> None:
    """Saves a table of zeros, which takes no memory, then fills it in the file a chunk at a time.

    Its checksums are then wrong, which only a save or a copy of the mapped file would notice.
    """
    table = tbe.Table("t0", rows, DIM, init="zeros")
    tbe.EmbeddingBagCollection([table], optimizer=RowwiseAdagrad()).save(path)
    with open_tensors(path, "jagged-tbe collection", 2) as file:
        start = file.entries["t0.weight"].start
    with open(path, "r+b") as out:
        out.seek(start)
        for first in range(0, rows, CHUNK):
            out.write(expected_rows(np.arange(first, min(first + CHUNK, rows))).data)
        out.flush()
        os.fsync(out.fileno())


def evict(path: Path) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory(field: str) -> str:
    kibibytes = Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]
    return format_bytes(1024 * int(kibibytes))


def use(path: Path, mode: str, batches: list[KeyedJaggedTensor]) -> list[str]:
    warm_up = tbe.EmbeddingBagCollection(
        [tbe.Table("t0", 1, DIM)], optimizer=RowwiseAdagrad(), bounds_check="ignore"
    )
    warm_up.update(batches[0], warm_up(batches[0]))  # compiles the kernels

    start = time.perf_counter()
    bags = tbe.load(path, mmap_mode=mode)
    loaded = time.perf_counter()
    out = bags(batches[0]).values()
    first = time.perf_counter() - loaded
    for sample, ids in enumerate(batches[0].to_lists()["t0"]):
        np.testing.assert_allclose(out[sample], expected_rows(np.array(ids, int)).sum(0), rtol=1e-5)

    def step(batch: int) -> None:
        pooled = bags(batches[batch])
        if mode == "c":
            bags.update(batches[batch], pooled)

    warm = race({"step": step})["step"]
    return [*map(milliseconds, (loaded - start, first, warm)), memory("VmHWM"), memory("RssAnon")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=8)
    parser.add_argument("--folder", default=".")
    options = parser.parse_args()
    workload = Workload([int(options.gib * 2**30) // (4 * DIM)], [DIM], 1024, 20)
    batches = workload.jagged(workload.batches())
    rows = []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "large.safetensors")
        write(path, workload.rows[0])
        for mode, work in (("r", "lookup"), ("c", "lookup and update")):
            evict(path)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                cells = process.submit(use, path, mode, batches).result()
            rows.append([f'`"{mode}"`, {work}', format_bytes(path.stat().st_size), *cells])
    header = ["Mode", "File", "Load", "First lookup, cold", "Warm call", "Peak memory", "Private memory"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
