"""`History` against the reference, for every kind of owner, time and column."""

import datetime
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jagged_support import assert_holds, seeds
from support import ROOT

from jagged import History, reference

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])
OWNERS = [
    np.arange(-3, 6, dtype=np.int32),
    np.array([-(2**63), -5, 0, 7, 10**12, 2**63 - 1]),
    np.array([0, 9, 2**63, 2**64 - 1], np.uint64),
    np.array([2**64 - 3, 2**64 - 2, 2**64 - 1], np.uint64),
    np.arange(250, 256).astype(np.uint8),
    np.array([5, 6, None, 9], object),
    np.array(["ann", None, "bob", "zoë", "7"], object),
    np.array([b"\xff", b"a", None], object),
]
DAYS = [datetime.datetime(2011, 11, day, 12) for day in (3, 1, 2)]


@settings(max_examples=100)
@given(
    seeds,
    st.sampled_from(OWNERS),
    st.sampled_from([0, 1, 5, 200]),
    st.sampled_from([None, np.int32, np.float32]),
    st.none() | st.integers(0, 5),
    st.tuples(st.booleans(), st.booleans()),
)
def test_histories_match_the_reference(threads, seed, pool, count, time_dtype, max_length, cut):
    rng = np.random.default_rng(seed)
    threads(1 + seed % 3)
    owners, values = rng.choice(np.delete(pool, seed % len(pool)), count), rng.permutation(count) + 1
    times = None if time_dtype is None else rng.integers(-5, 20, count).astype(time_dtype)
    asked = rng.choice(pool, rng.choice([0, 3, 140]))
    latest = 2 * count + 1 if times is None else 44
    before, since = (rng.integers(-12, latest, len(asked)) / 2 if given else None for given in cut)
    log = History(owners, values, times, weights=values / 2)
    times = np.arange(count) if times is None else times
    expected = reference.history(owners, values, times, asked, before, max_length, since)
    assert_holds(log(asked, since=since, before=before, max_length=max_length), expected)
    events = rng.permutation(count)[:140]
    expected = reference.preceding(owners, values, times, events, max_length)
    assert_holds(log.preceding(events, max_length=max_length), expected)


def test_guests_belong_to_nobody():
    log = History(["ann", None, "", "bob", None], [11, 12, 13, 14, 15])
    assert log(["ann", "stranger", None, ""]).to_lists() == [[11], [], [], []]
    assert log.preceding([2, 4]).to_lists() == [[], []]
    assert History(pd.Series([0, None, 0]), [1, 2, 3])([0, np.nan]).to_lists() == [[1, 3], []]
    assert History([None], [1])(["ann", None]).to_lists() == [[], []]


def test_released_pickles_open():
    def opened(name):
        return pickle.loads((ROOT / "tests" / "data" / "pickles-0.2.0" / f"{name}.pickle").read_bytes())

    bags = opened("history")([5, 6, 7, 5], before=[99, 99, 99, 30])
    assert bags.to_lists() == [[3, 4, 1], [], [2], [3, 4]] and bags.weights().tolist()[:3] == [2, 3, 0.5]
    assert opened("untimed_history")([2, 0, -1], since=1).to_lists() == [[9], [8], []]
    assert opened("dated_history")([0], before=np.datetime64("2020-01-02")).to_lists() == [[2]]
    with pytest.raises(ValueError, match="build it again"):
        opened("history").preceding([0])


def test_a_long_history_of_equal_times_keeps_the_order_of_the_log():
    values = np.arange(100_000, dtype=np.int32)
    log = History(np.zeros(100_000, np.int8), values, values % 2)
    assert log([0, 0], before=[0, 1], max_length=3).to_lists() == [[], [99_994, 99_996, 99_998]]
    np.testing.assert_array_equal(log([0]).values(), np.concatenate([values[::2], values[1::2]]), strict=True)


