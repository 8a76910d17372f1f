import numpy as np
import pytest
from support import host, on, run_python

from jagged.backend.devices import common_device, get_device


def test_cuda_without_cupy_says_what_to_install():
    result = run_python(
        """
        import sys
        sys.modules["cupy"] = None  # as if it were not installed
        from jagged import KeyedJaggedTensor
        from tbe import EmbeddingBagCollection, Table

        tables = [Table("f", 4, 2)]
        for call in (
            lambda: EmbeddingBagCollection(tables, device="cuda"),
            lambda: EmbeddingBagCollection(tables).to("cuda"),
            lambda: KeyedJaggedTensor.from_lists({"f": [[1]]}).to("cuda"),
        ):
            try:
                call()
            except RuntimeError as error:
                print(error)
        """,
        NUMBA_ENABLE_CUDASIM="0",
    )
    messages = result.stdout.splitlines()
    assert len(messages) == 3
    assert all("cuda12" in message and "NUMBA_ENABLE_CUDASIM" in message for message in messages)


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="'tpu'"):
        get_device("tpu")


def test_a_cuda_device_may_be_named_by_its_number():
    assert get_device("cuda:0") is get_device("cuda") and get_device("cuda:0").name == "cuda"
    for name in ("cuda:99", "cuda:-1", "cuda:"):
        with pytest.raises(ValueError, match=name):
            get_device(name)


def test_a_cuda_array_never_turns_into_numpy_by_accident(reads):
    array = on("cuda", [1, 2, 3])
    with pytest.raises(TypeError):
        np.asarray(array)
    with pytest.raises(TypeError):
        array + np.ones(3)
    assert not reads
    assert host(array).tolist() == [1, 2, 3]
    assert len(reads) == 1


def test_arrays_on_cpu_and_cuda_do_not_mix():
    with pytest.raises(ValueError, match="ids on cuda, offsets on cpu"):
        common_device(ids=on("cuda", [1]), offsets=np.array([0, 1]))


def test_arrays_sent_together_keep_their_values(device):
    arrays = [np.array([1, 2, 3]), np.array([], np.int64), np.array([2**40]), np.array([0.5, 1.5])]
    dtypes = [np.int32, np.int32, np.int64, np.float32]
    for sent, array, dtype in zip(get_device(device).put_together(arrays, dtypes), arrays, dtypes):
        assert sent.dtype == dtype
        assert host(sent).tolist() == array.tolist()
