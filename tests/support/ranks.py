"""Runs a function on several real ranks, under a time limit.

`run` shares one set of processes, with its process group, among tests. `outcomes` starts a set of its own, which a
test may kill or leave broken. All are forked from one server that has imported everything.
"""

import atexit
import gc
import logging
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.util
import os
import socket
import time
import traceback
import warnings
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import torch

_context = multiprocessing.get_context("forkserver")
_OURS = ["strategies", "strategies.planner.search", "strategies.exchange.torchrec_sharding", "callbacks"]
_context.set_forkserver_preload(
    ["tests.support.overheads", *(f"lightning_rec.{name}" for name in _OURS), "pytest", "tests.support.toy", __name__]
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


def _serve(place, connection):
    # A collection would otherwise copy every page that this process shares with the server.
    gc.freeze()
    # A rank's threads wake each other for every message. Under this policy, none interrupts one that is running.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    logging.getLogger("torchrec").setLevel(logging.ERROR)
    while True:
        try:
            environment, job = connection.recv()
        except EOFError:
            os._exit(0)
        os.environ.clear()
        os.environ.update({**environment, **place})
        torch.set_num_threads(1)
        logging.disable(logging.NOTSET)
        try:
            function, args, kwargs = cloudpickle.loads(job)
            # Filters would otherwise carry over to the next test.
            with warnings.catch_warnings():
                result = function(*args, **kwargs)
        except BaseException as error:
            result = Failure(type(error).__name__, str(error), traceback.format_exc(limit=-12))
        connection.send_bytes(cloudpickle.dumps(result))


class _Ranks:
    """The environment is that of Lightning's launcher, with all nodes on loopback."""

    def __init__(self, world, nodes):
        # The server finds `tests` only through its working directory, and passes over what it cannot import.
        with chdir(Path(__file__).parents[2]):
            multiprocessing.forkserver.ensure_running()
        self.members, port = [], free_port()
        for rank in range(world):
            node, local_rank = divmod(rank, world // nodes)
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
            place |= {"NODE_RANK": str(node), "LOCAL_RANK": str(local_rank)}
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(place, theirs))
            process.start()
            theirs.close()
            self.members.append((process, ours))

    def call(self, job, time_limit, until_first_failure):
        deadline, results = time.monotonic() + time_limit, {}
        for _, connection in self.members:
            connection.send((dict(os.environ), cloudpickle.dumps(job)))
        while waiting := {end: rank for rank, (_, end) in enumerate(self.members) if rank not in results}:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            assert ready, f"ranks {list(waiting.values())} still run after {time_limit} s; the others gave {results}"
            for connection in ready:
                rank = waiting[connection]
                try:
                    results[rank] = cloudpickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    self.members[rank][0].join()
                    results[rank] = Failure("exit", str(self.members[rank][0].exitcode))
                if isinstance(results[rank], Failure):
                    assert not until_first_failure, f"rank {rank}: {results[rank].trace or results[rank]}"
                    # As an uncaught error would, this ends the process.
                    connection.close()
        return [results[rank] for rank in range(len(self.members))]

    def end(self):
        for process, _ in self.members:
            process.kill()
            process.join()


_shared = {}


# Registered after multiprocessing's own handler, which waits for every child, and so run before it.
@atexit.register
def end_shared(but=()):
    for shape in _shared.keys() - but:
        _shared.pop(shape).end()


def outcomes(function, *args, world=2, nodes=1, time_limit=120, **kwargs):
    """Each rank's result or Failure, from new processes."""
    ranks = _Ranks(world, nodes)
    try:
        return ranks.call((function, args, kwargs), time_limit, until_first_failure=False)
    finally:
        ranks.end()


def run(function, *args, world=2, nodes=1, time_limit=120, **kwargs):
    """Each rank's result, from shared processes. One rank runs in this process."""
    if world == 1:
        return [function(*args, **kwargs)]
    if (world, nodes) not in _shared:
        _shared[world, nodes] = _Ranks(world, nodes)
    try:
        return _shared[world, nodes].call((function, args, kwargs), time_limit, until_first_failure=True)
    except BaseException:
        _shared.pop((world, nodes)).end()
        raise
