"""Inputs of every kind, right and wrong."""

import contextlib
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import host, on
from table_support import (
    SMALL,
    check_gradients,
    check_step,
    keyed,
    normal,
    ones,
    pooled,
    random_table,
    small_bags,
    snapshot,
)

from jagged import KeyedJaggedTensor
from optim import PER_ELEMENT, PER_ROW, SGD, Adagrad, Optimizer
from tbe import EmbeddingBagCollection, Table

IDS = {"f": [[3, 1], [], [1]]}


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64, np.uint8, np.int16, np.uint32, np.uint64])
@pytest.mark.parametrize("offset_dtype", [np.int32, np.int64])
def test_integers_of_any_width(device, index_dtype, offset_dtype):
    check_step(small_bags(device), device, IDS, index_dtype=index_dtype, offset_dtype=offset_dtype)


def strided(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def backwards(array):
    return array[::-1].copy()[::-1]


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def misaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def widened(array):
    return array.astype(np.float64) if array.dtype.kind == "f" else array


@pytest.mark.parametrize(
    "form",
    [strided, backwards, byte_swapped, misaligned, read_only, widened, np.asfortranarray, np.ndarray.tolist],
)
def test_host_arrays_in_any_form(device, form):
    rng = np.random.default_rng(0)
    arrays = {"values": np.array([3, 1, 1]), "weights": normal(rng, 3), "offsets": np.array([0, 2, 2, 3])}
    grad, results = normal(rng, 3, 2), []
    for convert in (np.copy, form):
        bags = small_bags(device)
        batch = KeyedJaggedTensor(["f"], **{name: convert(array) for name, array in arrays.items()})
        bags.update(batch, convert(grad) if device == "cpu" else on(device, grad))
        results.append((pooled(bags, batch).tolist(), snapshot(bags)))
    assert results[0] == results[1]


def test_views_and_float64_on_the_device(device):
    bags = small_bags(device, optimizer=SGD(lr=1.0))
    batch = KeyedJaggedTensor(
        ["f"],
        on(device, [3, 9, 1, 9])[::2],
        weights=on(device, [2.0, 9, 1, 9])[::2],
        offsets=on(device, [0, 9, 1, 9, 2])[::2],
    )
    bags.update(batch, on(device, [[1.0, 2.0], [3.0, 4.0]]).T)
    assert pooled(bags, batch).tolist() == [[8, 2], [0, -1]]


def test_a_gradient_needs_only_element_alignment(device):
    bags = EmbeddingBagCollection([Table("f", 2, 8, init="zeros")], optimizer=SGD(lr=1.0), device=device)
    bags.update(keyed(device, {"f": [[1]]}), on(device, np.arange(9), np.float32)[1:].reshape(1, 8))
    assert host(bags.weights("f"))[1].tolist() == [-1, -2, -3, -4, -5, -6, -7, -8]


def test_a_gradient_that_is_a_view_of_the_table_is_read_before_any_write(device):
    bags = small_bags(device, optimizer=SGD(lr=1.0))
    bags.update(keyed(device, {"f": [[3], [2], [1], [0]]}), bags.weights("f"))
    np.testing.assert_array_equal(host(bags.weights("f")), SMALL - SMALL[::-1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_ids_are_a_type_error(device, dtype):
    with pytest.raises(TypeError, match="float"):
        small_bags(device)(keyed(device, IDS, index_dtype=dtype))


def test_something_else_than_a_batch_is_a_type_error():
    with pytest.raises(TypeError, match="KeyedJaggedTensor"):
        small_bags("cpu")([[1, 2]])


def test_inputs_are_never_modified(device):
    bags = small_bags(device, bounds_check="ignore", pooling="mean")
    batch = keyed(device, {"f": [[3, -1, 9], [1, 0]]}, {"f": [[1, 2, 3], [4, 5]]})
    grad = on(device, [[5, -5], [0.1, 9]], np.float32)
    inputs = [batch.values(), batch.weights(), batch.offsets(), grad]
    before = [host(array).tobytes() for array in inputs]
    bags(batch)
    bags.sample_weight_gradients(batch, grad)
    bags.gradients(batch, grad, max_gradient=1.0)
    bags.update(batch, grad, max_gradient=1.0)
    assert [host(array).tobytes() for array in inputs] == before


@pytest.mark.parametrize("made_on_host", [False, True])
@pytest.mark.parametrize("bad", [4, -1, 2**32 + 1, -(2**63)])
def test_a_bad_id_is_named_and_stops_every_call_before_any_write(device, bad, made_on_host):
    tables = [Table("before", 9, 3), Table("t", 4, 2, features=["clicked"]), Table("after", 9, 2)]
    bags = EmbeddingBagCollection(tables, optimizer=Adagrad(), device=device)
    ids = {"after": [[0], [1], [8]], "clicked": [[1], [], [0, bad]], "before": [[8], [1], [2]]}
    weights = {key: [[1.0] * len(bag) for bag in lists] for key, lists in ids.items()}
    batch, grad = keyed("cpu" if made_on_host else device, ids, weights), ones(device, 3, 7)
    before = snapshot(bags)
    for call in (lambda batch, grad: bags(batch), bags.update, bags.gradients, bags.sample_weight_gradients):
        with pytest.raises(IndexError) as caught:
            call(batch, grad)
        assert all(part in str(caught.value) for part in ("clicked", "sample 2", str(bad), "4"))
    assert snapshot(bags) == before and bags.bounds_errors() == 0
    ids["clicked"][2][1] = 3
    check_step(bags, device, ids, weights)


def test_a_bad_id_for_a_frozen_table_stops_the_update_too(device):
    bags = EmbeddingBagCollection([Table("a", 4, 2), Table("b", 4, 2, trainable=False)], device=device)
    before = snapshot(bags)
    with pytest.raises(IndexError, match="'b'"):
        bags.update(keyed(device, {"a": [[1]], "b": [[4]]}), ones(device, 1, 4))
    assert snapshot(bags) == before


@pytest.mark.parametrize("made_on_host", [False, True])
@pytest.mark.parametrize("bad", [2**53 + 1, 2**64 - 1])
def test_an_unsigned_id_is_printed_as_it_is(device, bad, made_on_host):
    batch = keyed("cpu" if made_on_host else device, {"f": [[1, bad]]}, index_dtype=np.uint64)
    with pytest.raises(IndexError, match=str(bad)):
        small_bags(device)(batch)


@pytest.mark.parametrize("made_on_host", [False, True])
@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_ignored_ids_count_as_padding(device, pooling, made_on_host):
    tables = [random_table(name, 4, 3, pooling=pooling) for name in "fg"]
    bags = EmbeddingBagCollection(tables, bounds_check="ignore", device=device)
    ids = {"f": [[4, 1, 2], [-1], [2**32 + 3, 0]], "g": [[-1, 0], [], [3]]}
    batch = keyed("cpu" if made_on_host else device, ids)
    clean = {"f": [[1, 2], [], [0]], "g": [[0], [], [3]]}
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(pooled(bags, batch), pooled(bags, keyed(device, clean)))
        assert bags.bounds_errors() == 4
        check_gradients(bags, device, batch, clean, normal(np.random.default_rng(0), 3, 6))
        check_step(bags, device, ids)


def test_warn_skips_counts_and_warns(device):
    bags = small_bags(device, bounds_check="warn", pooling="mean", padding_idx=0)
    with pytest.warns(Warning, match="2"):
        assert pooled(bags, keyed(device, {"f": [[1, 4, -1, 0]]})).tolist() == [[2, 3]]
    with warnings.catch_warnings(action="error"):
        pooled(bags, keyed(device, IDS))
        assert bags.bounds_errors() == 2


def test_a_warning_made_an_error_leaves_the_tables_as_they_were():
    bags = small_bags("cpu", bounds_check="warn")
    before = snapshot(bags)
    with warnings.catch_warnings(action="error"), pytest.raises(Warning):
        bags.update(keyed("cpu", {"f": [[1, 4]]}), ones("cpu", 1, 2))
    assert snapshot(bags) == before


@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (6,), (2, 3), (1, 2), (3, 2, 1)])
def test_a_gradient_of_another_shape_changes_nothing(device, shape):
    bags = small_bags(device)
    before = snapshot(bags)
    with pytest.raises(ValueError, match=r"\(3, 2\)"):
        bags.update(keyed(device, IDS), ones(device, *shape))
    assert snapshot(bags) == before


def test_a_complex_gradient_is_a_type_error(device):
    with pytest.raises(TypeError, match="complex"):
        small_bags(device).update(keyed(device, IDS), on(device, np.ones((3, 2), np.complex64)))


def test_a_faulty_rule_on_a_later_table_changes_nothing(device):
    @dataclass
    class FailsLater(Optimizer):
        def rule(self, t, w, g):
            return w - g if t == 1 else w[0]

    bags = EmbeddingBagCollection([Table("a", 4, 2), Table("b", 4, 2, optimizer=FailsLater())], device=device)
    batch = keyed(device, {"a": [[1]], "b": [[1]]})
    bags.update(batch, ones(device, 1, 4))
    before = snapshot(bags)
    with pytest.raises(TypeError):
        bags.update(batch, ones(device, 1, 4))
    with pytest.raises(TypeError):
        bags.apply(bags.gradients(batch, ones(device, 1, 4)))
    assert snapshot(bags) == before


@pytest.mark.parametrize("layout", [{"s": PER_ELEMENT}, {"s": PER_ROW, "more": PER_ELEMENT}], ids=str)
def test_state_redeclared_after_construction_is_refused(device, layout):
    @dataclass
    class Changing(Optimizer):
        state = {"s": PER_ROW}

        def rule(self, t, w, g, *state):
            return w - g, *(s + 1 for s in state)

    bags, batch = small_bags(device, optimizer=Changing()), keyed(device, IDS)
    bags.update(batch, ones(device, 3, 2))
    before, Changing.state = snapshot(bags), layout
    with pytest.raises(ValueError, match="state"):
        bags.update(batch, ones(device, 3, 2))
    with pytest.raises(ValueError, match="state"):
        bags.apply(bags.gradients(batch, ones(device, 3, 2)))
    assert snapshot(bags) == before


def test_ids_changed_after_a_lookup_are_checked_again(device):
    bags, batch = small_bags(device), keyed(device, IDS)
    bags(batch)
    batch.values()[1] = 10**9
    with pytest.raises(IndexError, match=str(10**9)):
        bags.update(batch, ones(device, 3, 2))
    np.testing.assert_array_equal(host(bags.weights("f")), SMALL)


@pytest.mark.parametrize(
    "offsets", [[0, 2], [0, 4], [0, 3, 0], [0, 5, 3], [0, 2, 1, 3], [-1, 3], [1, 3]], ids=str
)
def test_offsets_that_do_not_fit_the_ids_are_a_value_error(device, offsets):
    bags = small_bags(device)
    before = snapshot(bags)
    for call in (bags, lambda batch: bags.update(batch, ones(device, len(offsets) - 1, 2))):
        with pytest.raises(ValueError, match="offsets"):
            call(KeyedJaggedTensor(["f"], on(device, [0, 1, 2]), offsets=on(device, offsets)))
    assert snapshot(bags) == before


WILD = st.integers(-2, 8) | st.sampled_from([-(2**63), -(2**31), 2**31, 2**40, 2**63 - 1])


@pytest.mark.parametrize("pooling", ["mean", "max"])
@given(values=st.lists(WILD, min_size=6, max_size=6), offsets=st.lists(WILD, min_size=5, max_size=5))
def test_arrays_overwritten_after_construction_never_lead_out_of_bounds(device, pooling, values, offsets):
    """The simulator faults on any stray access; on the CPU one would crash, or pool other numbers than 1."""
    tables = [Table(name, 4, 3, pooling=pooling, init=np.ones((4, 3), np.float32)) for name in "ab"]
    bags = EmbeddingBagCollection(tables, bounds_check="ignore", device=device)
    batch = keyed(device, {"a": [[0, 1], [2]], "b": [[3], [0, 1]]})
    if device == "cpu":
        batch.offsets().flags.writeable = True
    batch.values()[:] = on(device, values)
    batch.offsets()[:] = on(device, offsets)
    with contextlib.suppress(ValueError):
        assert np.isin(pooled(bags, batch).round(5), [0, 1]).all()
    with contextlib.suppress(ValueError):
        bags.update(batch, on(device, np.zeros((2, 6), np.float32)))
    assert all((host(bags.weights(name)) == 1).all() for name in "ab")


def test_a_cuda_batch_for_a_cpu_collection_names_the_fix():
    with pytest.raises(ValueError, match=r"\.to\("):
        small_bags("cpu")(keyed("cuda", IDS))


@pytest.mark.parametrize(("device", "other"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_gradient_on_another_device_is_refused(device, other):
    with pytest.raises(ValueError, match="cuda"):
        small_bags(device).update(keyed(device, IDS), ones(other, 3, 2))
