"""Whole training steps beside PyTorch, and Adam on dense arrays beside NumPy.

python -m benchmarks.models [steps] [dense]
"""

import itertools
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

import jagged
from benchmarks.timing import markdown, milliseconds, race
from benchmarks.workloads import BATCHES
from jagged import JaggedTensor, KeyedJaggedTensor
from optim import Adagrad, Adam
from tbe import EmbeddingBagCollection, Table

USERS = 200_000
ITEMS = 200_000
DIM = 64
BATCH = 1024
CANDIDATES = 50
MAX_LENGTH = 200
SETTINGS = {"lr": 0.05, "eps": 1e-4}


class Samples(NamedTuple):
    """One batch, in the form that suits each library. The first candidate is the right one."""

    batch: KeyedJaggedTensor
    user: torch.Tensor
    candidates: torch.Tensor
    history: torch.Tensor
    offsets: torch.Tensor
    padded: torch.Tensor  # with 0, to the batch's longest history


def draw(rng: np.random.Generator, histories: Iterable[str]) -> Samples:
    lengths = np.minimum(rng.geometric(1 / 25, BATCH), MAX_LENGTH)
    user = rng.integers(USERS, size=BATCH)
    candidates = rng.integers(1, ITEMS, (BATCH, CANDIDATES))
    history = JaggedTensor(rng.integers(1, ITEMS, lengths.sum()), lengths=lengths)
    batch = KeyedJaggedTensor.from_frame(
        {"user": user, **dict.fromkeys(histories, history), "item": candidates}
    )
    arrays = user, candidates, history.values(), history.offsets()[:-1], history.to_padded_dense()
    return Samples(batch, *map(torch.tensor, arrays))


def loss_gradient(scores: np.ndarray) -> np.ndarray:
    """That of the summed cross entropy."""
    chances = jagged.segment_softmax(scores, np.arange(0, len(scores) + 1, CANDIDATES))
    chances[::CANDIDATES] -= 1
    return chances


def two_tower(bags: EmbeddingBagCollection, batch: KeyedJaggedTensor) -> None:
    tower = bags(batch, features=["user", "history"])
    query = tower["user"] + tower["history"]
    batch = batch.with_weights({"item": loss_gradient(bags.scores(batch, {"item": query})["item"])})
    query_grad = bags(batch, features=["item"])["item"]
    bags.update(batch, {"user": query_grad, "history": query_grad, "item": query})


def attention(bags: EmbeddingBagCollection, batch: KeyedJaggedTensor) -> None:
    """The history is in the batch twice, as keys and as values, so that its two gradients share a step."""
    query = bags(batch, features=["user"])["user"]
    offsets = batch["keys"].offsets()
    weights = jagged.segment_softmax(bags.scores(batch, {"keys": query})["keys"], offsets)
    batch = batch.with_weights({"values": weights})
    tower = bags(batch, features=["values"])["values"]
    batch = batch.with_weights({"item": loss_gradient(bags.scores(batch, {"item": tower})["item"])})
    tower_grad = bags(batch, features=["item"])["item"]
    weights_grad = bags.scores(batch, {"values": tower_grad})["values"]
    batch = batch.with_weights({"keys": jagged.segment_softmax_backward(weights_grad, weights, offsets)})
    query_grad = bags(batch, features=["keys"])["keys"]
    bags.update(batch, {"user": query_grad, "keys": query, "values": tower_grad, "item": tower})


Tower = Callable[[torch.Tensor, torch.Tensor, Samples], torch.Tensor]


def torch_two_tower(users: torch.Tensor, items: torch.Tensor, samples: Samples) -> torch.Tensor:
    history = functional.embedding_bag(samples.history, items, samples.offsets, mode="mean", sparse=True)
    return functional.embedding(samples.user, users, sparse=True) + history


def torch_attention(users: torch.Tensor, items: torch.Tensor, samples: Samples) -> torch.Tensor:
    query = functional.embedding(samples.user, users, sparse=True)
    keys = functional.embedding(samples.padded, items, padding_idx=0, sparse=True)  # padding has no gradient
    scores = (query[:, None] @ keys.mT).masked_fill(samples.padded[:, None] == 0, -torch.inf)
    return (scores.softmax(2) @ keys)[:, 0]


