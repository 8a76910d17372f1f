"""What would train or serve wrongly through PyTorch is refused, and changes nothing."""

import copy
import inspect

import numpy as np
import pytest
from support import host, run_python
from torch_support import (
    DIM,
    Twin,
    assert_same_tables,
    assert_shares_memory,
    assert_state,
    loss_of,
    module,
    random_batch,
    snapshot,
    torch,
    train,
)

from jagged import IdMap, KeyedJaggedTensor, Vocabulary
from jagged.backend.devices import get_device
from optim import SGD
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table
from tbe.torch import EmbeddingBagModule, EmbeddingModule, TableOptimizer, _state

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
both_modes = pytest.mark.parametrize("fused", [True, False])


def encoded_by(encoder, fused):
    table = Table("a", len(encoder), DIM)
    bags = EmbeddingBagCollection([table], optimizer=SGD(lr=1.0), encoders={"a": encoder}, seed=0)
    return EmbeddingBagModule(bags, fused=fused)


@pytest.mark.parametrize(
    ("wrapper", "kind"),
    [(EmbeddingBagModule, EmbeddingBagCollection), (EmbeddingModule, EmbeddingCollection)],
)
def test_the_mode_must_be_chosen(wrapper, kind):
    with pytest.raises(TypeError, match="fused=False, which we recommend.*fused=True"):
        wrapper(kind([Table("a", 2, 2)]))
    assert str(inspect.signature(wrapper)).endswith("*, fused: 'bool') -> 'None'")


def test_an_old_pytorch_is_refused_at_import():
    code = """
import pytest, torch
torch.__version__ = "2.2.2+cpu"
with pytest.raises(ImportError, match="2.3 or later, but 2.2.2.*pip install"):
    import tbe.torch
"""
    run_python(code)


@both_modes
@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting a tensor"
)
def test_tracing(fused):
    ours = module(fused=fused)
    with torch.no_grad(), pytest.raises(RuntimeError, match="jit.trace.*to_torch"):
        torch.jit.trace(lambda ids: ours({"a": ids, "b": ids}), torch.tensor([1, 2]))


def test_tools_that_certainly_miss_fused_tables():
    model = torch.nn.Sequential(module(), torch.nn.Linear(2, 1))
    with pytest.raises(RuntimeError, match="share_memory.*fused=False"):
        model.share_memory()
    with pytest.raises(RuntimeError, match="set_optimizer"):
        model[0].requires_grad_(False)


@both_modes
def test_a_cast_that_would_miss_the_tables(fused):
    model = torch.nn.Sequential(module(fused=fused), torch.nn.Linear(2, 1)).to("cpu").float()
    before = snapshot(model)
    for cast in (model.half, model.double):
        with pytest.raises(TypeError, match="cannot be cast from float32.*output_dtype"):
            cast()
    with pytest.raises(ValueError, match="cannot move to meta"):
        model.to("meta")
    assert_state(model, before)
    assert module(output_dtype="bfloat16").bfloat16()(random_batch(0)).dtype == torch.bfloat16


