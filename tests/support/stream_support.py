"""A collection with every kind of encoder, and a stream of raw ids for it. The version 2 fixture is one."""

import numpy as np
from support import on
from table_support import normal, snapshot

from jagged import Hasher, IdMap, Vocabulary
from jagged._ids.embedded import encoder_tensors
from optim import Adam, RowwiseAdagrad
from tbe import EmbeddingBagCollection, Table


def stream_bags(device="cpu", cls=EmbeddingBagCollection, **options):
    items = IdMap(7, evict="lfu", min_count=2)
    tables = [
        Table("user", 5, 3, init="normal", init_scale=0.5, dtype="bfloat16"),
        Table("item", 7, 3, features={"item": "sum", "history": "mean"}, padding_idx=0),
        Table("bias", 8, 1, features=["item"], optimizer=RowwiseAdagrad(lr=0.5)),
        Table("zip", 4, 1),
        Table("shop", 3, 1),
        Table("hour", 2, 1, trainable=False),
    ]
    encoders = {"user": IdMap(5), "item": items, "bias": items, "zip": Hasher(4), "shop": Vocabulary([7, 9])}
    return cls(tables, encoders=encoders, optimizer=Adam(lr=0.125), seed=7, device=device, **options)


def frame_of(step):
    """Three samples, which depend on `step` alone. Ids drift, so that maps evict."""
    rng = np.random.default_rng(step)
    return {
        "user": (2**40 + rng.integers(step, step + 5, 3)).tolist(),
        "item": [f"i{n}" for n in rng.integers(step, step + 3, 3)],
        "history": [[f"i{n}" for n in rng.integers(0, step + 2, size)] for size in (2, 0, 1)],
        "zip": [f"z{n}" for n in rng.integers(99, size=3)],
        "shop": rng.integers(7, 10, 3).tolist(),
        "hour": rng.integers(2, size=3).tolist(),
        "ignored": [0.5, None, "?"],
    }


def follow(bags, steps):
    for step in steps:
        batch = bags.encode(frame_of(step), admit=["user", "item"]).to(bags.device)
        grad = normal(np.random.default_rng(step), *bags(batch).values().shape)
        bags.update(batch, on(bags.device, grad))
    return bags


def everything(bags):
    """Every bit of the tables and of their encoders."""
    parts = [encoder_tensors(encoder) for encoder in map(bags.encoder, bags.tables) if encoder is not None]
    return snapshot(bags), [
        (about, [array.tobytes() for array in tensors.values()]) for about, tensors in parts
    ]
