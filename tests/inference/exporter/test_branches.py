"""Every assumption about a size is checked, and small requests get the graph that the model runs for them."""

import pytest
import torch
from torch import nn

from tests.inference.models import Function, Scorer, assert_eager, features, graph_calls, histories

# Functions of rows [batch, length, 4].
ON_SIZES = {
    "cold start": lambda x: x.mean(1) if x.shape[1] > 0 else x.new_ones(len(x), 4),
    "a single item": lambda x: x.sum(1) * 0.5 if x.shape[1] > 1 else x.sum(1),
    "truth of a count": lambda x: x.mean(1) if x.numel() else x.sum(1),
    "a floor under a divisor": lambda x: x.sum(1) / max(x.shape[1], 1),
    "a single sample": lambda x: x.sum(1) if len(x) > 1 else -x.sum(1),
    "both small at once": lambda x: x.sum(1) if len(x) + x.shape[1] > 2 else -x.sum(1),
    "short histories": lambda x: x.sum(1) if x.shape[1] > 3 else -x.sum(1),
    "rank after squeeze": lambda x: x.sum(1) * x.sum(2).squeeze(1).dim(),
}


@pytest.mark.filterwarnings("ignore:Requests to")
@pytest.mark.parametrize("name", ON_SIZES)
def test_small_requests_take_the_branch_that_the_model_takes(name, served):
    model = Function(lambda m, ids: ON_SIZES[name](m.items(ids)), items=nn.Embedding(9, 4))
    requests = [(histories(samples, length),) for length in (0, 1, 2, 3, 7) for samples in (1, 1, 2, 3)]
    assert_eager(served(model, (histories(4, 5),)).predict_many(requests), model, requests)


def test_new_users_share_a_call_and_so_do_the_others(served):
    model = Function(lambda m, ids: ON_SIZES["cold start"](m.items(ids)), items=nn.Embedding(9, 4))
    requests = [(histories(1, length),) for length in (0, 3, 0, 3, 3)]
    results, calls = graph_calls(served(model, (histories(4, 5),)), requests)
    assert_eager(results, model, requests)
    assert calls == 2


def test_a_request_without_ids_takes_its_own_branch_beside_requests_with_some(served):
    def forward(m, sparse):
        return m.tables(sparse).values() + (0 if sparse.values().numel() else 1)

    model, some = Function(forward, tables=Scorer().tables), features(["user", "seen"], 20)
    none = type(some)(some.keys(), some.values()[:0], lengths=torch.zeros(2).int())
    requests = [(some,), (none,), (some,)]
    assert_eager(served(model, (some,)).predict_many(requests), model, requests)


def test_a_bound_on_the_batch_holds_for_each_request_and_not_for_their_sum(served):
    model = Function(lambda m, ids: m.items(ids) * (2 if len(ids) > 4 else 1), items=nn.Embedding(9, 4))
    requests = [(torch.randint(9, (size,)),) for size in (3, 3, 1, 5)]
    *results, refusal = served(model, requests[0]).predict_many(requests, return_exceptions=True)
    assert_eager(results, model, requests[:3])
    assert isinstance(refusal, ValueError)
    assert "inputs[0].shape[0] <= 4, which this request does not meet: inputs[0].shape[0] is 5" in str(refusal)


def test_a_single_candidate_and_none_get_their_own_results(served):
    def forward(m, user, items):
        scores = m.rows(items) @ m.rows(user)[0]
        return scores - scores.mean() if len(items) > 1 else scores

    model = Function(forward, rows=nn.Embedding(9, 4))
    requests = [(torch.tensor([2]), torch.randint(9, (size,))) for size in (4, 1, 0, 9)]
    with pytest.warns(UserWarning, match="do not share one batch size"):
        assert_eager(served(model, requests[0]).predict_many(requests), model, requests)


def test_an_input_of_which_the_model_read_only_a_fixed_size_is_still_checked(served):
    def forward(m, user, history):
        return m.rows(user) + (m.rows(history).mean(1) if history.shape[1] else 0)

    predictor = served(Function(forward, rows=nn.Embedding(9, 4)), (torch.arange(3), histories(3, 0)))
    with pytest.raises(ValueError, match=r"has shape \[1, 2\], but the model takes int64 \[batch, 0\]"):
        predictor(torch.arange(1), histories(1, 2))


def test_a_branch_that_cannot_be_traced_is_refused_and_the_others_are_served(served):
    model = Function(lambda m, x: x.sum(1) if x.shape[1] > 1 else torch.tensor(x.numpy().sum(1)))
    predictor, request = served(model, (torch.rand(3, 4),)), (torch.rand(1, 2),)
    assert_eager([predictor(*request)], model, [request])
    with pytest.raises(ValueError, match=r"shape\[1\] > 1, which this request does not meet"):
        predictor(torch.rand(1, 1))
