"""`NegativeSampler`'s frequencies against the reference's probabilities."""

import itertools
import multiprocessing
import pickle

import numpy as np
import pandas as pd
import pytest
import released
from hypothesis import given, settings
from hypothesis import strategies as st
from jagged_support import same, seeds
from scipy import stats
from support import ROOT, run_python

from jagged import Hasher, History, IdMap, JaggedTensor, NegativeSampler, Vocabulary, reference

SEEN = JaggedTensor.from_dense([[3, 0, 3], [], [0, 1, 2, 3], [0, 1, 2]])


def assert_follows(draws, probabilities):
    counts = np.bincount(draws, minlength=len(probabilities))
    low, high = stats.binom.interval(1 - 1e-9, len(draws), probabilities)
    assert ((low <= counts) & (counts <= high)).all(), (counts, probabilities * len(draws))


@settings(max_examples=40)
@given(seeds, st.integers(1, 40), st.sampled_from([None, 0, 1, 60]))
def test_draws_follow_the_reference(seed, num_items, skew):
    rng, p = np.random.default_rng(seed), None
    free = rng.integers(num_items)
    if skew is not None:
        p = np.exp(skew * rng.normal(size=num_items)) * (
            (rng.random(num_items) < 0.8) | (np.arange(num_items) == free)
        )
    bags = [rng.integers(0, num_items, length) for length in (0, 2, num_items, 3 * num_items)]
    bags = [bag[bag != free] for bag in bags]
    sampler = NegativeSampler(num_items, seen=JaggedTensor.from_dense(bags), p=p, seed=seed)
    for bag, draws in zip(bags[::-1], sampler([3, 2, 1, 0], 20_000)):
        assert_follows(draws, reference.negative_probabilities(num_items, bag, p))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_user_who_has_seen_nearly_everything(weighted):
    free = [0, 70_000, 70_001, 70_002, 70_003, 70_004, 99_999]
    seen, p = np.delete(np.arange(100_000), free), np.ones(100_000)
    if weighted:
        p[free] = 1e-200 * np.array([3, 1, 0, 2, 5, 4, 1])
    sampler = NegativeSampler(
        100_000, seen=JaggedTensor.from_dense([seen]), p=p if weighted else None, seed=0
    )
    assert_follows(sampler([0], 20_000)[0], reference.negative_probabilities(100_000, seen, p))


@pytest.mark.parametrize("p", [None, pd.Series([1, 1, 1, 1])])
def test_draws_are_independent_within_rows_across_rows_and_across_calls(p):
    sampler = NegativeSampler(4, p=p, seed=0)
    first, second = (sampler(np.full(20_000, -7), 2) for _ in range(2))
    triples = 16 * first[::2, 1] + 4 * first[1::2, 0] + second[::2, 1]
    assert_follows(4 * triples + first[::2, 0], np.full(256, 1 / 256))


@given(seeds, st.sampled_from([None, 1, 60]))
def test_only_the_rows_that_have_an_id_are_drawn(seed, skew):
    rng = np.random.default_rng(seed)
    p = None if skew is None else np.exp(skew * rng.normal(size=30))
    bags = [np.setdiff1d(rng.integers(0, 30, length), [2]) for length in (0, 5, 60)]
    growing = IdMap(30)
    sampler = NegativeSampler(growing, seen=JaggedTensor.from_dense(bags), p=p, seed=seed)
    for used in (3, 12, 29):
        growing.admit(np.arange(used))
        for bag, draws in zip(bags, sampler([0, 1, 2], 5000)):
            assert_follows(draws, reference.negative_probabilities(30, [0, *bag, *range(used + 1, 30)], p))
    draws = NegativeSampler(Vocabulary(np.arange(29)), p=p, seed=seed)(["anyone"], 5000)[0]
    assert_follows(draws, reference.negative_probabilities(30, [0], p))


def test_users_may_be_the_owners_of_a_history():
    log = History(["ann", None, "bob", "ann"], [0, 1, 2, 3])
    draws = NegativeSampler(4, seen=log, seed=0)(["bob", "ann", "stranger", None], 4000)
    for bag, own in zip([[2], [0, 3], [], []], draws):
        assert_follows(own, reference.negative_probabilities(4, bag))


@pytest.mark.parametrize("p", [None, [1, 2, 3, 4, 5, 6], [1e-9, 1, 1, 3e-9, 1e4, 2e-9]])
def test_distinct_rows_follow_the_reference(p):
    sampler = NegativeSampler(6, seen=JaggedTensor.from_dense([[0, 2], [1]]), p=p, seed=0)
    draws = sampler([1, 0] * 10_000, 3, distinct=True)
    for seen, own in (([1], draws[::2]), ([0, 2], draws[1::2])):
        rows = itertools.product(range(6), repeat=3)
        chances = [reference.distinct_negatives_probability(6, seen, row, p) for row in rows]
        assert_follows(own @ [36, 6, 1], np.array(chances))


@pytest.mark.parametrize("p", [None, 0.5 ** np.arange(501)])
def test_distinct_draws_can_take_all_that_is_left(p):
    seen = JaggedTensor.from_dense([[0, 7, 400]])
    draws = NegativeSampler(Vocabulary(np.arange(500)), seen=seen, p=p, seed=0)([0, 0], 498, distinct=True)
    same(np.sort(draws), np.tile(np.delete(np.arange(501), [0, 7, 400]), (2, 1)))


