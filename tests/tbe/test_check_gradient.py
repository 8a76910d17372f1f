"""`tbe.check_gradient` passes right gradients, and says what is wrong with the others."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import host, on

from jagged import KeyedTensor
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table, check_gradient

KEYS = ["user", "liked", "other"]
CALLS = itertools.count()


def outputs_of(samples, dim=8, size=0.3, seed=0):
    rng = np.random.default_rng(seed)
    return {key: size * rng.standard_normal((samples, dim), np.float32) for key in KEYS}


def bpr(rows):
    margin = (rows["user"] * (rows["other"] - rows["liked"])).sum(axis=1)
    return np.logaddexp(0, margin).sum() + 0.01 * (rows["user"] ** 2).sum()


def bpr_gradient(rows):
    user, difference = rows["user"], rows["other"] - rows["liked"]
    slope = 0.5 + 0.5 * np.tanh((user * difference).sum(axis=1, keepdims=True) / 2)
    return {"user": slope * difference + 0.02 * user, "liked": -slope * user, "other": slope * user}


SIZES = st.sampled_from([1e-3, 0.03, 1.0])


@given(samples=st.sampled_from([1, 7, 2000]), size=SIZES, seed=st.integers(0, 99))
def test_a_right_gradient_passes_and_each_mistake_is_named(samples, size, seed):
    outputs = outputs_of(samples, size=size, seed=seed)
    right = bpr_gradient(outputs)
    check_gradient(bpr, outputs, right)
    for key, wrong, words in [
        ("liked", -right["liked"], "has the wrong sign$"),
        ("other", 2 * right["other"], "is off by a constant factor: it is 2 times"),
        ("other", -0.5 * right["other"], "has the wrong sign, and .* factor: it is -0.5 times"),
        ("user", right["user"] - 0.02 * outputs["user"], "does not match"),
        ("liked", 0 * right["liked"], "is zero"),
    ]:
        with pytest.raises(ValueError, match=f"^the gradient of '{key}' {words}") as caught:
            check_gradient(bpr, outputs, {**right, key: wrong})
        assert [name for name in KEYS if name in str(caught.value)] == [key]


def test_one_wrong_element_of_a_large_batch_is_found_in_few_calls():
    calls = []
    outputs = outputs_of(4096, 32)
    gradient = bpr_gradient(outputs)
    gradient["other"][1234, 5] += 0.5
    with pytest.raises(ValueError, match="^the gradient of 'other' does not match"):
        check_gradient(lambda rows: calls.append(1) or bpr(rows), outputs, gradient)
    assert len(calls) <= 3 + 14 * len(KEYS)


def test_a_mean_in_place_of_a_sum_is_pointed_out():
    outputs = outputs_of(50)
    with pytest.raises(ValueError, match="50 times the true one, as if a sum .* mean"):
        check_gradient(lambda rows: bpr(rows) / 50, outputs, bpr_gradient(outputs))


@given(size=SIZES, seed=st.integers(0, 99))
def test_kinks_raise_no_false_alarm_and_hide_no_mistake(size, seed):
    def loss(rows):
        return np.abs(rows["user"]).sum() + np.maximum(rows["liked"], 0).sum()

    outputs = outputs_of(500, size=size, seed=seed)
    for array in outputs.values():
        array[::3] = 0
    right = {"user": np.sign(outputs["user"]), "liked": outputs["liked"] >= 0, "other": 0 * outputs["other"]}
    check_gradient(loss, outputs, right)
    with pytest.raises(ValueError, match="'user' does not match"):
        check_gradient(loss, outputs, {"user": right["user"] * (outputs["other"] > 0)})
    with pytest.raises(ValueError, match="'other' must be zero"):
        check_gradient(loss, outputs, {"other": right["user"]})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_takes_what_a_lookup_gives_and_update_takes(device, dtype):
    tables = [Table("user", 9, 4), Table("item", 9, 4, features=["liked", "other"])]
    bags = EmbeddingBagCollection(tables, device=device, output_dtype=dtype, seed=0)
    pooled = bags({key: np.arange(i, i + 5) for i, key in enumerate(KEYS)})
    parts = bpr_gradient({key: host(pooled[key]).astype("f4") for key in KEYS})
    flat = np.hstack(list(parts.values())).astype(pooled.values().dtype)
    keyed = KeyedTensor(KEYS, [4, 4, 4], on(device, flat))
    for gradient in (on(device, flat), on(device, flat.reshape(5, 3, 4)), keyed, {"liked": parts["liked"]}):
        check_gradient(bpr, pooled, gradient)
    with pytest.raises(ValueError, match="'user' has the wrong sign; .*'liked' has the wrong sign"):
        check_gradient(bpr, pooled, on(device, -flat))


def test_it_takes_a_row_for_each_id():
    rows = EmbeddingCollection([Table("a", 9, 4)], seed=0)({"a": np.array([[1, 2], [3, 4]])})
    check_gradient(lambda rows: (rows["a"] ** 3).sum(), rows, {"a": 3 * rows["a"].values() ** 2})


OUTPUTS = outputs_of(3)
RIGHT = bpr_gradient(OUTPUTS)


@pytest.mark.parametrize(
    ("loss", "gradient", "message"),
    [
        (bpr, {"movie": RIGHT["user"]}, "'movie'"),
        (bpr, {"user": RIGHT["user"][:2]}, r"'user' must have the shape \(3, 8\)"),
        (bpr, np.ones((3, 8)), r"shape \(3, 8\)"),
        (bpr, {}, "nothing to check"),
        (bpr, {"user": np.nan * RIGHT["user"]}, "'user' is not finite"),
        (lambda rows: rows["user"].sum(axis=1), RIGHT, "one number"),
        (lambda rows: np.float32(bpr(rows)), RIGHT, "float64"),
        (lambda rows: np.nan, RIGHT, "the loss is nan"),
        (lambda rows: bpr(rows) + next(CALLS), RIGHT, "two results"),
    ],
)
def test_what_cannot_be_checked_is_refused(loss, gradient, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_gradient(loss, OUTPUTS, gradient)


def test_a_loss_that_rounds_to_float32_inside_is_named():
    rows = {"a": np.random.default_rng(0).standard_normal((4, 3), np.float32)}
    with pytest.raises(TypeError, match="float64"):
        check_gradient(lambda r: float((r["a"].astype("f4") ** 2).sum()), rows, {"a": 2 * rows["a"]})
