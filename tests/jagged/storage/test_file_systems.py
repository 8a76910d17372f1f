"""Mounted buckets and network folders lack some file operations."""

import errno
import io
import mmap
import os

import numpy as np
import pytest

from jagged._storage.tensor_file import open_tensors, write_tensors

SPARSE = np.zeros((1000, 1000), "f4")
SPARSE[[3, 700]] = 1


def save(path, array=SPARSE):
    write_tensors(path, {"x": array}, {"format": "test", "version": "2"})


def load(path):
    with open_tensors(path, "test", 2) as file:
        return file.read("x")


def failing(code, **attributes):
    def fail(*arguments, **options):
        error = OSError(code, os.strerror(code))
        for name, value in attributes.items():
            setattr(error, name, value)
        raise error

    return fail


class Appending(io.FileIO):
    truncate = failing(errno.EOPNOTSUPP)

    def write(self, data):
        if self.tell() != os.fstat(self.fileno()).st_size:
            failing(errno.EOPNOTSUPP)()
        return super().write(data)


class Unseekable(Appending):
    seek = failing(errno.ESPIPE)


class WithoutHoles(io.FileIO):
    def seek(self, position, whence=0):
        return super().seek(position, whence) if whence < 3 else failing(errno.EINVAL)()


@pytest.mark.parametrize("writer", [Appending, Unseekable])
@pytest.mark.parametrize("code", [errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL])
def test_a_file_system_that_only_appends(writer, code, tmp_path, monkeypatch):
    def mounted(path, mode):
        return (
            io.BufferedReader(WithoutHoles(path)) if mode == "rb" else io.BufferedWriter(writer(path, mode))
        )

    for module in ("files", "tensor_file"):
        monkeypatch.setattr(f"jagged._storage.{module}.open", mounted, raising=False)
    for name in ("fsync", "chmod", "replace"):
        monkeypatch.setattr(os, name, failing(code))
    save(tmp_path / "m")
    with pytest.raises(OSError, match="cannot replace a file in one step.*delete it first"):
        save(tmp_path / "m", np.ones(2))
    np.testing.assert_array_equal(load(tmp_path / "m"), SPARSE)
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.parametrize(
    ("name", "fail", "message"),
    [
        ("fsync", failing(errno.EIO), os.strerror(errno.EIO)),
        ("replace", failing(errno.EIO), os.strerror(errno.EIO)),
        ("replace", failing(errno.EACCES, winerror=5), "Windows cannot replace a file that is .*mapped"),
    ],
)
def test_a_real_failure_is_raised_and_leaves_the_old_file(name, fail, message, tmp_path, monkeypatch):
    save(tmp_path / "m")
    monkeypatch.setattr(os, name, fail)
    with pytest.raises(OSError, match=message):
        save(tmp_path / "m", np.ones(2))
    np.testing.assert_array_equal(load(tmp_path / "m"), SPARSE)
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.skipif(not hasattr(os, "SEEK_DATA"), reason="this system reports no holes")
@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.parametrize("lie", [failing(errno.ENXIO), lambda position: position + (3 << 20)])
def test_a_sound_file_loads_where_holes_are_reported_falsely(version, lie, tmp_path, monkeypatch):
    class FalseHoles(io.FileIO):
        def seek(self, position, whence=0):
            return super().seek(lie(position)) if whence == os.SEEK_DATA else super().seek(position, whence)

    def mounted(path, mode):
        return io.BufferedReader(FalseHoles(path))

    array = np.random.default_rng(0).random((1000, 1000))
    write_tensors(tmp_path / "m", {"x": array}, {"format": "test", "version": version})
    monkeypatch.setattr("jagged._storage.tensor_file.open", mounted, raising=False)
    np.testing.assert_array_equal(load(tmp_path / "m"), array)


@pytest.mark.parametrize("code", [None, errno.ENOTSUP, errno.ENOTTY, errno.EIO])
def test_macos_flushes_the_drive_before_and_after_the_rename(code, tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    calls = []

    def full_sync(descriptor, command):
        calls.append(command)
        if code is not None:
            failing(code)()

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    monkeypatch.setattr(os, "replace", lambda *paths: calls.append("rename"))
    if code == errno.EIO:
        with pytest.raises(OSError, match=os.strerror(code)):
            save(tmp_path / "m")
        assert calls == [51]
    else:
        save(tmp_path / "m")
        flush = [51] if code is None else [51, "fsync"]
        assert calls == [*flush, "rename", *flush]


def test_a_copy_that_fails_leaves_no_half_file(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", failing(errno.ENOSYS))
    monkeypatch.setattr("shutil.copyfileobj", failing(errno.ENOSPC))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        save(tmp_path / "m")
    assert os.listdir(tmp_path) == []


def test_a_file_system_that_cannot_map_says_what_to_do(tmp_path, monkeypatch):
    save(tmp_path / "m")
    monkeypatch.setattr(mmap, "mmap", failing(errno.ENODEV))
    with pytest.raises(OSError, match="without mmap_mode"), open_tensors(tmp_path / "m", "test", 2) as file:
        file.map("x", "r")


def test_reads_go_on_after_a_mapping_that_rewinds_the_file_as_on_windows(tmp_path, monkeypatch):
    class Rewinding(mmap.mmap):
        def __init__(self, descriptor, *arguments, **options):
            os.lseek(descriptor, 0, os.SEEK_SET)

    array = np.random.default_rng(0).random(100_000)
    write_tensors(tmp_path / "m", {"x": array}, {"format": "test", "version": "1"})
    monkeypatch.delattr(os, "SEEK_DATA", raising=False)
    monkeypatch.setattr(mmap, "mmap", Rewinding)
    with open_tensors(tmp_path / "m", "test", 1) as file:
        np.testing.assert_array_equal(file.map("x", "r"), array)
        np.testing.assert_array_equal(file.read("x"), array)
