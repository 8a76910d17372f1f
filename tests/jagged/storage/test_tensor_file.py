"""Any array comes back as it was saved, and damage is found."""

import hashlib
import json
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import host, on

from jagged._storage.blocks import copy_rows
from jagged._storage.tensor_file import TensorFile, namespaced, open_tensors, write_tensors
from jagged.backend.devices import get_device

ABOUT = {"format": "test", "version": "2"}
DTYPES = [
    *("?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", ">f4", "c8", "c16", "M8[ns]", "m8[D]", "U3", "S5", "V3"),
    *(np.longdouble, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2),
    [("a", "i2"), ("b", "f8", (2,))],
    np.dtype([("a", "u1"), ("b", "f4")], align=True),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensors"


def noise(shape, dtype):
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    return np.ndarray(shape, dtype, np.random.default_rng(0).integers(1, 256, size, np.uint8))


def flip(path, position, bits=1):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ bits]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_dtype_and_shape(dtype, path):
    tensors = {str(shape): noise(shape, dtype) for shape in [(), (0,), (3, 0), (5,), (2, 3, 700)]}
    write_tensors(path, {**tensors, "strided": tensors["(2, 3, 700)"].T}, ABOUT)
    with open_tensors(path, "test", 2) as file:
        assert file.read("strided").shape == (700, 3, 2)
        for name, saved in tensors.items():
            for found in (file.read(name), file.map(name, "r")):
                assert (found.dtype, found.shape) == (saved.dtype, saved.shape)
                assert saved.dtype.names or found.tobytes() == saved.tobytes()
                assert all(found[f].tobytes() == saved[f].tobytes() for f in saved.dtype.names or ())
    with safe_open(path, "numpy") as file:
        assert file.get_tensor("(5,)").tobytes() == memoryview(tensors["(5,)"].view("u1"))


def test_names_and_namespaces(path):
    names = ["caf\udce9", "caf\\udce9", "0.padding", "", "__metadata__", "a.b"]
    arrays = {name: np.full(3, number, "f4") for number, name in enumerate(names)}
    write_tensors(path, {**namespaced("array", arrays), "x.padding": np.ones(1)}, ABOUT)
    with open_tensors(path, "test", 2) as file:
        found = {name: file.read(full)[0] for name, full in file.namespace("array").items()}
        assert found == {name: number for number, name in enumerate(names)}
        assert "x.padding" in file.entries
    with safe_open(path, "numpy") as file:
        assert file.get_tensor("a.b.array").tolist() == [5, 5, 5]


def test_objects_and_reserved_names_are_refused(path):
    for array in (np.array([None]), np.array(["a"], "T"), np.zeros(1, [("a", "O")])):
        with pytest.raises(TypeError, match="cannot save 'x'"):
            write_tensors(path, {"x": array}, ABOUT)
    with pytest.raises(ValueError, match="reserved"):
        write_tensors(path, {"0.padding": np.ones(1)}, ABOUT)
    assert not list(path.parent.iterdir())


def test_the_checksum_is_the_documented_one(path):
    array = noise((3000, 1001), "u1")
    array[5:1500] = 0
    write_tensors(path, {"x": array}, ABOUT)
    keys = np.frombuffer(hashlib.shake_128(b"jagged").digest(4096), "<u8") | np.uint64(1)
    expected, height = hashlib.sha256(), 2**20 // 1001
    for first in range(0, 3000, height):
        block = array[first : first + height].tobytes()
        for start in range(0, len(block), 4096):
            words = np.frombuffer(block[start : start + 4096].ljust(4096, b"\0"), "<u8")
            if total := ((words ^ words >> 29) * keys).sum():
                expected.update(np.array([first * 1001 + start, total], "<u8").tobytes())
    with safe_open(path, "numpy") as file:
        assert file.get_tensor(".checksums").tobytes() == expected.digest()[:8]


