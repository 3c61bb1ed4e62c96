"""Turns a trained model into an export: trace, gather and quantize the tables, check, write."""

import inspect
import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_rec._common import progress
from lightning_rec._common.ranks import Ranks
from lightning_rec._common.sharded import SpreadTensor
from lightning_rec._compat.torchrec import is_a
from lightning_rec.inference.exporter.branches import BranchSearch, TracedModel
from lightning_rec.inference.exporter.encoders import eager_encoders
from lightning_rec.inference.exporter.gathering import gather_table, on_each, on_first
from lightning_rec.inference.exporter.roles import assign_roles, describe_inputs, value_of
from lightning_rec.inference.exporter.verification import Verifier, largest_error, probes, resized
from lightning_rec.inference.exporter.views import RowsFrom, evaluating, table_modules, unsharded, weight_key
from lightning_rec.inference.format import archive
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.manifest import ExportManifest, Input
from lightning_rec.inference.format.structure import leaves, replace_leaves
from lightning_rec.inference.format.tables import BITS, Allocate, StoredTable, in_memory, pack, unpack
from lightning_rec.inference.runtime.program import LoadedExport, as_request
from lightning_rec.tbe.storage import DEVICE, Disk, in_order, on_host, storage_of

_MAX_SHARDS = 256


def export(
    model: nn.Module,
    example_args: Any,
    path: str | os.PathLike[str],
    table_dtype: str = "fp32",
    shards: int = 1,
    *,
    metadata: Mapping[str, Any] | None = None,
) -> str:
    """Write ``model.forward``, in eval mode, to one file that :func:`load` serves.

    The model is left as it was. If it is sharded over several ranks, call this on all of them. Rank 0 writes.

    Args:
        model: The trained module.
        example_args: The arguments of one real call, as a tuple, at best with several different samples.
        path: The file to write. An older one is replaced only once the new one is checked and whole.
        table_dtype: How tables are stored: ``"fp32"``, ``"fp16"``, ``"int8"`` or ``"int4"``.
        shards: Into how many blocks of rows each table is split, for ``load`` to spread over devices.
        metadata: JSON values to keep with the model. The encoding of its ``TabularData`` is added as ``"encoding"``.

    Returns:
        A description of the inputs and outputs, and of each table's size and error against fp32.

    Raises:
        ExportError: If the model cannot be traced, or the graph does not give the model's results.
    """
    state = model.state_dict()
    sharded = {key: value for key, value in state.items() if isinstance(value, SpreadTensor)}
    cpu = torch.device("cpu")
    ranks = Ranks(cpu, dist.get_rank(), dist.get_world_size()) if sharded else Ranks(cpu)
    job = on_each(
        ranks, lambda: _Job(model, tuple(as_request(example_args)), Path(path), table_dtype, shards, metadata)
    )
    # What is too large for the device's memory passes through scratch files beside the output.
    tensors = [t.local if isinstance(t, SpreadTensor) else t for t in state.values() if isinstance(t, Tensor)]
    if any(ranks.gather(any(storage_of(tensor) is not DEVICE for tensor in tensors))):
        job.allocate = Disk(Path(path).parent).allocate
    with evaluating(model), progress.showing("Exporting"), in_order():
        expected = on_each(ranks, job.run_example)
        with unsharded(model):
            modules = table_modules(model)
            for name in on_first(ranks, job.trace):
                key, weight = weight_key(modules[name][0]), modules[name][1].weight
                whole = gather_table(ranks, sharded[key], weight.device, job.allocate) if key in sharded else weight
                on_first(ranks, partial(job.add_table, name, weight, whole))
                del whole
            return on_first(ranks, lambda: job.finish(expected))


