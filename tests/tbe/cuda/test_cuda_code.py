"""What the compiler makes of the CUDA kernels. The launcher itself refuses float64 and float atomics."""

import re

import pytest
from table_support import keyed, random_table

from optim import LAMB, SGD, Adam, RowwiseAdagrad
from tbe import EmbeddingBagCollection

VECTOR = r"{}\.global(\.\w+)*\.(v4\.[fbu]32|v2\.[bu]64|v8\.[bu]16)"  # 16 bytes at once


@pytest.fixture
def compile_step(request, monkeypatch):
    """A function that returns the kernels of one lookup, and those of one update."""
    if request.config.getoption("--cuda") != "compile":
        pytest.skip("needs --cuda=compile")
    from cuda_compilation import LAUNCHED

    monkeypatch.setattr("cuda_compilation.RUN", False)
    monkeypatch.setattr("tbe._calls.bounds.Bounds.raise_or_count", lambda *arguments: None)

    def step(dim, optimizer, dtype="float32"):
        table = random_table("f", 2, dim, dtype=dtype)
        bags = EmbeddingBagCollection([table], optimizer=optimizer, output_dtype=dtype, device="cuda")
        batch = keyed("cuda", {"f": [[1]]})
        LAUNCHED.clear()
        out = bags(batch)
        lookup = LAUNCHED.copy()
        LAUNCHED.clear()
        bags.update(batch, out)
        assert lookup and LAUNCHED
        return lookup, LAUNCHED.copy()

    return step


@pytest.mark.parametrize("optimizer", [Adam(), LAMB(), RowwiseAdagrad()], ids=lambda o: type(o).__name__)
@pytest.mark.parametrize("dim", [8, 100, 255, 256])
def test_cuda_rows_up_to_256_stay_in_registers(compile_step, dim, optimizer):
    lookup, update = compile_step(dim, optimizer)
    assert [kernel.name for kernel in lookup + update if kernel.spilled_bytes or kernel.stack_bytes] == []


@pytest.mark.parametrize(
    ("dim", "dtype"), [(8, "float32"), (100, "float32"), (256, "float32"), (256, "float16"), (8, "bfloat16")]
)
def test_cuda_rows_move_16_bytes_at_a_time(compile_step, dim, dtype):
    for kernels in compile_step(dim, Adam(), dtype):
        moving = [kernel.ptx for kernel in kernels if re.search(VECTOR.format("ld"), kernel.ptx)]
        assert moving and all(re.search(VECTOR.format("st"), ptx) for ptx in moving)
        assert not any(re.search(r"ld\.global(\.nc)?\.[bu]16", ptx) for ptx in moving)


@pytest.mark.parametrize("optimizer", [Adam(), LAMB(), SGD(momentum=0.9)], ids=lambda o: type(o).__name__)
@pytest.mark.parametrize("dim", [7, 16_384])
def test_cuda_kernels_compile_for_the_oddest_and_widest_rows(compile_step, dim, optimizer):
    lookup, update = compile_step(dim, optimizer)
    # Wide rows must be looped over: unrolled, they take minutes to compile.
    assert all(len(kernel.ptx) < 300_000 for kernel in lookup + update)
