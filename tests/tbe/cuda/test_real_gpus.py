"""What only real CuPy can show: several GPUs, streams, pinned memory, DLPack and the cache of cubins."""

import copy
import gc
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import host, run_python
from table_support import check_step, random_table

import jagged
import optim
import tbe
from jagged import KeyedJaggedTensor
from jagged.backend.compiler.numba_internals import Cubin
from jagged.backend.devices import get_device
from jagged.backend.runtime import gpu, launcher

ROWS = np.arange(32, dtype=np.float32).reshape(4, 8)
BATCH = KeyedJaggedTensor.from_lists({"t": [[1, 2], [3]]})
POOLED = [(ROWS[1] + ROWS[2]).tolist(), ROWS[3].tolist()]


@pytest.fixture(autouse=True)
def cupy(request):
    if request.config.getoption("--cuda") != "gpu":
        pytest.skip("needs a GPU, and --cuda=gpu")
    return pytest.importorskip("cupy")


@pytest.fixture
def on_gpu_1(cupy, monkeypatch):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")

    class Event(cupy.cuda.Event):
        """Hardware refuses to record an event on another GPU's stream, and an emulator may not."""

        def __init__(self, **options):
            super().__init__(**options)
            self.gpu = cupy.cuda.runtime.getDevice()

        def record(self):
            assert cupy.cuda.runtime.getDevice() == self.gpu
            super().record()

    monkeypatch.setattr(cupy.cuda, "Event", Event)
    yield lambda array: get_device("cuda:1").put(np.asarray(array))
    assert cupy.cuda.runtime.getDevice() == 0


def collection(device="cuda", init=ROWS, kind=tbe.EmbeddingBagCollection, **options):
    return kind([tbe.Table("t", 4, 8, init=init)], optimizer=optim.SGD(lr=1), device=device, **options)


def test_a_worker_thread_trains_cuda_tables_on_gpu_1(on_gpu_1):
    bags = collection("cuda:1")
    with ThreadPoolExecutor(1) as pool:
        pooled = pool.submit(bags, BATCH).result().values()
        pool.submit(bags.update, BATCH, on_gpu_1(np.ones((2, 8)))).result()
    assert (bags.device, pooled.device.id, pooled.tolist()) == ("cuda", 1, POOLED)
    assert bags.weights("t")[3].tolist() == (ROWS[3] - 1).tolist()


def arrays_in(result):
    if isinstance(result, dict | tuple | list):
        return [
            array
            for item in (result.values() if isinstance(result, dict) else result)
            for array in arrays_in(item)
        ]
    if hasattr(result, "tables"):
        return [result.weights("t")]
    values = getattr(result, "values", result)
    return [] if result is None else [values() if callable(values) else values]


def edited(bags, method, *arguments):
    getattr(bags, method)(*arguments)
    return bags


def dense_step(weight, gradient):
    optim.Adam().apply(weight, optim.Adam().init(weight), gradient)
    return weight


def shared(put):
    return KeyedJaggedTensor(["t"], put([1, 2]), lengths=put([2]), inverse_indices=put([[0, 0]]))


