"""`minimize` equals a lookup, PyTorch's gradient in float64, and `update`."""

import copy
import inspect
import math
import signal
from functools import partial

import numpy as np
import pytest
from loss_cases import DIMS, LOSSES, autograd
from numba.core import event
from optimizer_cases import CASES
from support import host, on
from table_support import keyed, random_ids, random_table, random_weights, snapshot, weights_of

import jagged
from jagged import KeyedJaggedTensor, Vocabulary
from optim import SGD, Adam, rowmath
from optim.rowmath import dot, log, norm, softplus
from tbe import EmbeddingBagCollection, Table

BPR = LOSSES["bpr"]
IDS = {"user": [0, 1, 1], "liked": [2, 3, 2], "other": [4, 2, 5]}


def collection(device="cpu", optimizer=None, items=None, **options):
    """It has the outputs of `DIMS`, and small rows. `items` are options of the table of items."""
    tables = [
        random_table("user", 9, 6),
        random_table("tag", 5, 19, pooling="mean"),
        random_table("items", 7, 6, features=["liked", "other"], **items or {}),
        random_table("user_bias", 9, 1),
        random_table("item_bias", 7, 1),
    ]
    optimizer = optimizer or SGD(lr=0.1)
    bags = EmbeddingBagCollection(tables, optimizer=optimizer, device=device, seed=0, **options)
    for table in tables:
        weights = bags.weights(table)
        weights[...] = on(device, 0.4 * host(weights).astype("f4"), weights.dtype)
    return bags


def random_bags(bags, samples, seed=0):
    ids = random_ids(np.random.default_rng(seed), bags.tables, samples, longest=3)
    ids["user"] = [bag or [0] for bag in ids["user"]]  # TransE divides by its norm.
    return ids


