"""The compile cache, seen from new processes."""

import json
import shutil
import textwrap

import numpy as np
import pytest
from support import run_python

from jagged.backend.compiler.cache import fingerprint

HELPER = """
from jagged.backend.kernels import inline

FACTOR = {factor}

@inline
def scaled(x):
    return FACTOR * x {operator} 1
"""

KERNELS = """
import functools
from helper import scaled
from jagged.backend.kernels import item_kernel

@functools.cache
def shifted(amount):
    @item_kernel
    def kernel(item, lane, lanes, out):
        out[item] = scaled(item) + amount

    return kernel
"""


def run_counting(code, cache, folder):
    """The `result` that `code` leaves, and how many functions it compiled."""
    script = f"""
import json, sys
import numpy as np
from numba.core import event

sys.path.insert(0, {str(folder)!r})
with event.install_recorder("numba:compile") as compiled:
{textwrap.indent(textwrap.dedent(code), "    ")}
print(json.dumps([result, len(compiled.buffer)]))
"""
    return json.loads(run_python(script, NUMBA_CACHE_DIR=str(cache), PYTHONDONTWRITEBYTECODE="1").stdout)


class Project:
    """Two variants of one kernel, which calls a function in another file."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"

    def write(self, factor=2, operator="+"):
        (self.folder / "helper.py").write_text(HELPER.format(factor=factor, operator=operator))
        (self.folder / "kernels.py").write_text(KERNELS)

    def run(self, *amounts):
        code = f"""
            from jagged.backend.devices import CPU
            from kernels import shifted

            result = []
            for amount in {amounts}:
                out = np.zeros(3, np.int64)
                CPU.launch(shifted(amount), 3, out)
                result.append(out.tolist())
        """
        return run_counting(code, self.cache, self.folder)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.write()
    result, compiled = project.run(10, 20)
    assert result == [[11, 13, 15], [21, 23, 25]] and compiled
    return project


@pytest.fixture
def project(first_run, tmp_path):
    """A project whose kernels are in the cache."""
    return Project(shutil.copytree(first_run.folder, tmp_path / "project"))


def test_a_second_process_compiles_nothing_and_keeps_variants_apart(project):
    assert project.run(20, 10) == [[[21, 23, 25], [11, 13, 15]], 0]


@pytest.mark.parametrize(
    ("edit", "expected"), [({"factor": 3}, [11, 14, 17]), ({"operator": "-"}, [9, 11, 13])]
)
def test_an_edit_to_an_imported_module_takes_effect(project, edit, expected):
    project.write(**edit)
    assert project.run(10)[0] == [expected]


def test_damaged_files_are_replaced(project):
    cut, flipped = sorted(project.cache.rglob("*.bin"))
    cut.write_bytes(cut.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 0xFF
    flipped.write_bytes(content)
    result, compiled = project.run(10, 20)
    assert result == [[11, 13, 15], [21, 23, 25]] and compiled
    assert project.run(10, 20) == [result, 0]


def test_kernels_run_when_the_cache_cannot_be_written(project):
    project.cache = project.folder / "helper.py" / "cache"  # not even root can make this folder
    assert project.run(10)[0] == [[11, 13, 15]]


def test_each_optimizer_gets_its_own_cached_kernel_and_an_edited_rule_a_new_one(tmp_path):
    def train(names, power):
        (tmp_path / "rules.py").write_text(
            "from dataclasses import dataclass\n"
            "from optim import SGD, Adagrad, Optimizer\n"
            "@dataclass\n"
            "class Mine(Optimizer):\n"
            "    lr: float = 0.01\n"
            "    def rule(self, t, w, g):\n"
            f"        return w - self.lr * {' * '.join('g' * power)}\n"
        )
        code = f"""
            import rules
            from jagged import KeyedJaggedTensor
            from tbe import EmbeddingBagCollection, Table

            batch, result = KeyedJaggedTensor.from_lists({{"f": [[0, 0]]}}), {{}}
            for name in {names}:
                table = Table("f", 1, 1, init="zeros", optimizer=getattr(rules, name)(lr=1.0))
                bags = EmbeddingBagCollection([table])
                bags.update(batch, np.ones((1, 1), "f4"))
                result[name] = bags(batch).values().item() / 2
        """
        return run_counting(code, tmp_path / "cache", tmp_path)

    result, compiled = train(["SGD", "Adagrad", "Mine"], power=2)
    assert result == {"SGD": -2, "Adagrad": -1, "Mine": -4} and compiled
    assert train(["Mine", "Adagrad", "SGD"], power=2) == [result, 0]
    assert train(["Mine"], power=3)[0] == {"Mine": -8}


@pytest.mark.parametrize("kind", [np.array, bytes])
def test_the_fingerprint_follows_a_constant_table(kind):
    def reading(table):
        return lambda i: table[i]

    first, same, other = (fingerprint(reading(kind(items))) for items in ([1, 2], [1, 2], [2, 1]))
    assert first == same != other
