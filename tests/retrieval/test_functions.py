"""With no Trainer, against plain PyTorch in float64."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_rec.retrieval import RankingMetrics, softmax_loss, top_k
from lightning_rec.tbe import scoring, search


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    for module in (scoring, search):
        monkeypatch.setattr(module, "block_shape", lambda queries, _: (5, 64))
    torch.manual_seed(0)


def best(queries, weight, k, exclude=None):
    scores = queries.double() @ weight.double().T
    for row, ids in enumerate([] if exclude is None else exclude):
        scores[row, ids[ids >= 0]] = -math.inf
    scores, ids = (part[:, :k] for part in scores.sort(stable=True, descending=True))
    return scores, ids.masked_fill(scores == -math.inf, -1)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(("dtype", "scale", "tolerance"), [(torch.float64, 300, 1e-11), (torch.float32, 1, 1e-5)])
def test_the_exact_loss_and_its_gradients_are_those_of_cross_entropy(kind, dtype, scale, tolerance):
    table, queries = (
        kind(333, 6, padding_idx=7, dtype=dtype),
        (scale * torch.randn(13, 6, dtype=dtype)).requires_grad_(),
    )
    targets = torch.randint(333, (13,)).index_put((torch.tensor([0, 4]),), torch.tensor([7, -100]))
    leaves = [tensor.detach().double().requires_grad_() for tensor in (queries, table.weight)]
    expected = cross_entropy(leaves[0] @ leaves[1].T, targets.where(targets != 7, -100))
    actual = softmax_loss(queries, table, targets)
    for ours, theirs in zip(
        (actual, *torch.autograd.grad(3 * actual, [queries, table.weight])),
        (expected, *torch.autograd.grad(3 * expected, leaves)),
        strict=True,
    ):
        torch.testing.assert_close(ours.double(), theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("negatives", [None, 5, "in_batch"])
@pytest.mark.parametrize("count", [0, 3])
def test_with_no_target_the_loss_is_nan_and_no_gradient_is(negatives, count):
    table, queries = nn.Embedding(9, 4), torch.randn(count, 4, requires_grad=True)
    loss = softmax_loss(queries, table, torch.full((count,), -100), negatives)
    loss.backward()
    assert loss.isnan()
    assert not queries.grad.any()
    assert not table.weight.grad.any()


@pytest.mark.parametrize("negatives", [None, 20, "in_batch"])
def test_autocast_and_half_tables_give_an_fp32_loss(negatives):
    table, layer, inputs, targets = nn.Embedding(99, 8).bfloat16(), nn.Linear(3, 8), torch.randn(7, 3), torch.arange(7)
    losses = []
    for enabled in (False, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=enabled):
            losses.append(softmax_loss(layer(inputs), table, targets, negatives))
            losses[-1].backward()
    assert (losses[1].dtype, table.weight.grad.dtype) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)


@pytest.mark.parametrize("skewed", [False, True])
def test_many_negatives_approach_the_exact_loss_and_gradient_however_they_are_drawn(skewed):
    table, queries, targets = nn.Embedding(20, 4), torch.randn(6, 4) / 2, torch.arange(6)
    popularity = torch.arange(1, 21) ** 2 + 20 if skewed else None
    exact, sampled = softmax_loss(queries, table, targets), softmax_loss(queries, table, targets, 200_000, popularity)
    torch.testing.assert_close(sampled, exact, rtol=0, atol=0.01)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, table.weight) for loss in (sampled, exact)), rtol=0, atol=3e-3
    )


def test_in_batch_negatives_are_the_other_targets_corrected_by_log_q():
    table, queries, targets = nn.Embedding(9, 4), torch.randn(5, 4), torch.tensor([3, 1, 3, -100, 8])
    scores, kept = queries @ table.weight.T, torch.tensor([0, 1, 2, 4])
    distinct = cross_entropy(scores[kept][:, [1, 3, 8]], torch.tensor([1, 0, 1, 2]))
    torch.testing.assert_close(softmax_loss(queries, table, targets, "in_batch"), distinct)

    popularity, losses = torch.arange(1.0, 10), []
    for row in kept:
        others = targets[kept][targets[kept] != targets[row]]
        logits = torch.cat([scores[row, targets[row], None], scores[row, others] - (3 * popularity[others] / 45).log()])
        losses.append(-logits.log_softmax(0)[0])
    torch.testing.assert_close(
        softmax_loss(queries, table, targets, "in_batch", popularity), torch.stack(losses).mean()
    )


@pytest.mark.parametrize("k", [1, 7, 300, 301])
@pytest.mark.parametrize("values", ["random", "ties", "rising", "equal"])
@pytest.mark.parametrize("count", [12, 37], ids=["in torch", "in the host kernel"])
def test_top_k_is_exact_and_breaks_ties_by_id(count, values, k):
    # Whole numbers, so that equal scores are equal in any order of summing.
    weight = {"random": torch.randint(-999, 999, (301, 3)), "ties": torch.randint(-1, 2, (301, 3))}.get(values)
    weight = torch.arange(301)[:, None].expand(-1, 3) * (values == "rising") if weight is None else weight
    table, queries = nn.Embedding.from_pretrained(weight.float()), torch.randint(-3, 4, (count, 3)).float()
    for exclude in (None, torch.randint(-1, 301, (count, 40)), torch.empty(count, 0).long()):
        (scores, ids), expected = top_k(queries, table, k, exclude), best(queries, weight, k, exclude)
        assert torch.equal(ids, expected[1])
        assert torch.equal(scores.double(), expected[0])
    assert [part.shape for part in top_k(queries[:0], table, k, torch.empty(0, 2).long())] == [(0, k)] * 2


@pytest.mark.parametrize("count", [1, 16])
def test_a_nan_in_the_table_shows_in_top_k(count):
    table = nn.Embedding(200, 2)
    table.weight.data[150, 0] = math.nan
    scores, ids = top_k(torch.ones(count, 2), table, 3)
    assert (ids[0, 0], scores[0].isnan().tolist()) == (150, [True, False, False])


QUERIES, TARGETS = torch.zeros(2, 4), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: softmax_loss(torch.zeros(2, 5), table, TARGETS), r"\[2, 5\], but the table has width 4"),
        (lambda table: top_k(torch.zeros(4), table, 1), r"shape \[4\], but the table has width 4"),
        (lambda table: softmax_loss(QUERIES, table, torch.tensor([0, 9])), "has id 9, but the table has 9 rows"),
        (lambda table: softmax_loss(QUERIES, table, torch.tensor([-1, 0]), 3), "has id -1, but the table has 9 rows"),
        (lambda table: softmax_loss(QUERIES, table, TARGETS[:1]), r"shape \[1\], for 2 queries"),
        (lambda table: softmax_loss(QUERIES, table, TARGETS, 0), "`negatives` got 0"),
        (lambda table: softmax_loss(QUERIES, table, TARGETS, 3, torch.ones(8)), r"\[8\], but the table has 9 rows"),
        (lambda table: softmax_loss(QUERIES, table, TARGETS, 3, -torch.ones(9)), "nowhere negative"),
        (lambda table: softmax_loss(QUERIES, table.weight, TARGETS), "Give the module, not its weight"),
        (lambda table: top_k(QUERIES, table, 10), "`k` is 10, but the table has 9 rows"),
        (lambda table: top_k(QUERIES, table, 1, torch.tensor([[9], [0]])), "`exclude` has id 9"),
        (lambda table: RankingMetrics(5).update(torch.zeros(2, 3).long(), TARGETS), "k=5, but got lists of 3"),
        (lambda table: RankingMetrics(1).update(QUERIES, TARGETS), "ids that top_k returns second"),
    ],
)
def test_bad_input_is_named_with_its_limit(call, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        call(nn.Embedding(9, 4))


def test_metrics_follow_their_definitions():
    metrics = RankingMetrics(k=(1, 3))
    metrics.update(torch.tensor([[5, 6, 7, 8], [1, 2, 2, 0]]), torch.tensor([5, 2]))
    metrics.update(torch.tensor([[1, 2, 3, 4], [4, 3, 2, 1], [1, 2, 3, 4]]), torch.tensor([4, 2, -100]))
    expected = dict.fromkeys(["hit_rate@1", "ndcg@1", "mrr@1"], 1 / 4)
    expected |= {"hit_rate@3": 3 / 4, "ndcg@3": (1 + 1 / math.log2(3) + 1 / 2) / 4, "mrr@3": (1 + 1 / 2 + 1 / 3) / 4}
    assert {name: float(value) for name, value in metrics.compute().items()} == pytest.approx(expected)
