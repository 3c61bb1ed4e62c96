"""Runs contenders in processes of their own, which take turns of a few steps.

A shared machine has slow spells of a few seconds. In short turns, each spell falls on all contenders alike.
"""

import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import lightning as L
import torch
import torch.distributed as dist

WARM_UP = 4
TURN = 4
"""Timed steps in a turn. One more comes first, which fills the caches again."""

# Whether glibc hands freed activations back to the system after every step is a matter of chance, and taking them again
# can cost a fifth of the step. So no contender does.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

Times = dict[str, list[float]]
_referee: Connection | None = None


def steps_for(turns: int, device: str) -> int:
    return WARM_UP + turns * (TURN + 1) * _block(device)


def _block(device: str) -> int:
    # A sync at every step would keep a GPU loop from running ahead.
    return 10 if device == "cuda" else 1


class Clock(L.Callback):
    """Times steps from the end of one to the end of the next, so that all of a loop's own work counts."""

    def __init__(self, device: str) -> None:
        self.device, self._steps, self._last = device, 0, 0.0
        self._times: Times = defaultdict(list)

    def tick(self) -> None:
        self._steps += 1
        blocks, rest = divmod(self._steps - WARM_UP, _block(self.device))
        if blocks < 0 or rest:
            return
        if self.device == "cuda":
            torch.cuda.synchronize()
        if blocks and blocks % (TURN + 1) != 1:
            self._times["step"].append(1000 * (time.perf_counter() - self._last) / _block(self.device))
        if blocks % (TURN + 1) == 0 and _referee is not None:
            _referee.send((False, self._times if blocks else {}))
            self._times.clear()
            _referee.recv()
        self._last = time.perf_counter()

    def on_train_batch_end(self, *args: Any) -> None:
        self.tick()

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """``function``, with its time reported beside the step's. It must be called once a step."""

        def run(*args: Any) -> Any:
            start, result = time.perf_counter(), function(*args)
            self._times[part].append(1000 * (time.perf_counter() - start))
            return result

        return run


def in_turn(
    contenders: dict[str, Callable[[], Any]], device: str, ranks: int = 1
) -> tuple[dict[str, dict[str, float]], dict[str, Any]]:
    """Each contender's median milliseconds, for its ``"step"`` and any parts, and its result. Both are rank 0's."""
    os.environ.update(_KEEP_FREED_MEMORY)
    context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    multiprocessing.set_forkserver_preload(["lightning_rec", "torchrec"])
    times: dict[str, Times] = {name: defaultdict(list) for name in contenders}
    pipes: dict[str, list[Connection]] = defaultdict(list)
    results, processes = {}, []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as ending:
        for index, (name, run) in enumerate(contenders.items()):
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                arguments = theirs, run, device, rank, ranks, f"file://{folder}/{index}"
                processes.append(context.Process(target=_contend, args=arguments, daemon=True))
                processes[-1].start()
                # If one fails. A Trainer would take SIGTERM for a request, and go on waiting for its turn.
                ending.callback(processes[-1].kill)
                pipes[name].append(ours)
                theirs.close()
        while waiting := [name for name in contenders if name not in results]:
            for name in waiting:
                for pipe in pipes[name]:
                    pipe.send(None)
                (ended, message), *_ = [pipe.recv() for pipe in pipes[name]]
                if ended:
                    results[name] = message
                    continue
                for part, milliseconds in message.items():
                    times[name][part] += milliseconds
        for process in processes:
            process.join()
    medians = {name: {part: statistics.median(ms) for part, ms in parts.items()} for name, parts in times.items()}
    return medians, results


def _contend(referee: Connection, run: Callable[[], Any], device: str, rank: int, ranks: int, store: str) -> None:
    global _referee
    _referee = referee
    quiet()
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    referee.recv()
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store, world_size=ranks, rank=rank)
    result = run()
    dist.destroy_process_group()
    referee.send((True, result))


def quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
