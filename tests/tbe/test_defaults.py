"""With default settings a call gives the right result, or is refused and changes nothing."""

import copy
import dataclasses
import enum
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import host, on
from table_support import assert_close, keyed, normal, pooled, random_table, snapshot, state_of, weights_of

import tbe
from jagged import Hasher, History, IdMap, KeyedJaggedTensor, Vocabulary
from optim import SGD, Adam, SparseGradient
from optim.rowmath import dot
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def one_table(encoder, device="cpu", kind=EmbeddingBagCollection, optimizer=None, **options):
    table = Table("t", len(encoder), 2, features=["f"], **options)
    return kind([table], optimizer=optimizer or SGD(lr=1), encoders={"t": encoder}, seed=0, device=device)


def train(bags, ids, value=-1.0, **options):
    batch = bags.encode({"f": ids}, **options)
    bags.update(batch, {"f": on(bags.device, np.full((len(ids), 2), value, "f4"))})
    return batch


def row_of(bags, id_):
    return pooled(bags, bags.encode({"f": [id_]}))[0].tolist()


# Raw ids and rows


@pytest.mark.parametrize("encoder", [Vocabulary([3, 3, 1, 2]), Hasher(4), IdMap(4)], ids=type)
def test_every_call_refuses_raw_integers(device, encoder):
    bags = one_table(encoder, device)
    before = snapshot(bags)
    grad = {"f": on(device, np.ones((1, 2), "f4"))}
    calls = [bags, tbe.quantize(bags, 8), one_table(encoder, device, EmbeddingCollection)]
    for name in ("update", "gradients", "scores", "sample_weight_gradients"):
        calls.append(lambda batch, name=name: getattr(bags, name)(batch, grad))
    calls.append(lambda batch: bags.minimize(lambda rows: dot(rows["f"], rows["f"]), batch))
    for call in calls:
        for raw in ({"f": np.array([3])}, keyed(device, {"f": [[3]]}, {"f": [[1.0]]})):
            with pytest.raises(ValueError, match="'f' has not been encoded.*'t'.*bags.encode"):
                call(raw)
    assert snapshot(bags) == before


def encoded_by(encoder, ids):
    return KeyedJaggedTensor.from_frame({"f": ids}, encoders={"f": encoder})


def filled_map(ids):
    id_map = IdMap(2000)
    id_map.admit(ids)
    return id_map


CATALOG = np.arange(1000)


@pytest.mark.parametrize("spell", [int, str])
@pytest.mark.parametrize(
    ("make_own", "make_other"),
    [
        (Vocabulary, lambda ids: Vocabulary(ids[::-1])),
        (Vocabulary, lambda ids: Vocabulary(ids[:700] + ids[701:])),
        (Vocabulary, lambda ids: Vocabulary(ids[:-2] + ids[-1:])),
        (lambda ids: Vocabulary(ids[:-1]), Vocabulary),
        (Vocabulary, lambda ids: Hasher(1001)),
        (Vocabulary, lambda ids: filled_map(ids[::-1])),
        (lambda ids: Hasher(1001), lambda ids: Hasher(1001, seed=1)),
        (lambda ids: Hasher(1001), lambda ids: Hasher(100)),
        (filled_map, lambda ids: Vocabulary(ids[::-1])),
        (filled_map, lambda ids: IdMap(1001)),
    ],
)
def test_another_encoders_rows_are_refused(device, make_own, make_other, spell):
    """As when a test set gets a vocabulary of its own."""
    ids = [spell(id_) for id_ in CATALOG]
    bags = one_table(make_own(ids), device)
    foreign = encoded_by(make_other(ids), ids[-2:])
    for batch in (foreign, KeyedJaggedTensor.concat_batches([bags.encode({"f": ids[:1]}), foreign])):
        with pytest.raises(ValueError, match="'f' was encoded by another encoder.*'t'.*bags.encode"):
            bags(batch.to(device))


