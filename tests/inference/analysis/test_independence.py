"""What the graph alone shows. The trial of merged requests is off, so that it cannot cover for the analysis."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_rec.inference.exporter.verification import Verifier
from tests.inference.models import Collections, Function, assert_eager, graph_calls, histories


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    monkeypatch.setattr(Verifier, "why_unmergeable", lambda *_: None)


def own(rows):
    return torch.arange(len(rows))


def overwritten(rows, index, value):
    rows = rows.clone()
    rows[index] = value
    return rows


# Functions of rows [batch, 4] and ids [batch], each with a part of the reason that the export gives.
ACROSS_SAMPLES = {
    "mean": (lambda x, ids: x - x.mean(0), "aten.mean"),
    "softmax behind a mask": (lambda x, ids: x.softmax(0).masked_fill(x > 1, -1e4), "aten.softmax"),
    "running sum": (lambda x, ids: x.cumsum(0), "aten.cumsum"),
    "all pairs": (lambda x, ids: x @ x.T, "aten.matmul"),
    "attention": (lambda x, ids: F.scaled_dot_product_attention(*[x[None]] * 3)[0], "aten.scaled_dot_product"),
    "batch size": (lambda x, ids: x / len(x), "aten.div"),
    "beyond the example's values": (lambda x, ids: x / x.abs().max().clamp(min=100), "aten.max"),
    "integers": (lambda x, ids: x * (ids / ids.max().clamp(min=100))[:, None], "aten.max"),
    "any": (lambda x, ids: x * (ids > 100).any(), "aten.any"),
    "batch statistics": (lambda x, ids: torch.batch_norm(x, *[None] * 4, True, 0, 1, False), "aten.batch_norm"),
    "position in the batch": (lambda x, ids: x + own(x)[:, None], "aten.add"),
    "another's row": (lambda x, ids: x[ids * 0], "aten.index"),
    "gathered row": (lambda x, ids: x.gather(0, ids[:, None] * 0), "aten.gather"),
    "written to all rows": (lambda x, ids: overwritten(x, (slice(None), ids % 4), 0), "aten.index_put"),
    "rolled flat": (lambda x, ids: x.roll(1), "aten.roll"),
    "shifted by padding": (lambda x, ids: F.pad(x, (0, 0, 1, -1)), "aten.pad"),
    "view for transpose": (lambda x, ids: x.view(4, -1).T, "aten.view"),
    "columns first": (lambda x, ids: x.T.flatten(), "no part per request"),
    "two orders": (lambda x, ids: x.flatten() + x.T.flatten(), "aten.add"),
    "summed out by einsum": (lambda x, ids: torch.einsum("bd,cd->bd", x, x), "aten.einsum"),
    "broadcast and reduced": (lambda x, ids: F.cosine_similarity(x[:, None], x[None], dim=1), "aten.cosine"),
    "normalised down a column": (lambda x, ids: x.T.tril().T, "aten.tril"),
    "squeezed before an unsqueeze": (lambda x, ids: x.squeeze().unsqueeze(1), "aten.unsqueeze"),
}


@pytest.mark.parametrize("name", ACROSS_SAMPLES)
def test_a_model_whose_samples_affect_each_other_is_never_merged(name, served):
    function, reason = ACROSS_SAMPLES[name]
    model = Function(lambda m, ids: function(m.items(ids), ids), items=nn.Embedding(9, 4))
    with pytest.warns(UserWarning, match=f"will run one by one: .*{reason}"):
        predictor = served(model, (torch.tensor([5]),))
    requests = [(torch.randint(9, (size,)),) for size in (1, 3, 2)]
    assert "Requests run one by one" in predictor.describe()
    assert_eager(predictor.predict_many(requests), model, requests)


def test_the_usual_ways_to_work_sample_by_sample_are_merged(served):
    def forward(m, ids):
        x, lengths = m.items(ids), (ids != 0).sum(1)
        scores = x.sum(1) @ m.items.weight.T
        unseen = overwritten(scores, (own(x)[:, None], ids), -1e4)
        return (
            x[own(x), lengths - 1],
            x.gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, 1, 4)),
            torch.einsum("bld,bd->bl", x, x.mean(1)).softmax(-1),
            overwritten(unseen, unseen > 1, 1).topk(3).values,
            overwritten(torch.zeros(len(x), 12), (slice(None), slice(9)), scores).scatter(1, ids, 0.0),
            torch.cat([m.items.weight[:1, None].repeat(len(x), 1, 1), x], 1).cumsum(1),
            x.transpose(0, 1).reshape(-1, 4).tanh().view(-1, len(x), 4).permute(1, 0, 2),
            torch.cat([scores, -scores]).relu().view(2, -1, 9).sum(0),
            m.norm(scores).repeat_interleave(2, dim=0),
            m.convolution(x.transpose(1, 2)).amax(2),
        )

    model = Function(forward, items=nn.Embedding(9, 4), norm=nn.BatchNorm1d(9), convolution=nn.Conv1d(4, 2, 1))
    requests = [(histories(size, 5),) for size in (1, 3, 1, 2)]
    results, calls = graph_calls(served(model, (histories(2, 2),)), requests)
    assert_eager(results, model, requests)
    assert calls == 1


OFFSETS = {
    "padded sums": (lambda n: F.pad(n.cumsum(0), (1, 0))[:-1], True),
    "a zero before the sums": (lambda n: torch.cat([torch.tensor([0]), n.cumsum(0)[:-1]]), True),
    "right only for short bags": (lambda n: n.cumsum(0) - n.clamp(max=9), False),
    "overwritten": (lambda n: (n.cumsum(0) - n).clamp_(max=9), False),
}


@pytest.mark.filterwarnings("ignore:Requests to")
@pytest.mark.parametrize("name", OFFSETS)
def test_offsets_may_span_the_batch_only_to_cut_the_ids_that_they_count(name, served):
    offsets, merged = OFFSETS[name]
    model = Function(lambda m, ids, lengths: m.bag(ids, offsets(lengths)), bag=nn.EmbeddingBag(9, 4))
    predictor = served(model, (torch.tensor([1, 2, 3, 4]), torch.tensor([1, 0, 3])))
    requests = [(torch.randint(9, (sum(lengths),)), torch.tensor(lengths)) for lengths in ([2, 12], [1], [0, 3])]
    results, calls = graph_calls(predictor, requests)
    assert_eager(results, model, requests)
    assert calls == (1 if merged else 3)


@pytest.mark.filterwarnings("ignore:Requests to")
@pytest.mark.parametrize("placed_in", ["bag", "batch"])
def test_sequences_may_be_pooled_by_the_bag_of_each_id(placed_in, served):
    def forward(m, queries, sparse):
        seen = m.tables(sparse)["seen"]
        rows, bag = seen.values(), own(queries).repeat_interleave(seen.lengths())
        place = own(rows) - seen.offsets()[bag] if placed_in == "bag" else own(rows)
        weights = (queries[bag] * rows + queries.repeat_interleave(seen.lengths(), dim=0)).sum(1) / (place + 1)
        return torch.zeros_like(queries).index_add(0, bag, rows * weights[:, None])

    model = Function(forward, tables=Collections().sequences)
    requests = [(torch.rand(size, 7), Collections.request(size)[1]) for size in (5, 1, 3)]
    results, calls = graph_calls(served(model, requests[0]), requests)
    assert_eager(results, model, requests)
    assert calls == (1 if placed_in == "bag" else 3)
