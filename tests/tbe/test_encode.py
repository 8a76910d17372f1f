"""Collections that own their encoders: from raw ids to batches, and admissions that reset rows."""

import copy
import inspect
import itertools
import pickle
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stream_support import everything, follow, frame_of, stream_bags
from support import host, on
from table_support import assert_close, normal, pooled, state_of, weights_of

import tbe
from jagged import Hasher, IdMap, KeyedJaggedTensor, Vocabulary
from optim import SGD
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table, reference

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def one_table(encoder, device="cpu", rows=None, **options):
    table = Table("t", rows or len(encoder), 3, features=["f"], **options)
    return EmbeddingBagCollection([table], encoders={"t": encoder}, seed=0, device=device)


def test_a_request_is_encoded_by_each_tables_encoder_and_looked_up(device):
    words, zips = Vocabulary(["fig", "pear", "fig"]), Hasher(5)
    tables = [Table("word", 3, 3, features=["word", "seen"]), Table("zip", 9, 1), Table("hour", 24, 1)]
    bags = EmbeddingBagCollection(tables, encoders={"word": words, tables[1]: zips}, device=device)
    assert [bags.encoder(table) for table in tables] == [words, zips, None] and "by Hasher" in repr(bags)
    request = {"hour": [23, 4], "zip": ["a", "b"], "word": ["pear", None], "seen": [["fig", "new"], []], 3: 0}
    rows = {
        "word": [[2], []],
        "seen": [[1, 0], []],
        "zip": zips([["a"], ["b"]]).tolist(),
        "hour": [[23], [4]],
    }
    batch = bags.encode(request)
    assert list(batch.to_lists().items()) == list(rows.items()) and type(batch.values()) is np.ndarray
    assert_close(pooled(bags, batch), reference.lookup(tables, weights_of(bags), rows))
    assert bags.encode({"seen": [["pear"]]}, features=["seen"]).to_lists() == {"seen": [[2]]}


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow", "awkward"])
def test_frames_admit_as_a_dict_does(library):
    module, bags, twin = pytest.importorskip(library), stream_bags(), stream_bags()
    make = getattr(module, {"pyarrow": "table", "awkward": "Array"}.get(library, "DataFrame"))
    for step in range(6):
        data = {**frame_of(step), "ignored": [0.5] * 3, "w": [[0.5, 2.0], [], [3.0]]}
        data["item"][1] = None
        ours, theirs = (
            b.encode(d, admit=True, weights={"history": "w"}) for b, d in ((bags, make(data)), (twin, data))
        )
        assert ours.to_lists() == theirs.to_lists() and ours["item"].lengths().tolist() == [1, 0, 1]
        assert ours["history"].weights().tolist() == [0.5, 2, 3]
    assert everything(bags) == everything(twin)


def test_weights_may_be_of_unread_features_or_be_a_feature():
    bags, weights = stream_bags(), {"shop": "hour", "history": "absent"}
    batch = bags.encode({"shop": [9, 7], "hour": [1, 0]}, features=["hour", "shop"], weights=weights)
    assert batch.to_lists() == {"shop": [[2], [1]], "hour": [[1], [0]]}
    assert batch.weights().tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("admit", [False, True])
def test_a_batch_of_raw_integers_keeps_its_weights_and_shared_bags(device, admit):
    bags, ids = stream_bags(device), [1, 2**62, -5, 9, 8]
    bags.encode({"user": [-5]}, features=["user"], admit=True)
    raw = KeyedJaggedTensor(
        ["other", "user", "shop"], ids, np.arange(5.0), [1, 2, 1, 1],
        stride_per_key=[1, 1, 2], inverse_indices=[[0, 0, 0], [0, 0, 0], [1, 0, 1]],
    ).to(device)  # fmt: skip
    batch = bags.encode(raw, features=["shop", "user"], admit=admit)
    assert batch.stride_per_key() == [1, 2] and batch.weights().tolist() == [1, 2, 3, 4]
    assert batch.expand().to_lists() == {"user": [[2 * admit, 1]] * 3, "shop": [[0], [2], [0]]}
    assert host(raw.values()).tolist() == ids


