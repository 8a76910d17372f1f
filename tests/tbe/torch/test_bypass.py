"""A fused module says once when one of PyTorch's tools passes its tables by, and is otherwise quiet."""

import gc

import pytest
from torch_support import loss_of, module, random_batch, torch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def model():
    gc.collect()  # other tests' scalers
    return torch.nn.Sequential(module(), torch.nn.Linear(16, 1))


def run(
    model, scaler=False, passes=1, clip=False, schedule=False, by_hand=False, freeze=False, average=False
):
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), lr=0.01),
        torch.amp.GradScaler("cpu", enabled=scaler),
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5 if schedule else 1)
    for seed in range(3):
        optimizer.zero_grad(set_to_none=seed == 1)
        for _ in range(passes):
            scaler.scale(0.5 * loss_of(model(random_batch(seed)))).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if by_hand:
            model[0].bags.optimizer("a").lr = scheduler.get_last_lr()[0]
    model.requires_grad_(not freeze)
    if average:
        torch.optim.swa_utils.AveragedModel(model).update_parameters(model)


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        ({"scaler": True}, "GradScaler"),
        ({"passes": 2}, "accumulated over 2"),
        ({"clip": True}, "clipped"),
        ({"schedule": True}, "scheduler"),
        ({"freeze": True}, "requires_grad_"),
        ({"average": True}, "AveragedModel"),
    ],
)
def test_one_warning_names_the_tool_and_the_fix(model, tool, message):
    with pytest.warns(UserWarning, match=f"{message}.*fused=False") as caught:
        run(model, **tool)
    ours = [warning for warning in caught if "fused" in str(warning.message)]
    assert [warning.filename for warning in ours] == [__file__] * (
        2 if "average" in tool else 1
    )  # a copy too
    assert model[0].bags.step == 3 * tool.get("passes", 1)


def test_ordinary_training_is_quiet(model):
    run(model)
    run(model, schedule=True, by_hand=True)
    for _ in range(2):
        loss_of(model(random_batch(0))).backward()
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()  # of another model
    assert model.to("cpu").float().eval()[0].bags.step == 8


def test_the_watched_parameters_can_be_swapped(model):
    run(model)
    model.zero_grad()
    torch.utils.swap_tensors(model[1].bias, torch.nn.Parameter(torch.ones(1)))
    assert model[1].bias.item() == 1
