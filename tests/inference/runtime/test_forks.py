import os
import signal
import threading

import pytest
import torch

from lightning_rec.inference import load
from tests.inference.models import Scorer, assert_eager

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_child(work):
    """The exit status of a forked process that does the work, or is killed after a while."""
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


def test_a_child_inherits_neither_the_queue_nor_its_held_lock(scorer):
    model, path = scorer
    request, held, done = Scorer.request(1), threading.Event(), threading.Event()

    def hold():
        with predictor._batcher._changed:
            held.set()
            done.wait(60)

    def serve():
        future = predictor.submit(*request)
        assert len(predictor._batcher._waiting) == 1
        predictor.close()
        assert_eager([future.result(0)], model, [request])

    with load(path, max_wait=600) as predictor:
        waiting = predictor.submit(*request)
        threading.Thread(target=hold).start()
        assert held.wait(30)
        status = in_child(serve)
        done.set()
    assert status == 0
    assert_eager([waiting.result(0)], model, [request])


def test_a_fork_waits_for_the_call_that_is_running(scorer):
    lock, entered, request = threading.Lock(), threading.Event(), Scorer.request(1)

    def kernel_with_a_lock(*tensors):
        with lock:
            entered.set()
            threading.Event().wait(0.1)
            return (torch.zeros(1),)

    with load(scorer[1]) as predictor:
        predictor.graph.forward = kernel_with_a_lock
        running = predictor.submit(*request)
        assert entered.wait(30)
        assert in_child(lambda: predictor(*request)) == 0
        assert running.result(30) == predictor(*request)


def test_a_child_can_call_on_the_thread_that_ran_parallel_kernels_in_its_parent(served):
    predictor, rows = served(torch.nn.Tanh(), (torch.rand(2, 1000),)), torch.rand(200, 1000)
    torch.set_num_threads(2)
    try:
        expected = predictor(rows)
        assert in_child(lambda: torch.testing.assert_close(predictor(rows), expected)) == 0
    finally:
        torch.set_num_threads(1)
