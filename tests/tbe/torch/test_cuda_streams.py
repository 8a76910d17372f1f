"""On a GPU, the bridge works on PyTorch's current stream."""

import contextlib

import pytest
from torch_support import Twin, assert_same_tables, loss_of, module, random_batch, torch

from jagged.backend.devices import get_device
from tbe.torch import TableOptimizer, _autograd, _modules, _optimizer, _state, _tensors, segment_sum


@pytest.fixture
def cupy(request):
    if request.config.getoption("--cuda") != "gpu":
        pytest.skip("needs a GPU: --cuda=gpu")
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("fused", [True, False])
def test_every_call_into_the_collection_is_on_pytorchs_stream(fused, monkeypatch):
    depth, seen = [], {}

    @contextlib.contextmanager
    def entered(device):
        depth.append(device)
        yield
        depth.pop()

    def spy(name, call):
        return lambda *arguments, **options: (
            seen.setdefault(name, set()).add(bool(depth)) or call(*arguments, **options)
        )

    for place in (_autograd, _modules, _optimizer, _state):
        monkeypatch.setattr(place, "on_torch_stream", entered)
    ours, batch = module(fused=fused), random_batch(0)
    for name in ("pool", "gradients", "weight_gradients", "change"):
        monkeypatch.setattr(ours.bags._engine, name, spy(name, getattr(ours.bags._engine, name)))
    (ours(batch, torch.ones(len(batch.values()), requires_grad=True)) + ours(batch)).sum().backward()
    if not fused:
        TableOptimizer(ours).step()
    ours.load_state_dict(ours.state_dict())
    assert seen == {name: {True} for name in ("pool", "weight_gradients", "gradients", "change")}


def test_cupy_takes_the_stream_and_gpu_that_pytorch_names(cupy, monkeypatch):
    ordinal, before = cupy.cuda.runtime.getDeviceCount() - 1, cupy.cuda.get_current_stream()
    with cupy.cuda.Device(ordinal):
        streams = {f"cuda:{ordinal}": cupy.cuda.Stream(non_blocking=True)}
    monkeypatch.setattr(torch.cuda, "current_stream", streams.get)
    with _tensors.on_torch_stream(get_device(f"cuda:{ordinal}")):
        assert cupy.cuda.runtime.getDevice() == ordinal
        assert cupy.cuda.get_current_stream().ptr == streams[f"cuda:{ordinal}"].ptr
    assert cupy.cuda.get_current_stream().ptr == before.ptr


@pytest.mark.parametrize("ordinal", [0, 1])
@pytest.mark.parametrize("fused", [True, False])
def test_training_on_a_busy_side_stream(cupy, fused, ordinal):
    if torch.cuda.device_count() <= ordinal:
        pytest.skip(f"needs a CUDA build of PyTorch, and {ordinal + 1} GPU(s)")
    gpu, batch = f"cuda:{ordinal}", random_batch(0)
    ours = module(gpu, fused=fused)
    twin, busy = Twin(ours.bags), torch.ones(4096, 4096, device=gpu)
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        late = (busy @ busy @ busy)[
            0, 0
        ] * 0 + 2  # on another stream, the kernels would run before this is known
        pooled = ours(batch.to(gpu)) * late
        assert str(pooled.device) == gpu
        loss_of(segment_sum(pooled, [0, 1, 2, 3, 4]).cpu()).backward()
        if not fused:
            TableOptimizer(ours).step()
    torch.cuda.synchronize(gpu)
    loss_of(twin(batch) * 2).backward()
    twin.step()
    assert_same_tables(ours, twin)
