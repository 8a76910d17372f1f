"""When the host waits for the device, and what is sent to it."""

import copy
import functools
import warnings

import numpy as np
import pytest
from support import host, on
from table_support import check_lookup, check_update, keyed, ones, random_table, small_bags, snapshot

from jagged import KeyedJaggedTensor, count_device_calls
from jagged.backend.devices import get_device
from optim import Adam
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table

IDS = {"a": [[1, 2], [0]], "b": [[], [3]], "c": [[3, 3], [1]]}


def collection(**options):
    tables = [
        random_table("a", 4, 3, pooling="mean"),
        random_table("b", 4, 8, pooling="max"),
        random_table("c", 4, 8, optimizer=Adam()),
    ]
    return EmbeddingBagCollection(tables, device="cuda", **options)


def spy(monkeypatch, method):
    cuda, calls = get_device("cuda"), []
    original = getattr(cuda, method)
    monkeypatch.setattr(
        cuda, method, lambda *args, **options: calls.append(args) or original(*args, **options)
    )
    return calls


@pytest.mark.parametrize(("bounds_check", "expected"), [("raise", 1), ("warn", 0), ("ignore", 0)])
def test_lookup_and_update_read_only_the_flag(reads, bounds_check, expected):
    bags = collection(bounds_check=bounds_check)
    batch = KeyedJaggedTensor(
        list(IDS), on("cuda", [1, 2, 0, 3, 3, 3, 1]), lengths=on("cuda", [2, 1, 0, 1, 2, 1])
    )
    assert not reads
    out = bags(batch)
    assert len(reads) == expected
    bags.update(batch, out)
    assert len(reads) == 2 * expected
    assert all(array.nbytes <= 64 for array in reads)
    assert batch.length_per_key_or_none() is None and batch.offset_per_key_or_none() is None


def test_ids_from_the_host_are_checked_there(reads):
    bags, batch = collection(), keyed("cpu", IDS)
    moved = batch.to("cuda")
    bags(batch)
    bags.update(moved, bags(moved))
    assert len(reads) == 1
    for bad in (4, -1, 2**32 + 1):
        for place in ("cpu", "cuda"):
            with pytest.raises(IndexError, match=f"'b', sample 1: id {bad}"):
                bags(keyed("cpu", {**IDS, "b": [[], [bad]]}).to(place))


@pytest.mark.parametrize("reach", [lambda b: b.values(), lambda b: b["c"].values(), lambda b: b.unwrap()[0]])
def test_ids_changed_on_the_cuda_device_are_checked_again(reach):
    batch = keyed("cpu", IDS).to("cuda")
    reach(batch)[-1:] = 9
    with pytest.raises(IndexError, match="id 9"):
        collection()(batch)


@pytest.mark.parametrize("hot", [63, 64, 300, 2 * 64 * 64 + 100])
def test_a_hot_cuda_row_is_summed_level_upon_level(monkeypatch, hot):
    monkeypatch.setattr("tbe.cuda.update._MOST_AT_THE_TOP", 1)
    rng = np.random.default_rng(hot)
    ids = rng.permutation(np.repeat([0, 1, 2, 3], [37, hot, 70, 1]))
    bags = small_bags("cuda", init=rng.normal(size=(4, 1)))
    lists = {"f": [part.tolist() for part in np.array_split(ids, 9)]}
    check_update(
        bags, "cuda", keyed("cuda", lists), lists, rng.normal(size=(9, 1)).astype("f4"), tolerance=1e-4
    )


def test_a_whole_training_step_reads_nothing(reads):
    bags, data = collection(bounds_check="warn"), keyed("cuda", IDS)
    for batch in (
        data.index_select([1, 0], is_permutation=True),
        data.index_select([1], 3),
        keyed("cpu", IDS),
    ):
        bags.update(batch, bags(batch), max_gradient=1.0)
    assert not reads and bags.step == 3


def test_the_warning_comes_at_the_next_read(reads):
    bags = small_bags("cuda", bounds_check="warn")
    with warnings.catch_warnings(action="error"):
        out = bags(keyed("cuda", {"f": [[1, 4]]}))
    assert not reads
    with pytest.warns(Warning):
        assert host(out.values()).tolist() == [[2, 3]]


@pytest.mark.parametrize(("samples", "size"), [([1], 2), ([1], 5), ([7], 0)])
def test_a_fault_in_index_select_stops_the_next_checked_call(samples, size):
    bags = collection()
    before = snapshot(bags)
    for call in (bags, lambda batch: bags.update(batch, ones("cuda", 1, 19))):
        batch = keyed("cuda", IDS).index_select(on("cuda", samples), size)
        with pytest.raises((ValueError, IndexError)):
            call(batch)
    assert snapshot(bags) == before


def test_a_host_batch_is_narrowed_and_copied_once(monkeypatch):
    bags, ids = small_bags("cuda"), {"f": [[1, 2, 3] * 100], "unused": [[0] * 5000]}
    batch = keyed("cpu", ids, {key: [[1.0] * len(lists[0])] for key, lists in ids.items()})
    check_lookup(bags, batch, ids)
    copies = spy(monkeypatch, "put_together")
    with count_device_calls() as counts:
        bags(batch)
    assert counts.uploads == len(copies) == 1
    assert sum(len(array) * dtype.itemsize for array, dtype in zip(*copies[0])) < 300 * (4 + 4) + 200


