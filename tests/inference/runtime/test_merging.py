import pickle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_rec.inference import export, load
from tests.inference.models import Collections, Function, Plain, assert_eager, graph_calls


@pytest.fixture(
    scope="module",
    params=[(Collections, 1), (Collections, 3), (Plain, 2), (Plain, 4)],
    ids=lambda case: f"{case[0].__name__}-{case[1]}",
)
def case(request, tmp_path_factory):
    kind, shards = request.param
    torch.manual_seed(shards)
    model, path = kind(), tmp_path_factory.mktemp("merging") / "model.lrec"
    export(model, kind.request(shards), path, shards=shards)
    return model, load(path), shards


def random_requests(model):
    return [
        model.request(size) for size in (torch.randint(-3, 6, (int(torch.randint(1, 7, ())),)).clamp(min=1).tolist())
    ]


def test_merged_results_equal_eager_results_one_by_one(case):
    model, predictor, _ = case
    for _ in range(25):
        requests = random_requests(model)
        assert_eager(predictor.predict_many(requests), model, requests)
        assert_eager([predictor(*requests[0])], model, requests[:1])


def test_requests_that_are_already_bucketized_merge_too(case):
    model, predictor, _ = case
    for _ in range(10):
        requests = random_requests(model)
        ready = pickle.loads(pickle.dumps([predictor.bucketize(*request) for request in requests]))
        assert_eager(predictor.predict_many(ready), model, requests)
    assert_eager(predictor.predict_many([*ready, *requests]), model, requests * 2)
    assert_eager([predictor(ready[0])], model, requests[:1])


def reads_a_table(graph, node):
    buffers = [graph.get_buffer(source.target) for source in node.all_input_nodes if source.op == "get_attr"]
    return any(buffer.dtype == torch.uint8 for buffer in buffers)


@pytest.mark.parametrize("bucketized", [False, True])
def test_merged_requests_share_each_kernel_call(case, bucketized):
    model, predictor, shards = case
    requests = [model.request(size) for size in (1, 3, 1, 2)]
    requests = [predictor.bucketize(*request) for request in requests] if bucketized else requests
    with torch.profiler.profile() as profile:
        _, calls = graph_calls(predictor, requests)
    names = [event.name for event in profile.events()]
    lookups = 3 if isinstance(model, Collections) else 6
    kernels = [node for node in predictor.graph.graph.nodes if reads_a_table(predictor.graph, node)]
    assert (calls, len(kernels)) == (1, lookups * shards)
    assert names.count("fbgemm::block_bucketize_sparse_features_inference") == lookups * (shards > 1)


def test_graphs_hold_tensors_only(case, monkeypatch):
    model, predictor, _ = case
    walked = []

    class Walk(torch.fx.Interpreter):
        def run_node(self, node):
            value = super().run_node(node)
            assert node.op != "call_module"
            assert not str(getattr(node.target, "__module__", "")).startswith(("torchrec", "tests"))
            kinds = {
                type(leaf) for leaf in tree_leaves(value, is_leaf=lambda v: not isinstance(v, tuple | list | dict))
            }
            # Numbers are sizes, and None is an absent weight or the result of an assertion.
            assert kinds <= {torch.Tensor, torch.Size, int, bool, type(None)}, node
            if node.op in ("placeholder", "output"):
                assert kinds == {torch.Tensor}, node
            walked.append(node)
            return value

    graphs = predictor.graph, predictor.merge_graph
    for graph in graphs:
        monkeypatch.setattr(graph, "forward", Walk(graph).run)
    requests = [model.request(1), model.request(3)]
    assert_eager(predictor.predict_many(requests), model, requests)
    assert len(walked) == sum(len(graph.graph.nodes) for graph in graphs)


def test_a_model_that_writes_into_its_inputs_leaves_requests_as_they_were(served):
    model = Function(lambda m, ids: m.items(ids.add_(1)), items=nn.Embedding(9, 4))
    ids = torch.tensor([0, 7])
    result = served(model, (ids,))(ids)
    assert ids.tolist() == [0, 7]
    assert torch.equal(result, model.items.weight[[1, 8]])


