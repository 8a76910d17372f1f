"""Folders of shards, without MPI. Two jobs are played by interleaving the stages of their saves."""

import errno
import itertools
import json
import os
import re
import secrets
import shutil
from pathlib import Path

import numpy as np
import pytest
from distributed_support import VERSION_1, VERSION_2
from support import host, run_python

import tbe
from jagged import Hasher
from optim import RowwiseAdagrad
from tbe import Table
from tbe._checkpoint import folder as folders
from tbe._checkpoint.arrays import array_tensors
from tbe._tables.store import Contents, Settings, Store, by_name
from tbe.distributed import Shard


def job(folder, value, tables=2, encoder=None, arrays=None):
    """The stages of a save on two ranks, each with every other table. `value` is its step and weights."""
    weights = np.full((3, 2), value, "f4")
    stores = [Store(Table(f"t{i}", 3, 2, trainable=False), weights, encoder=encoder) for i in range(tables)]
    save = folders.Save(folder, secrets.token_hex(8), 2)
    shards = {store.table.name: [Shard(i % 2, range(3), range(2))] for i, store in enumerate(stores)}
    about = Contents(by_name(stores), True, Settings(), value, arrays=array_tensors(arrays or {}))
    try:
        yield save.begin(about, dict.fromkeys(shards, "table"), shards)
        for rank in range(2):
            yield save.write(rank, stores[rank::2])
        yield save.commit()
    except OSError:
        save.abandon()
        raise


def saved_value(folder):
    bags = tbe.load(folder)
    assert {x for table in bags.tables for x in bags.weights(table).flat} == {bags.step}
    return bags.step


def lacking(*arguments, **options):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_stored_folder_loads_into_one_process(device, stored):
    bags = tbe.load(stored, device=device)
    assert (bags.step, bags.device) == (1, device)
    assert bags.tables[0] == Table(
        "rows", 4, 2, pooling="mean", padding_idx=0, optimizer=RowwiseAdagrad(lr=0.5)
    )
    assert host(bags.weights("rows")).tolist() == [[0, 1], [1.5, 2.5], [4, 5], [5.5, 6.5]]
    assert [host(state).tolist() for state in bags.state("rows").values()] == [[0, 4, 0, 4]]
    assert host(bags.weights("columns")).tolist() == [[0, 1, 2, 3], [2, 3, 4, 5]]
    assert [host(state).tolist() for state in bags.state("columns").values()] == [[[0] * 4, [4] * 4]]
    assert host(bags.weights("whole")).tolist() == [[1], [2]]
    assert (bags.weights("whole").dtype, bags.optimizer("whole")) == (np.float16, None)


def test_without_mpi4py_folders_load_and_sharding_says_what_to_install():
    run_python(
        f"""
        import sys
        sys.modules["mpi4py"] = None
        import pytest, tbe.distributed
        assert tbe.load({str(VERSION_1)!r}).step == 1
        with pytest.raises(ImportError, match="pip install .*mpi"):
            tbe.distributed.ShardedEmbeddingBagCollection([tbe.Table("a", 1, 1)], None)
        """
    )


