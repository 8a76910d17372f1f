"""Losses that run both as ours and under PyTorch's autograd, which is their oracle.

Each takes the maths `f` first: `optim.rowmath`, or `TorchMath`.
"""

import builtins
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from optim import rowmath


class TorchMath:
    def __init__(self):
        self.torch = pytest.importorskip("torch")

    def __getattr__(self, name):
        torch = self.torch
        renamed = {"softplus": lambda x: torch.logaddexp(x, 0 * x.detach()), "norm": torch.linalg.vector_norm}
        function = renamed.get(name) or getattr(torch, name)

        def call(*operands):
            return function(
                *(x if torch.is_tensor(x) else torch.tensor(x, dtype=torch.float64) for x in operands)
            )

        return call


def autograd(loss, rows, arrays):
    """In float64, sample by sample: the losses, and the gradients of the `rows` that they depend on."""
    f = TorchMath()
    rows = {key: f.torch.tensor(np.float64(array), requires_grad=True) for key, array in rows.items()}
    losses = []
    for i in range(len(next(iter(rows.values())))):
        values = [f.torch.tensor(np.float64(array[i])) if np.ndim(array) else array for array in arrays]
        losses.append(loss(f, {key: tensor[i] for key, tensor in rows.items()}, *values).reshape(()))
    losses = f.torch.stack(losses)
    losses.sum().backward()
    return losses.detach().numpy(), {key: t.grad.numpy() for key, t in rows.items() if t.grad is not None}


def bpr(f, rows):
    return f.softplus(f.dot(rows["user"], rows["other"] - rows["liked"]))


def squared_error(f, rows, stars, decay):
    predicted = f.dot(rows["user"], rows["liked"]) + f.sum(rows["user_bias"]) + f.sum(rows["item_bias"])
    return (predicted - stars) ** 2 + decay * f.sum(rows["user"] ** 2)


def factorization_machine(f, rows, clicked):
    fields = [rows[key] for key in ("user", "liked", "other")]
    pairs = f.sum(builtins.sum(fields) ** 2 - builtins.sum(field**2 for field in fields)) / 2
    p = f.sigmoid(pairs + f.sum(rows["user_bias"] + rows["item_bias"]))
    return -(clicked * f.log(p) + (1 - clicked) * f.log(1 - p))


def trans_e(f, rows, relation):
    def distance(tail):
        return f.norm(rows["user"] / f.norm(rows["user"]) + relation - tail)

    return f.maximum(0.5 + distance(rows["liked"]) - distance(rows["other"]), 0)


def with_branches(f, rows, target):
    error = f.dot(rows["user"], rows["liked"]) - target
    huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
    if f.mean(rows["tag"]) > 0:
        huber = huber + f.log(f.mean(rows["tag"]))  # NaN on the side that is not taken
    return max(huber, f.sum(f.tanh(rows["tag"])))


DIMS = {"user": 6, "tag": 19, "liked": 6, "user_bias": 1, "other": 6, "item_bias": 1}


class LossCase(NamedTuple):
    loss: Callable
    arrays: Callable  # from a generator and a batch size

    def ours(self):
        return partial(self.loss, rowmath)


LOSSES = {
    "bpr": LossCase(bpr, lambda rng, n: []),
    "squared-error": LossCase(squared_error, lambda rng, n: [rng.integers(1, 6, n), 0.1]),
    "factorization-machine": LossCase(
        factorization_machine, lambda rng, n: [np.float32(rng.random(n) < 0.5)]
    ),
    "trans-e": LossCase(trans_e, lambda rng, n: [rng.standard_normal((n, 6))]),
    "branches": LossCase(with_branches, lambda rng, n: [rng.standard_normal(n, np.float32)]),
}