def test_owners_with_the_same_bits_are_not_confused():
    signed, unsigned = np.array([-1, 1]), np.array([2**64 - 1, 1], np.uint64)
    assert History(signed, [5, 6])(unsigned).to_lists() == [[], [6]]
    assert History(unsigned, [5, 6])(signed).to_lists() == [[], [6]]


def test_the_log_is_copied_and_pickles_by_name():
    owners, rows = np.array([4, 2, 4]), np.arange(6.0).reshape(3, 2)
    log = History(owners, rows, DAYS)
    owners[:], rows[:] = 0, 0
    assert b"jagged._" not in (pickled := pickle.dumps(log))
    assert pickle.loads(pickled)([4], before=DAYS[0]).to_lists() == [[[4, 5]]]
    assert repr(log) == "History(3 events of 2 owners, timed by datetimes without a time zone)"


COLUMNS = {
    "list": list,
    "pandas": pd.Series,
    "pandas index": pd.Index,
    "pandas objects": lambda items: pd.Series(items, dtype=object),
    "pandas categories": lambda items: pd.Series(items, dtype="category"),
    "pandas on Arrow": lambda items: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(items))),
    "Polars": pl.Series,
    "Arrow": pa.array,
    "Arrow dictionary": lambda items: pa.array(items).dictionary_encode(),
    "Arrow chunks": lambda items: pa.chunked_array([items[:1], items[1:]], pa.array(items).type),
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_columns_of_any_library(column):
    def history(times, before):
        log = History(column([8, 8, 8]), column([3, 1, 2]), column(times), weights=column([1.5, 0.5, 1.0]))
        assert_holds(log(column([8, 9]), before=column([before, before])), [np.array([1]), np.array([], int)])
        return log

    history([30, 10, 20], 20)
    history(DAYS, DAYS[2])
    history([day.date() for day in DAYS], DAYS[1])
    history([day - DAYS[1] for day in DAYS], datetime.timedelta(days=1))
    west, east = (datetime.timezone(datetime.timedelta(hours=hours)) for hours in (-5, 9))
    zoned = [day.replace(tzinfo=west) for day in DAYS]
    log = history(zoned, zoned[2].astimezone(east))
    assert log([8], before=pd.Timestamp(zoned[2].astimezone(east)) + pd.Timedelta(1)).to_lists() == [[1, 2]]
    with pytest.raises(TypeError, match="before holds datetimes without a time zone, but the log's"):
        log([8], before=column(DAYS[:1]))
    for missing in ([1, None], [DAYS[0], None]):
        with pytest.raises(ValueError, match="times holds a missing time"):
            History([8, 8], [1, 2], column(missing))
    assert History(column([8, None]), [1, 2])(column([None, 8])).to_lists() == [[], [1]]
    assert History(column(["a", None]), [1, 2])(column([None, "a"])).to_lists() == [[], [1]]
    for name in ("values", "weights"):
        with pytest.raises(ValueError, match=f"{name} has a missing value at position 1"):
            History([8, 8], **{"values": [1, 2], name: column([1, None])})


@pytest.mark.parametrize(
    ("times", "before", "count"),
    [
        (np.array([-1, 0, 1], "M8[s]"), np.datetime64(1, "ns"), 2),
        (np.array([-1, 0, 1], "M8[s]"), np.datetime64(-1, "ms"), 1),
        (np.array([999, 1000], "M8[ms]"), np.datetime64(1, "s"), 1),
        (np.array([0, 1], "M8[10s]"), np.datetime64(10, "s"), 1),
        (np.array(["2011-10", "2011-11"], "M8[M]"), np.datetime64("2011-10-31"), 1),
        (np.array(DAYS, "M8[ns]"), np.datetime64("9999-12-31"), 3),
        (np.array(DAYS, "M8[ns]"), datetime.datetime.min, 0),
        ([2**60, 2**60 + 1], 2**60 + 1, 1),
        ([2**52 - 1, 2**52], 2.0**52, 1),
        ([2.0**60], 2**60 + 1, 1),
        ([1, 2], np.inf, 2),
        ([1, 2], -1e30, 0),
    ],
)
def test_times_of_different_dtypes_and_units_compare_exactly(times, before, count):
    assert History([0] * len(times), range(len(times)), times)([0], before=before).lengths().tolist() == [
        count
    ]