def test_admission_resets_just_the_new_rows_of_every_table_of_the_map(device):
    bags, twin, evicted = stream_bags(device), IdMap(7, evict="lfu", min_count=2), 0
    for step in range(12):
        before = {name: (weights_of(bags)[name], state_of(bags, name)) for name in ("item", "bias")}
        frame = {"item": frame_of(step)["item"]}
        batch = bags.encode(frame, features=["item"], admit=True)
        rows, new = twin.admit(frame["item"])
        assert batch.values().tolist() == rows.tolist() and bags.step == step
        for name, (weights, state) in before.items():
            assert np.flatnonzero((weights_of(bags)[name] != weights).any(axis=1)).tolist() == sorted(new)
            for key, array in state.items():
                evicted += bool(array[new].any())
                array[new] = 0
                np.testing.assert_array_equal(host(bags.state(name)[key]), array)
        grad = on(device, normal(np.random.default_rng(step), 3, 3))
        bags.update(batch, {"item@item": grad, "item@bias": grad[:, :1]})
    assert evicted


@given(st.lists(st.tuples(*[st.lists(st.integers(0, 9), max_size=4)] * 2), max_size=12))
def test_a_row_holds_what_its_present_owner_learned(calls):
    """With SGD from zero and gradients of -1, a row counts its id's uses since it was admitted."""
    ids, uses = IdMap(5), {}
    table = Table("t", 5, 1, features=["new", "old"], init="zeros", optimizer=SGD(lr=1))
    bags = EmbeddingBagCollection([table], encoders={"t": ids})
    for new, old in calls:
        known = {id_ for id_ in new + old if id_ in ids}
        batch = bags.encode({"new": [new], "old": [old]}, admit=["new"])
        assert batch.values().tolist() == ids(new + old).tolist() and all(id_ in ids for id_ in known)
        bags.update(batch, -np.ones((1, 2)))
        uses = {i: uses.get(i, 0) + (new + old).count(i) for i in {*uses, *new} if i in ids}
        assert ids.num_ids == len(uses)
        assert {id_: bags.weights("t")[ids(id_), 0] for id_ in uses} == uses


def test_unpooled_and_quantized_collections_encode(device):
    sequences = stream_bags(device, EmbeddingCollection)
    request, only = {"user": [[5, 6], [5]]}, {"features": ["user"]}
    rows = sequences(sequences.encode(request, admit=True, **only), **only)["user"]
    assert_close(rows.values(), weights_of(sequences)["user"][[1, 2, 1]])
    small = tbe.quantize(sequences, 8)
    assert small.encoder("item") is small.encoder("bias") is not sequences.encoder("item")
    sequences.encode({"user": [1, 2, 3, 4]}, admit=True, **only)
    assert_close(small(small.encode(request, **only), **only)["user"].values(), host(rows.values()), 0.02)
    with pytest.raises(TypeError, match="'user' is quantized.*without `admit`"):
        small.encode(request, admit=True, **only)
    imported = type(small)(
        small.tables[:1], {"user": small.export("user")}, 8, encoders={"user": small.encoder("user")}
    )
    assert imported.encode(request).to_lists() == {"user": [[1, 2], [1]]}


BAD_CALLS = [
    ({"item": [1, 2, 3]}, {}, TypeError, "'item'.*holds strings, but got integers|holds strings.*'item'"),
    ({"shop": ["a", "b", "c"]}, {}, TypeError, "'shop'.*convert ids to integers"),
    ({"hour": ["a", "b", "c"]}, {}, TypeError, "'hour' holds strings.*encoders"),
    ({"user": [0.5, 1, 2]}, {}, (TypeError, ValueError), "'user'"),
    ({"hour": ...}, {}, KeyError, "no column 'hour'.*`features`"),
    ({"hour": [1]}, {}, ValueError, "'hour' has 1 samples"),
    ({}, {"weights": {"zip": [1.0]}}, ValueError, "'zip'"),
    ({}, {"weights": {"typo": [1.0] * 3}}, KeyError, "'typo'"),
    ({}, {"weights": [1.0]}, TypeError, "dict by feature"),
    ({}, {"features": ["typo"]}, KeyError, "'typo'"),
    ({}, {"admit": ["user", "typo"]}, KeyError, "'typo'"),
    ({}, {"admit": "user"}, TypeError, "list of features"),
]