def check_minimize(bags, case, batch, tolerance=2e-5, **options):
    twin = copy.deepcopy(bags)
    pooled = twin(batch)
    arrays = case.arrays(np.random.default_rng(1), len(pooled.values()))
    expected, gradients = autograd(case.loss, {key: host(pooled[key]) for key in DIMS}, arrays)
    twin.update(batch, {key: on(bags.device, g, np.float32) for key, g in gradients.items()}, **options)

    losses = bags.minimize(case.ours(), batch, *arrays, **options)
    assert type(losses) is type(pooled.values()) and losses.dtype == np.float32
    np.testing.assert_allclose(host(losses), expected, rtol=1e-5, atol=1e-5)
    assert bags.step == twin.step
    for name, weights in weights_of(twin).items():
        np.testing.assert_allclose(weights_of(bags)[name], weights, rtol=tolerance, atol=tolerance)
        for key, state in twin.state(name).items():
            np.testing.assert_allclose(host(bags.state(name)[key]), host(state), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("case", LOSSES.values(), ids=LOSSES)
def test_each_loss_takes_pytorchs_step(device, case):
    bags = collection(device)
    check_minimize(bags, case, keyed(device, random_bags(bags, 40 if device == "cpu" else 3)))


@pytest.mark.parametrize("optimizer", CASES.values(), ids=CASES)
def test_every_optimizer_takes_its_step(optimizer):
    bags = collection(optimizer=optimizer.optimizer())
    for seed in range(2):
        check_minimize(bags, BPR, keyed("cpu", random_bags(bags, 8, seed)), tolerance=1e-4)


@pytest.mark.parametrize(
    ("items", "tolerance"),
    [
        ({"pooling": "mean", "padding_idx": 2}, 2e-5),
        ({"pooling": "max"}, 2e-5),
        ({"dtype": "float16"}, 2**-10),
        ({"dtype": "bfloat16"}, 2**-7),
        ({"trainable": False}, 2e-5),
    ],
    ids=str,
)
def test_every_kind_of_table_takes_its_step(device, items, tolerance):
    bags = collection(device, items=items)
    check_minimize(bags, BPR, keyed(device, random_bags(bags, 4)), tolerance)


def test_weights_int32_ids_and_a_clamp(device):
    bags = collection(device)
    ids = random_bags(bags, 4)
    batch = keyed(device, ids, random_weights(np.random.default_rng(2), ids), np.int32, np.int32)
    check_minimize(bags, BPR, batch, max_gradient=0.1)


@pytest.mark.parametrize("max_gradient", [None, 0.1])
def test_shared_bags(device, max_gradient):
    bags = collection(device)
    stored = KeyedJaggedTensor.from_lists(random_bags(bags, 3))
    inverse = np.random.default_rng(3).integers(3, size=(len(stored.keys()), 5))
    batch = KeyedJaggedTensor(
        stored.keys(), stored.values(), lengths=stored.lengths(), inverse_indices=(stored.keys(), inverse)
    )
    check_minimize(bags, LOSSES["squared-error"], batch.to(device), max_gradient=max_gradient)


def bpr(rows):
    return softplus(dot(rows["user"], rows["other"] - rows["liked"]))


def test_the_loss_sees_float32_whatever_the_output_dtype():
    exact, rounding = collection(), collection(output_dtype="bfloat16")
    assert exact.minimize(bpr, IDS).tolist() == rounding.minimize(bpr, IDS).tolist()
    assert snapshot(exact) == snapshot(rounding)


def test_outputs_that_are_not_read_take_no_part():
    bags, fresh = collection(optimizer=Adam(weight_decay=0.5)), collection(optimizer=Adam(weight_decay=0.5))
    for _ in range(3):
        bags.minimize(lambda rows: norm(rows["user"]) * ("tag" in rows), {"user": [0], "tag": [99]})
    for either in (bags, fresh):  # So the other tables' t is still 1.
        either.minimize(lambda rows: norm(rows["tag"]), {"tag": [1]})
    np.testing.assert_array_equal(bags.weights("tag"), fresh.weights("tag"))


def test_a_feature_of_two_tables_and_a_loop_over_all_outputs():
    tables = [Table(name, 2, 2, features=["id"], init=np.ones((2, 2))) for name in "ab"]
    bags = EmbeddingBagCollection(tables, optimizer=SGD(lr=0.25))
    assert bags.minimize(lambda rows: rowmath.sum(math.prod(rows.values())), {"id": [1]}).tolist() == [2]
    bags.minimize(lambda rows: rowmath.sum(rows["id@b"]), {"id": [0]})
    assert [bags.weights(name)[:, 0].tolist() for name in "ab"] == [[1, 0.75], [0.75, 0.75]]


def test_raw_ids_must_be_encoded():
    users = Vocabulary([2, 1])
    bags = EmbeddingBagCollection([Table("user", len(users), 6)], encoders={"user": users})
    with pytest.raises(ValueError, match="encode"):
        bags.minimize(lambda rows: norm(rows["user"]), {"user": [1]})
    assert bags.minimize(lambda rows: norm(rows["user"]), bags.encode({"user": [7]})).tolist() == [0]


def test_an_empty_batch_is_a_step_that_changes_no_row(device):
    bags = collection(device)
    before = snapshot(bags)
    losses = bags.minimize(lambda rows, x: x * bpr(rows), dict.fromkeys(IDS, np.zeros(0, int)), [])
    assert losses.shape == (0,) and snapshot(bags) == {**before, "step": 1}


def test_arrays_may_come_in_any_form(device):
    def loss(rows, scale, row):
        return scale * dot(rows["user"], row)

    bags = collection(device, SGD(lr=0))
    user = host(bags(IDS, features=["user"])["user"])
    row = np.arange(18).reshape(3, 6)
    misaligned = on(device, np.r_[0, row.ravel()], "f4")[1:].reshape(3, 6)
    for scale, given in [
        (2, row.tolist()),
        (np.array(2.0), np.asfortranarray(row, "f8")),
        (on(device, [2], "f4").sum(), misaligned),
        (np.full(6, 2, "u1")[::2], on(device, row, "f2")),
    ]:
        losses = bags.minimize(loss, IDS, scale, given)
        np.testing.assert_allclose(host(losses), 2 * (user * row).sum(axis=1), rtol=1e-5)
    assert host(misaligned).tolist() == row.tolist()


def test_numbers_take_effect_at_once_and_compile_nothing():
    def loss(rows, shift):
        return weight * bpr(rows) + shift

    bags = collection(optimizer=SGD(lr=0))
    weight = 1.0
    plain = bags.minimize(loss, IDS, 0)
    with event.install_recorder("numba:compile") as compiled:
        for weight, shift in [(0, 1), (2, 2), (np.float32(0.5), -3.5)]:
            np.testing.assert_allclose(bags.minimize(loss, IDS, shift), weight * plain + shift, rtol=1e-6)
    assert not compiled.buffer


def test_the_same_bits_at_any_thread_count(threads):
    results = []
    for count in (1, 3):
        threads(count)
        bags = collection()
        batch = keyed("cpu", random_bags(bags, 500))
        losses = bags.minimize(LOSSES["branches"].ours(), batch, np.linspace(-2, 2, 500))
        results.append((losses.tobytes(), snapshot(bags)))
    assert results[0] == results[1]


@pytest.mark.parametrize("name", LOSSES)
def test_a_gpu_agrees_with_the_cpu_and_is_read_once(name):
    bags = collection()
    on_gpu = collection("cuda")
    ids = random_bags(bags, 5, seed=4)
    arrays = LOSSES[name].arrays(np.random.default_rng(0), 5)
    expected = bags.minimize(LOSSES[name].ours(), keyed("cpu", ids), *arrays)
    with jagged.count_device_calls() as counts:
        losses = on_gpu.minimize(LOSSES[name].ours(), keyed("cpu", ids), *arrays)
    assert counts.reads == 1
    np.testing.assert_allclose(host(losses), expected, rtol=1e-5, atol=1e-6)
    for table, weights in weights_of(bags).items():
        np.testing.assert_allclose(weights_of(on_gpu)[table], weights, atol=1e-5)


def test_bad_ids_are_refused_or_counted_once(device):
    def loss(rows):
        return log(norm(rows["user"]) + floor)

    bags = collection(device)
    before = snapshot(bags)
    for floor in (0, 1):  # noqa: B007  (Without it, the row of zeros also gives an infinite loss.)
        with pytest.raises(IndexError, match="id 9 is outside"):
            bags.minimize(loss, {"user": [0, 9]})
    assert snapshot(bags) == before
    bags = collection(device, bounds_check="ignore")
    assert host(bags.minimize(loss, {"user": [0, 9]}))[1] == 0
    assert bags.bounds_errors() == 1


@pytest.mark.parametrize(
    ("loss", "values"),
    [
        (lambda rows, x: (bpr(rows) - x) ** 2, [1, np.nan, 1]),
        (lambda rows, x: rowmath.sqrt(x * bpr(rows)), [1, 0, 1]),
        (lambda rows, x: log(x * bpr(rows)), [1, -1, 1]),
    ],
    ids=["both", "only-the-gradient", "only-the-loss"],
)
def test_what_is_not_finite_is_refused(device, loss, values):
    bags = collection(device, Adam())
    before = snapshot(bags)
    with pytest.raises(ValueError, match="not finite for 1 sample.* sample 1,"):
        bags.minimize(loss, IDS, values)
    assert snapshot(bags) == before


def test_without_the_check_a_nan_goes_through():
    bags = collection(check_finite=False)
    losses = bags.minimize(lambda rows, x: x * bpr(rows), IDS, [np.nan, 1, 1])
    assert np.isnan(losses).tolist() == [True, False, False] and np.isnan(bags.weights("user")[0]).all()


FIXED_ROW = np.ones(6)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda rows: norm(rows["movie"]), "no output 'movie'; the outputs are 'user', 'tag'"),
        (lambda rows: dot(rows["user"], rows["tag"]), "unequal dims, 6 and 19"),
        (lambda rows: dot(rows["user"], rows["user_bias"]), r"6 and 1.*sum\(row\)"),
        (lambda rows: rows["user"] * rows["liked"], "one value, but returned a row of 6"),
        (lambda rows: (bpr(rows), 1), "one value, but returned a tuple"),
        (lambda rows: None, "returned nothing"),
        (lambda rows: rows["user"][0], "use operators and optim.rowmath"),
        (lambda rows: math.exp(norm(rows["user"])), "use operators and optim.rowmath"),
        (lambda rows: dot(rows["user"], FIXED_ROW), r"shape \(6,\) is not one of the function's arguments"),
        (lambda rows, stars: bpr(rows), "stars"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda loss: loss, partial], ids=["plain", "partial"])
