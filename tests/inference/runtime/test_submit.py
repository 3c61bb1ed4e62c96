import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_rec.inference import load
from tests.inference.models import Function, KeyedJaggedTensor, Scorer, assert_eager

NEVER = 600


class Calls:
    """Records the number of samples in each call of a predictor's graph, and can hold the calls up."""

    def __init__(self, predictor):
        self.sizes, self.entered, self.free = [], threading.Event(), threading.Event()
        self.free.set()
        self._forward = predictor.graph.forward
        predictor.graph.forward = self._call

    def _call(self, dense, *others):
        self.sizes.append(len(dense))
        self.entered.set()
        assert self.free.wait(30)
        return self._forward(dense, *others)


def test_concurrent_callers_each_get_their_own_result(scorer):
    model, path = scorer
    requests = [Scorer.request(1 + index % 3) for index in range(200)]
    with load(path, max_batch_size=16, max_wait=0.01) as predictor, ThreadPoolExecutor(16) as callers:
        calls = Calls(predictor)
        results = list(callers.map(lambda request: predictor.submit(*request).result(30), requests))
    assert_eager(results, model, requests)
    assert 3 < max(calls.sizes) <= 16


def test_a_full_batch_starts_without_waiting_and_never_overflows(scorer):
    with load(scorer[1], max_batch_size=4, max_wait=NEVER) as predictor:
        calls = Calls(predictor)
        futures = [predictor.submit(*Scorer.request(size)) for size in (2, 1, 3, 1, 2)]
        futures[3].result(30)
        assert not futures[4].done()
    assert calls.sizes == [3, 4, 2]


def test_a_lone_request_runs_once_its_wait_is_over(scorer):
    model, path = scorer
    request = Scorer.request(1)
    with load(path, max_wait=0.01) as predictor:
        assert_eager([predictor.submit(*request).result(30)], model, [request])
        assert_eager([predictor.submit(predictor.bucketize(*request)).result(30)], model, [request])


def test_a_full_queue_refuses_and_closing_finishes_what_was_accepted(scorer):
    model, path = scorer
    requests = [Scorer.request(1) for _ in range(4)]
    with load(path, max_wait=0, max_queue=3) as predictor:
        calls = Calls(predictor)
        calls.free.clear()
        futures = [predictor.submit(*requests[0])]
        assert calls.entered.wait(30)
        futures += [predictor.submit(*request) for request in requests[1:]]
        with pytest.raises(queue.Full, match="3 requests are already waiting"):
            predictor.submit(*requests[0])
        calls.free.set()
    assert_eager([future.result(0) for future in futures], model, requests)
    with pytest.raises(RuntimeError, match="closed"):
        predictor.submit(*requests[0])


def test_an_oversized_request_fails_alone(scorer):
    many_ids = KeyedJaggedTensor(["user", "seen"], torch.ones(101, dtype=torch.int64), lengths=torch.tensor([1, 100]))
    with load(scorer[1], max_batch_size=4, max_ids=100, max_wait=NEVER) as predictor:
        good, wide = predictor.submit(*Scorer.request(3)), predictor.submit(*Scorer.request(5))
        long = predictor.submit(torch.zeros(1, 2), many_ids)
    assert good.result(0).shape == (3,)
    with pytest.raises(ValueError, match=r"5 samples, .* max_batch_size is 4"):
        wide.result(0)
    with pytest.raises(ValueError, match=r"101 ids, .* max_ids is 100"):
        long.result(0)


def with_ids(count):
    ids = torch.ones(count, dtype=torch.int64)
    return torch.zeros(1, 2), KeyedJaggedTensor(["user", "seen"], ids, lengths=torch.tensor([1, count - 1]))


@pytest.mark.parametrize("limit", [{"max_ids": 100}, {"max_bytes": 832}], ids=str)
def test_a_call_and_a_request_stay_within_the_limits_on_ids_and_bytes(limit, scorer):
    model, path = scorer
    requests = [with_ids(50) for _ in range(8)]
    with load(path, max_wait=NEVER, **limit) as predictor:
        calls = Calls(predictor)
        assert_eager(predictor.predict_many(requests), model, requests)
        assert calls.sizes == [2] * 4
        with pytest.raises(ValueError, match=f"but its limit {next(iter(limit))} is"):
            predictor.submit(*with_ids(103)).result(0)
        futures = [predictor.submit(*request) for request in requests]
        futures[5].result(30)
    assert_eager([future.result(0) for future in futures], model, requests)
    assert calls.sizes == [2] * 8


def test_by_default_a_request_of_too_many_floats_is_refused_at_once(served):
    predictor = served(Function(lambda m, candidates: candidates.sum(2)), (torch.rand(2, 3, 8),))
    with pytest.raises(ValueError, match="64000000 bytes, but its limit max_bytes is 33554432"):
        predictor.submit(torch.zeros(()).expand(1, 2_000_000, 8)).result(0)


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_predictor_frees_its_tables_without_waiting_for_the_collector(how, scorer):
    gc.disable()
    try:
        predictor = load(scorer[1])
        tables = [weakref.ref(buffer) for buffer in predictor.graph.buffers() if buffer.dtype == torch.uint8]
        bad_id = KeyedJaggedTensor(["user", "seen"], torch.tensor([99]), lengths=torch.tensor([1, 0]))
        error = predictor.submit(torch.zeros(1, 2), bad_id).exception(30)
        if how == "closed":
            predictor.close()
            assert "movies" in predictor.describe()
            with pytest.raises(RuntimeError, match="closed"):
                predictor(*Scorer.request(1))
        else:
            del predictor
        assert isinstance(error, IndexError)
        assert {table() for table in tables} == {None}
    finally:
        gc.enable()


def test_a_cancelled_request_is_not_run(scorer):
    with load(scorer[1], max_wait=NEVER) as predictor:
        calls = Calls(predictor)
        cancelled, kept = predictor.submit(*Scorer.request(2)), predictor.submit(*Scorer.request(3))
        assert cancelled.cancel()
    assert kept.result(0).shape == (3,)
    assert calls.sizes == [3]


def test_dropping_a_predictor_finishes_its_requests_and_ends_its_thread(scorer):
    before = set(threading.enumerate())
    future = load(scorer[1], max_wait=NEVER).submit(*Scorer.request(2))
    assert future.result(0).shape == (2,)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "option",
    [
        {"max_batch_size": 0},
        {"max_queue": 0},
        {"max_bytes": 0},
        {"max_wait": -1},
        {"max_wait": float("inf")},
        {"devices": []},
    ],
    ids=str,
)
def test_an_impossible_setting_is_refused_by_name(option, scorer):
    with pytest.raises(ValueError, match=next(iter(option))):
        load(scorer[1], **option)