WORKERS = """
import multiprocessing, pickle, sys
from jagged import NegativeSampler

AT_IMPORT = NegativeSampler(2**48, seed=0)

def draw(sampler):
    return int(sampler([0], 1)[0, 0])

def work(sampler, stored, pipe):
    pipe.send([draw(sampler), draw(pickle.loads(stored)), draw(AT_IMPORT)])

def run(context):
    sampler = NegativeSampler(2**48, seed=1)
    stored = pickle.dumps(NegativeSampler(2**48, seed=2))
    found = []
    for _ in range(2):
        ours, theirs = context.Pipe()
        worker = context.Process(target=work, args=(sampler, stored, theirs))
        worker.start()
        found += ours.recv()
        worker.join()
    with context.Pool(1) as pool:
        found += pool.map(draw, [sampler] * 2, chunksize=1)
    assert draw(sampler) == draw(NegativeSampler(2**48, seed=1)) not in found
    return found

if __name__ == "__main__":
    print(*run(multiprocessing.get_context(sys.argv[1])))
"""


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_each_child_process_has_a_stream_that_a_rerun_repeats(method, tmp_path):
    script = tmp_path / "workers.py"
    script.write_text(WORKERS)
    code = (
        f"import subprocess, sys; subprocess.run([sys.executable, {str(script)!r}, {method!r}], check=True)"
    )
    first, second = (run_python(code).stdout.split() for _ in range(2))
    assert len(set(first)) == 8 and first == second


def test_released_pickles_go_on_drawing_as_they_would_have():
    for name in ("sampler", "uniform_sampler"):
        opened = pickle.loads((ROOT / "tests" / "data" / "pickles-0.2.0" / f"{name}.pickle").read_bytes())
        fresh = released.SINCE_0_2_0[name]()
        same(opened([0, 1, 2], 50), fresh([0, 1, 2], 50))
        same(pickle.loads(pickle.dumps(opened))([2], 4, distinct=True), fresh([2], 4, distinct=True))


def test_a_huge_catalogue_takes_no_memory():
    draws = NegativeSampler(2**48, seen=JaggedTensor.from_dense([[2**47, 5]]), seed=0)([0], 20_000)[0]
    assert_follows(draws >> 45, np.full(8, 1 / 8))


@pytest.mark.parametrize("p", [None, [9, 1, 2, 3]])
def test_a_seed_fixes_the_draws_at_any_thread_count_and_across_a_pickle(threads, p):
    users = [0, 1, 3] * 20
    threads(1)
    sampler = NegativeSampler(4, seen=SEEN, p=p, seed=5)
    first, pickled, second = sampler(users, 9), pickle.dumps(sampler), sampler(users, 9)
    threads(3)
    again = NegativeSampler(4, seen=SEEN, p=p, seed=5)
    with pytest.raises(ValueError, match=r"users\[1\] is user 2, who has seen every item"):
        again([0, 2], 1)
    same(again(users, 9), first)
    same(pickle.loads(pickled)(users, 9), second)
    assert b"jagged._" not in pickled
    assert (NegativeSampler(4, seen=SEEN, p=p, seed=6)(users, 9) != first).any()
    assert again([], 3).shape == (0, 3) and again([0], 0).shape == (1, 0)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "items must be from 1", lambda: NegativeSampler(0)),
        (TypeError, "a Hasher does not know", lambda: NegativeSampler(Hasher(9))),
        (ValueError, "nothing to draw", lambda: NegativeSampler(IdMap(9))([0], 1)),
        (ValueError, "p has 1 entries.*unknown one", lambda: NegativeSampler(Vocabulary([7]), p=[1])),
        (
            ValueError,
            "user ann, who has seen",
            lambda: NegativeSampler(1, seen=History(["ann"], [0]))(["ann"], 1),
        ),
        (
            ValueError,
            "only 2 unseen items, too few",
            lambda: NegativeSampler(4, seen=SEEN)([1, 0], 3, distinct=True),
        ),
        (ValueError, "only 1 unseen items with", lambda: NegativeSampler(2, p=[1, 0])([0], 2, distinct=True)),
        (IndexError, "seen holds id 3 in bag 0", lambda: NegativeSampler(3, seen=SEEN)),
        (TypeError, "seen must be a JaggedTensor", lambda: NegativeSampler(3, seen=[[1]])),
        (ValueError, "p has 1 entries", lambda: NegativeSampler(2, p=[1])),
        (ValueError, r"p\[1\] is -1", lambda: NegativeSampler(2, p=[1, -1])),
        (ValueError, r"p\[0\] is nan", lambda: NegativeSampler(2, p=np.array([np.nan, 1]))),
        (ValueError, "p must have a positive", lambda: NegativeSampler(2, p=[0, 0])),
        (IndexError, r"users\[1\] is 4", lambda: NegativeSampler(4, seen=SEEN)([0, 4], 1)),
        (IndexError, r"users\[0\] is -1", lambda: NegativeSampler(4, seen=SEEN)([-1], 1)),
        (
            ValueError,
            "every item with a positive p",
            lambda: NegativeSampler(4, seen=SEEN, p=[1, 0, 0, 1])([0], 1),
        ),
        (ValueError, "n must be at least 0", lambda: NegativeSampler(4)([0], -1)),
        (MemoryError, "samples for each of 1 users", lambda: NegativeSampler(4)([0], 2**50)),
    ],
)
def test_errors_name_the_argument(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_copies_of_a_sampler_without_a_seed_draw_differently():
    sampler = NegativeSampler(2**40)
    assert not np.isin(pickle.loads(pickle.dumps(sampler))([0], 4), sampler([0], 4)).any()


def test_p_is_read_by_position():
    assert NegativeSampler(2, p=[0, 1e300])([0], 3).tolist() == [[1, 1, 1]]
    with pytest.raises(ValueError, match="p is read by position.*sort_index"):
        NegativeSampler(2, p=pd.Series([1, 1, 0]).value_counts())
