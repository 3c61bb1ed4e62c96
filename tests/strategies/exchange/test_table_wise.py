"""Our own exchange of table-wise tables, and the gradients that reach a kernel without a copy."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_rec.strategies.lookup.collections import keyed_tensor
from tests.support import ranks
from tests.support.toy import USES, Reference, Wide, assert_same, fit, global_batches, make_batches

# isort: split
from torchrec import KeyedTensor


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("world", [1, 2])
def test_every_use_of_the_result_gives_the_reference_weights(world, use):
    expected = Reference(Wide(use)).train(global_batches(world))
    for actual in ranks.run(partial(fit, partial(Wide, use), world, strategy={"sharding": "table_wise"}), world=world):
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("keys", "sharding"),
    [("abcwstu", {"c": "row_wise", "s": "data_parallel", "*": "table_wise"}), ("c", "table_wise")],
    ids=["between other kinds", "a lone table, changed in place"],
)
def test_three_ranks_give_the_reference_weights(keys, sharding):
    model = partial(Wide, "changed in place", keys)
    expected = Reference(model()).train(global_batches(3))
    for actual in ranks.run(partial(fit, model, 3, strategy={"sharding": sharding}), world=3):
        assert_same(actual, expected)


def fit_over_a_slow_link(**options):
    """An exchange of floats leaves NaN in its output until someone waits for it."""
    real = dist.all_to_all_single

    class Late:
        def __init__(self, output, *args, **kwargs):
            self.output, self.arriving = output.fill_(torch.nan), torch.empty_like(output)
            self.work = real(self.arriving, *args, **kwargs)

        def wait(self):
            self.work.wait()
            self.output.copy_(self.arriving)

    def exchange(output, *args, **kwargs):
        return (Late if output.is_floating_point() else real)(output, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", exchange)
        return fit(Wide, 2, batches=partial(make_batches, steps=14), strategy={"sharding": "table_wise"}, **options)


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({}, {}),
        ({"detect_anomaly": True}, {}),
        ({"accumulate_grad_batches": 7}, {"accumulate": 7}),
        ({"gradient_clip_val": 0.1}, {"before_step": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1)}),
    ],
    ids=["plain", "anomaly mode", "accumulation", "clipping"],
)
def test_no_gradient_is_read_while_it_travels(options, reference):
    expected = Reference(Wide()).train(global_batches(2, partial(make_batches, steps=14)), **reference)
    for actual in ranks.run(fit_over_a_slow_link, **options):
        assert_same(actual, expected)


def test_the_gradients_of_a_cat_are_joined_again_without_a_copy():
    values, grad = torch.rand(3, 5, requires_grad=True), torch.rand(3, 7)
    pooled = keyed_tensor(["a", "b"], [2, 3], values)
    assert type(pooled) is KeyedTensor
    (found,) = torch.autograd.grad(torch.cat([torch.ones(3, 2), *pooled.to_dict().values()], dim=1), values, grad)
    assert torch.equal(found, grad[:, 2:])
    assert found.data_ptr() == grad[:, 2:].data_ptr()


@pytest.mark.parametrize("keys", ["abc", "cab", "ab", "abca"])
def test_to_dict_has_the_first_and_second_derivatives_of_a_split(keys):
    def joined(values):
        parts = keyed_tensor(list("abc"), [2, 1, 2], values).to_dict()
        return torch.cat([parts[key] for key in keys], dim=1).sin()

    values = torch.rand(2, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(joined, values)
    assert torch.autograd.gradgradcheck(joined, values)
