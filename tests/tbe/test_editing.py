"""Tables that change other than by a step, how their rows start, and gradients that are not finite."""

import copy
import dataclasses

import numpy as np
import pytest
import scipy.stats
from stream_support import everything, stream_bags
from support import host, on
from table_support import (
    assert_close,
    keyed,
    normal,
    ones,
    random_table,
    small_bags,
    snapshot,
    state_of,
    weights_of,
)

import tbe
from jagged import Hasher, IdMap, Vocabulary
from optim import FTRL, SGD, Adam, PartialRowwiseAdam, SparseGradient
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table, reference

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def step(bags, seed, ids=(0, 2, 3)):
    names = [table.name for table in bags.tables]
    grad = normal(np.random.default_rng(seed), len(ids), 3 * len(names))
    bags.update(keyed(bags.device, {name: [[id_] for id_ in ids] for name in names}), on(bags.device, grad))
    return grad


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_grown_table_trains_like_one_that_was_always_large(device, dtype):
    table = random_table("f", 4, 3, dtype=dtype)
    large = dataclasses.replace(table, num_embeddings=9, init=np.pad(table.init, [(0, 5), (0, 0)]))
    bags, twin = (
        EmbeddingBagCollection([t], optimizer=Adam(), seed=1, device=device) for t in (table, large)
    )
    for seed in range(3):
        step(bags, seed), step(twin, seed)
    old, before = bags.weights("f"), weights_of(bags)["f"]
    bags.resize("f", 9)
    new = weights_of(bags)["f"][4:]
    assert bags.tables[0].num_embeddings == 9 and abs(new).max() < 0.34 and len(np.unique(new, axis=0)) == 5
    twin.weights("f")[4:] = bags.weights("f")[4:]
    step(bags, 3, [0, 8]), step(twin, 3, [0, 8])
    assert snapshot(bags) == snapshot(twin)
    assert_close(old, before, 0)


def test_an_extended_vocabulary_keeps_what_its_ids_learned(device):
    words = Vocabulary(["fig", "pear"])
    bags = EmbeddingCollection([Table("f", 3, 3)], encoders={"f": words}, device=device)
    before, more = host(bags(bags.encode({"f": ["fig", "pear"]}))["f"].values()), words.extend(["lime"] * 9)
    bags.resize("f", len(more), encoder=more)
    after = bags(bags.encode({"f": ["fig", "pear", "lime"]}))["f"].values()
    assert bags.encoder("f") is more
    assert_close(after, [*before, weights_of(bags)["f"][3]], 0)


BAD_EDITS = [
    (lambda b: b.resize("item", 6), ValueError, "'history'.*cannot shrink to 6; make"),
    (lambda b: b.resize("item", 8.0), TypeError, "'item': num_embeddings"),
    (lambda b: b.resize("typo", 8), KeyError, "no table 'typo'"),
    (lambda b: b.resize("zip", 8, encoder=Hasher(9)), ValueError, "'zip'.*needs 9 rows"),
    (lambda b: b.resize("zip", 8, encoder=len), TypeError, "must be a Vocabulary"),
    (lambda b: b.resize("zip", 8, encoder=Hasher(8)), ValueError, "'zip'.*cannot follow"),
    (lambda b: b.resize("shop", 8, encoder=Vocabulary(["7"])), ValueError, "'shop'.*different kinds"),
    (lambda b: b.resize("user", 8, encoder=IdMap(8)), ValueError, "'user'.*knows none"),
    (lambda b: b.reset_rows("zip", [0, 4]), IndexError, "row 4 is outside table 'zip'"),
    (lambda b: b.reset_rows("zip", [-1, 0]), IndexError, "row -1"),
    (lambda b: b.reset_rows("zip", [True]), TypeError, "must be integers"),
    (lambda b: b.set_optimizer("zip", SGD), TypeError, "instance of optim.Optimizer"),
]


def test_a_failed_edit_changes_nothing(device):
    bags = stream_bags(device)
    bags.encode({"user": [5]}, features=["user"], admit=True)
    before = everything(bags), bags.tables
    for edit, error, message in BAD_EDITS:
        with pytest.raises(error, match=message):
            edit(bags)
        assert (everything(bags), bags.tables) == before


def test_a_table_cannot_grow_past_memory():
    bags = small_bags("cpu")
    with pytest.raises(MemoryError, match="growing table 'f'"):
        bags.resize("f", 2**46)
    assert bags.weights("f").shape == (4, 2)


def test_quantized_and_read_only_tables_refuse_edits(tmp_path):
    small_bags("cpu").save(tmp_path / "m")
    mapped = tbe.load(tmp_path / "m", mmap_mode="r")
    for bags, error in ((mapped, ValueError), (tbe.quantize(mapped, 8), TypeError)):
        for name, argument in (("resize", 9), ("reset_rows", [1]), ("set_optimizer", Adam())):
            with pytest.raises(error, match="read-only|inference only"):
                getattr(bags, name)("f", argument)


def test_reset_rows_draws_them_afresh_and_zeroes_their_state(device):
    table = Table("f", 4, 3, init=np.full((4, 3), 9), init_scale=0.25)
    bags = EmbeddingBagCollection([table], optimizer=PartialRowwiseAdam(), seed=0, device=device)
    step(bags, 0)
    before, state, twin = weights_of(bags)["f"], state_of(bags, "f"), copy.deepcopy(bags)
    bags.reset_rows("f", on(device, [3, 0, 3], np.int32))
    bags.reset_rows("f", [])
    twin.reset_rows(table, [0, 3])
    after = weights_of(bags)["f"]
    assert (after[1:3] == before[1:3]).all() and abs(after[::3]).max() <= 0.25
    assert len(np.unique(after[::3])) == 6 and snapshot(bags) == snapshot(twin) and bags.step == 1
    for key, array in state.items():
        assert array[::3].all()
        array[::3] = 0
        np.testing.assert_array_equal(host(bags.state("f")[key]), array)
    step(bags, 1)
    bags.reset_rows("f", [0, 3])
    assert (weights_of(bags)["f"][::3] != after[::3]).all()


