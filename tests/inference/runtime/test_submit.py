import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_rec.inference import load
from tests.inference.models import KeyedJaggedTensor, Scorer, assert_eager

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
    with pytest.raises(ValueError, match=r"5 samples .* max_batch_size is 4"):
        wide.result(0)
    with pytest.raises(ValueError, match=r"101 ids, .* max_ids is 100"):
        long.result(0)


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
    [{"max_batch_size": 0}, {"max_queue": 0}, {"max_wait": -1}, {"max_wait": float("inf")}, {"devices": []}],
    ids=str,
)
def test_an_impossible_setting_is_refused_by_name(option, scorer):
    with pytest.raises(ValueError, match=next(iter(option))):
        load(scorer[1], **option)
