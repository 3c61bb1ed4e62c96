"""Serves an export: one request, many merged, or those of concurrent callers."""

import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import fbgemm_gpu
import torch
from torch import fx

from lightning_rec.inference.format import archive
from lightning_rec.inference.format.tables import StoredTable
from lightning_rec.inference.runtime.batcher import Batcher
from lightning_rec.inference.runtime.program import Bucketized, LoadedExport

Device = str | torch.device


def load(
    path: str | os.PathLike[str],
    devices: Device | Sequence[Device] = "cpu",
    *,
    max_batch_size: int = 1024,
    max_wait: float = 0.001,
    max_queue: int = 4096,
    max_ids: int = 1_000_000,
) -> "Predictor":
    """Open an export. It needs none of the model's code, no Trainer and no process group.

    Args:
        path: The file that :func:`export` wrote.
        devices: Where the row shards go, in turn. The first also runs the rest of the model.
        max_batch_size: The most samples that ``submit`` runs in one call, and so takes in one request.
        max_wait: The seconds for which a submitted request waits for others to join it.
        max_queue: The most requests that may wait. One more raises ``queue.Full``.
        max_ids: The most ids that ``submit`` takes in one request.

    Raises:
        ExportError: If the file is damaged, incomplete or of a newer format.
    """
    for name, limit in {"max_batch_size": max_batch_size, "max_queue": max_queue, "max_ids": max_ids}.items():
        if limit < 1:
            raise ValueError(f"{name} must be at least 1, but is {limit}.")
    if not 0 <= max_wait <= threading.TIMEOUT_MAX:
        raise ValueError(f"max_wait must be a finite number of seconds, 0 or more, but is {max_wait}.")
    places = [torch.device(device) for device in ([devices] if isinstance(devices, Device) else devices)]
    if {place.type for place in places} not in ({"cpu"}, {"cuda"}):
        raise ValueError(f"devices must be the CPU or CUDA devices, and not both, but is {devices!r}.")
    if places[0].type == "cuda" and fbgemm_gpu.__variant__ == "cpu":
        raise RuntimeError(
            "Serving on CUDA needs FBGEMM's CUDA kernels, but its CPU build is installed. Install fbgemm-gpu in place "
            "of fbgemm-gpu-cpu, or load the export on the CPU."
        )
    with archive.read(Path(path)) as contents:
        program = LoadedExport(contents, places)
    return Predictor(program, Batcher(program.run, max_batch_size, max_wait, max_queue), max_batch_size, max_ids)


class Predictor:
    """An exported model, as :func:`load` returns it. Any thread may call any method."""

    def __init__(self, program: LoadedExport, batcher: Batcher, max_batch_size: int, max_ids: int) -> None:
        self._program = program
        self._batcher = batcher
        self._max_batch_size, self._max_ids = max_batch_size, max_ids
        # Also at exit, so that accepted requests are finished and no kernel outlives the interpreter.
        weakref.finalize(self, batcher.close)

    def __call__(self, *args: Any) -> Any:
        """The result of one request, given as the arguments of the model's ``forward``."""
        return self._program.run_merged([_request(args)])[0]

    def predict_many(self, requests: Iterable[Any], *, return_exceptions: bool = False) -> list[Any]:
        """Merge requests, run them in one call, and return one result for each.

        Args:
            requests: For each request, the tuple of its arguments.
            return_exceptions: Put a bad request's exception in the place of its result, and raise nothing.
        """
        results = self._program.run(list(requests))
        if not return_exceptions:
            for index, result in enumerate(results):
                if isinstance(result, Exception):
                    result.add_note(f"The cause is request {index} of {len(results)}, counted from 0.")
                    raise result
        return results

    def submit(self, *args: Any) -> Future[Any]:
        """Queue one request, to be merged with those of other callers.

        Leave its tensors alone until it is done. A malformed or oversized request fails through its future.

        Raises:
            queue.Full: If ``max_queue`` requests are waiting.
            RuntimeError: If the predictor is closed.
        """
        request = _request(args)
        try:
            samples, ids = self._program.merger.measure(request)
            if samples > self._max_batch_size or ids > self._max_ids:
                raise ValueError(
                    f"The request has {samples} samples and {ids} ids, but max_batch_size is "
                    f"{self._max_batch_size} and max_ids is {self._max_ids}. Split it, or raise them."
                )
        except Exception as error:
            refused: Future[Any] = Future()
            refused.set_exception(error)
            return refused
        return self._batcher.submit(request, max(samples, 1))

    def bucketize(self, *args: Any) -> Bucketized:
        """Check a request now, by running it. The result can be pickled, and stands for it in any later call."""
        self(*args)
        return Bucketized(args)

    def close(self) -> None:
        """Refuse further calls of ``submit``, and return once all that it accepted is done."""
        self._batcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def describe(self) -> str:
        """The inputs, outputs and tables, for people."""
        return self._program.manifest.describe()

    @property
    def tables(self) -> dict[str, StoredTable]:
        """Each stored table's size, type and error against fp32, by name."""
        return {table.name: table for table in self._program.manifest.tables}

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given to :func:`export` under this name."""
        return self._program.manifest.metadata

    @property
    def graph(self) -> fx.GraphModule:
        """The model, from the tensors of merged requests to the tensors of their results."""
        return self._program.graph

    @property
    def merge_graph(self) -> fx.GraphModule:
        """The batching, from the tensors of all requests, laid end to end, to the inputs of :attr:`graph`."""
        return self._program.merger.graph


def _request(args: tuple[Any, ...]) -> Any:
    return args[0].args if len(args) == 1 and isinstance(args[0], Bucketized) else args
