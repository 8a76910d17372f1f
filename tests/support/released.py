"""One object of every kind that can be pickled, built through the public API alone.

Run under a release, with NUMBA_ENABLE_CUDASIM=1, this file wrote `tests/data/pickles-<version>/`.
Release 0.1.0 had only the objects above `SINCE_0_2_0`.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import jagged
import optim
import tbe
from jagged import Hasher, History, IdMap, JaggedTensor, KeyedJaggedTensor, KeyedTensor, Vocabulary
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
    settings = {"bounds_check": "ignore", "seed": 3, "device": device, "check_finite": False}
    collection = kind(tables(), optimizer=optimizer, **settings)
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
    "sharding_plan": lambda: tbe.distributed.plan_sharding(
        tables(), 2, sharding={"b": "row"}, optimizer=optim.SGD()
    ),
    "torch_module": lambda: tbe.torch.EmbeddingBagModule(trained(tbe.EmbeddingBagCollection), fused=True),
}

REQUEST = {"user": ["dee", "bob", "eve"], "shop": [30, 10, 99], "tag": ["x", "y", "z"]}


def id_map(**settings):
    users = IdMap(4, **settings)
    for ids in (["ann", "bob", "ann"], ["cy", "bob", "cy"], ["dee", "dee", "bob"]):
        users.admit(ids)
    return users


def with_encoders(kind=tbe.EmbeddingBagCollection):
    """It has evicted an id, changed an optimizer, and mixes poolings in one table."""
    rows = np.arange(1, 9).reshape(4, 2) / 8
    described = [
        Table("user", 4, 2, init=rows, optimizer=optim.Adam(lr=0.1)),
        Table("shop", 4, 2, init=rows, features={"shop": "mean", "other_shop": "sum"}),
        Table("tag", 4, 2, init="zeros", optimizer=optim.FTRL(lr=0.5)),
    ]
    encoders = {"user": IdMap(4), "shop": Vocabulary([30, 10, 20, 10]), "tag": Hasher(4, seed=5)}
    collection = kind(described, optimizer=optim.SGD(lr=0.5), encoders=encoders, seed=1, check_finite=False)
    for step, users in enumerate((["ann", "bob"], ["cy", "bob"], ["dee", "bob"])):
        data = {"user": users, "shop": [10, 30], "other_shop": [20, 20], "tag": ["x", "y"]}
        encoded = collection.encode(data, admit=["user"])
        collection.update(encoded, {key: np.ones((2, 2), "f4") for key in data})
        if step == 0:
            collection.set_optimizer("shop", optim.Adam(lr=0.2))
    return collection


def history():
    return History([5, 7, 5, 5], [1, 2, 3, 4], [30, 10, 10, 20], weights=[0.5, 1, 2, 3])


def sampler():
    seen = JaggedTensor([1, 2, 0], lengths=[2, 0, 1])
    negatives = jagged.NegativeSampler(6, seen=seen, p=[1, 2, 3, 4, 5, 6], seed=4)
    negatives([0, 1], 3)
    return negatives


def module(fused, kind=tbe.EmbeddingBagCollection):
    pooled = kind is tbe.EmbeddingBagCollection
    wrapper = tbe.torch.EmbeddingBagModule if pooled else tbe.torch.EmbeddingModule
    return wrapper(with_encoders(kind), fused=fused)


def table_optimizer():
    """Its last step left two of the three tables out."""
    model = module(fused=False)
    optimizer = tbe.torch.TableOptimizer(model)
    model(model.bags.encode(REQUEST, features=["user"]), features=["user"]).sum().backward()
    optimizer.step()
    return optimizer


SINCE_0_2_0 = {
    "hasher": lambda: Hasher(1000, seed=7),
    "lru_map": id_map,
    "lfu_map": lambda: id_map(evict="lfu", min_count=2),
    "empty_map": lambda: IdMap(5, evict=None),
    "pooled_with_encoders": with_encoders,
    "unpooled_with_encoders": lambda: with_encoders(tbe.EmbeddingCollection),
    "quantized_with_encoders": lambda: tbe.quantize(with_encoders(), 8),
    "mixed_table": lambda: Table("t", 3, 2, features={"a": "mean", "b": "sum"}),
    "history": history,
    "untimed_history": lambda: History([2, 0, 2], [7, 8, 9]),
    "dated_history": lambda: History([0, 0], [1, 2], np.array(["2020-01-02", "2020-01-01"], "M8[D]")),
    "sampler": sampler,
    "uniform_sampler": lambda: jagged.NegativeSampler(9, seed=2),
    "fused_module": lambda: module(fused=True),
    "unfused_module": lambda: module(fused=False),
    "fused_sequence_module": lambda: module(True, tbe.EmbeddingCollection),
    "unfused_sequence_module": lambda: module(False, tbe.EmbeddingCollection),
    "table_optimizer": table_optimizer,
    "fused_state_dict": lambda: module(fused=True).state_dict(),
    "unfused_state_dict": lambda: module(fused=False).state_dict(),
    "table_optimizer_state_dict": lambda: table_optimizer().state_dict(),
}

if __name__ == "__main__":
    for name, build in (OBJECTS | SINCE_0_2_0).items():
        Path(sys.argv[1], f"{name}.pickle").write_bytes(pickle.dumps(build()))