def test_a_faulty_loss_is_named_and_quoted(loss, message, wrap):
    bags = collection()
    before = snapshot(bags)
    with pytest.raises(TypeError, match=message) as caught:
        bags.minimize(wrap(loss), IDS)
    assert inspect.getsource(loss).strip() in str(caught.value)
    assert snapshot(bags) == before


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([1.0, 2.0], r"arrays\[1\] has length 2, but the batch has 3 samples"),
        (np.ones((1, 1)), "has length 1"),
        (np.ones((3, 2, 2)), r"\(3, 2, 2\)"),
        (np.ones((3, 0)), r"\(3, 0\)"),
        (["a", "b", "c"], "real numbers"),
        (None, "real numbers"),
        (np.ma.masked_equal([1, 2, 3], 2), "masked"),
        (np.arange(3) + 2**24, "would round to float32"),
    ],
)
def test_a_faulty_array_is_named(array, message):
    bags = collection()
    before = snapshot(bags)
    with pytest.raises((TypeError, ValueError), match=message):
        bags.minimize(lambda rows, a, b: a * b * bpr(rows), IDS, 1, array)
    assert snapshot(bags) == before


def test_a_loss_must_be_a_function_that_reads_rows():
    with pytest.raises(TypeError, match="loss must be a function"):
        collection().minimize(IDS, bpr)
    with pytest.raises(ValueError, match="reads none"):
        collection().minimize(lambda rows, x: x * x, IDS, [1, 2, 3])


def test_ctrl_c_while_the_loss_runs_leaves_no_trace():
    def loss(rows):
        signal.raise_signal(signal.SIGINT)

    bags = collection()
    before = snapshot(bags)
    with pytest.raises(KeyboardInterrupt):
        bags.minimize(loss, IDS)
    assert snapshot(bags) == before
    bags.minimize(bpr, IDS)


def test_clip_passes_the_whole_gradient_at_its_bounds(device):
    table = Table("a", 1, 4, init=[[-1, 0, 1, 2]])
    bags = EmbeddingBagCollection([table], optimizer=SGD(lr=1), device=device)
    bags.minimize(lambda rows: rowmath.sum(rowmath.clip(rows["a"], 0, 1)), {"a": [0]})
    assert host(bags.weights("a")).tolist() == [[-1, -1, 0, 2]]


def test_a_nan_weight_that_reaches_no_loss_is_named():
    bags = EmbeddingBagCollection([Table("a", 3, 4)])
    batch = KeyedJaggedTensor(["a", "c"], [1, 2], [1, np.nan], lengths=[1, 1])
    with pytest.raises(ValueError, match="the batch's weights"):
        bags.minimize(lambda rows: rowmath.sum(rows["a"]), batch)
