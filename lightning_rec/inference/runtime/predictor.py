"""Serves an export: one request, many merged, or those of concurrent callers."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import fbgemm_gpu
import torch
from torch import fx

from lightning_rec.inference.format import archive
from lightning_rec.inference.format.tables import StoredTable
from lightning_rec.inference.runtime.batcher import CLOSED, Batcher, Finish
from lightning_rec.inference.runtime.forks import between_forks
from lightning_rec.inference.runtime.merging import Load
from lightning_rec.inference.runtime.program import Bucketized, LoadedExport

Device = str | torch.device
Rows = Sequence[Mapping[str, Any]]
_LIMITS = "max_batch_size", "max_ids", "max_bytes"


def load(
    path: str | os.PathLike[str],
    devices: Device | Sequence[Device] = "cpu",
    *,
    max_batch_size: int = 1024,
    max_wait: float = 0.001,
    max_queue: int = 4096,
    max_ids: int = 1_000_000,
    max_bytes: int = 32 << 20,
) -> "Predictor":
    """Open an export. It needs none of the model's code, no Trainer and no process group.

    Args:
        path: The file that :func:`export` wrote.
        devices: Where the row shards go, in turn. The first also runs the rest of the model.
        max_batch_size: The most samples that ``submit`` runs in one call, and so takes in one request.
        max_wait: The seconds for which a submitted request waits for others to join it.
        max_queue: The most requests that may wait. One more raises ``queue.Full``.
        max_ids: The most ids in a call that requests share, and in one request to ``submit``.
        max_bytes: The same for the bytes of all tensors.

    Raises:
        ExportError: If the file is damaged, incomplete or of a newer format, or a table is too wide for CUDA.
    """
    limit = Load(max_batch_size, max_ids, max_bytes)
    for name, value in zip([*_LIMITS, "max_queue"], [*limit, max_queue], strict=True):
        if not value >= 1:
            raise ValueError(f"{name} must be at least 1, but is {value}.")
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
        program = LoadedExport(contents, places, limit)
    return Predictor(program, Batcher(program.run, limit, max_wait, max_queue))


class Predictor:
    """An exported model, as :func:`load` returns it. Any thread may call any method."""

    def __init__(self, program: LoadedExport, batcher: Batcher) -> None:
        self._open: LoadedExport | None = program
        self._manifest, self._merger = program.manifest, program.merger
        self._batcher = batcher
        # Also at exit, so that accepted requests are finished and no kernel outlives the interpreter.
        weakref.finalize(self, batcher.close)

    def __call__(self, *args: Any) -> Any:
        """The result of one request, given as the arguments of the model's ``forward``."""
        with between_forks:
            return self._program.run_merged([_request(args)])[0]

    def predict_many(self, requests: Iterable[Any], *, return_exceptions: bool = False) -> list[Any]:
        """Merge requests, run them in as few calls as the limits allow, and return one result for each.

        Args:
            requests: For each request, the tuple of its arguments.
            return_exceptions: Put a bad request's exception in the place of its result, and raise nothing.
        """
        requests = list(requests)
        with between_forks:
            results = self._program.run(requests)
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
        return self._submit(lambda: _request(args))

    def predict_rows(self, rows: Rows) -> Any:
        """The scores of raw rows, each a dict from column to value. They are merged with those of other callers.

        Raises:
            DataError: If a row lacks a key or has an unknown one, or a value cannot be read.
        """
        step = int(self._batcher.limit.samples)
        divides = not self._manifest.unmergeable and self._manifest.branches[0].result["kind"] == "tensor"
        if not (divides and isinstance(rows, Sequence) and len(rows) > step):
            return self.submit_rows(rows).result()
        scores = []
        for start in range(0, len(rows), step):
            try:
                scores.append(self.submit_rows(rows[start : start + step]).result())
            except ValueError as error:
                error.add_note(f"Rows are counted from row {start} of the {len(rows)} given.")
                raise
        return torch.cat(scores, self._manifest.branches[0].outputs[0].dim or 0)

    def submit_rows(self, rows: Rows) -> Future[Any]:
        """Queue raw rows as one request, as :meth:`submit` does with tensors. The future gives their scores."""

        def encoded() -> tuple[Any, ...]:
            _check_limit("max_batch_size", "samples", len(rows), self._batcher.limit.samples)
            with between_forks:
                return self._encode(rows)

        return self._submit(encoded, _probabilities if self._manifest.logits else None)

    def _submit(self, make_request: Callable[[], Any], finish: Finish | None = None) -> Future[Any]:
        try:
            request = make_request()
            load = self._merger.measure(request)
            if not load.within(self._batcher.limit):
                for limit in zip(_LIMITS, Load._fields, load, self._batcher.limit, strict=True):
                    _check_limit(*limit)
        except Exception as error:
            refused: Future[Any] = Future()
            refused.set_exception(error)
            return refused
        return self._batcher.submit(request, load, finish)

    @cached_property
    def _encode(self) -> Callable[[Rows], tuple[Any, ...]]:
        # Only for a server that takes rows, as this loads TorchRec and Arrow.
        from lightning_rec.inference.runtime.rows import RowEncoder

        return RowEncoder(self._manifest)

    @property
    def _program(self) -> LoadedExport:
        if (program := self._open) is None:
            raise RuntimeError(CLOSED)
        return program

    def bucketize(self, *args: Any) -> Bucketized:
        """Check a request now, by running it. The result can be pickled, and stands for it in any later call."""
        self(*args)
        return Bucketized(args)

    def close(self) -> None:
        """Refuse further requests, finish those that were accepted, and free the tables."""
        self._batcher.close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def describe(self) -> str:
        """The inputs, outputs and tables, for people."""
        return self._manifest.describe()

    @property
    def tables(self) -> dict[str, StoredTable]:
        """Each stored table's size, type and error against fp32, by name."""
        return {table.name: table for table in self._manifest.tables}

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given to :func:`export` under this name."""
        return self._manifest.metadata

    @property
    def graph(self) -> fx.GraphModule:
        """The model, from the tensors of merged requests to the tensors of their results."""
        return self._program.graphs[0]

    @property
    def merge_graph(self) -> fx.GraphModule:
        """The batching, from the tensors of all requests, laid end to end, to the inputs of :attr:`graph`."""
        return self._merger.graph


def _request(args: tuple[Any, ...]) -> Any:
    return args[0].args if len(args) == 1 and isinstance(args[0], Bucketized) else args


def _check_limit(option: str, unit: str, found: float, limit: float) -> None:
    if found > limit:
        raise ValueError(f"The request has {found} {unit}, but its limit {option} is {limit}. Split it, or raise that.")


def _probabilities(logits: Any) -> Any:
    return logits.float().sigmoid() if isinstance(logits, torch.Tensor) else logits
