"""The notebook displays of containers and collections."""

from html import unescape
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from support import on

from jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from optim import RowwiseAdagrad
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table, quantize

EMPTY, MORE, TIMES = map(unescape, ("&empty;", "&hellip;", "&times;"))


def parse(thing):
    """The display as a tree, which also shows that every tag is closed."""
    html = thing._repr_html_().replace("<br>", "|")
    for entity in ("&empty;", "&hellip;", "&times;", "&middot;"):
        html = html.replace(entity, unescape(entity))
    return ElementTree.fromstring(html)


def cells(thing):
    return [["".join(cell.itertext()) for cell in row] for row in parse(thing).iter("tr")]


def test_a_batch_shows_a_bag_per_key_and_sample(device):
    batch = KeyedJaggedTensor.from_lists({"user": [[2**62 + 1], [5]], "seen": [list(range(9)), []]})
    assert cells(batch.to(device)) == [
        ["sample", "0", "1"],
        ["user", str(2**62 + 1), "5"],
        ["seen", "0 1 2 3 4 5 +3", EMPTY],
    ]


def test_weights_rows_and_stored_bags(device):
    weighted = JaggedTensor([3, 7], weights=[0.5, 2.0], lengths=[2])
    assert cells(weighted.to(device))[1] == [f"3{TIMES}0.5 7{TIMES}2"]
    rows = JaggedTensor(np.arange(10.0).reshape(2, 5), lengths=[0, 2])
    assert cells(rows.to(device))[1] == [EMPTY, f"0 1 2 3 {MORE}|5 6 7 8 {MORE}"]
    uneven = KeyedJaggedTensor(["a", "b"], [1, 2, 3], lengths=[1, 1, 1], stride_per_key=[1, 2])
    assert cells(uneven.to(device)) == [["bag", "0", "1"], ["a", "1"], ["b", "2", "3"]]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_keyed_tensor_shows_its_blocks(device, dtype):
    pooled = KeyedTensor(["a", "b"], [1, 2], np.array([[1 / 3, 2, -3]], dtype))
    third = "0.333" if dtype is np.float32 else "0.334"
    assert cells(pooled.to(device)) == [["sample", "a (1)", "b (2)"], ["0", third, "2 -3"]]


def test_empty_things(device):
    assert cells(KeyedJaggedTensor([], []).to(device)) == [["sample"]]
    assert cells(KeyedJaggedTensor(["a"], []).to(device)) == [["sample"], ["a"]]
    assert cells(JaggedTensor([]).to(device)) == [[], []]
    assert cells(KeyedTensor(["a"], [2], np.zeros((0, 2))).to(device)) == [["sample", "a (2)"]]


def test_a_collection_is_described_without_a_read(device, reads):
    tables = [
        Table("items", 1024, 8, features=["seen", "bought"], pooling="mean", dtype="float16"),
        Table("fixed", 2, 3, trainable=False),
    ]
    bags = EmbeddingBagCollection(tables, optimizer=RowwiseAdagrad(lr=0.05), device=device)
    reads.clear()
    assert cells(bags)[1:] == [
        [
            "items",
            "1,024",
            "8",
            "float16",
            "seen bought",
            "mean",
            "RowwiseAdagrad lr=0.05",
            "16 KiB",
            "4 KiB",
        ],
        ["fixed", "2", "3", "float32", "fixed", "sum", "frozen", "24 B", "none"],
    ]
    assert not reads
    assert cells(EmbeddingCollection(tables[1:]))[1][5] == "none"
    assert cells(quantize(bags, 4))[1][3:] == ["4-bit", "seen bought", "mean", "frozen", "8 KiB", "none"]


def test_names_are_escaped():
    key = '<i a="1">&$x$'
    for thing in (
        KeyedJaggedTensor.from_lists({key: [[1]]}),
        KeyedTensor([key], [1], [[1]]),
        EmbeddingBagCollection([Table(key, 2, 1)]),
    ):
        assert key in "".join(parse(thing).itertext())
        assert not list(parse(thing).iter("i"))


def test_size_and_reads_are_bounded(reads):
    keys, ids = [f"{k}" + "x" * 1000 for k in range(100)], np.arange(100 * 50 * 40)
    for thing in (
        KeyedJaggedTensor(keys, ids, np.ones(len(ids)), np.full(5000, 40)).to("cuda"),
        JaggedTensor(ids.reshape(-1, 100), lengths=np.full(20, 100)).to("cuda"),
        KeyedTensor(keys, [20] * 100, ids.reshape(100, -1)).to("cuda"),
        EmbeddingBagCollection([Table(key, 2, 1, features=[key + c for c in "abcdefg"]) for key in keys]),
    ):
        reads.clear()
        assert len(thing._repr_html_()) < 60_000
        assert sum(array.size for array in reads) < 1500


def test_a_faulty_device_batch_says_so():
    batch = KeyedJaggedTensor(["a"], on("cuda", [1, 2]), lengths=on("cuda", [5]))
    assert "invalid" in parse(batch).text