def test_a_new_optimizer_starts_at_t_1_while_other_tables_go_on(device, tmp_path):
    adam, tables = Adam(lr=0.01), [random_table("a", 4, 3), random_table("b", 4, 3)]
    bags = EmbeddingBagCollection(tables, optimizer=adam, device=device)
    step(bags, 0), step(bags, 1)
    bags.set_optimizer("a", adam)
    assert not any(array.any() for array in state_of(bags, "a").values())
    for t in (1, 2):
        weights, states = weights_of(bags), {name: state_of(bags, name) for name in "ab"}
        ids = {name: [[0], [2], [3]] for name in "ab"}
        gradients = reference.gradients(tables, weights, ids, step(bags, t + 1))
        for name, lag in (("a", 0), ("b", 2)):
            reference.update(adam, t + lag, weights[name], states[name], gradients[name])
            assert_close(bags.weights(name), weights[name], 1e-6)
        bags.save(tmp_path / "m")
        bags = copy.deepcopy(tbe.load(tmp_path / "m", device=device))


def test_adams_first_step_on_rows_that_sgd_trained_is_its_rate(device):
    bags = EmbeddingBagCollection([random_table("f", 4, 3)], optimizer=SGD(), device=device)
    for seed in range(5):
        step(bags, seed)
    bags.set_optimizer("f", Adam(lr=0.01))
    before, grad = weights_of(bags)["f"], step(bags, 5)
    assert_close((before - weights_of(bags)["f"])[[0, 2, 3]], 0.01 * np.sign(grad), 1e-6)


def test_no_optimizer_freezes_a_table_and_another_thaws_it(device):
    bags = EmbeddingBagCollection([random_table("f", 4, 3)], optimizer=Adam(), device=device)
    before = weights_of(bags)["f"]
    bags.set_optimizer("f", None)
    step(bags, 0)
    assert bags.optimizer("f") is None and bags.state("f") == {} and not bags.tables[0].trainable
    assert_close(bags.weights("f"), before, 0)
    bags.set_optimizer("f", SGD(lr=0.5))
    before[[0, 2, 3]] -= 0.5 * step(bags, 1)
    assert_close(bags.weights("f"), before, 1e-6)


@pytest.mark.parametrize("scale", [None, 0.5])
@pytest.mark.parametrize("init", ["uniform", "normal"])
def test_first_grown_and_reset_rows_have_the_scale_of_init(init, scale, tmp_path):
    table = Table("f", 2500, 16, init=init, init_scale=scale)
    EmbeddingBagCollection([table], seed=3).save(tmp_path / "m")
    bags = tbe.load(tmp_path / "m")
    first = weights_of(bags)["f"]
    np.testing.assert_array_equal(
        weights_of(EmbeddingBagCollection([table], seed=3, device="cuda"))["f"], first
    )
    bags.resize("f", 10_000)
    bags.reset_rows("f", range(2500))
    for rows, size in ((first, 0.02), (bags.weights("f")[:2500], 0.01), (bags.weights("f")[2500:], 0.01)):
        values = rows.ravel() / (scale or size)
        assert (
            scipy.stats.kstest(values, *{"normal": ["norm"], "uniform": ["uniform", (-1, 2)]}[init]).pvalue
            > 1e-3
        )


@pytest.mark.parametrize("scale", [-1, np.nan, np.inf, "1", True])
def test_init_scale_must_be_a_finite_size(scale):
    with pytest.raises((TypeError, ValueError), match="table 'f': init_scale"):
        Table("f", 2, 2, init_scale=scale)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_check_finite_refuses_a_step_before_any_write(device, bad, tmp_path):
    tables, ids = [random_table("a", 4, 3), random_table("b", 4, 3)], {"a": [[1]], "b": [[2]]}
    EmbeddingBagCollection(tables, optimizer=Adam(), check_finite=True).save(tmp_path / "m")
    bags, grad = tbe.load(tmp_path / "m", device=device), on(device, [[1, 1, 1, 1, 1, bad]], "f4")
    sequences = EmbeddingCollection(tables, check_finite=True, device=device)
    before, batch = (snapshot(bags), snapshot(sequences)), keyed(device, ids)
    for call in (
        lambda: bags.update(batch, grad, max_gradient=1.0),
        lambda: bags.update(batch, {"b": grad[:, 3:]}),
        lambda: bags.update(keyed(device, ids, {"a": [[1]], "b": [[bad]]}), ones(device, 1, 6)),
        lambda: bags.apply({"b": SparseGradient(on(device, [2]), grad[:, 3:])}),
        lambda: sequences.update(batch, {"a": grad[:, :3], "b": grad[:, 3:]}),
    ):
        with pytest.raises(ValueError, match="NaN|finite"):
            call()
        assert (snapshot(bags), snapshot(sequences)) == before
    bags.update(batch, ones(device, 1, 6))
    assert bags.step == 1


def test_ftrl_warms_up_from_a_rate_of_zero(device):
    bags = EmbeddingBagCollection([random_table("f", 4, 3)], optimizer=FTRL(lr=0), device=device)
    before = weights_of(bags)["f"]
    step(bags, 0)
    assert_close(bags.weights("f"), before, 0)
    bags.optimizer("f").lr = 0.1
    step(bags, 1)
    assert np.isfinite(after := weights_of(bags)["f"]).all() and (after[0] != before[0]).all()
