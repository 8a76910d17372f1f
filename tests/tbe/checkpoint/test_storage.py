"""Atomic saves, mapped files, and the memory that they take."""

import copy
import gc
import os
import pickle
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from checkpoint_support import MyAdagrad, mixed_bags, train
from support import run_python
from table_support import SMALL, keyed, pooled, small_bags, snapshot

import tbe
from jagged import IdMap, Vocabulary
from optim import SGD, Adam
from tbe import EmbeddingBagCollection, Table

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits, holes and /proc")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@linux_only
@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_fails_half_way_leaves_the_previous_file(killed, path):
    small_bags("cpu").save(path)
    before = path.read_bytes()
    result = run_python(
        f"""
        import resource, signal, tbe
        bags = tbe.EmbeddingBagCollection([tbe.Table("f", 100_000, 8)])
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
        bags.save({str(path)!r})
        """,
        check=False,
    )
    assert path.read_bytes() == before
    if killed:
        assert result.returncode < 0
    else:
        assert f"File too large: '{path}'" in result.stderr
        assert list(path.parent.iterdir()) == [path]


@linux_only
def test_saving_again_keeps_links_and_permissions(path):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    small_bags("cpu").save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    np.testing.assert_array_equal(tbe.load(path).weights("f"), SMALL)


def test_bad_paths_and_modes_are_refused(path):
    bags = small_bags("cpu")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        bags.save(path / "model")
    with pytest.raises(IsADirectoryError, match="not a regular file"):
        bags.save(path.parent)
    bags.save(path)
    with pytest.raises(ValueError, match="mmap_mode must be"):
        tbe.load(path, mmap_mode="r+")
    with pytest.raises(ValueError, match="stays on the host"):
        tbe.load(path, mmap_mode="r", device="cuda")


def test_a_save_during_training_holds_one_step(path):
    bags = small_bags("cpu", init=np.zeros((100_000, 8)), optimizer=SGD(lr=1))
    batch, done = keyed("cpu", {"f": [[0, 99_999]]}), threading.Event()
    bags.update(batch, np.ones((1, 8)))

    def keep_training():
        while not done.wait(1e-4):
            bags.update(batch, np.ones((1, 8)))

    trainer = threading.Thread(target=keep_training)
    trainer.start()
    try:
        for _ in range(5):
            bags.save(path)
            loaded = tbe.load(path)
            assert (loaded.weights("f")[[0, -1]] == -loaded.step).all()
    finally:
        done.set()
        trainer.join()


def test_a_read_only_mapping_serves_lookups_and_refuses_steps(path):
    bags = train(mixed_bags(), [0])
    bags.save(path)
    mapped = tbe.load(path, mmap_mode="r", optimizers=[MyAdagrad])
    batch = keyed("cpu", {feature: [[1, 2], []] for table in bags.tables for feature in table.features})
    out = pooled(mapped, batch)
    np.testing.assert_array_equal(out, pooled(bags, batch))
    assert all(mapped.weights(table).ctypes.data % 64 == 0 for table in bags.tables)
    with pytest.raises(ValueError, match="read-only"):
        mapped.update(batch, out)
    with pytest.raises(ValueError, match="read-only"):
        mapped.apply(mapped.gradients(batch, out))
    with pytest.raises(ValueError, match="read-only"):
        mapped.weights("mine")[0] = 1
    assert snapshot(mapped) == snapshot(mapped.to("cuda")) == snapshot(bags)
    assert snapshot(train(copy.deepcopy(mapped), [1])) == snapshot(train(bags, [1]))


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot replace a mapped file")
def test_a_private_mapping_trains_without_touching_the_file_and_saves_over_it(path):
    bags = train(mixed_bags(), [0])
    bags.save(path)
    content, first = path.read_bytes(), snapshot(bags)
    reader, tuned = (tbe.load(path, mmap_mode=mode, optimizers=[MyAdagrad]) for mode in "rc")
    assert snapshot(train(tuned, [1])) == snapshot(train(bags, [1]))
    assert path.read_bytes() == content
    tuned.save(path)
    assert snapshot(tbe.load(path, optimizers=[MyAdagrad])) == snapshot(bags)
    assert snapshot(train(tuned, [2])) == snapshot(train(bags, [2]))
    assert snapshot(reader) == first