@pytest.mark.parametrize("places", [[0], [4095], [9000], [3_000_000], [4_000_003], [7, 15], [3, 7, 11, 15]])
def test_damage_is_found_in_data_and_in_holes_unless_mapped(places, path, device):
    array = np.zeros(1_000_001, "f4")
    array[:2500] = 1.5
    write_tensors(path, {"good": np.ones(3), "bad": on(device, array)}, ABOUT)
    with open_tensors(path, "test", 2) as file:
        np.testing.assert_array_equal(host(file.read("bad", get_device(device))), array)
        start = file.entries["bad"].start
    for place in places:
        flip(path, start + place, 0x80)
    with (
        pytest.raises(ValueError, match="'bad' does not match its checksum"),
        open_tensors(path, "test", 2) as file,
    ):
        assert file.read("good").sum() == 3 and file.map("bad", "r").tobytes() != array.tobytes()
        file.read("bad", get_device(device))


def test_some_rows_are_verified_without_reading_the_others(path, monkeypatch):
    array = np.zeros((2**20, 25), "f4")  # 100 MiB
    array[::50_000] = noise((21, 25), "u1")
    write_tensors(path, {"x": array}, ABOUT)
    reads, fill = [], TensorFile._fill
    monkeypatch.setattr(
        TensorFile, "_fill", lambda self, data, at: reads.append(len(data)) or fill(self, data, at)
    )

    def read(rows):
        out = np.zeros((len(rows), 25), "f4")
        with open_tensors(path, "test", 2) as file:
            for first, block in file.blocks("x", rows):
                out[first - rows.start :][: len(block)] = block
        return out

    flip(path, path.stat().st_size - 5000)
    np.testing.assert_array_equal(read(range(149_999, 200_001)), array[149_999:200_001])
    assert sum(reads) < (10 if sys.platform == "linux" else 33) << 20
    with pytest.raises(ValueError, match="checksum"):
        read(range(2**20 - 100, 2**20 - 99))


def test_the_digest_is_the_documented_one(path):
    write_tensors(path, {"é": np.ones((2, 3), "f4")}, ABOUT)
    shapes = {"é": ["F32", [2, 3]], "1.padding": ["U8", [40]], ".checksums": ["U8", [1, 8]]}
    text = json.dumps([ABOUT, shapes], sort_keys=True, separators=(",", ":"))
    with safe_open(path, "numpy") as file:
        assert file.metadata() == {**ABOUT, "digest": hashlib.sha256(text.encode()).hexdigest()}


def test_a_file_that_the_safetensors_library_has_reordered_still_opens(path):
    write_tensors(path, {"b": np.ones(3, "u1"), "a": np.arange(5.0)}, ABOUT)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(path), path.with_stem("copy"), metadata)
    with open_tensors(path.with_stem("copy"), "test", 2) as file:
        assert file.read("a").tolist() == [0, 1, 2, 3, 4]


def test_version_2_needs_its_checksums_and_version_1_does_not(path):
    save_file({"x": np.ones(2)}, path, {**ABOUT, "version": "1"})
    with open_tensors(path, "test", 2) as file:
        assert file.read("x").tolist() == [1, 1]
    save_file({"x": np.ones(2)}, path, ABOUT)
    with pytest.raises(ValueError, match="checksums are missing"), open_tensors(path, "test", 2) as file:
        file.read("x")


@pytest.mark.parametrize("columns", [slice(None), slice(2, 5)])
def test_copy_rows_between_devices(device, columns):
    source = np.zeros((3000, 7), "f4")
    source[::900], source[5] = noise((4, 7), "u1"), -0.0
    expected = np.zeros_like(source)
    expected[:, columns] = source[:, columns]
    for here, there in [(device, "cpu"), ("cpu", device), (device, device)]:
        target = on(there, np.zeros_like(source))
        copy_rows(on(here, source)[:, columns], target[:, columns])
        assert host(target).tobytes() == expected.tobytes()


@pytest.mark.parametrize("columns", [slice(None), slice(2, 5)])
def test_copy_rows_writes_no_page_of_zeros(columns):
    source, target = np.zeros((4096, 64), "f4"), np.full((4096, 64), np.nan, "f4")
    source[1000] = 1
    copy_rows(source[:, columns], target[:, columns])
    written = np.flatnonzero(~np.isnan(target).all(axis=1))
    assert 1000 in written and len(written) <= 16
