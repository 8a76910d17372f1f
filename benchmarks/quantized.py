"""Quantized lookups against FBGEMM and PyTorch: python -m benchmarks.quantized [workload ...]"""

import statistics
import sys
from collections.abc import Callable

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen

import jagged
import tbe
from benchmarks import peers
from benchmarks.timing import markdown, milliseconds, race
from benchmarks.workloads import WORKLOADS, Workload

Lookup = Callable[[int], torch.Tensor]


def huge_paged(size: int) -> torch.Tensor:
    memory = np.zeros(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size])


def fbgemm(
    workload: Workload, quantized: tbe.QuantizedEmbeddingBagCollection, batches: peers.Batches
) -> Lookup:
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [
            (key, rows, dim, SparseType[f"INT{quantized.bits(key)}"], EmbeddingLocation.HOST)
            for key, rows, dim in zip(workload.keys, workload.rows, workload.dims)
        ],
        output_dtype=SparseType.FP32,
        bounds_check_mode=BoundsCheckMode.NONE,
        device="cpu",
    )
    module.initialize_weights()
    module.weights_host = huge_paged(module.weights_host.numel())
    for key, (rows, _) in zip(workload.keys, module.split_embedding_weights(split_scale_shifts=False)):
        rows.copy_(torch.from_numpy(quantized.weights(key)))
    inputs = peers.tensors(batches, torch.int32)
    return lambda batch: module(*inputs[batch])


def pytorch(
    workload: Workload, quantized: tbe.QuantizedEmbeddingBagCollection, batches: peers.Batches
) -> Lookup:
    kind = "byte" if quantized.bits(workload.keys[0]) == 8 else "4bit"
    pool = getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets")
    exported = (torch.from_numpy(quantized.export(key, "fused")) for key in workload.keys)
    tables = [huge_paged(rows.numel()).view(rows.shape).copy_(rows) for rows in exported]
    inputs = peers.per_table(workload, batches)

    def lookup(batch: int) -> torch.Tensor:
        pooled = [pool(rows, *pair, include_last_offset=True) for rows, pair in zip(tables, inputs[batch])]
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, 1)

    return lookup


def measure(workload: Workload, bags: tbe.EmbeddingBagCollection, bits: int) -> tuple[list[str], float]:
    """The table's cells, and the speed-up over the faster peer."""
    batches, quantized = workload.batches(), tbe.quantize(bags, bits)
    inputs = workload.jagged(batches)
    exact, ours = bags(inputs[0]).values(), quantized(inputs[0]).values()
    rivals = {rival.__name__: rival(workload, quantized, batches) for rival in (fbgemm, pytorch)}
    for rival in rivals.values():
        np.testing.assert_allclose(rival(0).numpy(), ours, rtol=0, atol=1e-5 * np.abs(ours).max())
    seconds = race({"float32": lambda b: bags(inputs[b]), "ours": lambda b: quantized(inputs[b]), **rivals})
    speed_up = min(seconds[name] for name in rivals) / seconds["ours"]
    size, full_size = (sum(c.weights(key).nbytes for key in workload.keys) for c in (quantized, bags))
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    cells = [f"{size / full_size:.1%}", f"{error:.2%}", *map(milliseconds, seconds.values())]
    return [*cells, f"{speed_up:.2f}x"], speed_up


def main(names: list[str]) -> None:
    torch.set_num_threads(jagged.get_num_threads())
    results: dict[int, dict[str, tuple[list[str], float]]] = {8: {}, 4: {}}
    for name in names:
        bags = WORKLOADS[name].collection()
        for bits, by_name in results.items():
            by_name[name] = measure(WORKLOADS[name], bags, bits)
        del bags
    header = [
        "Workload",
        "Bits",
        "Size",
        "RMS error",
        "float32",
        "Quantized",
        "FBGEMM",
        "PyTorch",
        "Speed-up",
    ]
    rows = []
    for bits, by_name in results.items():
        rows += [[f"`{name}`", bits, *cells] for name, (cells, _) in by_name.items()]
        mean = statistics.geometric_mean(speed_up for _, speed_up in by_name.values())
        rows.append(["Geometric mean", bits, *[""] * 6, f"**{mean:.2f}x**"])
    print(markdown(header, rows))
    print("\nSize and error are relative to float32; the speed-up is over the faster peer.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
