"""A loss, ranking and attention on a GPU, each beside PyTorch. `benchmarks.gpu` runs them."""

from collections.abc import Callable, Iterator

import cupy
import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import jagged
import tbe
from benchmarks.attention import random_lengths
from optim import Adagrad
from optim.rowmath import dot, softplus

Call = Callable[[int], object]
Race = tuple[str, Call, Call]  # what is done, then our call and PyTorch's

PLACE = "cuda" if torch.cuda.is_available() else "cpu"
rng = np.random.default_rng(0)


def on_both(array: np.ndarray) -> tuple[cupy.ndarray, torch.Tensor]:
    return cupy.asarray(array), torch.tensor(array, device=PLACE)


def require_close(ours: cupy.ndarray, theirs: torch.Tensor) -> None:
    expected = theirs.detach().cpu().numpy()
    assert np.linalg.norm(ours.get() - expected) <= 1e-4 * np.linalg.norm(expected), "the contenders disagree"


def bpr(rows):
    return softplus(dot(rows["user"], rows["other"] - rows["liked"]))


def loss_step(rows: int, samples: int) -> Race:
    tables = [tbe.Table("user", rows, 64), tbe.Table("item", rows, 64, features=["liked", "other"])]
    bags = tbe.EmbeddingBagCollection(tables, optimizer=Adagrad(lr=0.01, eps=1e-4), device="cuda", seed=0)
    users, items = (torch.tensor(bags.weights(t).get(), device=PLACE, requires_grad=True) for t in tables)
    optimizer = torch.optim.Adagrad([users, items], lr=0.01, eps=1e-4)
    ids = rng.integers(rows, size=(3, samples))
    batch = jagged.KeyedJaggedTensor(["user", "liked", "other"], ids.ravel(), lengths=np.ones(ids.size, int))
    batch = batch.to("cuda")
    ids = torch.tensor(ids, device=PLACE)

    def theirs(_: int) -> None:
        optimizer.zero_grad()
        user = torch.nn.functional.embedding(ids[0], users, sparse=True)
        liked, other = torch.nn.functional.embedding(ids[1:], items, sparse=True)
        torch.nn.functional.softplus((user * (other - liked)).sum(1)).sum().backward()
        optimizer.step()

    bags.minimize(bpr, batch)
    theirs(0)
    require_close(bags.weights("item"), items)
    return (
        f"BPR step with Adagrad, {samples:,} samples, {rows:,} rows",
        lambda _: bags.minimize(bpr, batch),
        theirs,
    )


def ranking(count: int, rows: int, k: int) -> Race:
    queries, their_queries = on_both(rng.standard_normal((count, 64), np.float32))
    items, their_items = on_both(rng.standard_normal((rows, 64), np.float32))

    def ours(_: int) -> cupy.ndarray:
        return jagged.top_k(queries, items, k)[0]

    def theirs(_: int) -> torch.Tensor:
        return (their_queries @ their_items.T).topk(k).values

    require_close(ours(0), theirs(0))
    return f"`top_k` of {rows:,} items, {count} queries, k = {k}", ours, theirs


def attention(bags: int, mean: int) -> Race:
    lengths = random_lengths(rng, bags, mean)
    offsets = cupy.asarray(jagged.offsets_from_lengths(lengths))
    arrays = rng.standard_normal((4, lengths.sum(), 2, 32), np.float32)
    grad, q, k, v = map(cupy.asarray, arrays)
    is_real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros((4, *is_real.shape, 2, 32), np.float32)
    padded[:, is_real] = arrays
    their_grad, *inputs = (torch.tensor(x, device=PLACE).transpose(1, 2).requires_grad_() for x in padded)

    def ours(_: int) -> cupy.ndarray:
        jagged.segment_attention(q, k, v, offsets, causal=True)
        return jagged.segment_attention_backward(grad, q, k, v, offsets, causal=True)[0]

    def theirs(_: int) -> torch.Tensor:
        return torch.autograd.grad(scaled_dot_product_attention(*inputs, is_causal=True), inputs, their_grad)[
            0
        ]

    require_close(ours(0), theirs(0).transpose(1, 2)[torch.tensor(is_real, device=PLACE)])
    return f"Causal attention and its gradient, {bags:,} bags of about {mean}", ours, theirs


def races(tiny: bool) -> Iterator[Race]:
    if tiny:
        yield from (loss_step(50, 8), ranking(2, 50, 3), attention(3, 4))
        return
    yield from (loss_step(500_000, samples) for samples in (4096, 65_536))
    yield from (ranking(count, 200_000, k) for count, k in ((1, 10), (512, 10), (512, 100)))
    yield from (attention(1024, mean) for mean in (28, 200))