@pytest.mark.parametrize("admit", [False, True])
def test_a_failed_encode_names_the_feature_and_changes_nothing(device, admit):
    bags = follow(stream_bags(device), range(3))
    before = everything(bags)
    for changes, options, error, message in BAD_CALLS:
        frame = {name: column for name, column in (frame_of(50) | changes).items() if column is not ...}
        with pytest.raises(error) as caught:
            bags.encode(frame, **{"admit": admit, **options})
        assert re.search(message, str(caught.value)) and everything(bags) == before
    for raw, error, message in [
        ({"item": [[1]]}, TypeError, "'item'"),
        ({"item": [[0.5]]}, TypeError, "'item'.*integers"),
        ({"user": [[1]]}, KeyError, "'item'"),
    ]:
        with pytest.raises(error, match=message):
            bags.encode(KeyedJaggedTensor.from_lists(raw), features=["item"], admit=admit)
    assert everything(bags) == before


def test_an_encode_interrupted_at_any_call_is_whole_or_absent():
    start, frame, outcomes = stream_bags(), {"user": [9, 9], "item": ["x", "x"]}, set()
    start.encode({"user": [1, 2, 3, 4]}, features=["user"], admit=True)
    whole = copy.deepcopy(start)
    whole.encode(frame, features=frame, admit=True)
    states = [everything(start), everything(whole)]

    def interrupt(frame, event, _):
        nonlocal left
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # one being collected would swallow it
            return
        if (
            event in ("call", "return")
            and frame.f_globals.get("__name__", "").startswith("tbe.")
            and (left := left - 1) == 0
        ):
            signal.raise_signal(signal.SIGINT)

    for point in itertools.count(1):
        left, bags = point, copy.deepcopy(start)
        try:
            sys.setprofile(interrupt)
            bags.encode(frame, features=frame, admit=True)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        outcomes.add(states.index(everything(bags)))
    assert outcomes == {0, 1} and everything(bags) == states[1]


def test_a_copy_among_threads_that_admit_has_maps_and_tables_in_step():
    ids = IdMap(9)
    bags = one_table(ids, init="zeros")

    def admit(first):
        for id_ in range(first, 200, 2):
            bags.encode({"f": [id_]}, admit=True)

    bags.weights("t")[:] = 1
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(admit, first) for first in (0, 1)]
        while not all(job.done() for job in jobs):
            twin = copy.deepcopy(bags)
            assert np.count_nonzero(twin.weights("t")[:, 0] == 0) == twin.encoder("t").num_ids
            bags.encode({"f": [0]})
    assert [job.result() for job in jobs] == [None, None] and ids.evicted == 192


def test_encoders_that_cannot_serve_their_table_are_refused():
    with pytest.raises(ValueError, match=r"'t'.*'f'.*needs 9 rows.*len\(encoder\)"):
        one_table(IdMap(9), rows=8)
    with pytest.raises(TypeError, match="'f'.*must be a Vocabulary"):
        one_table(len, rows=8)
    with pytest.raises(ValueError, match="padding row 8"):
        one_table(IdMap(9), padding_idx=-1)
    with pytest.raises(KeyError, match="by table, not by feature.*'f'"):
        EmbeddingBagCollection([Table("t", 9, 1, features=["f"])], encoders={"f": Hasher(9)})
    with pytest.raises(TypeError, match="dict by table"):
        EmbeddingBagCollection([Table("t", 9, 1)], encoders=[Hasher(9)])


def test_a_padding_row_that_an_id_would_get_is_refused():
    with pytest.raises(ValueError, match="Vocabulary would give an id the padding row 2"):
        one_table(Vocabulary(["fig", "pear"]), padding_idx=-1)
    with pytest.raises(ValueError, match="Hasher would give an id the padding row 0"):
        one_table(Hasher(4), padding_idx=0)
    one_table(Hasher(4), rows=5, padding_idx=-1)
    bags = one_table(IdMap(4), padding_idx=0)
    assert not pooled(bags, bags.encode({"f": ["unknown"]})).any()


