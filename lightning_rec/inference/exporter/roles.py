"""Finds out from the example what each input is, and so how those of several requests can be joined."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from lightning_rec.inference.exporter.views import RowsFrom
from lightning_rec.inference.format.errors import ExportError
from lightning_rec.inference.format.graph import dtype_name
from lightning_rec.inference.format.manifest import Input
from lightning_rec.inference.format.structure import CONSTANTS, follow, leaves, replace_leaves


def describe_inputs(arguments: list[str], example: Sequence[Any]) -> list[Input]:
    """The example's leaves, with every tensor taken to have one row per sample."""
    return [
        _describe(name, path, value)
        for place, argument in enumerate(arguments)
        for name, path, value in leaves(example[place], argument, (place,))
    ]


def _describe(name: str, path: tuple[int | str, ...], value: Any) -> Input:
    if isinstance(value, KeyedJaggedTensor):
        if value.variable_stride_per_key() or not value.keys():
            raise ExportError(f"'{name}' must have at least one key, and one bag per sample for every key.")
        dtypes = {part: dtype_name(tensor.dtype) for part, tensor in feature_tensors(name, value).items()}
        return Input(name, path, "features", dtypes, keys=list(value.keys()))
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        return Input(name, path, "samples", {name: dtype_name(value.dtype)}, list(value.shape))
    if isinstance(value, CONSTANTS):
        return Input(name, path, "constant", value=value)
    raise ExportError(
        f"The argument '{name}' is a {type(value).__name__}, which cannot be exported. Pass dense tensors, "
        "KeyedJaggedTensors or plain Python values, alone or in tuples, lists, dicts or dataclasses."
    )


def feature_tensors(name: str, features: KeyedJaggedTensor) -> dict[str, Tensor]:
    """The graph inputs that stand for a ``KeyedJaggedTensor``."""
    tensors = {
        f"{name}.lengths": features.lengths().view(len(features.keys()), -1),
        f"{name}.values": features.values(),
        f"{name}.weights": features.weights_or_none(),
    }
    return {part: tensor for part, tensor in tensors.items() if tensor is not None}


def value_of(item: Input, example: Sequence[Any]) -> Any:
    return follow([example], item.path)[0]


class _BagWatcher(RowsFrom):
    """Follows which inputs each tensor was computed from, to see which of them reach ``F.embedding_bag``."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__(lambda weight, ids: weight[ids])
        self.found: dict[str, dict[str, Any]] = {}
        self._inputs = inputs
        self._sources = WeakTensorKeyDictionary({tensor: {name} for name, tensor in inputs.items()})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding_bag and kwargs["offsets"] is not None:
            self._note(args[0], kwargs["offsets"], kwargs["per_sample_weights"], kwargs["include_last_offset"])
        result = super().__torch_function__(func, types, args, kwargs)
        sources = self._sources_of(args, kwargs)
        for tensor in tree_leaves(args[0] if func is Tensor.__setitem__ else result):
            if isinstance(tensor, Tensor):
                self._sources[tensor] = sources
        return result

    def _sources_of(self, *values: Any) -> set[str]:
        return set().union(*(self._sources.get(v, ()) for v in tree_leaves(values) if isinstance(v, Tensor)))

    def _note(self, ids: Tensor, offsets: Tensor, weights: Tensor | None, closed: bool) -> None:
        edges = offsets.tolist() + ([] if closed else [len(ids)])
        cuts: list[tuple[dict[str, Any], list[int]]] = [
            ({"role": "offsets", "include_last_offset": True}, edges),
            ({"role": "offsets"}, edges[:-1]),
            ({"role": "lengths"}, torch.tensor(edges).diff().tolist()),
        ]
        dividers = {}
        for name in sorted(self._sources_of(offsets) - self._sources_of(ids)):
            fitting = [role for role, values in cuts if self._inputs[name].tolist() == values]
            if len(fitting) > 1 and offsets is not self._inputs[name]:
                raise ExportError(
                    f"The example does not show whether '{name}' holds offsets or lengths, as its bags "
                    "are all empty. Pass an example with some ids in them."
                )
            if fitting:
                dividers[name] = fitting[0]
        entries = [
            name
            for name in [*sorted(self._sources_of(ids)), *sorted(self._sources_of(weights))]
            if name not in dividers and self._inputs[name].shape[:1] == ids.shape
        ]
        if dividers and entries:
            run = next((self.found[name]["run"] for name in (*dividers, *entries) if name in self.found), entries[0])
            roles = {name: {"role": "entries"} for name in entries} | dividers
            self.found |= {name: {**role, "run": run} for name, role in roles.items()}


def assign_roles(model: nn.Module, example: Sequence[Any], inputs: list[Input]) -> tuple[list[Input], str | None]:
    """Return the inputs with their roles, and why requests cannot be merged, if the inputs show it."""
    # Copies, so that one tensor given as two arguments counts as two.
    tensors = {item.name: value_of(item, example).clone() for item in inputs if item.role == "samples"}
    with _BagWatcher(tensors) as watcher:
        model(*replace_leaves(tuple(example), {i.path: tensors[i.name] for i in inputs if i.name in tensors}))
    inputs = [replace(item, **watcher.found.get(item.name, {})) for item in inputs]

    counts = {item.name: sample_count(item, example) for item in inputs if item.role not in ("entries", "constant")}
    if not counts:
        raise ExportError("The example holds no tensor. Pass the arguments of forward() as a tuple.")
    if 0 in counts.values():
        raise ExportError("The example holds no sample. Pass a real batch, at best of several different samples.")
    if len(set(counts.values())) == 1 and None not in counts.values():
        return inputs, None
    sizes = ", ".join(f"{'none' if count is None else count} for '{name}'" for name, count in counts.items())
    whole = [replace(item, role="whole") if item.role == "samples" else item for item in inputs]
    return whole, f"the inputs do not share one batch size ({sizes})"


def sample_count(item: Input, example: Sequence[Any]) -> int | None:
    value = value_of(item, example)
    if item.role == "features":
        return int(value.stride())
    return len(value) - item.include_last_offset if value.dim() else None
