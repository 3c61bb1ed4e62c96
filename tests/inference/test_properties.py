"""Drawn models and requests: merged, alone and eager agree, or the request is refused with its cause."""

import os
import random

import pytest
import torch
from torch import nn

from tests.inference.models import Function, graph_calls, histories

# Steps from rows [batch, length, 4], ids [batch, length] and counts [batch] to new rows.
EACH_ALONE = [
    lambda x, ids, n: x - x.mean(2, keepdim=True),
    lambda x, ids, n: x / x.abs().sum((1, 2), keepdim=True).clamp(min=1),
    lambda x, ids, n: x.masked_fill((ids == 0)[..., None], -1e4).softmax(1),
    lambda x, ids, n: x * (ids > 3).cumsum(1)[..., None],
    lambda x, ids, n: x + (n % 24)[:, None, None],
    lambda x, ids, n: torch.where((n > 100).view(-1, 1, 1), x.double().sin().float(), x),
    lambda x, ids, n: x.transpose(0, 1).flip(0).transpose(0, 1),
]
ACROSS_SAMPLES = [
    lambda x, ids, n: x * (n / n.max().clamp(min=100))[:, None, None],
    lambda x, ids, n: x.masked_fill((ids == 0).all(0)[:, None], 0),
    lambda x, ids, n: x + (n > 1000).any(),
    lambda x, ids, n: x.softmax(0).masked_fill((ids == 0)[..., None], -1e4).clamp(min=-1),
    lambda x, ids, n: x + (n > 1000).cumsum(0).view(-1, 1, 1),
]
ON_SIZES = [
    lambda x, ids, n: x if x.shape[1] > 1 else x + 1,
    lambda x, ids, n: x if ids.numel() else x.new_ones(len(x), 0, 4),
    lambda x, ids, n: x * 2 if len(x) == 1 else x,
    lambda x, ids, n: x.tanh() if x.shape[1] < 6 else x,
    lambda x, ids, n: x + 1 if len(x) < 7 else x,
]
ENDS = [
    lambda x: x.sum(1),
    lambda x: x.mean(1) if x.shape[1] else x.sum(1) + 7,
    lambda x: {"rows": x, "score": x.sum((1, 2)).sigmoid()},
]


def draw_request(draw):
    samples = draw.choice([1, 1, 1, 2, 3, 8])
    counts = torch.tensor([draw.choice([0, 20, 70_001]) for _ in range(samples)])
    kind = draw.choice([torch.int64, torch.int32, torch.float32, torch.float16])
    counts = counts.clamp(max=2000) if kind is torch.float16 else counts
    return histories(samples, draw.choice([0, 1, 1, 4, 4, 4, 7])).to(
        draw.choice([torch.int32, torch.int64])
    ), counts.to(kind)


@pytest.mark.filterwarnings("ignore:Requests to")
@pytest.mark.parametrize("seed", range(int(os.environ.get("LIGHTNING_REC_DRAWS", 8))))
def test_merged_alone_and_eager_agree_or_the_request_is_refused_with_its_cause(seed, served):
    draw, mixes = random.Random(seed), seed % 3 == 0
    steps = [*draw.sample(EACH_ALONE, 2), draw.choice(ON_SIZES), *draw.sample(ACROSS_SAMPLES, mixes)]
    steps, end = draw.sample(steps, len(steps)), draw.choice(ENDS)

    def forward(m, ids, counts):
        rows = m.items(ids)
        for step in steps:
            rows = step(rows, ids, counts)
        return end(rows)

    model = Function(forward, items=nn.Embedding(9, 4))
    predictor = served(model, (histories(5, 4), torch.rand(5) * 50))
    requests = [draw_request(draw) for _ in range(30)]
    for (ids, counts), merged in zip(requests, predictor.predict_many(requests, return_exceptions=True), strict=True):
        if isinstance(merged, Exception):
            assert len(ids) > 5 or ids.shape[1] > 4, "a request no larger than the example is served"
            with pytest.raises(ValueError, match=r"exported for inputs with .*shape.*does not meet"):
                predictor(ids, counts)
            assert "does not meet" in str(merged)
        else:
            expected = model(ids, counts.float())
            torch.testing.assert_close([merged, predictor(ids, counts)], [expected, expected])
    _, calls = graph_calls(predictor, [(histories(2, 4), torch.rand(2))] * 2)
    assert calls == (2 if mixes else 1)