def test_the_tables_of_one_feature_must_agree_on_its_rows():
    tables, words = [Table(name, 9, 1, features=["f"]) for name in "ab"], Vocabulary(["fig"])
    for encoders in ({"a": words}, {"a": words, "b": Hasher(9)}, {"a": Hasher(9), "b": Hasher(9, seed=1)}):
        with pytest.raises(ValueError, match="'f' feeds the tables 'a' and 'b'.*same encoder"):
            EmbeddingBagCollection(tables, encoders=encoders)
    EmbeddingBagCollection(tables, encoders={"a": Hasher(9), "b": Hasher(9)})
    bags, more = EmbeddingBagCollection(tables, encoders={"a": words, "b": words}), words.extend(["pear"])
    bags.resize("a", 10, encoder=more)
    with pytest.raises(ValueError, match="same encoder"):
        bags.encode({"f": ["pear"]})
    bags.resize("b", 9, encoder=more)
    assert bags.encode({"f": ["pear"]}).to_lists() == {"f": [[2]]}


def test_a_map_of_frozen_tables_fills_but_does_not_evict(device):
    bags = one_table(IdMap(2), device, init=np.full((2, 3), 9), trainable=False)
    bags.encode({"f": [1]}, admit=True)
    assert (abs(weights_of(bags)["t"]) < 1).all(axis=1).tolist() == [False, True]
    with pytest.raises(ValueError, match="frozen.*`admit`"):
        bags.encode({"f": [2]}, admit=True)
    assert 1 in bags.encoder("t")


def test_which_copies_share_encoders_and_optimizers(device):
    bags = follow(stream_bags(device), [0])
    for other in (bags.to("cpu" if device == "cuda" else "cuda"), copy.copy(bags)):
        assert other.encoder("item") is bags.encoder("item") and other.optimizer("zip") is bags.optimizer(
            "zip"
        )
        assert everything(other) == everything(bags)
        other.weights("zip")[:] = 5
        assert everything(other) != everything(bags)
    del other
    for other in (copy.deepcopy(bags), pickle.loads(pickle.dumps(bags))):
        before = everything(bags)
        assert other.encoder("item") is other.encoder("bias") and everything(other) == before
        assert everything(follow(other, [5])) != everything(bags) == before


def test_an_admission_that_is_refused_names_the_feature_and_the_sample():
    bags = one_table(IdMap(4))
    with pytest.raises(ValueError, match="column 'f' holds 1.5 at sample 2"):
        bags.encode({"f": [[1, 2, 3], None, [1.5]]}, admit=True)
    bags.encode({"f": [-1]}, admit=True)
    with pytest.raises(OverflowError, match="feature 'f'.*no integer type holds both"):
        bags.encode({"f": [2**64 - 1]}, admit=True)
    assert bags.encoder("t").decode([1, 2]).tolist() == [-1, None]


def test_quantizing_copies_only_the_encoders_that_can_change():
    words, users = Vocabulary(["fig"]), IdMap(3)
    tables = [Table(name, 3, 2) for name in "abc"]
    small = tbe.quantize(EmbeddingBagCollection(tables, encoders=dict(zip("abc", (words, users, users)))), 8)
    assert small.encoder("a") is words and small.encoder("b") is small.encoder("c") is not users


def test_a_larger_map_takes_over_the_rows_of_a_full_one():
    bags, larger = one_table(IdMap(3, min_count=2)), IdMap(9, min_count=2)
    for ids in ("aabb", "ccb"):
        bags.encode({"f": list(ids)}, admit=True)
    larger.admit(np.repeat(bags.encoder("t").decode([1, 2]), 2))
    bags.resize("t", 9, encoder=larger)
    assert bags.encode({"f": list("bcdd")}, admit=True).values().tolist() == [2, 1, 3, 3]


@pytest.mark.parametrize("samples", [0, 2])
def test_a_day_without_ids_admits_nothing(samples):
    bags = one_table(IdMap(3))
    nothing = np.broadcast_to(np.int64(1), (samples, 0))  # read-only, as pandas' and Arrow's are
    assert bags.encode({"f": nothing}, admit=True).to_lists() == {"f": [[]] * samples}
    assert bags.encoder("t").num_ids == 0


def test_a_map_with_a_call_of_its_own_is_not_passed_by():
    class Lowered(IdMap):
        def __call__(self, ids):
            return super().__call__([id_.lower() for id_ in ids])

    with pytest.raises(TypeError, match="'f'.*Lowered.*before `encode`"):
        one_table(Lowered(3)).encode({"f": ["A", "a"]}, admit=True)
