import sys

import pytest
from support import run_python

from jagged.backend.runtime import memory

VERSIONS = {
    2: ("memory.max", "memory.current", "memory.stat", ""),
    1: ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_"),
}


@pytest.mark.parametrize("version", VERSIONS)
def test_what_a_container_already_uses_is_not_available(monkeypatch, tmp_path, version):
    *names, prefix = VERSIONS[version]
    stat = f"anon 1\n{prefix}inactive_file {3 << 20}\n{prefix}active_file {2 << 20}\n"
    (tmp_path / "memory").mkdir()
    for name, text in zip(names, (100 << 20, 90 << 20, stat)):
        (tmp_path / name).write_text(f"{text}")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert memory.available_memory() == 15 << 20  # cached files can be dropped
    with pytest.raises(MemoryError, match="only 15 MiB"):
        memory.require_memory(20 << 20, "a table")
    (tmp_path / names[0]).write_text("max\n")
    assert memory.available_memory() > 100 << 20


def test_without_the_jit_cpu_kernels_say_why_they_cannot_run_and_the_simulator_works():
    code = """
        import pytest, tbe

        tables = [tbe.Table("a", 2, 1, init=[[1], [2]])]
        with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT"):
            tbe.EmbeddingBagCollection(tables)({"a": [1]})
        bags = tbe.EmbeddingBagCollection(tables, device="cuda")
        bags.update({"a": [1]}, bags({"a": [1]}))
        assert bags.weights("a").tolist()[1] == [pytest.approx(1.99)]
    """
    run_python(code, NUMBA_DISABLE_JIT="1", NUMBA_ENABLE_CUDASIM="1")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_table_of_zeros_takes_memory_only_for_its_trained_rows(tmp_path):
    """On huge pages, each of these steps would take 128 MiB or more."""
    run_python(f"""
        import copy, os, numpy as np, optim, tbe

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

        def train(bags, shift):
            ids = np.arange(shift, bags.tables[0].num_embeddings, 2**13)
            bags.update({{"t": ids}}, np.ones((len(ids), 64), "f4"))
            return bags

        def make(rows):
            table = tbe.Table("t", rows, 64, init="zeros", optimizer=optim.Adagrad())
            return tbe.EmbeddingBagCollection([table])

        train(make(1), 0)
        path, before = {str(tmp_path / "model")!r}, resident()
        bags = train(make(2**19), 0)
        bags.save(path)
        kept = [train(tbe.load(path), 99), train(copy.deepcopy(bags), 99)]
        bags.resize("t", 2**19 + 1), bags.set_optimizer("t", optim.Adagrad()), train(bags, 99)
        assert resident() - before < 100, resident() - before
    """)
