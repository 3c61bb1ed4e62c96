"""Every batch is checked, and a bad one changes no weight on any rank."""

from functools import partial

import pytest
import torch

from tests.support import ranks
from tests.support.toy import (
    MIXED,
    ROWS,
    Batch,
    Loader,
    Reference,
    Toy,
    assert_same,
    fit,
    global_batches,
    make_batch,
    make_batches,
    make_trainer,
    this_rank,
    weights,
)

# isort: split
from torchrec import KeyedJaggedTensor


def rebuilt(batch, keys=None, **changes):
    parts = [batch.features[key if key in ROWS else "a"] for key in keys or ROWS]
    fields = {name: torch.cat([getattr(part, name)() for part in parts]) for name in ("values", "weights", "lengths")}
    fields |= {name: change(fields[name]) for name, change in changes.items()}
    return Batch(batch.labels, KeyedJaggedTensor(list(keys or ROWS), **fields))


def with_first(value):
    return lambda tensor: torch.cat([tensor.new_tensor([value]), tensor[1:]])


def with_last(value):
    return lambda tensor: torch.cat([tensor[:-1], tensor.new_tensor([value])])


FAULTS = {
    "id too large": ({"values": with_first(40)}, IndexError, "Feature 'a' has id 40, but table '.*' has 40 rows"),
    "negative id": ({"values": with_first(-5)}, IndexError, "Feature 'a' has id -5"),
    "id too large in a sequence": ({"values": with_last(9)}, IndexError, "'u' has id 9, but table 'tiny' has 9 rows"),
    "lengths too long": ({"lengths": lambda lengths: lengths + 1}, ValueError, "lengths of features 'a'.* add up to"),
    "lengths too short": ({"lengths": lambda lengths: lengths // 2}, ValueError, "lengths of features 'a'.* add up to"),
    "negative length": ({"lengths": with_first(-1)}, ValueError, "lengths of feature 'a'.*must not be negative"),
    "a length missing": ({"lengths": lambda lengths: lengths[1:]}, ValueError, "41 lengths for 7 features"),
    "key missing": ({"keys": "abwstu"}, ValueError, "no feature 'c', which 'bags' looks up"),
    "no weights": (
        {"weights": lambda weights: None},
        ValueError,
        "'weighted' is weighted, but the batch has no weights",
    ),
    "too few weights": ({"weights": lambda weights: weights[1:]}, ValueError, "one weight for each id"),
    "float ids": ({"values": torch.Tensor.float}, TypeError, "are torch.float32. Give them as torch.int64"),
}


def fit_until_fault(world, fault, step, strategy):
    """The last rank gets the fault. Returns the weights that the error leaves."""
    changes, error, message = FAULTS[fault]
    model, batches = Toy(), make_batches(this_rank(), steps=step + 2).batches
    if this_rank() == world - 1:
        batches[step] = rebuilt(batches[step], **changes)
    ids = batches[step].features.values().clone()
    with pytest.raises(error, match=message):
        make_trainer(world, strategy=strategy).fit(model, Loader(batches))
    assert torch.equal(batches[step].features.values(), ids)
    return weights(model)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("world", [1, 2])
def test_a_bad_batch_ends_every_rank_with_the_cause_and_changes_no_weight(world, fault):
    expected = Reference(Toy()).train(global_batches(world)[:3])
    for actual in ranks.run(fit_until_fault, world, fault, 3, {"sharding": MIXED}, world=world, time_limit=60):
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("step", "strategy"),
    [(0, {"sharding": "row_wise"}), (2, {"pipeline": False}), (2, {"use_experimental_tbe": False})],
    ids=["first batch", "unpipelined", "fbgemm"],
)
@pytest.mark.parametrize("world", [1, 2])
def test_ids_are_checked_on_every_path(world, step, strategy):
    expected = Reference(Toy()).train(global_batches(world)[:step])
    for actual in ranks.run(fit_until_fault, world, "id too large", step, strategy, world=world, time_limit=60):
        assert_same(actual, expected)


@pytest.mark.parametrize("world", [1, 2])
def test_keys_may_change_order_or_number_and_ids_their_type_from_batch_to_batch_and_rank_to_rank(world):
    def batches(rank):
        narrow = {"values": torch.Tensor.int, "lengths": torch.Tensor.int}
        variants = [{}, {}, {"keys": "utswcba"}, {"keys": "xabcwstu"}, narrow]
        return Loader(
            rebuilt(b, **variants[(step + 2 * rank * (step > 0)) % 5]) for step, b in enumerate(make_batches(rank))
        )

    expected = Reference(Toy()).train(global_batches(world))
    for actual in ranks.run(lambda: fit(Toy, world, batches=batches, strategy={"sharding": MIXED}), world=world):
        assert_same(actual, expected)


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "fbgemm"])
def test_batches_with_no_ids_at_all_train_the_dense_layers_alone(ours):
    batches = partial(make_batches, steps=3, longest=0)
    expected = Reference(Toy()).train(global_batches(2, batches))
    strategy = {"sharding": MIXED, "use_experimental_tbe": ours}
    for actual in ranks.run(lambda: fit(Toy, 2, batches=batches, strategy=strategy)):
        assert_same(actual, expected)


def test_a_lookup_that_only_one_rank_changes_is_served():
    def halved(batch):
        return rebuilt(batch, values=lambda ids: ids // 2)

    class Diverging(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(halved(batch) if batch_idx == 3 and self.global_rank == 1 else batch)

    def seen(rank):
        return [halved(batch) if (step, rank) == (3, 1) else batch for step, batch in enumerate(make_batches(rank))]

    for actual in ranks.run(lambda: fit(Diverging, 2, strategy={"sharding": "row_wise"})):
        assert_same(actual, Reference(Toy()).train(global_batches(2, seen)))


@pytest.mark.parametrize("sharding", ["row_wise", MIXED], ids=["row_wise", "mixed"])
def test_a_rank_may_have_a_batch_with_no_samples(sharding):
    class Summing(Toy):
        def loss(self, batch):
            return (self(batch.features) - batch.labels).square().sum() / 6

    def batches(rank):
        return Loader(make_batch(10 * step + rank, size=0 if (step, rank) == (2, 1) else 3) for step in range(4))

    reference = Reference(Summing())
    reference.model.loss = lambda batch: Summing.loss(reference.model, batch) / 2
    expected = reference.train(global_batches(2, batches))
    for actual in ranks.run(lambda: fit(Summing, 2, batches=batches, strategy={"sharding": sharding})):
        assert_same(actual, expected)
