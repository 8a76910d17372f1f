"""JAX's arrays go in as they are, and a KeyedTensor goes through its transformations."""

import pickle

import numpy as np
import pytest
from support import host, run_python

from jagged import KeyedJaggedTensor, KeyedTensor
from optim import SGD
from optim.rowmath import sum as row_sum
from tbe import EmbeddingBagCollection, Table

jax = pytest.importorskip("jax")
jnp = jax.numpy

LR = 0.5
RNG = np.random.default_rng(0)
START = {name: RNG.normal(size=(6, 4)).astype(np.float32) for name in "ab"}
IDS = {"a": np.array([1, 4, 1]), "b": np.array([[0, 5], [5, 5], [2, 3]])}
TARGET = RNG.normal(size=3).astype(np.float32)


@pytest.fixture(autouse=True)
def jax_on_the_host():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def collection(device="cpu", **options):
    tables = [Table(name, 6, 4, init=rows) for name, rows in START.items()]
    return EmbeddingBagCollection(tables, optimizer=SGD(lr=LR), device=device, **options)


def loss(pooled):
    return jnp.sum((jnp.sum(pooled["a"] * pooled["b"], axis=1) - TARGET) ** 2)


def assert_took_the_step(bags):
    """The oracle is JAX alone, which differentiates through the whole tables."""
    grads = jax.grad(lambda t: loss({"a": t["a"][IDS["a"]], "b": t["b"][IDS["b"]].sum(1)}))(START)
    for name, rows in START.items():
        np.testing.assert_allclose(host(bags.weights(name)), rows - LR * grads[name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_the_gradient_of_a_lookup_goes_straight_into_update(device, wrap):
    bags = collection(device)
    grad = wrap(jax.grad(loss))(bags(IDS))
    assert (type(grad), grad.keys(), grad.device()) == (KeyedTensor, ["a", "b"], device)
    bags.update(IDS, grad)
    assert_took_the_step(bags)


def test_jax_on_a_gpu_trains_cuda_tables_and_cpu_tables(device):
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX on a GPU")
    bags = collection(device)
    with jax.default_device(jax.devices("gpu")[0]):
        bags.update(IDS, jax.jit(jax.grad(loss))(bags(IDS)))
    assert_took_the_step(bags)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("form", [KeyedTensor.values, KeyedTensor.to_dict])
def test_jax_arrays_are_ids_and_gradients(x64, form):
    bags = collection()
    with jax.enable_x64(x64):
        ids = jax.tree.map(jnp.asarray, IDS)
    bags.update(ids, form(jax.grad(loss)(bags(ids))))
    assert_took_the_step(bags)


def test_a_batch_is_built_of_jax_arrays():
    values = jnp.concatenate([IDS["a"], IDS["b"].ravel()])
    batch = KeyedJaggedTensor(["a", "b"], values, lengths=jnp.array([1, 1, 1, 2, 2, 2]), weights=jnp.ones(9))
    bags = collection()
    bags.apply(bags.gradients(batch, jax.grad(loss)(bags(batch))))
    assert_took_the_step(bags)


def test_minimize_takes_jax_arrays():
    def error(rows, target, scale):
        return scale * (row_sum(rows["a"] * rows["b"]) - target) ** 2

    bags = collection()
    bags.minimize(error, jax.tree.map(jnp.asarray, IDS), jnp.asarray(TARGET), jnp.float32(1))
    assert_took_the_step(bags)


def test_a_gradient_that_is_not_finite_changes_nothing():
    bags = collection()
    with pytest.raises(ValueError, match="'b'"):
        bags.update(IDS, jax.grad(lambda pooled: jnp.sum(pooled["b"] * jnp.inf))(bags(IDS)))
    np.testing.assert_array_equal(bags.weights("b"), START["b"])


def test_a_traced_tensor_is_regrouped_and_taken_as_an_array():
    def use(pooled):
        (swapped,) = KeyedTensor.regroup([pooled], [["y", "x"]])
        return swapped, jnp.asarray(pooled), jnp.sum(pooled)

    swapped, whole, total = jax.jit(use)(KeyedTensor(["x", "y"], [1, 2], [[1], [2], [3]], key_dim=0))
    assert (swapped.tolist(), whole.tolist(), total) == ([[2], [3], [1]], [[1], [2], [3]], 6)


def test_a_result_of_jax_is_a_whole_keyed_tensor():
    doubled = jax.jit(lambda tensor: jax.tree.map(lambda x: 2 * x, tensor))(KeyedTensor(["x"], [2], [[1, 2]]))
    assert "[[2, 4]]" in repr(doubled) and "<table" in doubled._repr_html_()
    assert np.asarray(pickle.loads(pickle.dumps(doubled))).tolist() == [[2, 4]]
    assert jax.eval_shape(lambda tensor: tensor, doubled).values().shape == (1, 2)


def test_a_cuda_tensor_is_made_of_a_result_of_jax():
    grad = jax.grad(loss)(collection()(IDS))
    np.testing.assert_array_equal(host(grad.to("cuda").values()), grad.values())


def test_jit_compiles_once_for_a_layout():
    traces = []
    first = jax.jit(lambda tensor: traces.append(1) or tensor["x"])
    for keys, expected in (["x", "y"], 1), (["x", "y"], 1), (["y", "x"], 2):
        assert first(KeyedTensor(keys, [1, 1], [[1, 2]])).item() == expected
    assert len(traces) == 2


def test_jax_may_be_imported_last():
    run_python(
        """
        import pickle, sys
        from jagged import KeyedTensor

        stored = pickle.dumps(KeyedTensor(["x"], [1], [[3.0]]))
        assert "jax" not in sys.modules
        import jax

        assert jax.grad(lambda tensor: tensor["x"][0, 0] ** 2)(pickle.loads(stored))["x"].item() == 6
        """
    )
