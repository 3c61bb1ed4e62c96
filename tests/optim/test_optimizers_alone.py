"""RowWiseAdagrad and SplitOptimizer as ordinary optimizers, with no strategy behind them."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, Adam

from lightning_rec.optim import RowWiseAdagrad, SplitOptimizer


@pytest.mark.parametrize("sparse", [False, True])
def test_row_wise_adagrad_divides_each_row_by_the_root_of_its_mean_squares(sparse):
    table = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=sparse)
    optimizer = RowWiseAdagrad(table.parameters(), lr=0.5, initial_accumulator_value=3.5, lr_decay=1.0)
    for _ in range(2):
        optimizer.zero_grad()
        (table(torch.tensor([0, 0])) * torch.tensor([1.5, 2.0])).sum().backward()
        optimizer.step()
    # The gradient is (3, 4), so the sum goes 3.5, 16, 28.5, while the rate goes 0.5, 0.25.
    moved = 1 - torch.tensor([3.0, 4.0]) * (0.5 / 16**0.5 + 0.25 / 28.5**0.5)
    torch.testing.assert_close(table.weight.detach(), torch.stack([moved, torch.ones(2), torch.ones(2)]))


def test_row_wise_adagrad_is_adagrad_where_a_row_is_one_number():
    ours, theirs = (nn.ParameterList([torch.tensor(2.0), torch.arange(3.0)]) for _ in range(2))
    options = {"lr": 0.1, "weight_decay": 0.2, "maximize": True}
    for parameters, optimizer in ((ours, RowWiseAdagrad(ours, **options)), (theirs, Adagrad(theirs, **options))):
        for _ in range(3):
            optimizer.zero_grad()
            (parameters[0] * parameters[1].sin()).sum().backward()
            optimizer.step()
    torch.testing.assert_close(list(ours), list(theirs))


@pytest.mark.parametrize(
    "build", [lambda m: RowWiseAdagrad(m.parameters()), lambda m: SplitOptimizer(m, RowWiseAdagrad, SGD)]
)
def test_the_row_wise_sums_of_a_half_precision_table_load_in_fp32(build):
    model = make_model().bfloat16()
    first, second = build(model), build(model)
    train(model, [first], range(3))
    second.load_state_dict(first.state_dict())
    saved, loaded = (optimizer.state[model[0].weight]["sum"] for optimizer in (first, second))
    assert not torch.equal(saved, saved.bfloat16().float())
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 1))


def train(model, optimizers, steps):
    for step in steps:
        model.zero_grad()
        model(torch.tensor([step % 5, 2])).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize(("tables", "dense"), [(partial(SGD, momentum=0.9), Adagrad), (RowWiseAdagrad, Adam)])
def test_a_split_optimizer_equals_its_parts_across_a_save_and_a_load(tables, dense):
    expected, model = make_model(), make_model()
    train(expected, [tables(expected[0].parameters()), dense(expected[1].parameters())], range(6))
    first = SplitOptimizer(model, tables, dense)
    train(model, [first], range(3))
    second = SplitOptimizer(model, partial(tables, lr=9.0), partial(dense, lr=9.0))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(model, [second], range(3, 6))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda m: SplitOptimizer(m.parameters(), SGD, SGD), TypeError, "Pass `self`"),
        (lambda m: SplitOptimizer(m, SGD(m.parameters()), SGD), TypeError, "`tables` must be a function"),
        (lambda m: SplitOptimizer(m, SGD, LBFGS), TypeError, "`dense` is LBFGS"),
        (lambda m: RowWiseAdagrad(m.parameters(), lr=-1), ValueError, "lr=-1"),
    ],
)
def test_bad_arguments_are_refused_with_the_remedy(build, error, message):
    with pytest.raises(error, match=message):
        build(make_model())
