"""Runs a function on several real ranks, under a time limit.

The ranks are forked from one server that has imported everything, so a fresh set costs a fraction of a second, and a
test may kill them or leave them broken.
"""

import logging
import multiprocessing.connection
import os
import socket
import time
import traceback
from dataclasses import dataclass

import cloudpickle
import torch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["lightning_rec.strategies", "torch.distributed.checkpoint", "pytest", __name__]
)


@dataclass
class Failure:
    """How a rank ended, if not by returning."""

    kind: str
    message: str
    trace: str = ""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(job, environment, connection):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    logging.getLogger("torchrec").setLevel(logging.ERROR)
    try:
        function, args, kwargs = cloudpickle.loads(job)
        result = function(*args, **kwargs)
    except BaseException as error:
        result = Failure(type(error).__name__, str(error), traceback.format_exc(limit=-6))
    connection.send_bytes(cloudpickle.dumps(result))


def outcomes(function, *args, world=2, nodes=1, time_limit=120, **kwargs):
    """Each rank's result or Failure. The environment is that of Lightning's launcher, with ``nodes`` on loopback."""
    job, port, ranks = cloudpickle.dumps((function, args, kwargs)), free_port(), []
    for rank in range(world):
        node, local_rank = divmod(rank, world // nodes)
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NODE_RANK": node, "LOCAL_RANK": local_rank}
        environment = {
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo",
            **{name: str(value) for name, value in place.items()},
        }
        ours, theirs = _context.Pipe(duplex=False)
        process = _context.Process(target=_main, args=(job, environment, theirs))
        process.start()
        theirs.close()
        ranks.append((process, ours))
    deadline, results = time.monotonic() + time_limit, {}
    try:
        while len(results) < world:
            waiting = {connection: rank for rank, (_, connection) in enumerate(ranks) if rank not in results}
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            assert ready, (
                f"ranks {list(waiting.values())} still run after {time_limit} s; the others gave {results}"
            )
            for connection in ready:
                rank = waiting[connection]
                try:
                    results[rank] = cloudpickle.loads(connection.recv_bytes())
                except EOFError:
                    ranks[rank][0].join()
                    results[rank] = Failure("exit", str(ranks[rank][0].exitcode))
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()
    return [results[rank] for rank in range(world)]


def run(function, *args, world=2, **kwargs):
    """Each rank's result. One rank runs in this process."""
    if world == 1:
        return [function(*args, **{k: v for k, v in kwargs.items() if k not in ("nodes", "time_limit")})]
    results = outcomes(function, *args, world=world, **kwargs)
    failures = [f"rank {rank}: {r.trace or r}" for rank, r in enumerate(results) if isinstance(r, Failure)]
    assert not failures, "\n".join(failures)
    return results