@pytest.mark.parametrize("make", [Vocabulary, lambda ids: Hasher(50), filled_map])
def test_an_equal_encoders_rows_are_accepted(make, tmp_path):
    bags = one_table(make(CATALOG))
    bags.save(tmp_path / "model")
    batch = encoded_by(make(CATALOG), [999])
    for model in (bags, tbe.load(tmp_path / "model"), tbe.load(tmp_path / "model", mmap_mode="r")):
        assert pooled(model, batch)[0].tolist() == row_of(bags, 999)


def test_a_vocabulary_accepts_the_rows_of_the_one_that_it_extends():
    small = Vocabulary(CATALOG[:100])
    bags = one_table(small.extend(CATALOG))
    assert pooled(bags, encoded_by(small, [99]))[0].tolist() == row_of(bags, 99)


def test_ids_that_only_a_copy_of_the_map_admitted_are_refused(device):
    """As when a worker process of any library does the encoding."""
    bags = one_table(IdMap(10), device)
    train(bags, ["ann"], admit=True)
    in_worker = pickle.loads(pickle.dumps(bags))
    assert pooled(bags, in_worker.encode({"f": ["ann"]}, admit=True))[0].tolist() == row_of(bags, "ann")
    with pytest.raises(ValueError, match="admitted more ids than that of table 't'"):
        bags(in_worker.encode({"f": ["bob"]}, admit=True))
    assert pooled(bags, in_worker.encode({"f": ["ann"]}))[0].tolist() == row_of(bags, "ann")


def test_batches_from_before_and_after_a_new_kind_of_encoder_can_be_joined_and_served():
    bags = one_table(filled_map([30, 10]))
    before = bags.encode({"f": [10]})
    bags.resize("t", 2000, encoder=Vocabulary([30, 10, 20]))
    both = KeyedJaggedTensor.concat_batches([before, bags.encode({"f": [20]})])
    assert pooled(bags, both).tolist() == [row_of(bags, 10), row_of(bags, 20)]
    served = tbe.quantize(bags, 8)
    assert pooled(served, both).tolist() == [row_of(served, 10), row_of(served, 20)]


def test_rows_of_text_ids_need_no_mark():
    bags = one_table(Vocabulary(["ann", "bob"]))
    assert pooled(bags, {"f": [2]})[0].tolist() == row_of(bags, "bob")


def test_an_encoded_batch_stays_encoded(device):
    numbers = Vocabulary([30, 10, 20])
    bags = one_table(numbers, device)
    batch = bags.encode({"f": [10, 20]})
    for same in (
        batch.to(device),
        batch[0:2],
        {"f": batch["f"]},
        pickle.loads(pickle.dumps(batch)),
        bags.encode({"f": [2, 3]}, rows=True),
        bags.encode(batch, rows=["f"]),
        KeyedJaggedTensor.from_frame({"f": [10, 20]}, encoders={"f": numbers}),
    ):
        assert_close(pooled(bags, same), weights_of(bags)["t"][[2, 3]])


@pytest.mark.parametrize("admit", [False, True])
def test_a_batch_is_not_encoded_twice(admit):
    bags = one_table(IdMap(5))
    batch = bags.encode({"f": [10, 20]}, admit=True)
    for again in (batch, {"f": batch["f"]}):
        with pytest.raises(ValueError, match="encode"):
            bags.encode(again, admit=admit)
    assert bags.encoder("t").num_ids == 2


@pytest.mark.parametrize(("rows", "error"), [("f", TypeError), (["typo"], KeyError)])
def test_rows_must_list_features(rows, error):
    with pytest.raises(error, match="rows"):
        one_table(Hasher(4)).encode({"f": [1]}, rows=rows)