@pytest.mark.filterwarnings("ignore:Requests to")
def test_a_model_that_writes_into_its_candidates_leaves_requests_as_they_were(served):
    model = Function(lambda m, user, ids: m.items(user) * m.items(ids.add_(1)), items=nn.Embedding(9, 4))
    request = torch.tensor([3]), torch.tensor([0, 7])
    served(model, request)(*request)
    assert request[1].tolist() == [0, 7]


def test_one_requests_number_type_does_not_change_anothers_result(served):
    model = Function(lambda m, counts: counts.remainder(24))
    requests = [torch.tensor([[70_001]]), torch.ones(1, 1).half(), torch.tensor([[True]])]
    results, calls = graph_calls(served(model, (torch.rand(3, 1),)), requests)
    assert (torch.cat(results).tolist(), calls) == ([[17], [1], [1]], 1)


def test_a_result_holds_nothing_of_other_requests(scorer):
    model, path = scorer
    results = load(path).predict_many([model.request(2) for _ in range(5)])
    assert [result.untyped_storage().nbytes() for result in results] == [8] * 5


def test_no_requests_give_no_results(scorer):
    assert load(scorer[1]).predict_many([]) == []


def test_bucketize_checks_a_request_at_once_and_its_result_serves_any_number_of_shards(scorer, served):
    model, path = scorer
    dense, sparse = request = model.request(2)
    other = served(model, request, shards=3)
    assert_eager([load(path)(other.bucketize(*request))], model, [request])
    with pytest.raises(IndexError, match="has id 99"):
        other.bucketize(dense, type(sparse)(sparse.keys(), torch.full((4,), 99), lengths=torch.ones(4).int()))


def test_sequences_of_different_widths_run_in_separate_calls(served):
    model = Function(lambda m, ids: m.items(ids).mean(1), items=nn.Embedding(9, 4))
    predictor = served(model, (torch.randint(9, (2, 5)),))
    requests = [(torch.randint(9, (samples, width)),) for samples, width in [(1, 3), (2, 1), (3, 3), (1, 8)]]
    assert_eager(predictor.predict_many(requests), model, requests)


def test_bags_given_by_lengths_merge(served):
    model = Function(lambda m, ids, lengths: m.bag(ids, lengths.cumsum(0) - lengths), bag=nn.EmbeddingBag(9, 4))
    # As many ids as samples, so that sizes alone cannot tell which input is which.
    predictor = served(model, (torch.tensor([1, 2, 3]), torch.tensor([1, 1, 1])))
    requests = [(torch.tensor([4, 5, 6]), torch.tensor([0, 3])), (torch.tensor([7]), torch.tensor([1, 0, 0]))]
    assert "Requests are merged" in predictor.describe()
    assert_eager(predictor.predict_many(requests), model, requests)
    with pytest.raises(ValueError, match="do not fit its 3 ids: they hold 2"):
        predictor(torch.tensor([4, 5, 6]), torch.tensor([0, 2]))


def test_a_lone_sample_keeps_its_dimension_after_squeeze(served):
    model = Function(lambda m, ids: m.bias(ids).squeeze(), bias=nn.Embedding(9, 1))
    predictor = served(model, (torch.tensor([1, 2]),))
    assert predictor(torch.tensor([3])).tolist() == predictor.predict_many([torch.tensor([3])] * 2)[0].tolist()
    assert predictor(torch.tensor([3])).tolist() == model.bias.weight[3].tolist()


def test_padding_to_the_longest_bag_is_caught_even_by_an_example_of_empty_bags(served):
    model = Function(lambda m, sparse: m.ec(sparse)["seen"].to_padded_dense().add(1).sum(1), ec=Collections().sequences)
    _, sparse, _ = Collections.request(1)
    empty = type(sparse)(sparse.keys(), sparse.values()[:0], lengths=sparse.lengths() * 0)
    with pytest.warns(UserWarning, match="depends on the other samples"):
        served(model, (empty,))


def test_inputs_without_a_common_batch_size_run_one_by_one(served):
    model = Function(lambda m, user, items: (m.rows(user) * m.rows(items)).sum(1), rows=nn.Embedding(9, 4))
    with pytest.warns(UserWarning, match="do not share one batch size"):
        predictor = served(model, (torch.tensor([1]), torch.tensor([2, 3, 4])))
    requests = [(torch.tensor([2]), torch.randint(9, (size,))) for size in (1, 5, 0)]
    assert_eager(predictor.predict_many(requests), model, requests)
