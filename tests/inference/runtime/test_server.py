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

from lightning_rec.data.rows import encode_rows
from tests.inference.models import raw_rows
from tests.support.ranks import free_port

pytest.importorskip("litserve")
MANUAL = Path(__file__).parents[3] / "docs" / "inference.md"


def post(port, sample):
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", "/predict", json.dumps(sample), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.fixture
def port(ranker, tmp_path):
    (source,) = [code for code in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S) if "litserve" in code]
    (tmp_path / "app.py").write_text(source)
    (tmp_path / "model.lrec").symlink_to(ranker[1])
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


def test_the_manuals_server_scores_the_raw_rows_of_concurrent_clients_and_refuses_a_bad_one(ranker, port):
    model, rows = ranker[0], raw_rows(24)
    bodies = [{"rows": [row]} for row in rows]
    bodies.insert(10, {"rows": [{"user": "u1", "tags": []}]})
    with ThreadPoolExecutor(12) as clients:
        answers = list(clients.map(lambda body: post(port, body), bodies))

    status, refusal = answers.pop(10)
    assert status == 400
    assert "lacks the keys ['price']" in refusal["detail"]
    expected = model.predict_step(encode_rows(model.encoding, rows), 0).tolist()
    assert answers == [(200, {"scores": [pytest.approx(score, abs=1e-5)]}) for score in expected]
