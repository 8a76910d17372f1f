"""One object of every kind that can be pickled, built through the public API alone.

Run under release 0.1.0, with NUMBA_ENABLE_CUDASIM=1, this file wrote `tests/data/pickles-0.1.0/`.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import jagged
import optim
import tbe
from jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor, Vocabulary
from tbe import Table

OPTIMIZERS = "FTRL LAMB LARS SGD Adagrad Adam PartialRowwiseAdam PartialRowwiseLAMB RMSProp RowwiseAdagrad"


def batch():
    ids = {"a": [[1, 2], [], [9]], "b": [[0], [3, 3], [1]], "c": [[2], [1], [0, 4]]}
    return KeyedJaggedTensor.from_lists(ids, {"a": [[0.5, 2], [], [1]]})


def tables():
    return [
        Table("a", 5, 4, features=["a", "b"], pooling="mean", padding_idx=0, optimizer=optim.Adam(lr=0.1)),
        Table("b", 6, 3, dtype="float16", init=np.arange(18).reshape(6, 3)),
        Table("c", 5, 4, dtype="bfloat16", trainable=False),
    ]


def trained(kind, device="cpu"):
    optimizer = optim.RowwiseAdagrad(lr=0.5)
    collection = kind(tables(), optimizer=optimizer, bounds_check="ignore", seed=3, device=device)
    for _ in range(2):
        collection.update(batch(), collection(batch()))
    return collection


def shared_batch():
    inverse = [[0, 1, 1], [0, 0, 0]]
    return KeyedJaggedTensor(
        ["a", "b"], [1, 2, 3], lengths=[2, 0, 1], stride_per_key=[2, 1], inverse_indices=inverse
    )


def gradients():
    bags = trained(tbe.EmbeddingBagCollection)
    return bags.gradients(batch(), bags(batch()))


def state():
    weight, optimizer = np.ones((3, 2), "f4"), optim.Adam()
    found = optimizer.init(weight)
    optimizer.apply(weight, found, optim.SparseGradient([1], [[1.0, 2.0]]))
    return found


OBJECTS = {
    "jagged_tensor": lambda: JaggedTensor([[1, 2], [3, 4], [5, 6]], [0.5, 1, 2], offsets=[0, 2, 2, 3]),
    "batch": batch,
    "synced_batch": lambda: batch().permute([2, 0]).sync(),
    "keyless_batch": lambda: batch().permute([]),
    "shared_batch": shared_batch,
    "cuda_batch": lambda: shared_batch().to("cuda"),
    "keyed_tensor": lambda: KeyedTensor(["a", "b"], [1, 2], np.arange(6.0).reshape(2, 3)),
    "bucketized": lambda: jagged.block_bucketize([3, 2], [7, 1, 13, 5, 2], [5], 2),
    "integer_vocabulary": lambda: Vocabulary([7, -3, 7, 2**40]),
    "unsigned_vocabulary": lambda: Vocabulary([2**63 + 5, 1, 1]),
    "text_vocabulary": lambda: Vocabulary(["pear", "fig", "fig", "", "café"]),
    "bytes_vocabulary": lambda: Vocabulary([b"\xff", b"a", b"a"]),
    "optimizers": lambda: [getattr(optim, name)(lr=0.25) for name in OPTIMIZERS.split()],
    "state_kinds": lambda: [optim.PER_ROW, optim.PER_ELEMENT],
    "state": state,
    "gradients": gradients,
    "tables": tables,
    "pooled": lambda: trained(tbe.EmbeddingBagCollection),
    "cuda_pooled": lambda: trained(tbe.EmbeddingBagCollection, "cuda"),
    "unpooled": lambda: trained(tbe.EmbeddingCollection),
    "quantized_pooled": lambda: tbe.quantize(trained(tbe.EmbeddingBagCollection), {"a": 8, "b": 4, "c": 2}),
    "quantized_unpooled": lambda: tbe.quantize(trained(tbe.EmbeddingCollection), 4),
    "sharding_plan": lambda: tbe.distributed.plan_sharding(tables(), 2, sharding={"b": "row"}),
    "torch_module": lambda: tbe.torch.EmbeddingBagModule(trained(tbe.EmbeddingBagCollection)),
}

if __name__ == "__main__":
    for name, build in OBJECTS.items():
        Path(sys.argv[1], f"{name}.pickle").write_bytes(pickle.dumps(build()))
