"""`scores`, and the models that are built on it, against the reference and PyTorch's autograd."""

import numpy as np
import pytest
from support import host, on
from table_support import assert_close, flat, keyed, normal, ones, random_table, random_weights, weights_of

import jagged
import tbe
from jagged import KeyedJaggedTensor
from optim import SGD
from tbe import EmbeddingBagCollection, reference

TABLES = [
    random_table("items", 7, 20, features=["item", "seen"], padding_idx=2),
    random_table("bias", 7, 1, features=["item"]),
]
DIMS = {"item@items": 20, "seen": 20, "item@bias": 1}
IDS = {"seen": [[], [6, 2], [0]], "unused": [[99], [], []], "item": [[1, 2, 5, 1], [], [3]]}


def queries_for(keys, samples=3):
    return {key: normal(np.random.default_rng(i), samples, DIMS[key]) for i, key in enumerate(keys)}


def check_scores(bags, batch, ids, queries, tables=None, tolerance=1e-5):
    found = bags.scores(batch, {key: on(bags.device, query) for key, query in queries.items()})
    expected = reference.scores(bags.tables, tables or weights_of(bags), ids, queries)
    assert list(found) == list(expected)
    for key, scores in expected.items():
        assert found[key].dtype == np.float32
        assert_close(found[key], flat({key: scores}), tolerance)


@pytest.mark.parametrize(("dtype", "made_on_host"), [("i4", False), ("i8", False), ("i8", True)])
def test_scores_agree_with_the_reference_and_ignore_weights(device, dtype, made_on_host):
    bags, weights = (
        EmbeddingBagCollection(TABLES, device=device),
        random_weights(np.random.default_rng(0), IDS),
    )
    batch = keyed("cpu" if made_on_host else device, IDS, weights, dtype, dtype)
    for keys in (["item@bias"], ["item@items", "item@bias"], ["seen"], list(DIMS)[::-1]):
        check_scores(bags, batch, IDS, queries_for(keys))

    whole = np.hstack(list(queries_for(DIMS).values()))
    expected = reference.sample_weight_gradients(TABLES, weights_of(bags), IDS, whole)
    assert_close(bags.scores(batch, on(device, whole)), flat(expected))


def test_an_array_of_queries_scores_a_dict_in_its_own_order(device):
    bags, ids = EmbeddingBagCollection(TABLES, device=device), {"seen": [[1], [4]], "item": [[3, 0], [2, 6]]}
    whole = np.hstack(list(queries_for(DIMS, 2).values()))
    found = bags.scores({"seen": on(device, [1, 4]), "item": on(device, ids["item"])}, on(device, whole))
    assert_close(found, flat(reference.sample_weight_gradients(TABLES, weights_of(bags), ids, whole)))


@pytest.mark.parametrize("bags", [[], [[], []]])
def test_a_batch_without_ids(device, bags):
    ids = {"seen": bags}
    collection = EmbeddingBagCollection(TABLES, device=device)
    check_scores(collection, keyed(device, ids), ids, queries_for(["seen"], len(bags)))


@pytest.mark.parametrize("count", [1, 2])
def test_a_bag_of_100_000_among_short_ones(threads, count):
    threads(count)
    ids = {"seen": [[3], np.random.default_rng(0).integers(0, 7, 100_000).tolist(), [], [1, 5]]}
    check_scores(EmbeddingBagCollection(TABLES), keyed("cpu", ids), ids, queries_for(["seen"], 4))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_16_bit_tables_score_queries_of_any_float(device, dtype):
    bags = EmbeddingBagCollection([random_table("seen", 7, 20, dtype="bfloat16")], device=device)
    check_scores(bags, keyed(device, IDS), IDS, {"seen": queries_for(["seen"])["seen"].astype(dtype)})


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_quantized_collections_score(device, bits):
    small = tbe.quantize(EmbeddingBagCollection(TABLES[:1], device=device), bits)
    tables = {"items": reference.dequantize(host(small.weights("items")), bits, 20)}
    check_scores(small, keyed(device, IDS), IDS, queries_for(["seen"]), tables)


def test_mapped_collections_score(tmp_path):
    EmbeddingBagCollection(TABLES).save(tmp_path / "bags")
    check_scores(tbe.load(tmp_path / "bags", mmap_mode="r"), keyed("cpu", IDS), IDS, queries_for(DIMS))


