"""Containers work where their data is, whichever GPU is current."""

import copy

import numpy as np
import pytest
from jagged_support import random_batch
from support import host, on

import jagged
from jagged import KeyedJaggedTensor, KeyedTensor


@pytest.fixture(autouse=True)
def two_gpus(request):
    if (
        request.config.getoption("--cuda") != "gpu"
        or pytest.importorskip("cupy").cuda.runtime.getDeviceCount() < 2
    ):
        pytest.skip("needs two GPUs")


CALLS = {
    "by key": lambda b: b["k1"].keep_last(1)[::-1],
    "permute": lambda b: b.permute([1, 1]),
    "split and concat": lambda b: b.concat(iter(b.split([1, 1]))),
    "samples": lambda b: b.concat_batches(part for _, part in b.batches(2)),
    "mask": lambda b: b[[True, False, True]].keep_last(1),
    "with_weights": lambda b: b.with_weights({"k0": None}).expand(),
    "dicts": lambda b: b.from_jt_dict(b.to_dict()),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("name", CALLS)
def test_cuda_calls_run_on_the_gpu_of_their_batch(name):
    plain, _ = random_batch(np.random.default_rng(0), "cpu", [2, 3], samples=3)
    built, _ = random_batch(np.random.default_rng(0), "cuda:1", [2, 3], samples=3)
    for batch in (built, plain.to("cuda:1"), plain.to("cuda:0").to("cuda:1")):
        result = CALLS[name](batch)
        assert {array.device.id for array in (result.values(), result.lengths(), result.offsets())} == {1}
        assert result.to_lists() == CALLS[name](plain).to_lists()


def test_cuda_functions_run_on_the_gpu_of_their_arrays():
    values, lengths = on("cuda:1", [5, 6, 7]), on("cuda:1", [2, 1])
    padded = jagged.jagged_to_padded_dense(values, jagged.offsets_from_lengths(lengths))
    (grouped,) = KeyedTensor.regroup([KeyedTensor(["a", "b"], [1, 1], padded)], [["b", "a"]])
    assert grouped.device.id == 1 and host(grouped).tolist() == [[6, 5], [0, 7]]


def test_cuda_refuses_a_mix_of_gpus():
    batch = KeyedJaggedTensor.from_lists({"a": [[1], [2]]})
    here, there = batch.to("cuda:0"), batch.to("cuda:1")
    for call in (
        lambda: KeyedJaggedTensor.concat(iter([here, there])),
        lambda: KeyedJaggedTensor(["a"], here.values(), lengths=there.lengths()),
        lambda: KeyedJaggedTensor(["a"], here.values(), lengths=[1, 1], inverse_indices=on("cuda:1", [[0]])),
        lambda: here.index_select(there.lengths()),
        lambda: here.with_weights({"a": there.values()}),
    ):
        with pytest.raises(ValueError, match="different GPUs"):
            call()
