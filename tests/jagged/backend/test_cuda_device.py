import contextlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import host, on, run_python

from jagged import KeyedJaggedTensor
from jagged.backend.devices import common_device, get_device
from jagged.backend.runtime import cuda_stack
from optim import SGD
from tbe import EmbeddingBagCollection, Table


@pytest.fixture
def cupy(request):
    if request.config.getoption("--cuda") != "gpu":
        pytest.skip("needs --cuda=gpu")
    return cuda_stack.import_cupy()


@pytest.fixture
def cuda_compiler(request):
    if request.config.getoption("--cuda") == "simulator":
        pytest.skip("needs --cuda=compile or --cuda=gpu")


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


@pytest.mark.parametrize("error", ["AttributeError", "ImportError"])
def test_a_numba_cuda_that_cannot_be_imported_says_what_to_run(tmp_path, error):
    (tmp_path / "numba_cuda.py").write_text(f"raise {error}('made for another Numba')")
    code = f"""
        import sys, jagged
        sys.modules["cupy"] = sys  # any module will do
        sys.path.insert(0, {str(tmp_path)!r})
        jagged.KeyedTensor(["x"], [1], [[1]]).to("cuda")
    """
    stderr = run_python(code, check=False, NUMBA_ENABLE_CUDASIM="0").stderr
    assert "made for another Numba" in stderr
    assert stderr.splitlines()[-1].strip().startswith('pip install "numba-cuda>=')


@pytest.mark.parametrize(("version", "fix"), [((13, 0), "nvvm==13.0.*"), ((12, 8), "nvcc-cu12==12.8.*")])
def test_a_cuda_linker_older_than_the_compiler_says_what_to_run(cuda_compiler, monkeypatch, version, fix):
    from cuda.bindings import nvjitlink

    monkeypatch.setattr(nvjitlink, "version", lambda: version)
    error = nvjitlink.nvJitLinkError(nvjitlink.Result.ERROR_INTERNAL)
    with pytest.raises(nvjitlink.nvJitLinkError), cuda_stack.explain_link_errors():
        raise error
    error.args = ("ERROR 4 in nvvmAddNVVMContainerToProgram, may need newer version of nvJitLink library",)
    with pytest.raises(RuntimeError, match=f"pip install .*{fix}"), cuda_stack.explain_link_errors():
        raise error


@pytest.mark.parametrize("library", ["nvvm", "nvJitLink"])
def test_the_cuda_cache_tells_compilers_apart(cuda_compiler, monkeypatch, tmp_path, library):
    from cuda import pathfinder

    before = cuda_stack.compiler_versions()
    load = pathfinder.load_nvidia_dynamic_lib
    other = tmp_path / Path(load(library).abs_path).resolve().name
    other.write_text("another release under the same name")
    found = SimpleNamespace(abs_path=str(other))
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda n: found if n == library else load(n))
    assert cuda_stack.compiler_versions() != before


@contextlib.contextmanager
def real_capture(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        try:
            stream.begin_capture()
        except cupy.cuda.runtime.CUDARuntimeError:
            pytest.skip("this driver has no graphs")
        yield
        stream.end_capture()


def pretended_capture(cupy):
    class Capturing(cupy.cuda.Stream):
        def is_capturing(self):
            return True

    return Capturing()


@pytest.mark.parametrize("capture", [real_capture, pretended_capture])
def test_calls_during_the_capture_of_a_cuda_graph_are_refused(cupy, capture):
    table = Table("f", 4, 2, init=np.ones((4, 2)))
    bags = EmbeddingBagCollection([table], optimizer=SGD(lr=1.0), device="cuda")
    batch = KeyedJaggedTensor.from_lists({"f": [[1]]}).to("cuda")
    grad = on("cuda", [[1, 2]], np.float32)
    calls = [
        lambda: bags(batch),
        lambda: bags({"f": [1]}),
        lambda: bags.update(batch, grad),
        lambda: bags.minimize(lambda rows: rows["f"] @ rows["f"], batch),
        lambda: batch.to("cpu"),
    ]
    with capture(cupy):
        for call in calls:
            with pytest.raises(RuntimeError, match="CUDA graph"):
                call()
    bags.update(batch, grad)
    assert bags.step == 1
    assert host(bags.weights("f")).tolist() == [[1, 1], [0, -1], [1, 1], [1, 1]]


def test_a_cuda_sort_that_hides_a_lack_of_memory_is_refused(cupy, monkeypatch):
    def sort_as_cupy_14_0_does(keys):
        with contextlib.suppress(MemoryError):
            cupy.cuda.alloc(keys.nbytes)

    def no_room(size):
        raise MemoryError

    gpu = get_device("cuda")
    monkeypatch.setattr(gpu, "_sort_hides_errors", True)
    keys = on("cuda", [3, 1, 2])
    assert host(gpu.xp.argsort(keys)).tolist() == [1, 2, 0]
    gpu.sort(keys)
    assert host(keys).tolist() == [1, 2, 3]
    with cupy.cuda.using_allocator(no_room), pytest.raises(MemoryError, match="pip install .cupy-cuda1"):
        gpu._checked_sort(sort_as_cupy_14_0_does, keys)