@pytest.fixture(params=[VERSION_1, VERSION_2], ids=["v1", "v2"])
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m.update(version=3), "format version 3"),
        (lambda m: m.update(format="other"), "its format is not"),
        (lambda m: m.update(token="../x"), "token"),
        (lambda m: m.update(step=-1), "step"),
        (lambda m: m.pop("tables"), "malformed"),
        (lambda m: m["tables"].pop(), "'whole.weight'. belong to no table"),
        (lambda m: m["tables"][0].update(sharding="rows"), "sharding"),
        (lambda m: m["tables"][2]["shards"][0].update(rank=-1), "on none of its"),
        (lambda m: m["tables"][0]["shards"].pop(), "do not cover"),
        (lambda m: m["tables"][0]["shards"][1].update(rows=[1, 4]), "do not cover"),
        (lambda m: m["tables"][2].update(dtype="float32"), "should be float32"),
    ],
)
def test_a_damaged_manifest_is_refused(folder, damage, message):
    manifest = json.loads((folder / "manifest.json").read_text())
    damage(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        tbe.load(folder)


def test_swapped_cut_and_missing_shards_are_refused(folder):
    first, second = sorted(folder.glob("shard-*"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match="another rank"):
        tbe.load(folder)
    first.write_bytes(first.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        tbe.load(folder)
    first.unlink()
    with pytest.raises(FileNotFoundError, match=first.name):
        tbe.load(folder)


def test_a_folder_cannot_be_mapped_and_a_foreign_manifest_is_not_replaced(folder):
    with pytest.raises(ValueError, match="cannot be mapped"):
        tbe.load(folder, mmap_mode="r")
    (folder / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(FileExistsError, match="not that of a sharded checkpoint"):
        list(job(folder, 1))


def test_a_changed_byte_in_a_shard_is_found(tmp_path):
    list(job(tmp_path, 7))
    shard = next(tmp_path.glob("shard-*-1.safetensors"))
    shard.write_bytes(shard.read_bytes().replace(np.float32(7).tobytes(), np.float32(8).tobytes(), 1))
    with pytest.raises(ValueError, match=f"{shard.name}.*checksum"):
        tbe.load(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_missing_table_is_noticed_though_it_was_alone_on_its_rank(tmp_path, monkeypatch, version):
    monkeypatch.setattr(folders, "_VERSION", version)
    list(job(tmp_path, 1))
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["digest"], manifest["kind"], manifest["encoders"], manifest["tables"][1]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="'t1.weight'. belong to no table"):
        tbe.load(tmp_path)


def test_no_changed_digit_of_a_manifest_loads(tmp_path):
    list(job(tmp_path, 7, encoder=Hasher(3, seed=41)))
    text = (tmp_path / "manifest.json").read_text()
    assert tbe.load(tmp_path).encoder("t1").seed == 41
    for digit in re.finditer(r"\d", text):
        other = str((int(digit[0]) + 1) % 10)
        (tmp_path / "manifest.json").write_text(text[: digit.start()] + other + text[digit.end() :])
        with pytest.raises(ValueError, match="cannot load"):
            tbe.load(tmp_path)


def test_a_folders_arrays_are_read_and_kept(tmp_path):
    list(job(tmp_path / "folder", 1, arrays={"dense": np.arange(3.0)}))
    tbe.load(tmp_path / "folder").save(tmp_path / "file")
    for path in (tmp_path / "folder", tmp_path / "file"):
        assert {name: array.tolist() for name, array in tbe.load_arrays(path).items()} == {"dense": [0, 1, 2]}
    assert tbe.load_arrays(VERSION_1) == tbe.load_arrays(VERSION_2) == {}


def test_two_jobs_in_any_interleaving_leave_the_checkpoint_of_the_last_that_succeeded(tmp_path):
    for turns in itertools.combinations(range(8), 4):
        list(job(tmp_path, expected := 1))
        jobs, stages = {2: job(tmp_path, 2), 3: job(tmp_path, 3)}, {2: 0, 3: 0}
        for turn in range(8):
            value = 2 if turn in turns else 3
            try:
                stages[value] += next(jobs[value], "over") is None
            except OSError as error:
                assert "another job saved here" in str(error)
            expected = value if stages[value] == 4 else expected
            assert saved_value(tmp_path) == expected
        assert expected > 1 and len(list(tmp_path.iterdir())) == 3


def test_a_job_that_commits_while_another_tidies_up_keeps_its_shards(tmp_path, monkeypatch):
    other, discard = job(tmp_path, 3), folders._discard
    list(itertools.islice(other, 3))

    def commit_first(*arguments):
        monkeypatch.undo()
        next(other)
        discard(*arguments)

    monkeypatch.setattr(folders, "_discard", commit_first)
    list(job(tmp_path, 2))
    assert saved_value(tmp_path) == 3 and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(("point", "expected"), [("from_json", 2), ("open_tensors", 2), ("copy_rows", 1)])
def test_a_load_during_another_jobs_save_gives_the_old_checkpoint_or_the_new(
    tmp_path, monkeypatch, point, expected
):
    list(job(tmp_path, 1))

    def save_first(*arguments):
        monkeypatch.undo()
        list(job(tmp_path, 2))
        return getattr(folders, point)(*arguments)

    monkeypatch.setattr(folders, point, save_first)
    assert saved_value(tmp_path) == expected


@pytest.mark.parametrize(
    ("owner", "name", "files"),
    [(os, "fsync", 3), (Path, "iterdir", 3), (Path, "unlink", 5), (os, "mkdir", 3)],
)
def test_a_file_system_may_lack_an_operation(tmp_path, monkeypatch, owner, name, files):
    monkeypatch.setattr(owner, name, lacking)
    for value in (1, 2):
        list(job(tmp_path, value))
        assert saved_value(tmp_path) == value
    assert len(os.listdir(tmp_path)) == files


def test_without_rename_a_new_folder_is_saved_and_an_old_one_is_not_put_at_risk(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", lacking)
    list(job(tmp_path, 1))
    with pytest.raises(OSError, match="save under another name") as caught:
        list(job(tmp_path, 2))
    assert (caught.value.errno, saved_value(tmp_path), len(os.listdir(tmp_path))) == (errno.EOPNOTSUPP, 1, 3)


def test_each_file_is_opened_once_however_many_tables_there_are(tmp_path, monkeypatch):
    list(job(tmp_path, 1, tables=300))
    opened, open_tensors = [], folders.open_tensors
    monkeypatch.setattr(folders, "open_tensors", lambda *a: opened.append(a) or open_tensors(*a))
    monkeypatch.setattr(folders, "_OPEN_AT_ONCE", 1)
    assert (saved_value(tmp_path), len(opened)) == (1, 2)
