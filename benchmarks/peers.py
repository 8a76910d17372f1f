"""FBGEMM and PyTorch at their best: no bounds checks, and tables on huge pages as ours are."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.workloads import Workload

Batches = list[tuple[np.ndarray, np.ndarray]]


def fbgemm(
    workload: Workload, tables: list, optimizer: str, lr: float, gpu: bool = False, checked: bool = False
) -> torch.nn.Module:
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        ComputeDevice,
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    place = (
        (EmbeddingLocation.DEVICE, ComputeDevice.CUDA) if gpu else (EmbeddingLocation.HOST, ComputeDevice.CPU)
    )
    specs = [(rows, dim, *place) for rows, dim in zip(workload.rows, workload.dims)]
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs,
        optimizer=EmbOptimType[optimizer],
        learning_rate=lr,
        bounds_check_mode=BoundsCheckMode.FATAL if checked else BoundsCheckMode.NONE,
    )
    for name in ("weights_host", "momentum1_host"):
        if size := getattr(module, name, torch.empty(0)).numel():
            memory = np.zeros(size + 16, np.float32)
            getattr(module, name).data = torch.from_numpy(memory[-memory.ctypes.data % 64 // 4 :][:size])
    for theirs, ours in zip(module.split_embedding_weights(), tables):
        theirs.copy_(torch.from_dlpack(ours))
    return module


def tensors(batches: Batches, dtype: torch.dtype) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [
        (torch.from_numpy(ids).to(dtype), torch.from_numpy(offsets).to(dtype)) for ids, offsets in batches
    ]


def per_table(
    workload: Workload, batches: Batches, device: str = "cpu"
) -> list[list[tuple[torch.Tensor, ...]]]:
    """Each batch cut by table in advance, as `embedding_bag` wants it."""
    result = []
    for ids, offsets in tensors(batches, torch.int32):
        spans = [
            offsets[t * workload.batch : (t + 1) * workload.batch + 1] for t in range(len(workload.rows))
        ]
        result.append([(ids[span[0] : span[-1]].to(device), (span - span[0]).to(device)) for span in spans])
    return result


def torch_lookup(
    tables: list[torch.Tensor], inputs: list, sparse: bool = False
) -> Callable[[int], torch.Tensor]:
    def lookup(batch: int) -> torch.Tensor:
        pooled = [
            torch.nn.functional.embedding_bag(
                ids, table, offsets, mode="sum", include_last_offset=True, sparse=sparse
            )
            for table, (ids, offsets) in zip(tables, inputs[batch])
        ]
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, 1)

    return lookup


def torch_step(
    tables: list[torch.Tensor], inputs: list, optimizer: Callable, grad: torch.Tensor, sparse: bool = True
) -> Callable:
    """A lookup, its backward pass and a step. Unless it is `sparse`, a gradient is as large as its table."""
    parameters = [torch.nn.Parameter(table) for table in tables]
    lookup = torch_lookup(parameters, inputs, sparse)
    stepper = optimizer(parameters)

    def step(batch: int) -> None:
        stepper.zero_grad()
        lookup(batch).backward(grad)
        stepper.step()

    return step
