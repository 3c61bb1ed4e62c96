"""The values that tables on the meta device start from."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from tests.strategies.tables.large import Large
from tests.support import ranks
from tests.support.toy import KINDS, Loader, assert_same, make_batch, make_trainer, weights


def starting_values(world, kind, **config):
    model = Large(300_000, **config)
    model.predict_step = lambda batch: None
    make_trainer(world, strategy={"sharding": kind}).predict(model, Loader([make_batch(0)]))
    return weights(model)


def test_meta_tables_get_the_same_values_on_every_plan_and_world_size():
    expected = starting_values(1, "auto")
    for world, kind in [*((2, kind) for kind in KINDS), (3, "row_wise")]:
        assert_same(ranks.run(starting_values, world, kind, world=world)[0], expected, tolerance=0)
    table, bound = expected["weighted.embedding_bags.weighted.weight"], 300_000**-0.5
    assert table.abs().max() <= bound
    assert table.std() == pytest.approx(bound / math.sqrt(3), rel=0.01)
    assert len(table.unique(dim=0)) == len(table)
    assert not torch.equal(*(expected[f"bags.embedding_bags.{name}.weight"] for name in ("shared", "again")))


@pytest.mark.parametrize(
    ("init_fn", "deviation"),
    [(nn.init.xavier_normal_, math.sqrt(2 / 300_008)), (partial(nn.init.trunc_normal_, std=0.02), 0.02)],
    ids=["xavier", "truncated normal"],
)
def test_an_init_fn_sees_the_shape_of_the_whole_table(init_fn, deviation):
    table = starting_values(1, "auto", init_fn=init_fn)["weighted.embedding_bags.weighted.weight"]
    assert table.std() == pytest.approx(deviation, rel=0.01)


def test_an_init_fn_that_singles_out_rows_of_a_large_meta_table_is_refused():
    with pytest.raises(ValueError, match=r"'weighted' is on the meta device.*does not treat all rows alike"):
        starting_values(1, "auto", init_fn=lambda weight: weight.normal_()[0].zero_())
