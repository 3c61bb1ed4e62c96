"""The promise: the weights of unsharded PyTorch on the global batch, on every plan, kernel and world size."""

import pytest

from tests.support import ranks
from tests.support.toy import KINDS, MIXED, Reference, Toy, assert_same, fit, global_batches, this_rank, weights


def check(world, nodes=1, **strategy):
    expected = Reference(Toy()).train(global_batches(world))
    assert all((expected[name] - before).abs().max() > 1e-2 for name, before in weights(Toy()).items())
    for actual in ranks.run(lambda: fit(Toy, world, nodes, strategy=strategy), world=world, nodes=nodes):
        assert_same(actual, expected)


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "fbgemm"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("world", [1, 2])
def test_every_kind_and_kernel_gives_the_reference_weights(world, kind, ours):
    check(world, sharding=kind, use_experimental_tbe=ours)


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "fbgemm"])
@pytest.mark.parametrize("kind", KINDS)
def test_two_nodes_give_the_reference_weights(kind, ours):
    check(2, nodes=2, sharding=kind, use_experimental_tbe=ours)


@pytest.mark.parametrize("sharding", ["table_row_wise", MIXED], ids=["table_row_wise", "mixed"])
def test_two_nodes_of_two_ranks_give_the_reference_weights(sharding):
    check(4, nodes=2, sharding=sharding)


@pytest.mark.parametrize("pipeline", [True, False])
@pytest.mark.parametrize("sharding", ["auto", MIXED], ids=["auto", "mixed"])
@pytest.mark.parametrize("world", [1, 3])
def test_automatic_and_mixed_plans_give_the_reference_weights(world, sharding, pipeline):
    check(world, sharding=sharding, pipeline=pipeline)


def test_the_first_ranks_weights_are_kept_when_ranks_are_seeded_differently():
    expected = Reference(Toy(seed=0)).train(global_batches(2))
    for actual in ranks.run(lambda: fit(lambda: Toy(seed=this_rank()), 2, strategy={"sharding": MIXED})):
        assert_same(actual, expected)