@pytest.mark.skipif(os.name != "nt", reason="other systems can replace a mapped file")
@pytest.mark.parametrize("mmap_mode", ["r", "c"])
def test_windows_says_why_it_cannot_save_over_a_mapped_file(mmap_mode, path):
    small_bags("cpu").save(path)
    content, mapped = path.read_bytes(), tbe.load(path, mmap_mode=mmap_mode)
    with pytest.raises(PermissionError, match="Windows cannot replace a file that is .*mapped.*another name"):
        small_bags("cpu", init=-SMALL).save(path)
    assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]
    del mapped
    gc.collect()
    small_bags("cpu", init=-SMALL).save(path)
    np.testing.assert_array_equal(tbe.load(path).weights("f"), -SMALL)


def test_saving_loading_and_quantizing_make_no_second_copy(path):
    bags = EmbeddingBagCollection([Table("f", 500_000, 20)])  # 40 MB, in pages that are not traced
    tracemalloc.start()
    try:
        bags.save(path)
        loaded = tbe.load(path)
        tbe.quantize(loaded, 8)
        scratch = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert scratch < (5 << 20) + (60_000_000 if os.name == "nt" else 0)
    np.testing.assert_array_equal(loaded.weights("f"), bags.weights("f"))


def test_a_file_too_large_to_read_points_to_mapping(path, monkeypatch):
    EmbeddingBagCollection([Table("f", 200_000, 8)]).save(path)
    monkeypatch.setattr("jagged.backend.runtime.memory.available_memory", lambda: 1 << 20)
    with pytest.raises(MemoryError, match="mmap_mode"):
        tbe.load(path)
    assert tbe.load(path, mmap_mode="r").weights("f").shape == (200_000, 8)


@linux_only
def test_untouched_state_takes_no_disk(path):
    bags = EmbeddingBagCollection([Table("f", 1_000_000, 8, init="zeros")], optimizer=Adam())
    train(bags, [0]).save(path)
    assert path.stat().st_blocks * 512 < path.stat().st_size / 10
    assert snapshot(tbe.load(path)) == snapshot(bags)


@linux_only
@pytest.mark.parametrize("mmap_mode", ["r", "c"])
def test_a_mapped_file_costs_only_the_rows_in_use(mmap_mode, path):
    rows = 30_000_000  # 2.4 GB, so that the last row lies past 2**31 bytes
    bags = EmbeddingBagCollection([Table("f", rows, 20, init="zeros")])
    bags.weights("f")[[5, -1]] = [[1], [2]]
    bags.save(path)
    run_python(
        f"""
        import pathlib, tbe
        from jagged import KeyedJaggedTensor
        bags = tbe.load({str(path)!r}, mmap_mode={mmap_mode!r})
        batch = KeyedJaggedTensor.from_lists({{"f": [[5, {rows - 1}, *range(0, {rows}, 1_000_000)]]}})
        assert (bags(batch).values() == 3).all()
        peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        assert int(peak) * 1024 < {path.stat().st_size} / 5, peak
        """
    )


@pytest.mark.parametrize("kind", ["vocabulary", "map"])
def test_an_encoder_taken_out_of_a_damaged_mapped_file_is_not_copied(kind, tmp_path):
    words = [f"word{i}" for i in range(500)]
    encoder = Vocabulary(words) if kind == "vocabulary" else IdMap(600)
    if kind == "map":
        encoder.admit(words)
    path = tmp_path / "model"
    tbe.EmbeddingBagCollection([tbe.Table("t", len(encoder), 2)], encoders={"t": encoder}).save(path)
    path.write_bytes(path.read_bytes().replace(b"word333", b"ward333"))
    mapped = tbe.load(path, mmap_mode="r").encoder("t")
    grow = mapped.extend if kind == "vocabulary" else mapped.admit
    for call in (lambda: pickle.dumps(mapped), lambda: mapped.save(tmp_path / "copy"), lambda: grow(["new"])):
        with pytest.raises(ValueError, match="checksum"):
            call()
