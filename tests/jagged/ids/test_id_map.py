import copy
import os
import pickle
import signal
import sys
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import host, on

from jagged import IdMap
from jagged._ids.embedded import encoder_tensors
from jagged._ids.id_map import ADMITTING, prepare_admission

SPELLINGS = {
    "int": lambda n: n - 5,
    "uint": lambda n: 2**63 + n - 5,
    "str": lambda n: "é" * (n % 11) + str(n),
}


class Exact:
    """The rules, on dicts. Its "lfu" never forgets."""

    def __init__(self, num_rows, evict="lru", min_count=1):
        self.num_rows, self.evict, self.min_count = num_rows, evict, min_count
        self.rows, self.scores, self.waiting, self.clock, self.turned_away = {}, Counter(), Counter(), 0, 0

    def admit(self, ids):
        self.clock += 1
        counts, new_rows = Counter(ids), []
        stale = sorted(set(self.rows) - set(counts), key=lambda id_: (self.scores[id_], self.rows[id_]))[::-1]
        for id_ in counts:
            if id_ not in self.rows:
                self.waiting[id_] += counts[id_]
                if self.waiting[id_] < self.min_count:
                    continue
                if len(self.rows) < self.num_rows - 1:
                    self.rows[id_] = len(self.rows) + 1
                elif stale and self.evict:
                    self.rows[id_] = self.rows.pop(stale.pop())
                else:
                    self.turned_away += 1
                    continue
                self.waiting[id_] = self.scores[id_] = 0
                new_rows.append(self.rows[id_])
            self.scores[id_] = self.clock if self.evict == "lru" else self.scores[id_] + counts[id_]
        return [self.rows.get(id_, 0) for id_ in ids], new_rows


def admit(id_map, ids):
    return tuple(part.tolist() for part in id_map.admit(ids))


def state(id_map):
    description, tensors = encoder_tensors(id_map)
    return description, {name: array.tobytes() for name, array in tensors.items() if array.any()}


def zipf(calls, size, seed=0):
    return np.random.default_rng(seed).zipf(1.15, (calls, size)) % 100_000


@pytest.mark.parametrize("spell", SPELLINGS)
@settings(max_examples=40)
@given(
    calls=st.lists(st.lists(st.integers(0, 24), max_size=12), max_size=12),
    options=st.tuples(st.integers(1, 20), st.sampled_from(["lru", None]), st.integers(1, 3)),
)
def test_against_the_rules_on_dicts(spell, calls, options):
    id_map, exact = IdMap(options[0], evict=options[1], min_count=options[2]), Exact(*options)
    every = [SPELLINGS[spell](n) for n in range(25)]
    for call in calls:
        ids = [every[n] for n in call]
        assert admit(id_map, ids) == exact.admit(ids)
        assert id_map(every).tolist() == [exact.rows.get(id_, 0) for id_ in every]
    owners = {row: id_ for id_, row in exact.rows.items()}
    assert id_map.decode(np.arange(len(id_map))).tolist() == [owners.get(row) for row in range(options[0])]
    assert (id_map.num_ids, id_map.turned_away) == (len(exact.rows), exact.turned_away)


