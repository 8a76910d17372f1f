"""Tables past 32-bit addressing, and what memory a step may use."""

import sys
import tracemalloc

import numpy as np
import pytest
from support import host, run_python
from table_support import keyed, normal, ones, pooled

from jagged import KeyedJaggedTensor
from optim import SGD, Adam, RowwiseAdagrad
from tbe import EmbeddingBagCollection, Table, embedding_bag

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="relies on pages that cost nothing until touched"
)


def test_int32_ids_reach_past_2_to_the_31_elements():
    last = 2**26 - 1
    bags = EmbeddingBagCollection([Table("f", last + 1, 100, init="zeros")], optimizer=Adam(lr=1.0))
    rows = [last, 2**31 // 100 + 1, 2**32 // 100 + 1, 1]
    batch = keyed("cpu", {"f": [[row] for row in rows]}, None, np.int32, np.int32)
    grad = normal(np.random.default_rng(0), 4, 100)
    bags.update(batch, grad)
    np.testing.assert_allclose(bags.weights("f")[rows], -np.sign(grad), atol=1e-4)
    np.testing.assert_allclose(bags.state("f")["m"][rows], 0.1 * grad, rtol=1e-5)
    np.testing.assert_array_equal(pooled(bags, batch), bags.weights("f")[rows])


@pytest.mark.parametrize("count", [1, 3])
def test_int32_ids_in_tables_that_together_pass_2_to_the_32_rows(device, request, threads, count):
    if device == "cuda" and request.config.getoption("--cuda") == "gpu":
        pytest.skip("a GPU pays for untouched rows too")
    threads(count)
    last = 2**31 - 1
    tables = [Table(name, last + 1, 1, init="zeros") for name in "abc"]
    bags = EmbeddingBagCollection(tables, optimizer=SGD(lr=1.0), device=device)
    batch = keyed(device, {name: [[last, 0, last], [5]] for name in "abc"}, None, np.int32, np.int32)
    grad = ones(device, 2, 3)
    grad[:, 1], grad[:, 2] = 2, 3
    bags.update(batch, grad)
    assert pooled(bags, batch).tolist() == [[-5, -10, -15], [-1, -2, -3]]
    assert host(bags.weights("c")[last]).tolist() == [-6]


@pytest.mark.parametrize("made_on_host", [False, True])
def test_rows_that_agree_in_their_low_32_bits_stay_apart(device, request, made_on_host):
    if device == "cuda" and request.config.getoption("--cuda") == "gpu":
        pytest.skip("a GPU pays for untouched rows too")
    bags = EmbeddingBagCollection(
        [Table("f", 2**33, 1, init="zeros")], optimizer=RowwiseAdagrad(lr=1.0), device=device
    )
    rows = [7, 2**31 + 7, 2**32 + 7, 2**33 - 1]
    batch = keyed("cpu" if made_on_host else device, {"f": [rows[::-1], [rows[2]]]})
    assert host(bags.gradients(batch, ones(device, 2, 1))["f"].rows).tolist() == rows
    bags.update(batch, ones(device, 2, 1))
    assert [host(bags.state("f")["sum"][row]).item() for row in rows] == [1, 1, 4, 1]
    assert pooled(bags, batch).tolist() == [[-4], [-1]]


def test_an_int32_id_in_a_sparse_mapped_file(tmp_path):
    weight = np.memmap(tmp_path / "table", np.float32, "w+", shape=(2**24 + 1, 128))
    weight[2**24] = np.arange(128)
    assert embedding_bag(weight, np.int32([[2**24]])).tolist() == [list(range(128))]
    (tmp_path / "table").unlink()


def test_a_table_that_the_machine_cannot_hold_is_refused_with_its_size():
    with pytest.raises(MemoryError, match="16.0 TiB"):
        EmbeddingBagCollection([Table("f", 2**35, 128)])


def test_a_batch_of_too_many_ids_is_refused():
    with pytest.raises(ValueError, match=r"2147483647|2,147,483,647|2(\^|\*\*)31"):
        ids = np.broadcast_to(np.int32(0), 2**31)
        EmbeddingBagCollection([Table("f", 4, 2)])(KeyedJaggedTensor(["f"], ids, offsets=[0, 2**31]))


def peak_bytes(call):
    call()  # compiles
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_lookup_makes_no_copy_of_int32_ids():
    bags, ids = EmbeddingBagCollection([Table("f", 4, 3)]), np.ones(1_000_000, np.int32)
    batch = KeyedJaggedTensor(["f"], ids, offsets=np.array([0, len(ids)]))
    assert peak_bytes(lambda: bags(batch)) < ids.nbytes / 10


def test_an_update_makes_no_copy_of_a_float16_gradient():
    bags, grad = EmbeddingBagCollection([Table("f", 4, 100)]), np.ones((20_000, 100), np.float16)
    batch = KeyedJaggedTensor(["f"], np.ones(len(grad), np.int64), offsets=np.arange(len(grad) + 1))
    assert peak_bytes(lambda: bags.update(batch, grad)) < grad.nbytes / 2


def test_peak_memory_is_the_touched_rows_and_little_else():
    run_python(
        """
        import re
        import numpy as np
        from jagged import KeyedJaggedTensor
        from optim import Adam
        from tbe import EmbeddingBagCollection, Table

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

        def train(rows, init):
            bags = EmbeddingBagCollection([Table("f", rows, 20, init=init)], optimizer=Adam())
            batch = KeyedJaggedTensor.from_lists({"f": [[0, rows - 1]]})
            bags.update(batch, bags(batch))
            bags.apply(bags.gradients(batch, bags(batch)))

        train(10, "uniform")
        start, size = peak(), 4_000_000 * 20 * 4
        train(10**9, "zeros")
        assert peak() - start < 30e6, peak() - start
        train(4_000_000, "uniform")
        assert 0.7 * size < peak() - start < 1.25 * size, (peak() - start) / size
        """
    )
