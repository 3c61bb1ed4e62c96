"""Turns raw rows into a request, with the encoding that the model was trained with."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_rec.data.encoding import Encoding
from lightning_rec.data.rows import encode_rows
from lightning_rec.inference.format.manifest import ExportManifest, Input


class RowEncoder:
    def __init__(self, manifest: ExportManifest) -> None:
        if not isinstance(manifest.metadata.get("encoding"), dict):
            raise TypeError(
                "This export has no encoding, so it takes no raw rows. Export a model that was trained with "
                "TabularData, or give export() metadata={'encoding': data.encoding.to_dict()}."
            )
        self._encoding = Encoding.from_dict(manifest.metadata["encoding"])
        self._arguments, self._inputs = len(manifest.arguments), manifest.inputs
        roles = [item.role for item in self._inputs]
        for item in self._inputs:
            if item.role != "constant" and (roles.count(item.role) > 1 or not self._fits(item)):
                raise TypeError(
                    f"Raw rows give {len(self._encoding.numeric)} dense columns and the features "
                    f"{self._encoding.sparse_keys}, but the model takes '{item.name}' ({item.describe()}). "
                    "Export a model whose forward() takes (dense, sparse) or the whole batch."
                )

    def _fits(self, item: Input) -> bool:
        if item.role == "features":
            return not item.weighted and set(item.keys) <= set(self._encoding.sparse_keys)
        return item.role == "samples" and len(item.shape) == 2 and "float" in item.dtypes[item.name]

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> tuple[Any, ...]:
        batch = encode_rows(self._encoding, rows)
        # Dicts may stand for any container in a request.
        request: dict[Any, Any] = {}
        for item in self._inputs:
            parent = request
            for step in item.path[:-1]:
                parent = parent.setdefault(step, {})
            parent[item.path[-1]] = {"samples": batch.dense, "features": batch.sparse}.get(item.role, item.value)
        return tuple(map(request.get, range(self._arguments)))
