"""Models that train through their tables' weights give the numbers of ``strategy="auto"``, under Adam."""

import pytest
import torch

from examples.whole_tables import MODELS
from lightning_rec.strategies.weights.tensor import TableTensor
from tests.support import ranks
from tests.support.towers import share, stock
from tests.support.toy import Loader, assert_same, make_trainer, weights


@pytest.mark.parametrize(("world", "sharding"), [(1, "auto"), (2, "row_wise"), (2, "column_wise")])
@pytest.mark.parametrize("make", MODELS)
def test_the_model_trains_unchanged_with_its_tables_sharded(make, world, sharding):
    def train(trainer, split):
        torch.manual_seed(0)
        model = make(60, 8)
        trainer.fit(model, split([model.make_batch(8) for _ in range(10)]))
        tables = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        return weights(model), {isinstance(weight, TableTensor) for weight in tables}

    def ours():
        return train(make_trainer(world, strategy={"sharding": sharding}), lambda batches: share(world, batches))

    expected, _ = train(stock(), Loader)
    for actual, sharded in ranks.run(ours, world=world):
        assert sharded == {world > 1}
        assert_same(actual, expected)