@pytest.mark.parametrize("init", ["uniform", "normal"])
@pytest.mark.parametrize("encoder", [Vocabulary(["ann", "bob"]), IdMap(3)], ids=type)
def test_only_the_unknown_row_starts_as_zeros(device, encoder, init):
    bags = one_table(encoder, device, init=init)
    drawn = weights_of(EmbeddingBagCollection(bags.tables, seed=0))["t"]
    assert drawn.all() and weights_of(bags)["t"].tolist() == [[0, 0], *drawn[1:].tolist()]
    train(bags, ["stranger"])
    bags.reset_rows("t", [0, 1])
    assert weights_of(bags)["t"].any(axis=1).tolist() == [False, True, True]


def test_given_rows_and_hashed_rows_keep_row_0():
    assert one_table(Vocabulary(["ann"]), init=np.ones((2, 2))).weights("t").all()
    assert one_table(Hasher(3)).weights("t").all()


# Evictions


def test_a_batch_is_stale_only_if_one_of_its_own_rows_has_changed_owner(device):
    bags = one_table(IdMap(3), device, init="zeros")
    ann = bags.encode({"f": ["ann"]}, admit=True)
    bob = bags.encode({"f": ["bob"]}, admit=True)
    cy = bags.encode({"f": ["cy"]}, admit=True)
    grad = on(device, -np.ones((1, 2), "f4"))
    for stale in (ann, ann.to(device), pickle.loads(pickle.dumps(ann)), bags.encode(ann, rows=True)):
        for call in (bags, lambda batch: bags.update(batch, grad), lambda batch: bags.gradients(batch, grad)):
            with pytest.raises(ValueError, match="stale: row 1 of table 't'.*'f'"):
                call(stale)
    bags.update(bob, grad)
    bags.update(cy, 2 * grad)
    assert [row_of(bags, id_) for id_ in ("bob", "cy")] == [[1, 1], [2, 2]]


def test_accumulated_gradients_do_not_train_a_rows_new_owner(device):
    bags = one_table(IdMap(3), device, init="zeros")
    grad = on(device, -np.ones((1, 2), "f4"))
    ann, bob, cy = (
        bags.gradients(bags.encode({"f": [id_]}, admit=True), grad) for id_ in ("ann", "bob", "cy")
    )
    with pytest.raises(ValueError, match="stale: row 1 of table 't'"):
        bags.apply(0.5 * (cy + ann))
    bags.apply(bob + 2 * cy)
    assert [row_of(bags, id_) for id_ in ("bob", "cy")] == [[1, 1], [2, 2]]


def test_a_stale_batch_stays_stale_when_its_map_is_outgrown():
    bags = one_table(IdMap(2))
    stale = bags.encode({"f": ["ann"]}, admit=True)
    bags.encode({"f": ["bob"]}, admit=True)
    larger = IdMap(4)
    larger.admit(["bob"])
    bags.resize("t", 4, encoder=larger)
    with pytest.raises(ValueError, match="encode the raw ids again"):
        bags(stale)


def test_rows_given_as_rows_are_not_evicted_by_their_own_batch():
    items = IdMap(3)
    table = Table("t", 3, 2, features=["liked", "other"])
    bags = EmbeddingBagCollection([table], encoders={"t": items})
    items.admit([10])
    items.admit([20])
    batch = bags.encode({"liked": [30], "other": [1]}, rows=["other"], admit=True)
    assert items.decode([1, 2]).tolist() == [10, 30]
    assert_close(pooled(bags, batch), bags.weights("t")[[2, 1]].reshape(1, 4))


