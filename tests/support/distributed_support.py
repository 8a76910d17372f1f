"""Starts MPI ranks on this machine, and gives them a model to compare with one process."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, host, on

from jagged import KeyedJaggedTensor
from optim import SGD, Adagrad, Optimizer, RowwiseAdagrad
from tbe import EmbeddingBagCollection, Table
from tbe.distributed import ShardedEmbeddingBagCollection

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")
VERSION_1, VERSION_2 = (ROOT / "tests" / "data" / f"sharded-v{version}" for version in (1, 2))


def mpiexec(ranks, *arguments, timeout=400, cwd=None, gpu=False):
    """Run Python on that many ranks, and return the exit status and the output."""
    environment = {
        **os.environ,
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests' / 'support'}",
        "NUMBA_ENABLE_CUDASIM": "0" if gpu else "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",  # Open MPI, with more ranks than cores
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",  # MPICH: a rank that waits lets the others have its core
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    command = [MPIEXEC, "-n", str(ranks), sys.executable, "-m", "mpi4py", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, cwd=cwd, **pipes) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # unlike SIGKILL, mpiexec passes it on to its ranks
            output = process.communicate(timeout=30)[0] + f"\ntimed out after {timeout} s"
    return process.returncode, output


@dataclass
class Signed(Optimizer):
    """Element-wise until step `normed_from`."""

    lr: float = 0.1
    normed_from: int = 10**6

    def rule(self, t, w, g):
        return w - self.lr * (np.sign(g) if t < self.normed_from else g / (np.linalg.norm(g) + 1))


def model(kind):
    """Tables with everything that this kind of sharding allows."""
    adagrad = Adagrad(lr=0.1, eps=0.1)
    tables = [
        Table(
            "items", 50, 8, features=["clicked", "bought"], pooling="mean", optimizer=adagrad, padding_idx=7
        ),
        Table("users", 23, 8, features=["user"], optimizer=adagrad, padding_idx=-1),
        Table("tiny", 2, 1, features=["flag"], optimizer=SGD(lr=0.1)),
        Table("frozen", 50, 8, features=["clicked"], trainable=False),
    ]
    if kind != "column":
        tables.append(Table("shops", 11, 8, optimizer=RowwiseAdagrad(lr=0.1, eps=0.1)))
    return tables


def draw(rng, tables, samples, *, weighted=False, dtype=np.int64, longest=4):
    """A batch whose keys are in another order than the tables', with one that they do not use."""
    rows = {"unused": 10**6}
    for table in reversed(tables):
        rows |= {f: min(rows.get(f, table.num_embeddings), table.num_embeddings) for f in table.features}
    lengths = rng.integers(longest + 1, size=(len(rows), samples))
    ids = np.concatenate([rng.integers(limit, size=n) for limit, n in zip(rows.values(), lengths.sum(1))])
    weights = rng.standard_normal(len(ids)).astype("f4") if weighted else None
    return KeyedJaggedTensor(list(rows), ids.astype(dtype), weights, lengths.ravel())


def join(batches):
    """All samples in one batch, built from plain lists. Missing weights are ones."""
    keys, weighted = batches[0].keys(), any(batch.weights_or_none() is not None for batch in batches)
    ids, weights = {key: [] for key in keys}, {key: [] for key in keys}
    for batch in batches:
        for key, column in batch.expand().to_dict().items():
            given = column.weights_or_none()
            given = np.ones(len(column.values())) if given is None else given
            for start, stop in zip(column.offsets(), column.offsets()[1:]):
                ids[key].append(column.values()[start:stop].tolist())
                weights[key].append(given[start:stop].tolist())
    return KeyedJaggedTensor.from_lists(ids, weights if weighted else None)


def assert_close(actual, expected, tolerance=2e-6):
    actual, expected = host(actual), host(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol=tolerance, atol=tolerance)


def assert_same_tables(sharded, whole, tolerance=0):
    assert sharded.step == whole.step
    for table in whole.tables:
        rows, columns = (slice(part.start, part.stop) for part in sharded.shard(table))
        assert_close(sharded.weights(table), whole.weights(table)[rows, columns], tolerance)
        assert list(sharded.state(table)) == list(whole.state(table))
        for name, state in whole.state(table).items():
            assert_close(sharded.state(table)[name], state[(rows, columns)[: state.ndim]], tolerance)


KINDS = ("table", "row", "column")
MIXED = {"items": "row", "users": "column", "frozen": "row", "shops": "table"}
CHECKS = {}


def check(function):
    """Have every rank call it with the communicator and a shared folder."""
    CHECKS[function.__name__] = function
    return function


class Twins:
    """A sharded collection, and one process's."""

    def __init__(self, comm, tables, sharding, device="cpu", **options):
        self.comm = comm
        self.tables = tables
        self.rng = np.random.default_rng(1)
        options.setdefault("optimizer", SGD())  # the default one cannot be sharded by column
        self.whole = EmbeddingBagCollection(tables, seed=3, **options)
        self.sharded = ShardedEmbeddingBagCollection(
            tables, comm, sharding=sharding, device=device, seed=3, **options
        )

    def draw(self, sizes=(5, 3, 4), **options):
        return [draw(self.rng, self.tables, n, **options) for n in sizes[: self.comm.size]]

    def mine(self, batches):
        first = sum(batch.stride() for batch in batches[: self.comm.rank])
        return slice(first, first + batches[self.comm.rank].stride())

    def gradient(self, batches):
        width = sum(len(table.features) * table.embedding_dim for table in self.tables)
        return self.rng.standard_normal((sum(batch.stride() for batch in batches), width), np.float32)

    def step(self, batches, given=None, tolerance=2e-6, gradient=None, **options):
        joined, mine = join(batches), self.mine(batches)
        given = batches[self.comm.rank] if given is None else given
        pooled, expected = self.sharded(given), self.whole(joined)
        assert (pooled.keys(), pooled.length_per_key()) == (expected.keys(), expected.length_per_key())
        assert pooled.device() == self.sharded.device
        assert_close(pooled.values(), expected.values()[mine], tolerance)
        gradient = self.gradient(batches) if gradient is None else gradient
        before = gradient.copy()
        self.sharded.update(given, on(self.sharded.device, gradient[mine]), **options)
        np.testing.assert_array_equal(gradient, before)
        self.whole.update(joined, gradient, **options)
        assert_same_tables(self.sharded, self.whole, tolerance)


def every_sharding(comm, **options):
    for sharding in (*KINDS, MIXED, "auto"):
        twins = Twins(comm, model(sharding), sharding, **options)
        yield twins, 2e-6 if sharding in ("row", MIXED) else 0  # only row shards add in another order


def last(comm, bad, good):
    return bad if comm.rank == comm.size - 1 else good
