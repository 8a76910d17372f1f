"""Causal attention, forward and backward, beside PyTorch's on padded bags.

python -m benchmarks.attention [--quick]
"""

import sys
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

import jagged
from benchmarks.timing import markdown, milliseconds, race

BAGS = 128
LONGEST = 200
HEADS = 2
HEAD_DIM = 32
GROUP_COUNTS = (4, 8, 16)  # PyTorch gets whichever is fastest


def random_lengths(rng: np.random.Generator, bags: int, mean: int) -> np.ndarray:
    """Lengths with a long tail, as users' histories have, cut at `LONGEST` and scaled to that mean."""
    draws = rng.exponential(size=bags)
    scales = np.geomspace(1, 1e9, 5000)
    candidates = np.clip(np.outer(scales, draws), 1, LONGEST).astype(np.int64)
    return candidates[np.abs(candidates.mean(axis=1) - mean).argmin()]


def silu_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool) -> torch.Tensor:
    return silu(q @ k.mT * HEAD_DIM**-0.5).tril() @ v


class Padded:
    """PyTorch on bags that are sorted by length into groups, each padded to its own longest bag.

    The padding is done beforehand, and is not timed. It is on the right, where a causal query never
    looks, so PyTorch's fused kernel needs no mask.
    """

    def __init__(self, inputs: list[np.ndarray], lengths: np.ndarray, groups: int, activation: str) -> None:
        self.attend = scaled_dot_product_attention if activation == "softmax" else silu_attention
        self.groups = []
        starts = jagged.offsets_from_lengths(lengths)
        for bags in np.array_split(np.argsort(lengths), groups):
            columns = np.arange(lengths[bags].max())
            is_real = columns < lengths[bags, None]
            rows = np.where(is_real, starts[bags, None] + columns, 0)
            padded = [array[rows] * is_real[:, :, None, None] for array in inputs]
            tensors = [torch.from_numpy(x).transpose(1, 2).contiguous().requires_grad_() for x in padded]
            self.groups.append((rows, is_real, tensors))

    def __call__(self, batch: int) -> list[list[torch.Tensor]]:
        results = []
        for _, _, (grad, q, k, v) in self.groups:
            out = self.attend(q, k, v, is_causal=True)
            results.append([out, *torch.autograd.grad(out, (q, k, v), grad)])
        return results

    def check(self, ours: list[np.ndarray]) -> None:
        for (rows, is_real, _), tensors in zip(self.groups, self(0), strict=True):
            for array, tensor in zip(ours, tensors, strict=True):
                theirs = tensor.detach().transpose(1, 2).numpy()[is_real]
                np.testing.assert_allclose(array[rows[is_real]], theirs, atol=1e-5 * np.abs(array).max())


def unpadded(inputs: list[np.ndarray], lengths: np.ndarray, activation: str) -> Callable[[int], list]:
    """The result and its three gradients, through the two public calls."""
    grad, q, k, v = inputs
    offsets = jagged.offsets_from_lengths(lengths)

    def step(batch: int) -> list[np.ndarray]:
        out = jagged.segment_attention(q, k, v, offsets, causal=True, activation=activation)
        gradients = jagged.segment_attention_backward(
            grad, q, k, v, offsets, causal=True, activation=activation
        )
        return [out, *gradients]

    return step


def main() -> None:
    quick = "--quick" in sys.argv
    torch.set_num_threads(jagged.get_num_threads())
    rng = np.random.default_rng(0)
    rows = []
    for activation in ("softmax", "silu"):
        for mean in (28, 100, LONGEST):
            lengths = random_lengths(rng, 16 if quick else BAGS, mean)
            inputs = list(rng.standard_normal((4, lengths.sum(), HEADS, HEAD_DIM), np.float32))
            ours = unpadded(inputs, lengths, activation)
            peers = {str(count): Padded(inputs, lengths, count, activation) for count in (1, *GROUP_COUNTS)}
            for peer in peers.values():
                peer.check(ours(0))
            seconds = race({"ours": ours, **peers}, 1 if quick else 5)
            grouped = min(seconds[str(count)] for count in GROUP_COUNTS)
            times = [seconds["ours"], seconds["1"], grouped]
            speed_ups = [f"{time / seconds['ours']:.1f}x" for time in times[1:]]
            rows.append([activation, f"{lengths.mean():.0f}", *map(milliseconds, times), *speed_ups])
    header = ["Weights", "Mean length", "jagged", "PyTorch, padded", "PyTorch, grouped by length"]
    print(markdown([*header, "Speed-up over padded", "Over grouped"], rows))


if __name__ == "__main__":
    main()