CALLS = {
    "to": lambda d, put, path: collection("cpu").to(d),
    "init": lambda d, put, path: collection(d, put(ROWS)),
    "init, unlisted": lambda d, put, path: tbe.EmbeddingBagCollection(
        iter([tbe.Table("t", 4, 8, init=put(ROWS.astype("f8")))]), device=d
    ),
    "copy": lambda d, put, path: copy.copy(collection(d)),
    "copy of a gradient": lambda d, put, path: copy.copy(optim.SparseGradient([1], put(ROWS[:1]))),
    "deepcopy": lambda d, put, path: copy.deepcopy(collection(d)),
    "load": lambda d, put, path: collection(d).save(path) or tbe.load(path, device=d),
    "quantize": lambda d, put, path: [(q := tbe.quantize(collection(d), 8))(BATCH), q.dequantize("t")],
    "unpooled": lambda d, put, path: collection(d, kind=tbe.EmbeddingCollection)(BATCH.to(d)),
    "dict batch": lambda d, put, path: collection(d)({"t": put([[1, 2], [0, 3]])}),
    "shared bags": lambda d, put, path: edited(collection(d), "update", shared(put), put(ROWS[:2])),
    "scores": lambda d, put, path: collection(d).scores(BATCH, {"t": put(ROWS[:2])}),
    "gradients": lambda d, put, path: 2 * (g := collection(d).gradients(BATCH, put(ROWS[:2]))) + g,
    "apply": lambda d, put, path: edited(
        collection(d), "apply", {"t": optim.SparseGradient(put([3, 1, 3]), put(ROWS[:3]))}
    ),
    "resize": lambda d, put, path: edited(collection(d, seed=0), "resize", "t", 9),
    "reset_rows": lambda d, put, path: edited(collection(d, seed=0), "reset_rows", "t", put([1])),
    "embedding_bag": lambda d, put, path: tbe.embedding_bag(put(ROWS), put([[1, 2]])),
    "backward": lambda d, put, path: tbe.embedding_bag_backward(put(ROWS[:1]), put(ROWS), put([[1, 2]])),
    "dense step": lambda d, put, path: dense_step(put(ROWS.copy()), put(ROWS + 1)),
    "index_select": lambda d, put, path: BATCH.to(d).index_select([1, 1, 0]),
    "segment_sum": lambda d, put, path: jagged.segment_sum(put(ROWS), put([0, 1, 4])),
    "softmax": lambda d, put, path: jagged.segment_softmax(put(ROWS), put([0, 1, 4])),
    "top_k": lambda d, put, path: jagged.top_k(put(ROWS[:2]), put(ROWS), 2),
    "hash_ids": lambda d, put, path: jagged.Hasher(9)(put([1, 2])),
    "vocabulary": lambda d, put, path: jagged.Vocabulary([5, 7])(put([7, 1])),
    "unique_ids": lambda d, put, path: jagged.unique_ids(put([5, 3, 5])),
    "padding": lambda d, put, path: jagged.jagged_to_padded_dense(put([1, 2, 3]), put([0, 1, 3])),
    "bucketize": lambda d, put, path: jagged.block_bucketize(put([3]), put([7, 1, 4]), [5], 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_cuda_call_runs_on_the_gpu_of_its_data(on_gpu_1, tmp_path, name):
    found = arrays_in(CALLS[name]("cuda:1", on_gpu_1, tmp_path / "model"))
    expected = arrays_in(CALLS[name]("cpu", np.asarray, tmp_path / "model"))
    assert found and {array.device.id for array in found} == {1}
    for array, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(host(array), wanted, rtol=1e-5, atol=1e-6)


def test_a_mix_of_cuda_gpus_is_refused_before_any_launch(cupy, on_gpu_1):
    bags, batch, rows = collection(), BATCH.to("cuda:1"), on_gpu_1(ROWS)
    gradient, here = optim.SparseGradient([0], rows[:1]), cupy.asarray(ROWS)
    for call in (
        lambda: bags(batch),
        lambda: bags.update(BATCH, rows[:2]),
        lambda: bags.update(BATCH, {"t": jagged.JaggedTensor(rows[:2], lengths=[2])}),
        lambda: bags.update(BATCH, jagged.KeyedTensor(["t"], [8], rows[:2])),
        lambda: bags.apply({"t": gradient}),
        lambda: collection("cuda:0", rows),
        lambda: tbe.embedding_bag(here, batch.values().reshape(1, 3)),
        lambda: KeyedJaggedTensor.concat([batch, BATCH.to("cuda:0")]),
        lambda: dense_step(here, rows),
    ):
        with pytest.raises(ValueError, match="cuda:1"):
            call()
    with jagged.count_device_calls() as counts, pytest.raises(ValueError):
        bags(batch)
    assert (counts.launches, counts.uploads, bags.step) == (0, 0, 0)
    assert bags.to("cuda:1")(batch).values().tolist() == POOLED


class Foreign:
    """An array of another library, as DLPack shows it."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


def test_other_libraries_cuda_arrays_come_in_by_dlpack(cupy):
    def foreign(data):
        return Foreign(cupy.asarray(data))

    batch = KeyedJaggedTensor(["t"], foreign([1, 2, 3]), lengths=foreign([2, 1]))
    with jagged.count_device_calls() as counts:
        bags = collection(init=foreign(ROWS), bounds_check="ignore")
        pooled, by_dict = bags(batch).values(), bags({"t": foreign([[1, 2]])}).values()
        bags.update(batch, foreign(np.ones((2, 8), "f4")))
        weight = cupy.zeros((4, 8), "f4")
        dense_step(Foreign(weight), foreign(ROWS + 1))
    assert (batch.device(), counts.reads) == ("cuda", 0)
    assert (pooled.tolist(), by_dict.tolist()) == (POOLED, POOLED[:1])
    assert bags.weights("t")[3].tolist() == (ROWS[3] - 1).tolist()
    np.testing.assert_allclose(weight.get(), -0.01, rtol=1e-4)
    with pytest.raises(ValueError, match="on cuda"):
        collection("cpu").update(BATCH, foreign(ROWS[:2]))


@pytest.fixture
def unfinished(monkeypatch, cupy):
    """Work stays in flight until this list is emptied."""
    waiting, device = [True], get_device("cuda")

    class Event:
        done = property(lambda self: not waiting)
        synchronize = staticmethod(cupy.cuda.Device().synchronize)

    monkeypatch.setattr(device, "_event_now", Event)
    yield waiting
    cupy.cuda.Device().synchronize()
    waiting.clear()


@pytest.mark.parametrize("limit", [16, gpu.STAGING_BYTES])
def test_cuda_staging_memory_outlives_its_copy(monkeypatch, unfinished, limit):
    device, bags, blocks = get_device("cuda"), collection(), []
    pinned = device._pinned
    monkeypatch.setattr(gpu, "STAGING_BYTES", limit)
    monkeypatch.setattr(
        device, "_pinned", lambda size: blocks.append(weakref.ref(block := pinned(size))) or block
    )
    assert device.put(ROWS).tolist() == ROWS.tolist()
    assert [bags(BATCH).values().tolist() for _ in range(2)] == [POOLED] * 2
    assert len(blocks) >= 3 and all(block() is not None for block in blocks)
    unfinished.clear()
    device.rows((1,), "f4")
    assert all(block() is None for block in blocks)


def test_a_callers_pinned_array_is_free_once_a_cuda_upload_returns(monkeypatch):
    import cupyx

    device, pinned, sources = get_device("cuda"), cupyx.zeros_pinned(64, "i4"), []
    upload = device._upload
    monkeypatch.setattr(
        device, "_upload", lambda source, target: sources.append(source) or upload(source, target)
    )
    batch = KeyedJaggedTensor(["t"], pinned, lengths=[64]).to("cuda")
    device.put(pinned)
    pinned[:] = 1
    assert sources and not any(np.shares_memory(source, pinned) for source in sources)
    assert not batch.values().any()


def test_cuda_calls_on_other_streams_wait_for_the_last_and_keep_their_arguments(cupy, unfinished):
    waits = []

    class Stream(cupy.cuda.Stream):
        def wait_event(self, event):
            waits.append(self)
            super().wait_event(event)

    bags, first, second = (
        collection(bounds_check="ignore"),
        Stream(non_blocking=True),
        Stream(non_blocking=True),
    )
    with first:
        grad = cupy.ones((2, 8), "f4")
        bags.update(BATCH, grad)
        bags.update(BATCH, grad)
    with second:
        bags.update(BATCH, grad)
        assert bags(BATCH).values()[1].tolist() == (ROWS[3] - 3).tolist()
    assert waits == [first, second]
    grad = weakref.ref(grad)
    assert grad() is not None
    unfinished.clear()
    bags(BATCH), gc.collect()
    assert grad() is None


def test_one_cuda_stream_of_the_users_keeps_what_the_default_stream_allocated(cupy, unfinished, monkeypatch):
    monkeypatch.setattr(get_device("cuda"), "_several_streams", False)
    grad = cupy.ones((2, 8), "f4")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        collection(bounds_check="ignore").update(BATCH, grad)
    grad = weakref.ref(grad)
    assert grad() is not None


def test_another_librarys_cuda_ids_outlive_the_lookup_of_their_batch(cupy, unfinished, monkeypatch):
    monkeypatch.setattr(get_device("cuda"), "_several_streams", False)
    batch = KeyedJaggedTensor(["t"], Foreign(cupy.asarray([1, 2, 3])), lengths=[2, 1])
    unfinished.clear()  # what the constructor held goes at the next call
    bags = collection(bounds_check="ignore")
    unfinished.append(True)
    assert bags(batch).values().tolist() == POOLED
    ids, batch = weakref.ref(batch.values()), None
    assert ids() is not None


def test_a_host_far_ahead_of_cuda_holds_only_so_much(unfinished):
    device = get_device("cuda")
    for _ in range(3 * gpu._MOST_HELD):
        device.put(ROWS)
    assert gpu._MOST_HELD <= len(device._held) <= gpu._MOST_HELD + 2


def test_compiling_and_launching_on_cuda_warn_of_nothing():
    with warnings.catch_warnings(action="error"):
        bags = tbe.EmbeddingBagCollection([random_table("t", 4, 11)], device="cuda")
        check_step(bags, "cuda", {"t": [[1]] * 700})


def test_cuda_parameters_that_differ_from_the_compiled_ones_are_refused():
    with pytest.raises(RuntimeError, match="would be given"):
        launcher._LoadedKernel(Cubin(b"", "kernel", ["u64", "u32"]), ["q", "f"])


def test_a_second_process_compiles_no_cuda_kernel_and_replaces_damaged_ones(tmp_path):
    code = """
        import numpy as np, tbe
        from jagged.backend.runtime import launcher

        compiled, compile_cubin = [], launcher.compile_cubin
        launcher.compile_cubin = lambda *arguments: compiled.append(1) or compile_cubin(*arguments)
        bags = tbe.EmbeddingBagCollection([tbe.Table("t", 2, 2, init=np.eye(2))], device="cuda")
        bags.update({"t": [1]}, bags({"t": [1]}))
        print(len(compiled), bags.weights("t").get().round(2).astype(str).tolist())
    """

    def compiles():
        count, weights = run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout.split(maxsplit=1)
        assert weights.strip() == "[['1.0', '0.0'], ['0.0', '0.99']]"
        return int(count)

    assert compiles() >= 3 and compiles() == 0
    (damaged,) = tmp_path.rglob("pool_bags*.bin")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert compiles() == 1


def test_a_cuda_pickle_opens_on_the_current_gpu(cupy, on_gpu_1):
    content = pickle.dumps(collection())
    with cupy.cuda.Device(1):
        opened = pickle.loads(content)
    assert opened(BATCH).values().device.id == 1