def step_row(label: str, ours: Callable[..., None], tower: Tower, histories: dict[str, str]) -> list[str]:
    rng = np.random.default_rng(0)
    scaled = {"init": "normal", "init_scale": 0.2}
    tables = [
        Table("user", USERS, DIM, **scaled),
        Table("items", ITEMS, DIM, features={**histories, "item": "sum"}, **scaled),
    ]
    bags = EmbeddingBagCollection(tables, optimizer=Adagrad(**SETTINGS), seed=0)
    users, items = (torch.tensor(bags.weights(table), requires_grad=True) for table in tables)
    optimizer = torch.optim.Adagrad([users, items], **SETTINGS)
    samples = [draw(rng, histories) for _ in range(BATCHES)]

    def theirs(b: int) -> None:
        candidates = functional.embedding(samples[b].candidates, items, sparse=True)
        scores = (tower(users, items, samples[b])[:, None] @ candidates.mT)[:, 0]
        optimizer.zero_grad()
        functional.cross_entropy(scores, torch.zeros(BATCH, dtype=torch.int64), reduction="sum").backward()
        optimizer.step()

    contenders = {"ours": lambda b: ours(bags, samples[b].batch), "theirs": theirs}
    for step in contenders.values():
        step(0)
    for table, expected in zip(tables, (users, items)):
        np.testing.assert_allclose(bags.weights(table), expected.detach(), atol=2e-4)
    own, peer = race(contenders, rounds=3).values()
    return [label, milliseconds(own), milliseconds(peer), f"{peer / own:.1f}x"]


def steps() -> str:
    torch.sparse.check_sparse_tensor_invariants.disable()
    rows = [
        step_row("Two towers", two_tower, torch_two_tower, {"history": "mean"}),
        step_row("Dot-product attention", attention, torch_attention, {"keys": "sum", "values": "sum"}),
    ]
    return markdown([f"A step of {BATCH:,} samples", "Ours", "PyTorch", "Speed-up"], rows)


def dense_row(*widths: int) -> list[str]:
    """The layers and biases of a network."""
    rng = np.random.default_rng(0)
    lr = 0.001
    beta1, beta2 = 0.9, 0.999
    eps = 1e-8
    shapes = [shape for pair in itertools.pairwise(widths) for shape in (pair, pair[1:])]
    params, grads = ({str(i): rng.standard_normal(s, np.float32) for i, s in enumerate(shapes)} for _ in "pg")
    optimizer = Adam(lr=lr, betas=(beta1, beta2), eps=eps)
    state = optimizer.init(params)
    t = 0
    plain = [(w.copy(), grads[key], np.zeros_like(w), np.zeros_like(w)) for key, w in params.items()]

    def in_numpy(_: int) -> None:
        nonlocal t
        t += 1
        for w, g, m, v in plain:
            m *= beta1
            m += (1 - beta1) * g
            v *= beta2
            v += (1 - beta2) * g * g
            w -= lr / (1 - beta1**t) * m / (np.sqrt(v / (1 - beta2**t)) + eps)

    contenders = {"ours": lambda _: optimizer.apply(params, state, grads), "numpy": in_numpy}
    for step in [*contenders.values()] * 3:
        step(0)
    for array, (expected, *_) in zip(params.values(), plain):
        np.testing.assert_allclose(array, expected, atol=1e-6)
    own, peer = race(contenders, pause=0).values()
    return [" → ".join(map(str, widths)), f"{own * 1e6:.0f} µs", f"{peer * 1e6:.0f} µs", f"{peer / own:.2f}x"]


def dense() -> str:
    rows = [dense_row(8, 8, 1), dense_row(64, 32, 1), dense_row(128, 64, 32, 1), dense_row(512, 256, 128, 1)]
    return markdown(["Adam on a network's layers and biases", "Ours", "NumPy", "Speed-up"], rows)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (steps, dense)}
    print("\n\n".join(tables[name]() for name in sys.argv[1:] or tables))