READERS = {
    "lookup": lambda bags, path: bags,
    "save": lambda bags, path: bags.save(path) or tbe.load(path),
    "quantize": lambda bags, path: tbe.quantize(bags, 8),
    "copy": lambda bags, path: copy.deepcopy(bags),
    "pickle": lambda bags, path: pickle.loads(pickle.dumps(bags)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("directly", [True, False])
def test_a_row_won_behind_the_collections_back_starts_afresh(device, directly, reader, tmp_path):
    users = IdMap(3)
    bags = one_table(users, device, init="zeros", optimizer=Adam(lr=1))
    train(bags, ["ann", "bob"], admit=True)
    if directly:
        users.admit(["cy", "bob"])
    else:
        copy.copy(bags).encode({"f": ["cy", "bob"]}, admit=True)
    read = READERS[reader](bags, tmp_path / "model")
    assert_close(np.array([row_of(read, "cy"), row_of(read, "bob")]), [[0, 0], [1, 1]], 1e-3)
    assert state_of(bags, "t")["m"].any(axis=1).tolist() == [False, False, True]


def test_values_written_into_a_new_owners_row_are_kept():
    users = IdMap(2)
    bags = one_table(users)
    users.admit(["ann"])
    _, new_rows = users.admit(["bob"])
    bags.weights("t")[new_rows] = 7
    assert row_of(bags, "bob") == [7, 7]


def test_tables_that_cannot_be_reset_refuse_after_an_eviction(tmp_path):
    bags = one_table(IdMap(2))
    train(bags, ["ann"], admit=True)
    bags.save(tmp_path / "model")
    for fixed in (tbe.quantize(bags, 8), tbe.load(tmp_path / "model", mmap_mode="r")):
        fixed.encoder("t").admit(["bob"])
        with pytest.raises(ValueError, match="'t'.*cannot be reset"):
            row_of(fixed, "bob")


# A new encoder


@given(*[st.lists(st.sampled_from("abcdefg"), min_size=1, unique=True)] * 2)
def test_rows_and_state_follow_their_ids_to_another_vocabulary(old, new):
    assume(set(old) & set(new))
    check_rows_follow("cpu", old, new)


def test_rows_follow_their_ids_on_cuda():
    check_rows_follow("cuda", ["ann", "bob", "dee"], ["cy", "bob", "eve", "ann"])


def check_rows_follow(device, old, new):
    before, after = Vocabulary(old), Vocabulary(new)
    bags = one_table(before, device, optimizer=Adam(lr=1), init_scale=0.01)
    batch = bags.encode({"f": [*old, "stranger"]})
    bags.update(batch, on(device, normal(np.random.default_rng(0), len(old) + 1, 2)))
    weights, state = weights_of(bags)["t"], state_of(bags, "t")["m"]
    bags.resize("t", max(len(before), len(after)), encoder=after)
    for id_ in [*new, "stranger"]:
        row, moment = weights_of(bags)["t"][after(id_)], state_of(bags, "t")["m"][after(id_)]
        if id_ in before or id_ == "stranger":
            assert row.tolist() == weights[before(id_)].tolist()
            assert moment.tolist() == state[before(id_)].tolist()
        else:
            assert (abs(row) <= 0.01).all() and row.all() and not moment.any()
    if after(old).tolist() != before(old).tolist():
        with pytest.raises(ValueError, match="'f' was encoded before table 't'"):
            bags(batch)


def test_a_batch_outlives_extend_but_not_a_later_renumbering():
    bags = one_table(Vocabulary([5, 6]))
    batch = bags.encode({"f": [6]})
    bags.resize("t", 4, encoder=bags.encoder("t").extend([7]))
    assert pooled(bags, batch)[0].tolist() == row_of(bags, 6)
    bags.resize("t", 4, encoder=Vocabulary([7, 5, 6]))
    with pytest.raises(ValueError, match="encode the raw ids again"):
        bags(batch)


def test_a_collection_notices_that_a_checkpoint_has_overwritten_its_encoder(tmp_path):
    torch = pytest.importorskip("torch")

    def model(ids):
        shared = Vocabulary(ids)
        return torch.nn.ModuleList(tbe.torch.EmbeddingBagModule(one_table(shared), fused=True) for _ in "ab")

    trained, resumed = model([8, 7]), model([7, 8])
    small = tbe.quantize(resumed[0].bags, 8)
    resumed.load_state_dict(trained.state_dict())
    assert [row_of(module.bags, 7) for module in resumed] == [row_of(module.bags, 7) for module in trained]
    for call in (lambda: row_of(small, 7), lambda: small.save(tmp_path / "model")):
        with pytest.raises(ValueError, match="'t' has been overwritten"):
            call()


def test_arrays_that_replace_a_files_stay_replaced(tmp_path):
    one_table(Hasher(2)).save(path := tmp_path / "model", arrays={"w": np.zeros(1)})
    bags = tbe.load(path)
    bags.save(path, arrays={"w": np.ones(1)})
    tbe.quantize(bags, 8).save(path)
    assert tbe.load_arrays(path)["w"].tolist() == [1]


def test_packed_rows_are_not_pooled_as_numbers():
    with pytest.raises(TypeError, match="quantized"):
        tbe.embedding_bag(tbe.quantize(one_table(Hasher(2)), 8).weights("t"), [[0]])


def test_float_nanoseconds_do_not_leak_the_future():
    times = 1_600_000_000_000_000_000 + np.array([200, 500])
    with pytest.raises(ValueError, match="float64"):
        History([0, 0], [1, 2], times)([0, 0], before=times.astype(float))


# Training


def test_minimize_refuses_series_with_different_indexes():
    pd = pytest.importorskip("pandas")
    batch, stars = {"a": pd.Series([0, 1], ["x", "y"])}, pd.Series([1.0, 2.0], ["y", "x"])
    with pytest.raises(ValueError, match="index"):
        two_tables("cpu").minimize(lambda rows, stars: stars * dot(rows["a"], rows["a"]), batch, stars)


def test_tables_learn_from_a_mean_loss_with_no_optimizer_named():
    bags = EmbeddingBagCollection([Table("a", 1000, 2)], seed=0)
    batch = {"a": np.arange(1000)}
    for _ in range(500):
        bags.update(batch, (bags(batch).values() - 0.2) / 1000)
    assert_close(bags.weights("a"), np.full((1000, 2), 0.2), 0.05)


def two_tables(device, kind=EmbeddingBagCollection, **options):
    tables = [random_table(name, 4, 2) for name in "ab"]
    return kind(tables, optimizer=Adam(lr=0.01), device=device, **options)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16])
