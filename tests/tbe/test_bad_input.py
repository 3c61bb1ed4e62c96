import pytest
import torch

from lightning_rec.tbe.spec import Coefficients, Feature, Gradient, Layout, Lookup, Rule, Step, Table
from tests.tbe.cases import SUBTRACT


def lookup_with(ids=(0, 1, 2, 3), offsets=(0, 1, 2, 3, 4), pooled=True):
    users, movies = Table("users", torch.ones(50, 4)), Table("movies", torch.ones(40, 4))
    layout = Layout([Feature("user", users), Feature("movie", movies)], pooled)
    return Lookup(layout, torch.tensor(ids), torch.tensor(offsets), grad=torch.ones(2, 8))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("bad", [40, -5, 2**62, -(2**63)])
def test_an_id_outside_its_table_is_named_and_left_as_it_was(kernel, bad, pooled):
    lookup = lookup_with(ids=(45, 1, bad, 41), pooled=pooled)
    with pytest.raises(IndexError, match=f"Feature 'movie' has id {bad}, but table 'movies' has 40 rows"):
        kernel.forward(lookup)
    assert lookup.ids.tolist() == [45, 1, bad, 41]
    assert torch.equal(kernel.forward(lookup_with()), torch.ones(2, 8))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize(
    ("offsets", "feature"),
    [
        ((1, 1, 2, 3, 4), "user"),
        ((0, -7, 2, 3, 4), "user"),
        ((0, 2**40, 2, 3, 4), "user"),
        ((0, 1, 2, 1, 4), "movie"),
        ((0, 1, 2, 3, 3), "movie"),
        ((0, 1, 2, 3, 9), "movie"),
        ((0,), "movie"),
    ],
)
def test_offsets_that_do_not_fit_the_ids_name_the_feature(kernel, offsets, feature, pooled):
    with pytest.raises(ValueError, match=f"lengths of feature '{feature}'"):
        kernel.forward(lookup_with(offsets=offsets, pooled=pooled))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("offsets", torch.tensor([0, 1, 2, 9, 4]), "offsets of a lookup do not fit"),
        ("offsets", torch.arange(4), r"2 \* batch \+ 1 offsets"),
        ("ids", torch.arange(4, dtype=torch.int32), "contiguous torch.int64 ids"),
        ("weights", torch.ones(3), "4 elements in the weights"),
        ("grad", torch.ones(2, 7), "gradient of 2 rows and 8 columns"),
        ("grad", torch.ones(8, 2).T, "with contiguous rows"),
    ],
)
def test_an_update_from_a_malformed_lookup_changes_no_table(kernel, field, value, message):
    lookup = lookup_with()
    setattr(lookup, field, value)
    with pytest.raises(ValueError, match=message):
        kernel.update([(Gradient(table, [lookup]), SUBTRACT) for table in lookup.layout.tables])
    assert all((table.weight == 1).all() for table in lookup.layout.tables)


def test_optimizer_state_of_the_wrong_size_is_refused(kernel):
    lookup = lookup_with()
    step = Step(Rule.ADAGRAD, Coefficients(0.1), (torch.zeros(50),))
    with pytest.raises(ValueError, match=r"200 elements in the optimizer state"):
        kernel.update([(Gradient(lookup.layout.tables[0], [lookup]), step)])


def test_an_update_does_nothing_while_a_fault_stands(kernel):
    lookup = lookup_with()
    table = lookup.layout.tables[0]
    kernel.faults.status[0] = 1
    kernel.update([(Gradient(table, [lookup]), SUBTRACT)])
    assert (table.weight == 1).all()
