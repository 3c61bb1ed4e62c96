"""A bad request fails alone, with its cause."""

import pytest
import torch

from lightning_rec.inference import export, load
from tests.inference.models import Collections, KeyedJaggedTensor, Plain, Scorer, assert_eager

DENSE = torch.zeros(1, 2)


def sparse(values=(1, 2), lengths=(1, 1), keys=("user", "seen"), **options):
    return KeyedJaggedTensor(list(keys), torch.tensor(values), lengths=torch.tensor(lengths), **options)


MALFORMED = {
    "id past the table": ((DENSE, sparse([1, 29])), IndexError, "'seen' has id 29, but table 'movies' has 29 rows"),
    "negative id": ((DENSE, sparse([-5, 2])), IndexError, "'user' has id -5"),
    "too few ids": ((DENSE, sparse(lengths=[2, 1])), ValueError, "do not fit its 2 ids: they hold 3"),
    "too many ids": ((DENSE, sparse(lengths=[0, 1])), ValueError, "do not fit its 2 ids: they hold 1"),
    "negative length": ((DENSE, sparse(lengths=[3, -1])), ValueError, "negative length"),
    "length that wraps": ((DENSE, sparse(lengths=[2**32 + 1, 1])), ValueError, "do not fit int32"),
    "ragged keys": ((DENSE, sparse(lengths=[1, 1, 0])), ValueError, "3 lengths for 2 keys"),
    "batch size per key": ((DENSE, sparse(stride_per_key_per_rank=[[2], [0]])), ValueError, "batch size per key"),
    "missing key": ((DENSE, sparse(keys=["user", "film"])), KeyError, r"lacks the features \['seen'\]"),
    "bad lengths in other order": ((DENSE, sparse(lengths=[9, 9], keys=["seen", "user"])), ValueError, "hold 18"),
    "ids as floats": ((DENSE, sparse([1.5, 2.0])), TypeError, "is float32, but the model takes int64"),
    "ids in a matrix": ((DENSE, sparse([[1], [2]])), ValueError, "one dimension"),
    "wrong width": ((torch.zeros(1, 3), sparse()), ValueError, r"shape \[1, 3\], but .* \[batch, 2\]"),
    "no batch dimension": ((torch.zeros(2), sparse()), ValueError, r"shape \[2\]"),
    "other batch sizes": ((torch.zeros(2, 2), sparse()), ValueError, "2 in 'dense', 1 in 'sparse'"),
    "no sample": ((torch.zeros(0, 2), sparse()), ValueError, "holds no sample"),
    "a list for a tensor": (([[0.0, 0.0]], sparse()), TypeError, "'dense' is a list, but must be a Tensor"),
    "swapped": ((sparse(), DENSE), TypeError, "'dense' is a KeyedJaggedTensor"),
    "missing argument": ((DENSE,), TypeError, r"\(dense, sparse\), but a request has 1"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_request_fails_alone(name, scorer):
    model, path = scorer
    bad, kind, cause = MALFORMED[name]
    good = [Scorer.request(size) for size in (1, 2, 1, 3)]
    requests = [*good[:3], bad, good[3]]
    with load(path, max_wait=60) as predictor:
        futures = [predictor.submit(*request) for request in requests]
    with pytest.raises(kind, match=cause):
        futures.pop(3).result(0)
    assert_eager([future.result(0) for future in futures], model, good)

    predictor = load(path)
    results = predictor.predict_many(requests, return_exceptions=True)
    assert isinstance(results.pop(3), kind)
    assert_eager(results, model, good)
    with pytest.raises(kind, match="request 3 of 5"):
        predictor.predict_many(requests)


def test_two_faults_that_cancel_in_the_total_are_both_caught(scorer):
    model, path = scorer
    good = (DENSE, sparse([3, 4]))
    requests = [(DENSE, sparse(lengths=[2, 1])), good, (DENSE, sparse(lengths=[0, 1]))]
    first, middle, last = load(path).predict_many(requests, return_exceptions=True)
    assert isinstance(first, ValueError)
    assert isinstance(last, ValueError)
    assert_eager([middle], model, [good])


def test_key_order_extra_keys_offsets_and_number_types_change_nothing(scorer):
    model, path = scorer
    ids, lengths = torch.tensor([40, 5, 6]), torch.tensor([1, 2])
    variants = [
        (DENSE, sparse([5, 6, 99, 40], [2, 1, 1], ["seen", "unused", "user"])),
        (DENSE, KeyedJaggedTensor(["user", "seen"], ids, offsets=torch.tensor([0, 1, 3]))),
        (DENSE.double(), KeyedJaggedTensor(["user", "seen"], ids.int(), lengths=lengths.int())),
        [DENSE, KeyedJaggedTensor(["user", "seen"], ids, torch.rand(3), lengths)],
    ]
    assert_eager(load(path).predict_many(variants), model, [(DENSE, sparse([40, 5, 6], [1, 2]))] * 4)


def test_weights_are_required_where_the_model_uses_them(served):
    predictor = served(Collections(), Collections.request(2))
    dense, features, _ = Collections.request(1)
    with pytest.raises(ValueError, match="'query' has no weights"):
        predictor(dense, features, sparse(lengths=[2], keys=["query"]))
    with pytest.raises(ValueError, match="2 ids but 3 weights"):
        predictor(dense, features, sparse(lengths=[2], keys=["query"], weights=torch.ones(3)))


@pytest.fixture(scope="module")
def plain_model(tmp_path_factory):
    model, path = Plain(), tmp_path_factory.mktemp("plain") / "model.lrec"
    export(model, Plain.request(3), path, shards=2)
    return model, load(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"word_offsets": [1, 2]}, "bags of 'word_offsets' do not fit"),
        ({"word_offsets": [0, 4]}, "bags of 'word_offsets' do not fit"),
        ({"word_offsets": [0, -1]}, "bags of 'word_offsets' do not fit"),
        ({"genre_offsets": [0, 1, 1]}, "bags of 'genre_offsets' do not fit"),
        ({"genre_offsets": [1, 2, 3]}, "bags of 'genre_offsets' do not fit"),
        ({"genre_offsets": [0, 2]}, "same number of samples"),
        ({"word_weights": [1.0]}, "'word_weights' must have as many entries as 'words'"),
        ({"history": [[1], [29]]}, "'history' has id 29, but table 'history' has 29 rows"),
    ],
)
def test_bad_offsets_and_ids_of_plain_tables_fail_alone(change, cause, plain_model):
    model, predictor = plain_model
    fields = {"user": [1, 2], "history": [[1, 2, 3], [0, 0, 4]], "words": [1, 2, 3], "word_offsets": [0, 1]}
    fields |= {"word_weights": [1.0, 2.0, 3.0], "genres": [0, 1], "genre_offsets": [0, 1, 2]}
    good, bad = (tuple(map(torch.tensor, values.values())) for values in (fields, fields | change))
    for requests in ([good, bad, good], [bad, good, good], [good, good, bad]):
        results = predictor.predict_many(requests, return_exceptions=True)
        assert cause in str(results.pop([request is bad for request in requests].index(True)))
        assert_eager(results, model, [good, good])
