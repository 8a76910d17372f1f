"""On a GPU, the bridge works on PyTorch's current stream."""

from types import SimpleNamespace

import numpy as np
import pytest
from torch_support import DIM, Twin, assert_same_tables, loss_of, module, random_batch, torch, train

import tbe
from jagged.backend.devices import get_device
from optim import SGD
from tbe.torch import TableOptimizer, _tensors, segment_sum


@pytest.fixture
def cupy(request):
    if request.config.getoption("--cuda") != "gpu":
        pytest.skip("needs a GPU: --cuda=gpu")
    return pytest.importorskip("cupy")


@pytest.fixture
def gpu(cupy):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return "cuda:0"


def test_cupy_takes_the_cuda_stream_and_gpu_that_pytorch_names(cupy, monkeypatch):
    ordinal = cupy.cuda.runtime.getDeviceCount() - 1
    before = cupy.cuda.get_current_stream()
    with cupy.cuda.Device(ordinal):
        stream = cupy.cuda.Stream(non_blocking=True)
    # Before PyTorch 2.10, a stream has only this attribute to offer.
    streams = {f"cuda:{ordinal}": SimpleNamespace(cuda_stream=stream.ptr)}
    monkeypatch.setattr(torch.cuda, "current_stream", streams.get)
    with _tensors.on_torch_stream(get_device(f"cuda:{ordinal}")):
        assert cupy.cuda.runtime.getDevice() == ordinal
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
    assert cupy.cuda.get_current_stream().ptr == before.ptr


@pytest.mark.parametrize("ordinal", [0, 1])
@pytest.mark.parametrize("fused", [True, False])
def test_training_on_a_busy_cuda_stream(cupy, fused, ordinal):
    if torch.cuda.device_count() <= ordinal:
        pytest.skip(f"needs a CUDA build of PyTorch, and {ordinal + 1} GPU(s)")
    gpu, batch = f"cuda:{ordinal}", random_batch(0)
    ours = module(gpu, fused=fused)
    twin, busy = Twin(ours.bags), torch.ones(4096, 4096, device=gpu)
    torch.cuda.synchronize(gpu)
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        # On another stream, the kernels would run before this number is known.
        late = (busy @ busy @ busy)[0, 0] * 0 + 2
        pooled = ours(batch.to(gpu)) * late
        assert str(pooled.device) == gpu
        loss_of(segment_sum(pooled, [0, 1, 2, 3, 4]).cpu()).backward()
        if not fused:
            TableOptimizer(ours).step()
    torch.cuda.synchronize(gpu)
    loss_of(twin(batch) * 2).backward()
    twin.step()
    assert_same_tables(ours, twin)


@pytest.mark.parametrize("call", ["pooled", "unpooled", "scores", "segment_sum"])
def test_record_stream_keeps_a_cuda_result_for_another_stream(gpu, call):
    table = tbe.Table("a", 2, DIM, init=np.repeat([[1.0], [2.0]], DIM, axis=1))
    pooled = tbe.torch.EmbeddingBagModule(tbe.EmbeddingBagCollection([table], device=gpu), fused=True)
    unpooled = tbe.torch.EmbeddingModule(tbe.EmbeddingCollection([table], device=gpu), fused=True)
    ones = torch.ones(500, DIM, device=gpu)
    offsets = torch.arange(501, device=gpu)
    compute = {
        "pooled": lambda row: pooled({"a": np.full(500, row)}),
        "unpooled": lambda row: unpooled({"a": np.full(500, row)})["a"],
        "scores": lambda row: pooled.scores({"a": np.full(500, row)}, {"a": ones / DIM})["a"],
        "segment_sum": lambda row: segment_sum(ones * (row + 1), offsets),
    }[call]
    side = torch.cuda.Stream(gpu)
    with torch.no_grad():
        compute(1)  # This compiles the kernels, so that the later calls overtake the side stream.
        result = compute(0)
        address = result.data_ptr()
        side.wait_stream(torch.cuda.current_stream(gpu))
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000_000)
            late_copy = result.clone()
        result.record_stream(side)
        del result
        others = [compute(1) for _ in range(4)]
    assert side.query() or address not in [other.data_ptr() for other in others]
    torch.cuda.synchronize(gpu)
    assert late_copy.unique().tolist() == [1]


@pytest.mark.parametrize("fused", [True, False])
def test_a_model_moves_to_cuda_and_back(gpu, fused):
    ours = module(fused=fused)
    twin = Twin(ours.bags)
    optimizers = [] if fused else [TableOptimizer(ours)]
    for seed, place in enumerate([gpu, "cpu"]):
        pooled = ours.to(place)(random_batch(seed))
        assert pooled.device == torch.device(place) and ours.bags.device == place[:4]
        ours.zero_grad()
        loss_of(pooled.cpu()).backward()
        for optimizer in optimizers:
            optimizer.step()
    train(twin, torch.optim.Adagrad(twin.parameters(), lr=0.1, eps=1e-8), range(2))
    assert_same_tables(ours, twin)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fused", [True, False])
def test_a_sequence_step_on_cuda_equals_the_cpus(gpu, fused, dtype):
    def step(place):
        table = tbe.Table("items", 50, DIM, features=["seen", "next"])
        bags = tbe.EmbeddingBagCollection([table], device=place, seed=0, optimizer=SGD(lr=0.1))
        items = tbe.torch.EmbeddingBagModule(bags, fused=fused)
        ids = torch.randint(50, (9, 4), generator=torch.Generator().manual_seed(0)).to(place)
        offsets = torch.tensor([0, 5, 5, 9], device=place)
        rows = items({"seen": ids[:, 0]}, features=["seen"]).to(getattr(torch, dtype)).view(9, 2, -1)
        rows = tbe.torch.segment_attention(rows, rows, rows, offsets, causal=True).flatten(1)
        padded = tbe.torch.jagged_to_padded_dense(rows, offsets, 4, side="left")
        queries = tbe.torch.dense_to_jagged(padded, offsets, side="left")
        items.scores({"next": ids[:, 1:]}, {"next": queries})["next"].sum().backward()
        if not fused:
            TableOptimizer(items).step()
        return items.state_dict()["items.weight"].cpu()

    torch.testing.assert_close(step(gpu), step("cpu"), atol=1e-5 if dtype == "float32" else 1e-2, rtol=0)
