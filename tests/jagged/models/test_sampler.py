"""`NegativeSampler`'s frequencies against the reference's probabilities."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jagged_support import same, seeds
from scipy import stats

from jagged import JaggedTensor, NegativeSampler, reference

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
        (ValueError, "num_items must be from 1", lambda: NegativeSampler(0)),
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
    with pytest.warns(UserWarning, match="p is read by position.*sort_index"):
        NegativeSampler(2, p=pd.Series([1, 1, 0]).value_counts())