LOG, NANOSECOND = History([1, 1], [5, 6]), np.datetime64(1, "ns")


def test_a_list_may_mix_types_of_time():
    assert LOG([1, 1, 1], before=[1, 0.5, np.inf]).to_lists() == [[5], [5], [5, 6]]
    times = [np.datetime64("2011-11"), datetime.date(2011, 10, 31), NANOSECOND]
    assert History([1] * 3, [5, 6, 7], times)([1]).to_lists() == [[7, 6, 5]]


def test_series_in_different_orders_are_refused():
    owners, other = pd.Series([1, 2]), pd.Series([5, 6], [1, 0])
    with pytest.raises(ValueError, match="values has another index than owners"):
        History(owners, other)
    with pytest.raises(ValueError, match="before has another index than owners"):
        LOG(owners, before=other)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("values has 1 entries, but owners has 2", lambda: History([1, 1], [5])),
        ("weights has 1 entries", lambda: History([1, 1], [5, 6], weights=[1])),
        (r"times has shape \(1,\)", lambda: History([1, 1], [5, 6], [0])),
        ("owners holds text.*are integers", lambda: LOG(["1"])),
        ("owners holds integers.*are text", lambda: History(["1"], [5])([1])),
        ("values has a missing value at position 1", lambda: History([1, 1], [[1, 2], [3, np.nan]])),
        ("times holds.*float32 counts in steps of 128", lambda: History([1], [5], np.float32([1.6e9]))),
        ("since holds.*float32", lambda: History([1], [5], [7])([1], since=np.float32(1.6e9))),
        ("times holds.*float16", lambda: History([1], [5], np.float16([2050]))),
        ("before holds 1600000000, but this history has no times", lambda: LOG([1], before=1_600_000_000)),
        ("since holds 3, but this history has no times", lambda: LOG([1, 1], since=[2, 3])),
        (r"events\[1\] is 2, but the log has 2", lambda: LOG.preceding([1, 2])),
        (r"events\[0\] is -1", lambda: LOG.preceding([-1])),
        ("events must be positions", lambda: LOG.preceding(np.array([True, False]))),
        ("owners holds 1.5", lambda: History([1.5], [5])),
        ("values holds text", lambda: History([1], pd.Series(["a"]))),
        ("times must be numbers or datetimes.*parse text", lambda: History([1], [5], ["2011-11-01"])),
        ("times mixes", lambda: History([1, 1], [5, 6], [DAYS[0], DAYS[0].astimezone()])),
        (
            "times mixes datetimes and durations",
            lambda: History([1, 1], [5, 6], [DAYS[0], DAYS[0] - DAYS[1]]),
        ),
        ("times holds 9999.*not fit", lambda: History([1, 1], [5, 6], [NANOSECOND, datetime.datetime.max])),
        ("times holds 9999.*not fit", lambda: History([1, 1], [5, 6], [NANOSECOND, np.datetime64("9999")])),
        (f"before holds {2**60 + 1}.*not fit", lambda: LOG([1, 1], before=[2**60 + 1, np.inf])),
        ("times has dtype timedelta64; use a unit", lambda: History([1], [5], np.ones(1, int).view("m8"))),
        ("before holds a missing time", lambda: LOG([1], before=np.nan)),
        ("before holds a missing time", lambda: LOG([1], before=pd.NaT)),
        ("before holds datetimes.*times are numbers", lambda: LOG([1], before=DAYS[0])),
        (r"before has shape \(1,\), but owners has 2", lambda: LOG([1, 1], before=[1])),
        ("owners must be 1-D", lambda: LOG([[1]])),
        ("owners must be a sequence", lambda: LOG(1)),
        ("max_length must be at least 0", lambda: LOG([1], max_length=-1)),
    ],
)
def test_errors_name_the_argument(message, call):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()