def test_a_bad_id_is_refused_or_scores_zero(device):
    ids, queries = {"seen": [[1], [7, 3, -1]]}, queries_for(["seen"], 2)
    with pytest.raises(IndexError, match="'seen'.*sample 1"):
        check_scores(EmbeddingBagCollection(TABLES, device=device), keyed(device, ids), ids, queries)
    lenient = EmbeddingBagCollection(TABLES, device=device, bounds_check="ignore")
    check_scores(lenient, keyed(device, ids), ids, queries)
    assert lenient.bounds_errors() == 2


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"item": (1, 4), "history": (1, 4)}, "'history' of table 't' pools by mean"),
        ({"item": (2, 4)}, r"queries\['item'\] must have the output's shape \(1, 4\)"),
        ({"item": (4,)}, r"queries\['item'\] must have"),
        ({"t": (1, 4)}, "queries must have one or more"),
    ],
)
def test_wrong_queries_are_named(device, shapes, message):
    table = random_table("t", 3, 4, features={"history": "mean", "item": "sum"})
    with pytest.raises(ValueError, match=message):
        EmbeddingBagCollection([table], device=device).scores(
            keyed(device, {"item": [[1]], "history": [[2]]}),
            {key: ones(device, *shape) for key, shape in shapes.items()},
        )


def test_scores_read_a_gpu_only_for_the_bounds_flag():
    for check, reads in [("raise", 1), ("ignore", 0)]:
        bags = EmbeddingBagCollection(TABLES, device="cuda", bounds_check=check)
        batch = {"seen": on("cuda", [[1, 3]]), "item": on("cuda", [4])}
        queries = {key: ones("cuda", 1, dim) for key, dim in DIMS.items()}
        with jagged.count_device_calls() as counts:
            bags.scores(batch, queries)
        assert counts.reads == reads


# Whole models. With SGD at a rate of 1, a step subtracts the gradient.

MODEL = {"user": [[0], [2], [0]], "history": [[1, 4, 4], [], [3]], "item": [[1, 0], [5, 5], [3, 4]]}


def model(device, history):
    torch = pytest.importorskip("torch")
    items = random_table("items", 6, 20, features={"history": history, "keys": "sum", "item": "sum"})
    bags = EmbeddingBagCollection([random_table("user", 3, 20), items], optimizer=SGD(lr=1), device=device)
    return torch, bags, [torch.tensor(table, requires_grad=True) for table in weights_of(bags).values()]


def check_against_autograd(bags, tables, loss):
    loss.backward()
    for name, table in zip(["user", "items"], tables):
        assert_close(bags.weights(name), (table - table.grad).detach(), 5e-5)


def softmax_gradient(scores, batch):
    """That of the cross entropy, where each sample's first candidate is the right one."""
    chances = jagged.segment_softmax(scores, batch["item"].offsets())
    return chances - on(batch.device(), [1, 0] * 3, "f4")


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_a_two_tower_step_is_autograds(device, dtype):
    torch, bags, (users, items) = model(device, "mean")
    batch = keyed(device, MODEL, None, dtype, dtype)
    tower = bags(batch, features=["user", "history"])
    query = tower["user"] + tower["history"]
    scores = bags.scores(batch, {"item": query})["item"]
    batch = batch.with_weights({"item": softmax_gradient(scores, batch)})
    query_grad = bags(batch, features=["item"])["item"]
    bags.update(batch, {"user": query_grad, "history": query_grad, "item": query})

    loss = 0
    for (user,), history, candidates in zip(*MODEL.values()):
        query = users[user] + items[history].sum(0) / max(len(history), 1)
        loss -= torch.log_softmax(items[candidates] @ query, 0)[0]
    check_against_autograd(bags, (users, items), loss)


@pytest.mark.parametrize("fused", [False, True])
def test_an_attention_step_is_autograds(device, fused):
    torch, bags, (users, items) = model(device, "sum")
    batch = KeyedJaggedTensor.from_lists({**MODEL, "keys": MODEL["history"]}).to(device)
    query, offsets = bags(batch, features=["user"])["user"], batch["history"].offsets()
    attention = jagged.segment_softmax(bags.scores(batch, {"history": query})["history"], offsets)
    attended = batch.with_weights({"history": attention})
    tower = bags(attended, features=["history"])["history"]
    scores = bags.scores(batch, {"item": tower})["item"]
    attended = attended.with_weights({"item": softmax_gradient(scores, batch)})
    tower_grad = bags(attended, features=["item"])["item"]
    attention_grad = bags.scores(batch, {"history": tower_grad})["history"]
    matched = attended.with_weights(
        {"keys": jagged.segment_softmax_backward(attention_grad, attention, offsets)}
    )
    grads = {"user": bags(matched, features=["keys"])["keys"], "history": tower_grad, "item": tower}
    if fused:
        bags.update(matched, {**grads, "keys": query})
    else:
        bags.apply(bags.gradients(attended, grads) + bags.gradients(matched, {"keys": query}))

    loss = 0
    for (user,), history, candidates in zip(*MODEL.values()):
        tower = torch.softmax(items[history] @ users[user], 0) @ items[history]
        loss -= torch.log_softmax(items[candidates] @ tower, 0)[0]
    check_against_autograd(bags, (users, items), loss)