@pytest.mark.parametrize(("spell", "min_count"), [("int", 1), ("str", 1), ("int", 2)])
def test_lru_is_exact_in_a_deep_tree(spell, min_count):
    id_map, exact = IdMap(4200, min_count=min_count), Exact(4200, min_count=min_count)
    for call in [np.arange(8400) // 2, *zipf(40, 20), *zipf(15, 2000, 1)]:
        ids = [SPELLINGS[spell](n) for n in call.tolist()]
        assert admit(id_map, ids) == exact.admit(ids)
    assert id_map.evicted > 400


def test_lfu_hits_as_often_as_the_exact_policy():
    id_map, exact, hits = IdMap(400, evict="lfu"), Exact(400, "lfu"), np.zeros(2)
    for ids in zipf(500, 100).tolist():
        hits += np.count_nonzero(id_map(ids)), sum(id_ in exact.rows for id_ in ids)
        id_map.admit(ids), exact.admit(ids)
    assert hits[0] / 50_000 > hits[1] / 50_000 - 0.01


def test_lfu_keeps_the_popular_for_a_while_but_not_for_ever():
    id_map = IdMap(4, evict="lfu")
    id_map.admit([1, 2] * 1000)
    for call in range(1000):
        id_map.admit([3 + call % 2])
        assert call > 50 or (1 in id_map and 2 in id_map)
    assert 3 in id_map and 4 in id_map


def test_rescaling_the_scores_changes_no_row(monkeypatch):
    def rows():
        id_map = IdMap(30, evict="lfu")
        return [admit(id_map, ids) for ids in zipf(300, 20)]

    expected = rows()
    monkeypatch.setattr("jagged._ids.eviction._RESCALE", 2.0)
    assert rows() == expected


@pytest.mark.parametrize("evict", ["lru", "lfu", None])
@pytest.mark.parametrize("spell", SPELLINGS)
def test_a_saved_map_goes_on_as_one_that_never_stopped(evict, spell, tmp_path):
    calls = [[SPELLINGS[spell](n) for n in call] for call in zipf(30, 60).tolist()]
    steady, resumed = (IdMap(50, evict=evict, min_count=2) for _ in range(2))
    for number, ids in enumerate(calls):
        if number % 10 == 0:
            resumed.save(tmp_path / "m")
            resumed = IdMap.load(tmp_path / "m")
        if number % 10 == 1:
            resumed = copy.copy(pickle.loads(pickle.dumps(resumed)))
        assert admit(resumed, ids) == admit(steady, ids)
    assert state(resumed) == state(steady)


def test_new_ids_for_ever_take_no_more_memory():
    id_map, sizes = IdMap(500, min_count=2), []
    for call in range(120):
        once, twice = (np.arange(size) + call * 10**4 + 10**7 * size for size in (1500, 100))
        assert len(id_map.admit(np.r_[once, twice, twice].astype(str))[1]) == 100
        index = id_map._index
        sizes.append(index.ids.data.nbytes + index.slots.nbytes + len(pickle.dumps(id_map)))
    assert max(sizes[60:]) <= max(sizes[:60])
    assert np.count_nonzero(id_map._waiting._index.slots) == 2**16


def test_a_waiting_id_that_keeps_coming_survives_a_flood():
    id_map = IdMap(10, min_count=5)
    rows = [id_map.admit(np.r_[-1, np.arange(40_000) + 40_000 * call])[0][0] for call in range(5)]
    assert rows == [0, 0, 0, 0, 1]
    assert id_map.admit(np.r_[np.arange(70_000) + 10**6, -2, -2])[0].max() == 0
    assert id_map.admit([-2] * 3)[0][0] == 2


def test_shapes_missing_values_and_devices(device):
    id_map = IdMap(9)
    rows, new_rows = id_map.admit(on(device, [[7, 9], [9, 4]], np.int32))
    assert type(rows) is type(new_rows) is type(on(device, [1]))
    assert (host(rows).tolist(), host(new_rows).tolist()) == ([[1, 2], [2, 3]], [1, 2, 3])
    assert admit(id_map, [None, 5]) == ([0, 4], [4])
    assert admit(id_map, []) == ([], [])
    assert admit(id_map, 6) == (5, [5])
    assert repr(id_map) == "IdMap(9 rows, evict='lru', min_count=1: 5 ids, 0 evicted, 0 turned away)"


def test_features_that_share_a_map_are_one_call():
    id_map = IdMap(4)
    for id_ in "abc":
        id_map.admit([id_])
    columns = {"history": ["a", "d", None, "z"], "item": ["d"], "other": ["e", "f", "d"]}
    before = state(id_map)
    with ADMITTING:
        admission = prepare_admission(id_map, columns, ["item", "other"])
        assert state(id_map) == before
        admission.apply()
    rows = {label: rows.tolist() for label, rows in admission.rows.items()}
    assert rows == {"history": [1, 2, 0, 0], "item": [2], "other": [3, 0, 2]}
    assert id_map.decode([1, 2, 3]).tolist() == ["a", "d", "e"]
    assert admit(id_map, ["g"]) == ([1], [1])  # a lookup did not refresh "a"
    with pytest.raises(RuntimeError, match="changed in the middle"):
        admission.apply()
    with pytest.raises(TypeError, match="a, which shares the IdMap, holds integers.*convert b"):
        prepare_admission(IdMap(4), {"a": [1], "b": ["x"]}, ["a"])


@pytest.mark.parametrize("spell", ["int", "str"])
def test_an_interrupt_at_any_line_of_the_preparation_changes_nothing(spell):
    first, second = ([SPELLINGS[spell](n) for n in call] for call in zipf(2, 80).tolist())
    id_map = IdMap(6, evict="lfu", min_count=2)
    id_map.admit(first)
    done = copy.copy(id_map)
    assert len(done.admit(second * 2)[1])
    before, after, outcomes = state(id_map), state(done), []

    def interrupt(frame, event, argument):
        if "_ids" in frame.f_code.co_filename and (frame.f_code, frame.f_lineno) not in seen:
            seen.add((frame.f_code, frame.f_lineno))
            raise KeyboardInterrupt
        return interrupt if "_ids" in frame.f_code.co_filename else None

    seen, tracer = set(), sys.gettrace()
    while not outcomes or outcomes[-1] == before:
        with ADMITTING:
            sys.settrace(interrupt)
            try:
                admission = prepare_admission(id_map, {"a": second * 2}, ["a"])
                sys.settrace(tracer)  # from here on, signals are held
                admission.apply()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
        outcomes.append(state(id_map))
    assert len(outcomes) > 100 and outcomes[-1] == after


@given(calls=st.lists(st.lists(st.integers(0, 12), max_size=5), max_size=14), copy_at=st.integers(0, 14))
def test_a_map_knows_which_rows_changed_since_any_mark(calls, copy_at):
    id_map = IdMap(5)
    token = id_map._mark()[0]
    changed = {0: set()}  # by clock
    for number, ids in enumerate(calls):
        if number == copy_at:
            id_map = pickle.loads(pickle.dumps(id_map))
        used = id_map.num_ids
        new_rows = id_map.admit(ids)[1]
        for rows in changed.values():
            rows.update(new_rows[new_rows <= used].tolist())
        admitted = id_map.num_ids + id_map.evicted
        assert id_map._mark() == (token, id_map.evicted, admitted, f"IdMap({len(id_map)})")
        changed.setdefault(id_map.evicted, set())
        for clock, rows in changed.items():
            assert id_map._rows_changed_since(clock).tolist() == sorted(rows)
            assert id_map._changed_since(np.arange(-2, 8), clock).tolist() == [
                r in rows for r in range(-2, 8)
            ]


def test_a_loaded_map_counts_every_row_as_changed_when_it_was_saved(tmp_path):
    id_map = IdMap(3)
    id_map.admit([1, 2])
    id_map.admit([3])
    id_map.save(tmp_path / "m")
    loaded = IdMap.load(tmp_path / "m")
    assert loaded._mark()[0] != id_map._mark()[0]
    assert [loaded._rows_changed_since(clock).tolist() for clock in (0, 1)] == [[1, 2], []]
    loaded.admit([4])
    assert [loaded._rows_changed_since(clock).tolist() for clock in (0, 1, 2)] == [[1, 2], [2], []]


def test_a_signal_during_the_writes_waits_for_them(monkeypatch):
    id_map = IdMap(3)
    id_map.admit([1, 2])
    done = copy.copy(id_map)
    done.admit([3])
    record = id_map._evictions.record
    monkeypatch.setattr(id_map._evictions, "record", lambda rows: (signal.raise_signal(2), record(rows)))
    with pytest.raises(KeyboardInterrupt):
        id_map.admit([3])
    assert state(id_map) == state(done)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_dataloader_worker_may_look_up_but_not_admit():
    data = pytest.importorskip("torch.utils.data")
    id_map = IdMap(4)
    id_map.admit([7])
    in_a_worker = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": "fork"}
    assert next(iter(data.DataLoader([7, 8], collate_fn=id_map, **in_a_worker))).tolist() == [1, 0]
    with pytest.raises(RuntimeError, match="DataLoader worker.*training loop"):
        list(data.DataLoader([7, 8], collate_fn=id_map.admit, **in_a_worker))
    assert len(list(data.DataLoader([8], collate_fn=id_map.admit))) == 1 and 8 in id_map


def test_threads_never_share_a_row_or_miss_a_resident():
    id_map, steady, misses = IdMap(3000), np.arange(1000), []
    expected = id_map.admit(steady)[0]

    def work(thread):
        for call in range(30):
            rows, _ = id_map.admit(np.r_[steady, np.arange(500) + 10**6 * thread + 500 * call])
            misses.append(1500 - len(set(rows.tolist())) + np.count_nonzero(id_map(steady) != expected))

    threads = [threading.Thread(target=work, args=(thread,)) for thread in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert misses == [0] * 90
    assert id_map(id_map.decode(np.arange(3000))).tolist() == list(range(3000))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_another_threads_admission():
    id_map, holding = IdMap(4), threading.Event()

    def slow():
        with ADMITTING:
            holding.set()
            threading.Event().wait(0.05)
            id_map.admit([7])

    thread = threading.Thread(target=slow)
    thread.start()
    holding.wait()
    if not (child := os.fork()):
        try:
            os._exit(admit(id_map, [8, 7]) != ([2, 1], [2]))
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_bad_input_changes_nothing():
    numbers, words = IdMap(9), IdMap(9)
    numbers.admit([-1]), words.admit(["a"])
    before = state(numbers), state(words)
    with pytest.raises(TypeError, match="holds integers, but got strings, such as 'x'"):
        numbers.admit(["x"])
    with pytest.raises(TypeError, match="holds strings, but got integers"):
        words([3])
    with pytest.raises(TypeError, match="holds strings, but got bytes"):
        words.admit([b"\xff"])
    with pytest.raises(OverflowError, match="both the ids -1 and 18446744073709551615"):
        numbers.admit([2**64 - 1])
    with pytest.raises(ValueError, match="whole numbers"):
        numbers.admit([2, 2.5])
    with pytest.raises(IndexError, match="row 9 is outside"):
        numbers.decode([9])
    assert (state(numbers), state(words)) == before
    for name, value in [("num_rows", 0), ("num_rows", 2**31), ("evict", "fifo"), ("min_count", 0)]:
        with pytest.raises(ValueError, match=name):
            IdMap(**{"num_rows": 4, name: value})