def test_tables_move_in_place_with_their_state_and_gradients(device):
    """PyTorch's CPU build cannot name a GPU, so this takes the step behind `model.to`."""
    ours = module(fused=False)
    twin = Twin(ours.bags)
    optimizer = TableOptimizer(ours)
    train(ours, optimizer, [0])
    ours.zero_grad()
    loss_of(ours(random_batch(1))).backward()
    _state.move_in_place(ours.bags, get_device(device))
    optimizer.step()
    train(twin, torch.optim.Adagrad(twin.parameters(), lr=0.1, eps=1e-8), [0, 1])
    assert ours.bags.device == device
    assert_same_tables(ours, twin)
    assert_shares_memory(ours)
    assert optimizer.state[ours.a.weight]["sum"].tolist() == host(ours.bags.state("a")["sum"]).tolist()


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_fused_tables_under_nested_reentrant_checkpoints():
    ours = module()
    before = snapshot(ours)

    def inner(scale):
        return loss_of(ours(random_batch(0)) * scale)

    scale = torch.tensor(2.0, requires_grad=True)
    loss = checkpoint(lambda x: checkpoint(inner, x, use_reentrant=True), scale, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        (loss + inner(scale)).backward()
    assert_state(ours, before)


@pytest.mark.parametrize("pooling", ["max", "sum"])
def test_a_gradient_that_needs_rows_which_have_stepped_since(pooling):
    ours = module(pooling=pooling)
    batch = random_batch(0)
    weights = None if pooling == "max" else torch.ones(len(batch.values()), requires_grad=True)
    late = loss_of(ours(batch, weights))
    loss_of(ours(batch)).backward()
    with pytest.raises(RuntimeError, match="stepped since"):
        late.backward()
    assert ours.bags.step == 1


@both_modes
def test_an_array_of_ids_may_be_filled_again_before_the_backward_pass(fused):
    ours = module(fused=fused)
    twin = Twin(ours.bags)
    ids = np.array([1, 2, 3])
    weights = np.float32([1, 2, 3])
    batch = KeyedJaggedTensor(["a", "b"], ids, weights, lengths=[2, 1])
    loss_of(twin(copy.deepcopy(batch), torch.tensor(weights))).backward()
    twin.step()
    loss = loss_of(ours(batch))
    ids[:] = weights[:] = 7
    loss.backward()
    if not fused:
        TableOptimizer(ours).step()
    assert_same_tables(ours, twin)


def test_a_nan_is_refused_at_the_step_before_anything_changes():
    model = torch.nn.ModuleList([module(fused=False), module(fused=False), torch.nn.Linear(1, 1)])
    optimizer = TableOptimizer(model, dense=torch.optim.SGD(model[2].parameters(), lr=0.1))
    before = snapshot(model)
    for scales in ([torch.nan, 1], [1, torch.inf]):
        optimizer.zero_grad()
        total = sum(tables(random_batch(0)).sum() * scale for tables, scale in zip(model, scales))
        (total + model[2].weight.sum()).backward()
        with pytest.raises(ValueError, match="gradient of table 'a' holds"):
            optimizer.step()
        assert_state(model, before)


@both_modes
def test_raw_integer_ids(fused):
    ours = encoded_by(Vocabulary([2, 2, 1]), fused)
    for raw in ({"a": torch.tensor([1, 2])}, KeyedJaggedTensor.from_lists({"a": [[1], [2]]})):
        with pytest.raises(ValueError, match="'a' has not been encoded"):
            ours(raw)
        with pytest.raises(ValueError, match="'a' has not been encoded"):
            ours.scores(raw, {"a": torch.ones(2, DIM)})
    batch = ours.bags.encode({"a": torch.tensor([1, 2])})
    rows = torch.tensor(ours.bags.weights("a")[[2, 1]])
    for encoded in (batch, {"a": batch["a"]}):
        weights = torch.full((2,), 2.0, requires_grad=True)
        assert torch.equal(ours(encoded, weights), 2 * rows)
    (ours(batch, weights).sum() + ours.scores(batch, {"a": rows})["a"].sum()).backward()


@both_modes
@pytest.mark.parametrize("marked", [True, False])
def test_a_batch_that_goes_stale_before_its_backward_pass(fused, marked):
    ours = encoded_by(IdMap(2), fused)
    batch = ours.bags.encode({"a": ["ann"]}, admit=True)
    loss = ours(batch if marked else {"a": torch.tensor([1])}).sum()
    ours.bags.encode({"a": ["bob"]}, admit=True)
    before = snapshot(ours)
    with pytest.raises(ValueError, match="stale"):
        loss.backward()
    assert_state(ours, before)


def test_a_gradient_never_reaches_the_new_owner_of_its_row():
    users = IdMap(2)
    ours = encoded_by(users, fused=False)
    optimizer = TableOptimizer(ours)
    (100 * ours(ours.bags.encode({"a": ["ann"]}, admit=True))).sum().backward()
    users.admit(["bob"])
    optimizer.step()
    assert np.abs(ours.bags.weights("a")).max() < 1
