"""Runs the manual's LitServe example, whose processes hold none of the model's code."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch

from tests.inference.models import Scorer
from tests.support.ranks import free_port

pytest.importorskip("litserve")
MANUAL = Path(__file__).parents[3] / "docs" / "inference.md"


def post(port, sample):
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", "/predict", json.dumps(sample), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.fixture
def port(scorer, tmp_path):
    (source,) = [code for code in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S) if "litserve" in code]
    (tmp_path / "app.py").write_text(source)
    (tmp_path / "model.lrec").symlink_to(scorer[1])
    port, deadline = free_port(), time.monotonic() + 180
    with subprocess.Popen([sys.executable, "app.py", str(port)], cwd=tmp_path, start_new_session=True) as server:
        try:
            while True:
                assert server.poll() is None
                assert time.monotonic() < deadline
                with suppress(ConnectionError):
                    post(port, {})
                    break
                time.sleep(0.2)
            yield port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def test_the_manuals_server_answers_concurrent_clients_and_refuses_a_bad_one(scorer, port):
    requests = [Scorer.request(1) for _ in range(24)]
    samples = [
        {"dense": dense[0].tolist(), "sparse": {key: sparse[key].values().tolist() for key in ("seen", "user")}}
        for dense, sparse in requests
    ]
    samples.insert(10, {"dense": [0, 1], "sparse": {"user": [41], "seen": []}})
    with ThreadPoolExecutor(12) as clients:
        answers = list(clients.map(lambda sample: post(port, sample), samples))

    status, refusal = answers.pop(10)
    assert status == 400
    assert "Feature 'user' has id 41" in refusal["detail"]
    with torch.no_grad():
        assert answers == [(200, {"score": pytest.approx(scorer[0](*r).item(), abs=1e-5)}) for r in requests]