class _Job:
    """The steps of one export. All but the first two run on rank 0 alone."""

    _traced: TracedModel

    def __init__(
        self,
        model: nn.Module,
        example: tuple[Any, ...],
        path: Path,
        table_dtype: str,
        shards: int,
        metadata: Mapping[str, Any] | None,
    ) -> None:
        if table_dtype not in BITS:
            raise ValueError(f"table_dtype must be one of {', '.join(BITS)}, but is {table_dtype!r}.")
        if not isinstance(shards, int) or not 1 <= shards <= _MAX_SHARDS:
            raise ValueError(f"shards must be a whole number from 1 to {_MAX_SHARDS}, but is {shards!r}.")
        if path.is_dir():
            raise IsADirectoryError(f"'{path}' is a folder, but an export is one file. Give the file's name.")
        if empty := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
            raise ExportError(f"'{empty[0]}' is on the meta device and has no values. Train or load the model first.")
        self._model, self._example, self._path = model, example, path
        self._table_dtype, self._shards = table_dtype, shards
        self._metadata = json.loads(json.dumps(_encoding_of(model) | dict(metadata or {})))
        self._arguments = _argument_names(model, example)
        self._inputs: list[Input] = describe_inputs(self._arguments, example)
        self.allocate: Allocate = in_memory
        self._tables: dict[int, tuple[StoredTable, Tensor]] = {}

    def run_example(self) -> Any:
        try:
            return self._model(*_copied(self._example))
        except Exception as error:
            raise ExportError(f"The model itself fails on the example: {type(error).__name__}: {error}") from error

    def trace(self) -> list[str]:
        """Return the names of the tables whose values are needed."""
        self._inputs, unmergeable = assign_roles(self._model, self._example, self._inputs)
        self._traced = BranchSearch(self._model, self._example, self._inputs, unmergeable).run()
        return list({**self._traced.weights.tables, **self._traced.weights.ordinary_tables})

    def add_table(self, name: str, weight: Tensor, whole: Tensor) -> None:
        ordinary = name in self._traced.weights.ordinary_tables
        if ordinary and whole is not weight:
            weight.data = whole.to(weight.device)
        if name in self._traced.weights.tables:
            self._tables[id(weight)] = pack(
                name, on_host(whole), "fp32" if ordinary else self._table_dtype, self.allocate
            )

    def finish(self, expected: Any) -> str:
        traced = self._traced
        tables = [self._tables[id(weight)] for weight in traced.weights.tables.values()]
        manifest = ExportManifest(
            self._arguments,
            traced.inputs,
            traced.branches,
            traced.cases,
            not traced.branches[0].unmergeable,
            [table for table, _ in tables],
            self._shards,
            traced.weights.ordinary_tables,
            self._metadata,
            logits="encoding" in self._metadata and self._predicts_the_sigmoid(),
        )
        constants = {name: self._copy_of(tensor.detach()) for name, tensor in traced.weights.constants.items()}
        contents = archive.ExportContents(
            manifest, json.loads(json.dumps(traced.graphs)), constants, lambda i: tables[i][1]
        )
        manifest = self._verify(contents, expected)
        archive.write(self._path, replace(contents, manifest=manifest))
        if manifest.unmergeable:
            warnings.warn(f"Requests to '{self._path}' will run one by one: {manifest.unmergeable}.", stacklevel=2)
        return manifest.describe()

    def _copy_of(self, tensor: Tensor) -> Tensor:
        allocate = self.allocate if tensor.nbytes > progress.PIECE_BYTES else in_memory
        return allocate(tensor.shape, tensor.dtype).copy_(tensor)

    def _verify(self, contents: archive.ExportContents, expected: Any) -> ExportManifest:
        manifest = contents.manifest
        program = LoadedExport(contents, [torch.device("cpu")], allocate=self.allocate)
        halved = any(p.dtype in (torch.float16, torch.bfloat16) for p in self._model.parameters())
        verifier = Verifier(program, expected, tolerance=3e-2 if halved else 1e-4)
        versions = [tensor._version for tensor in contents.constants.values()]

        # Quantized tables are held to the same tolerance, against the eager model on the stored rows.
        exact = not any(table.max_error for table in manifest.tables)
        verifier.require_equal(self._example, expected if exact else self._eager(*self._example), "the example")
        if versions != [tensor._version for tensor in contents.constants.values()]:
            raise ExportError("The model changes its own weights or buffers in eval mode, which an export cannot.")
        requests = probes(self._example, self._inputs)
        others = [
            resized(request, self._inputs, sizes)
            for sizes in self._traced.sizes[1:]
            for request in (self._example, *requests[:1])
        ]
        valid = verifier.require_equal_on_probes(requests, self._eager, "a request of one sample")
        verifier.require_equal_on_probes(others, self._eager, "a request with shorter inputs")
        manifest = manifest.one_by_one(manifest.unmergeable or verifier.why_unmergeable([self._example, *valid]))
        return replace(manifest, output_error=largest_error(program.run_merged([self._example])[0], expected))

    def _eager(self, *args: Any, method: Callable[..., Any] | None = None) -> Any:
        def stored_rows(weight: Tensor, ids: Tensor) -> Tensor:
            if id(weight) not in self._tables:
                return weight.index_select(0, ids)
            table, packed = self._tables[id(weight)]
            return unpack(packed.index_select(0, ids.cpu()), table.dim, table.dtype) * table.unit

        with eager_encoders(self._model), RowsFrom(stored_rows):
            return (method or self._model)(*_copied(args))

    def _predicts_the_sigmoid(self) -> bool:
        """Whether ``predict_step`` gives the sigmoid of ``forward``, as the reference ranker's does."""
        from lightning_rec.data.batches import Batch

        given = {item.role: value_of(item, self._example) for item in reversed(self._inputs)}
        try:
            sparse = given["features"]
            batch = Batch(given.get("samples", torch.zeros(sparse.stride(), 0)), sparse, None)
            scores = self._eager(batch, 0, method=self._model.predict_step)  # type: ignore[arg-type]
            return torch.allclose(
                scores.float().flatten(), self._eager(*self._example).float().sigmoid().flatten(), 1e-2
            )
        except Exception:
            return False


def _encoding_of(model: nn.Module) -> dict[str, Any]:
    """The model's own, or that of the ``TabularData`` that its Trainer has."""
    for holder in (model, getattr(getattr(model, "_trainer", None), "datamodule", None)):
        encoding: Any = getattr(holder, "encoding", None)
        if is_a(encoding, "Encoding", module="lightning_rec.data.encoding"):
            return {"encoding": encoding.to_dict()}
    return {}


def _copied(args: tuple[Any, ...]) -> Any:
    """A model may write into its inputs."""
    tensors = {path: leaf.clone() for _, path, leaf in leaves(args, "", ()) if isinstance(leaf, Tensor)}
    return replace_leaves(args, tensors)


def _argument_names(model: nn.Module, example: tuple[Any, ...]) -> list[str]:
    signature = inspect.signature(model.forward)
    try:
        bound = signature.bind(*example)
    except TypeError as error:
        raise ExportError(f"The example does not fit forward{signature}: {error}.") from None
    names = []
    for name, value in bound.arguments.items():
        several = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}[{index}]" for index in range(len(value))] if several else [name]
    return names
