"""This checkout beside release 0.1.0, which is taken from git and imported under other names."""

import importlib
import io
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

import jagged
import optim
import tbe
from benchmarks import limits
from benchmarks.timing import markdown, milliseconds, race
from benchmarks.workloads import WORKLOADS, Workload

RELEASE = "ed9d252"


class Version(NamedTuple):
    jagged: ModuleType
    optim: ModuleType
    tbe: ModuleType


def import_release(folder: str) -> Version:
    """Unpack the release's packages into `folder`, as `released_jagged` and so on."""
    command = ["git", "archive", RELEASE, *Version._fields]
    archive = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            if member.name.endswith(".py"):
                path, source = Path(folder, f"released_{member.name}"), tar.extractfile(member).read()
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(re.sub(rb"\b(jagged|optim|tbe)\b", rb"released_\1", source))
    sys.path.append(folder)
    return Version(*(importlib.import_module(f"released_{name}") for name in Version._fields))


def calls(version: Version, workload: Workload, batches: list, optimizer: str) -> dict[str, Callable]:
    tables = [version.tbe.Table(*table) for table in zip(workload.keys, workload.rows, workload.dims)]
    bags = version.tbe.EmbeddingBagCollection(
        tables, optimizer=getattr(version.optim, optimizer)(lr=1e-3), seed=0
    )
    inputs = [version.jagged.KeyedJaggedTensor(workload.keys, ids, offsets=ends) for ids, ends in batches]
    grad = workload.gradient()
    return {
        "lookup": lambda b: bags(inputs[b]),
        "update": lambda b: bags.update(inputs[b], grad),
        "step": lambda b: (bags(inputs[b]), bags.update(inputs[b], grad)),
    }


def compare(release: Version, workload: Workload, batches: list, optimizer: str, *parts: str) -> list[tuple]:
    """For each part, our seconds and the release's."""
    ours, theirs = (calls(v, workload, batches, optimizer) for v in (Version(jagged, optim, tbe), release))
    ours["update"](0), theirs["update"](0)
    np.testing.assert_allclose(ours["lookup"](0).values(), theirs["lookup"](0).values(), rtol=1e-4, atol=1e-6)
    return [tuple(race({"ours": ours[p], "theirs": theirs[p]}, 31, pause=0).values()) for p in parts]


def workloads(release: Version) -> str:
    times = {}
    for name in [name for name in sys.argv[1:] if name in WORKLOADS] or WORKLOADS:
        case = release, WORKLOADS[name], WORKLOADS[name].batches()
        times[name] = compare(*case, "SGD", "lookup", "step") + compare(*case, "RowwiseAdagrad", "step")
    rows = [
        [f"`{name}`", *(f"**{theirs / ours:.2f}x**, {milliseconds(ours)}" for ours, theirs in row)]
        for name, row in times.items()
    ]
    means = [statistics.geometric_mean(b / a for a, b in column) for column in zip(*times.values())]
    header = ["Workload", "lookup", "lookup + update, SGD", "lookup + update, row-wise Adagrad"]
    return markdown(header, [*rows, ["geometric mean", *(f"**{mean:.2f}x**" for mean in means)]])


def small_calls(release: Version) -> str:
    tiny = Workload([1000] * 3, [16] * 3, 8, 3)
    cases = {
        "lookup of one sample over 4 tables": (replace(WORKLOADS["small"], batch=1), "SGD", "lookup"),
        "SGD update of 8 samples over 3 tables": (tiny, "SGD", "update"),
        "Adam update of 8 samples over 3 tables": (tiny, "Adam", "update"),
    }
    rows = []
    for label, (workload, *rest) in cases.items():
        ((ours, theirs),) = compare(release, workload, workload.batches(), *rest)
        rows.append([label, f"{theirs * 1e6:.1f} µs", f"{ours * 1e6:.1f} µs", f"{theirs / ours:.2f}x"])
    return markdown(["Small call", "0.1.0", "Now", "Speed"], rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        release = import_release(folder)
        print(workloads(release), small_calls(release), f"{limits.hardware()}.", sep="\n\n")


if __name__ == "__main__":
    main()