def test_launches_do_not_grow_with_the_number_of_tables(monkeypatch):
    launches, counts = spy(monkeypatch, "prepare"), []
    for size in (1, 6):
        tables = [random_table(f"t{i}", 4, 8) for i in range(size)]
        bags = EmbeddingBagCollection(tables, device="cuda")
        batch = keyed("cuda", {table.name: [[1]] for table in tables})
        launches.clear()
        out = bags(batch)
        counts.append(len(launches))
        bags.update(batch, out)
        counts.append(len(launches))
    assert counts[:2] == counts[2:]
    assert np.all(np.array(counts[:2]) <= [2, 8])


def counted(call):
    call()
    with count_device_calls() as counts:
        call()
    return counts.launches, counts.uploads, counts.reads


def test_the_cuda_counter_sees_our_calls_and_simulated_reads(request):
    bags, batch = small_bags("cuda", bounds_check="ignore"), keyed("cpu", {"f": [[1, 2]]})
    on_device, pooled = batch.to("cuda"), bags(batch).values()
    assert counted(lambda: bags(on_device)) == (1, 0, 0)
    assert counted(lambda: bags(batch)) == (1, 1, 0)
    if request.config.getoption("--cuda") == "gpu":
        return
    for read in (
        lambda: float(pooled[0, 0]),
        lambda: pooled.get(),
        lambda: pooled.tolist(),
        lambda: host(pooled),
    ):
        assert counted(read) == (0, 0, 1)
    assert counted(lambda: small_bags("cpu")(batch)) == (0, 0, 0)
    with count_device_calls() as outer:
        with count_device_calls() as inner:
            pooled.get()
        pooled.get()
    pooled.get()
    assert (inner.reads, outer.reads) == (1, 2)


def test_an_unpooled_cuda_lookup_takes_one_launch_for_any_number_of_tables():
    for keys in ("ab", "abcdefgh"):
        sequences = EmbeddingCollection([Table(key, 4, 8) for key in keys], device="cuda")
        batch = KeyedJaggedTensor.from_lists({key: [[1, 2], [3]] for key in keys}).to("cuda")
        assert counted(functools.partial(sequences, batch)) == (1, 0, 0)


def test_cuda_rows_are_copied_on_the_device():
    bags = collection(bounds_check="ignore")
    bags.update(keyed("cuda", {**IDS, "a": [[9], [1]]}), ones("cuda", 2, 19))
    table = Table("c", 4, 8, init=bags.weights("c"), dtype="float16")
    with count_device_calls() as counts:
        twin, started = copy.deepcopy(bags), EmbeddingBagCollection([table], device="cuda")
    assert counts.reads == 0
    assert snapshot(twin) == snapshot(bags) and twin.bounds_errors() == bags.bounds_errors() == 1
    assert host(started.weights("c")).tolist() == host(bags.weights("c")).astype("f2").tolist()


@pytest.mark.parametrize("bounds_check", ["raise", "warn"])
def test_cuda_gradients_read_only_their_sizes(reads, bounds_check):
    bags, batch = collection(bounds_check=bounds_check), keyed("cuda", IDS)
    gradients = bags.gradients(batch, ones("cuda", 2, 19))
    assert [array.size for array in reads] == [4 + 4]  # the status, and where each table's rows start
    bags.apply(0.5 * gradients)
    assert len(reads) == 1
    bags.apply({"a": gradients["a"] + gradients["a"]})
    assert [array.size for array in reads[1:]] == [3]


def test_cuda_gradients_that_may_have_changed_are_checked_again():
    bags = collection()
    before = snapshot(bags)
    gradients = bags.gradients(keyed("cuda", IDS), ones("cuda", 2, 19))
    scaled = gradients * float("nan")
    gradients["c"].values[0] = np.inf
    for spoiled in (scaled, gradients, gradients + gradients):
        with pytest.raises(ValueError, match="gradient of table"):
            bags.apply(spoiled)
    assert snapshot(bags) == before


@pytest.mark.parametrize("samples", [70, 701])
def test_many_short_cuda_bags_share_items(monkeypatch, samples):
    monkeypatch.setattr("tbe.cuda.forward._WARPS_TO_FILL", 1)
    ids = {"f": [[i % 4] * (i % 3 > 0) for i in range(samples)]}
    check_lookup(small_bags("cuda"), keyed("cuda", ids), ids)


def test_unread_cuda_counts_add_up_over_many_calls(monkeypatch):
    monkeypatch.setattr("tbe._calls.bounds._MOST_UNREAD", 2)
    bags, batch = small_bags("cuda", bounds_check="ignore"), keyed("cuda", {"f": [[1, 4, -1]]})
    for _ in range(7):
        bags(batch)
    assert bags.bounds_errors() == 14