def test_a_gradient_that_is_not_finite_is_refused(device, dtype, bad):
    bags = two_tables(device)
    before = snapshot(bags)
    grad = np.ones((2, 4), dtype)
    grad[1, 2] = bad
    for call in (bags.update, bags.gradients):
        with pytest.raises(ValueError, match=rf"gradient of 'b' holds {bad} at \[1, 0\]"):
            call(keyed(device, {"a": [[0], [1]], "b": [[2], [3]]}), on(device, grad))
    assert snapshot(bags) == before


def test_other_ways_to_a_nan_are_refused(device):
    bags = two_tables(device)
    sequences = two_tables(device, EmbeddingCollection)
    before = snapshot(bags), snapshot(sequences)
    good, bad = on(device, np.ones((1, 2), "f4")), on(device, np.full((1, 2), np.nan, "f4"))
    weighted = keyed(device, {"a": [[0]]}, {"a": [[1.0]]})
    weighted.weights()[:] = np.inf
    sparse = [SparseGradient(on(device, [1]), values) for values in (good, bad)]
    for cause, call in {
        "the batch's weights": lambda: bags.update(weighted, {"a": good}),
        "gradient of table 'b'": lambda: bags.apply(dict(zip("ab", sparse))),
        "gradient of 'b'": lambda: sequences.update({"a": [0], "b": [1]}, {"a": good, "b": bad}),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
    assert (snapshot(bags), snapshot(sequences)) == before


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("place", [0, 2**15 - 1, 2**15, 100_001])
def test_a_nan_is_found_anywhere_in_a_large_gradient(threads, count, place):
    threads(count)
    grad = np.full(100_002, np.finfo("f4").max, "f4")
    grad[place] = np.nan
    with pytest.raises(ValueError, match=rf"\[{place // 2}, {place % 2}\]"):
        two_tables("cpu").update({"a": np.zeros(50_001, int)}, {"a": grad.reshape(-1, 2)})


def test_cuda_drops_a_nan_step_by_itself_when_the_host_does_not_wait(reads):
    bags = two_tables("cuda", bounds_check="warn")
    before = weights_of(bags)["a"]
    bad = on("cuda", np.full((1, 2), np.nan, "f4"))
    sparse = SparseGradient(on("cuda", [1]), bad)
    reads.clear()
    bags.update({"a": [0]}, {"a": bad})
    bags.apply({"a": sparse})
    assert not reads
    with pytest.warns(RuntimeWarning, match="dropped 2 step"):
        assert weights_of(bags)["a"].tolist() == before.tolist()


def test_the_check_can_be_turned_off(device):
    bags = two_tables(device, check_finite=False)
    bags.update({"a": [0]}, {"a": on(device, np.full((1, 2), np.nan, "f4"))})
    assert np.isnan(weights_of(bags)["a"]).any(axis=1).tolist() == [True, False, False, False]


@pytest.mark.parametrize("fused", [True, False])
def test_a_table_that_is_left_out_keeps_its_t(device, fused, tmp_path):
    bags = two_tables(device)
    alone = EmbeddingBagCollection(bags.tables[1:], optimizer=Adam(lr=0.01), device=device)
    rng = np.random.default_rng(0)
    for keys in ("a", "a", "b", "ab", "a", "ab"):
        grads = {key: on(device, normal(rng, 1, 2)) for key in keys}
        batch = {key: [0] for key in keys}
        bags.update(batch, grads) if fused else bags.apply(bags.gradients(batch, grads))
        if "b" in keys:
            alone.update({"b": [0]}, grads["b"])
        bags.save(tmp_path / "model")
        bags = tbe.load(tmp_path / "model", device=device)
    assert bags.step == 6 and weights_of(bags)["b"].tolist() == weights_of(alone)["b"].tolist()


def test_a_gradient_may_have_an_axis_for_the_features(device):
    bags, twin = two_tables(device), two_tables(device)
    grad = normal(np.random.default_rng(0), 3, 2, 2)
    batch = {"a": [0, 1, 1], "b": [3, 2, 0]}
    bags.update(batch, on(device, grad))
    twin.update(batch, on(device, grad.reshape(3, 4)))
    assert snapshot(bags) == snapshot(twin)


def test_a_dense_gradient_steps_every_row(device):
    bags, twin = two_tables(device), two_tables(device)
    grad = on(device, normal(np.random.default_rng(0), 4, 2))
    bags.apply({"b": grad})
    twin.apply({"b": SparseGradient(on(device, np.arange(4)), grad)})
    assert snapshot(bags) == snapshot(twin) and host(bags.state("b")["m"]).all()
    with pytest.raises(ValueError, match=r"table 'a' must have the table's shape \(4, 2\)"):
        bags.apply({"a": grad[:3]})


@pytest.mark.parametrize("pooling", [enum.Enum("PoolingType", {"MEAN": "MEAN"}).MEAN, None, 1, ["mean"]])
def test_a_pooling_that_is_no_string_is_refused(pooling):
    with pytest.raises(ValueError, match="pooling of 'h'"):
        Table("t", 3, 1, features={"h": pooling})


def test_mixed_poolings_are_shown_and_kept():
    table = Table("t", 2, 1, features={"a": "mean", "b": "sum"})
    assert "pooling={'a': 'mean', 'b': 'sum'}" in repr(table)
    assert dataclasses.replace(table, num_embeddings=9).pooling_of("a") == "mean"
    assert dataclasses.replace(table, features=["a"]).pooling == "mean"
    with pytest.raises(ValueError, match="pooling of 'c'.*dict"):
        dataclasses.replace(table, features=[*table.features, "c"])
