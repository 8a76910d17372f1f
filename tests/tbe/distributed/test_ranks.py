"""Sharded collections under a real mpiexec. The checks themselves are in `support/distributed_*.py`."""

import json
import re

import distributed_checks
import numpy as np
import pytest
from distributed_support import CHECKS, mpiexec, needs_mpi
from support import ROOT

import tbe

pytestmark = needs_mpi


def failures_among(names, ranks, new_folder, gpu):
    """The output of each check that fails. One launch makes them all, and another follows a failure."""
    if not names:
        return {}
    status, output = mpiexec(
        ranks, distributed_checks.__file__, new_folder("ranks"), *names, timeout=900, gpu=gpu
    )
    passed = re.findall(r"^passed (\w+)", output, re.MULTILINE)
    if status == 0 and passed == names:
        return {}
    failed = min(len(passed), len(names) - 1)
    return {names[failed]: output, **failures_among(names[failed + 1 :], ranks, new_folder, gpu)}


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{}-ranks".format)
def failures(request, tmp_path_factory):
    fcntl, base = pytest.importorskip("fcntl"), tmp_path_factory.getbasetemp()
    chosen = [item.callspec.params for item in request.session.items if "failures" in item.fixturenames]
    names = [params["name"] for params in chosen if params["failures"] == request.param]
    shared = base.parent if hasattr(request.config, "workerinput") else base  # by pytest-xdist's workers
    with open(shared / f"failures-{request.param}.json", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, 2):
            gpu = request.config.getoption("--cuda") == "gpu"
            json.dump(failures_among(names, request.param, tmp_path_factory.mktemp, gpu), file)
        file.seek(0)
        return json.load(file)


@pytest.mark.parametrize("name", CHECKS)
def test_check(failures, name):
    assert name not in failures, failures[name]


def test_the_manuals_example_runs_on_two_ranks(tmp_path):
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs" / "sharding.md").read_text("utf-8"), re.S | re.M
    )
    status, output = mpiexec(2, "-c", "\n".join(blocks), cwd=tmp_path)
    assert status == 0, output
    assert tbe.load(tmp_path / "checkpoint").step == 5


CTRL_C = """
import os, signal, time
from mpi4py import MPI
from tbe import Table
from tbe.distributed import ShardedEmbeddingBagCollection

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
comm = MPI.COMM_WORLD
bags = ShardedEmbeddingBagCollection([Table("a", 4, 2)], comm)
waiting = comm.bcast(os.getpid())
if comm.rank == 0:
    print("waiting", flush=True)
    bags.close()
time.sleep(2)
os.kill(waiting, signal.SIGINT)
time.sleep(1000)
"""


def test_ctrl_c_ends_a_job_in_which_a_rank_waits_for_one_that_never_comes():
    status, output = mpiexec(2, "-c", CTRL_C, timeout=120)
    assert status != 0 and "waiting" in output and "timed out" not in output, output


KILLED_SAVE = """
import os, signal, sys
from mpi4py import MPI
from tbe import Table
from tbe.distributed import ShardedEmbeddingBagCollection

bags = ShardedEmbeddingBagCollection([Table("a", 4, 2, init=[[1, 2]] * 4)], MPI.COMM_WORLD, sharding="row")
bags.save(sys.argv[1])
bags.weights("a")[:] = 9
replace = os.replace

def die_before_the_manifest(draft, target):
    if target.name == "manifest.json":
        os.kill(os.getpid(), signal.SIGKILL)
    replace(draft, target)

os.replace = die_before_the_manifest
bags.save(sys.argv[1])
"""
NEXT_SAVE = """
import sys, tbe.distributed
from mpi4py import MPI
tbe.distributed.load(sys.argv[1], MPI.COMM_WORLD).save(sys.argv[1])
"""


def test_a_kill_during_a_save_leaves_the_previous_checkpoint_and_the_next_save_tidies_up(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    status, output = mpiexec(2, "-c", KILLED_SAVE, tmp_path)
    assert status != 0
    assert len(list(tmp_path.glob("shard-*"))) == 4, output
    np.testing.assert_array_equal(tbe.load(tmp_path).weights("a"), [[1, 2]] * 4)

    status, output = mpiexec(1, "-c", NEXT_SAVE, tmp_path)
    assert status == 0, output
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]
    np.testing.assert_array_equal(tbe.load(tmp_path).weights("a"), [[1, 2]] * 4)
