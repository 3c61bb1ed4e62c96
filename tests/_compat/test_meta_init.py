"""A table on the meta device gets the values that the initializers called on it would have given."""

import copy

import pytest
import torch
from torch import nn

from tests.support.towers import Towers
from tests.support.toy import Loader, make_trainer

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

ROWS, WIDTH = 20_000, 64
INITIALIZERS = {
    "none": lambda weight: None,
    "normal_": lambda weight: nn.init.normal_(weight, std=0.01),
    "data": lambda weight: weight.data.uniform_(2, 3).mul_(2),
    "xavier": nn.init.xavier_uniform_,
    "trunc_normal_": lambda weight: nn.init.trunc_normal_(weight, std=0.02, a=-0.01),
    "rows": lambda weight: weight.data[17_000:].fill_(4),
}


def materialized(module):
    model = Towers()
    model.extra, model.predict_step = copy.deepcopy(module), lambda *args: torch.zeros(1)
    make_trainer().predict(model, Loader([torch.zeros(1)]))
    (weight,) = model.extra.parameters()
    assert type(weight) is nn.Parameter
    return weight.detach()


@pytest.mark.parametrize("name", INITIALIZERS)
def test_the_values_are_distributed_as_on_the_cpu(name):
    on_meta, on_cpu = (nn.Embedding(ROWS, WIDTH, padding_idx=3, device=device) for device in ("meta", "cpu"))
    for module in (on_meta, on_cpu):
        INITIALIZERS[name](module.weight)
    actual, expected = materialized(on_meta), on_cpu.weight.detach()
    for rows in (slice(17_000), slice(17_000, None)):
        assert abs(actual[rows].mean() - expected[rows].mean()) <= 0.02 * expected.std()
        assert actual[rows].std().item() == pytest.approx(expected[rows].std().item(), rel=0.02)
    assert actual[3].any() == expected[3].any()


def test_a_call_on_a_table_of_a_collection_comes_after_its_init_fn():
    config = EmbeddingBagConfig(10, 4, "t", init_fn=lambda weight: weight.fill_(2))
    collection = EmbeddingBagCollection([config], device=torch.device("meta"))
    collection.embedding_bags["t"].weight.data.mul_(3)
    assert materialized(collection).unique().tolist() == [6]


@pytest.mark.parametrize("initialize", [nn.init.orthogonal_, lambda weight: weight.data[:, 0].zero_()])
def test_an_initializer_that_cannot_be_repeated_by_rows_is_refused(initialize):
    module = nn.Embedding(ROWS, WIDTH, device="meta")
    initialize(module.weight)
    with pytest.raises(ValueError, match=r"'extra' is on the meta device.*on_fit_start"):
        materialized(module)
