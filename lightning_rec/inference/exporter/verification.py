"""Compares an export with the eager model, and merged requests with the same requests one by one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from lightning_rec.inference.exporter.roles import sample_count, value_of
from lightning_rec.inference.format.conditions import Place
from lightning_rec.inference.format.errors import ExportError, SizeError
from lightning_rec.inference.format.manifest import Input
from lightning_rec.inference.format.structure import flatten_result, replace_leaves
from lightning_rec.inference.runtime.program import ApartError, LoadedExport

_SAMPLES = 4


def probes(example: tuple[Any, ...], inputs: list[Input]) -> list[tuple[Any, ...]]:
    """Requests of one sample, cut from the example: as they are, with longer bags and with empty bags.

    The last two have other values too, so that even a single sample shows whether samples affect each other.
    """
    if any(item.role == "whole" for item in inputs):
        return []
    count = min(sample_count(item, example) or 0 for item in inputs if item.role not in ("entries", "constant"))
    variants = [(sample, 1) for sample in range(min(count, _SAMPLES))] + [(0, 2), (count - 1, 0)]
    return [
        replace_leaves(example, {item.path: _cut(item, inputs, example, *variant) for item in inputs if item.dtypes})
        for variant in variants
    ]


def _cut(item: Input, inputs: list[Input], example: tuple[Any, ...], sample: int, repeats: int) -> Any:
    """One sample of an input. Unless ``repeats`` is 1, values are altered and bags doubled or emptied."""
    value = value_of(item, example)

    def altered(tensor: Tensor) -> Tensor:
        if repeats == 1 or tensor.dtype == torch.bool:
            return tensor.clone()
        # Towards zero, so that ids stay in their tables and padding stays padding.
        return tensor * 0.5 + 0.1 * (repeats + 1) if tensor.is_floating_point() else tensor - tensor // 2

    def bag(entries: Tensor, lengths: Tensor, index: int) -> Tensor:
        start = int(lengths[:index].sum())
        own = entries[start : start + int(lengths[index])]
        if repeats == 2 and not len(own):
            own = entries.new_full((1, *entries.shape[1:]), int(entries.is_floating_point()))
        return altered(own).repeat_interleave(repeats, dim=0)

    def stretched(lengths: Tensor) -> Tensor:
        return lengths.clamp(min=int(repeats == 2)) * repeats

    if item.role == "samples":
        return altered(value[sample : sample + 1])
    if item.role == "features":
        bags = list(range(sample, len(value.lengths()), value.stride()))
        values, weights = (
            None if entries is None else torch.cat([bag(entries, value.lengths(), index) for index in bags])
            for entries in (value.values(), value.weights_or_none())
        )
        return KeyedJaggedTensor(item.keys, values, weights, stretched(value.lengths()[bags]))

    run = [other for other in inputs if other.run == item.run]
    divider = next(other for other in run if other.role != "entries")
    lengths = value_of(divider, example)
    if divider.role == "offsets":
        total = len(value_of(next(other for other in run if other.role == "entries"), example))
        lengths = lengths.diff(append=lengths.new_tensor([total]))
    if item.role == "entries":
        return bag(value, lengths, sample)
    length = int(stretched(lengths[sample]))
    return value.new_tensor([length] if item.role == "lengths" else [0, length][: 1 + item.include_last_offset])


def resized(request: tuple[Any, ...], inputs: list[Input], sizes: Mapping[Place, int]) -> tuple[Any, ...]:
    """The request with its sequences and its lists of candidates cut to these sizes."""
    cut = {
        item.path: value_of(item, request)[
            tuple(
                slice(sizes[item.name, dim] if dim or item.role == "whole" else None) for dim in range(len(item.shape))
            )
        ].contiguous()
        for item in inputs
        if item.role in ("samples", "entries", "whole")
    }
    shorter: tuple[Any, ...] = replace_leaves(request, cut)
    return shorter


def tensors_of(result: Any) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    flatten_result(result, tensors)
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def largest_error(found: Any, expected: Any) -> float:
    pairs = zip(tensors_of(found).values(), tensors_of(expected).values(), strict=True)
    errors = [(a.flatten() - b.flatten()).abs() for a, b in pairs if a.is_floating_point() and a.numel() == b.numel()]
    return max((float(error.nan_to_num(0).max()) for error in errors if error.numel()), default=0.0)


class Verifier:
    def __init__(self, program: LoadedExport, expected: Any, tolerance: float) -> None:
        """``tolerance`` is relative to each value, or to the large values of its tensor if those are greater."""
        self._program = program
        self._tolerance = tolerance
        self._scales = {name: _scale(tensor) for name, tensor in tensors_of(expected).items()}

    def require_equal(self, request: tuple[Any, ...], expected: Any, which: str) -> None:
        (found,) = self._program.run([request])
        if isinstance(found, Exception):
            raise ExportError(f"The exported graph fails on {which}, which the eager model takes: {found}") from found
        if difference := self._difference(found, expected):
            raise ExportError(
                f"The exported graph differs from the eager model on {which}: {difference}. Look for "
                "randomness in eval mode, or state that changes between calls."
            )

    def require_equal_on_probes(
        self, requests: Sequence[tuple[Any, ...]], eager: Callable[..., Any], which: str
    ) -> list[tuple[Any, ...]]:
        """Return the valid requests that take the example's branch."""
        valid = []
        for request in requests:
            try:
                branch = self._program.branch_of(self._program.merger([request]))
                expected = eager(*request)
            except Exception:
                continue
            self.require_equal(request, expected, which)
            valid += [request] * (branch == 0)
        return valid

    def why_unmergeable(self, requests: Sequence[tuple[Any, ...]]) -> str | None:
        """A second line of defence, for what the analysis of the graph may have wrong."""
        alone = [self._program.run([request])[0] for request in requests]
        # Both ways round, as the first request is blind to whatever looks only backwards.
        for step in (1, -1):
            try:
                together = self._program.run_merged([*requests[::step], requests[0]])[:-1][::step]
            except (ApartError, SizeError):
                return None
            except Exception as error:
                return f"merged requests fail ({error})"
            for merged, single in zip(together, alone, strict=True):
                if difference := self._difference(merged, single):
                    return f"a sample's result depends on the other samples ({difference} when merged)"
        return None

    def _difference(self, found: Any, expected: Any) -> str | None:
        ours, theirs = tensors_of(found), tensors_of(expected)
        if ours.keys() != theirs.keys():
            return f"it returns {list(ours)} instead of {list(theirs)}"
        for name, tensor in theirs.items():
            a, b = ours[name].squeeze(), tensor.squeeze()
            if a.shape != b.shape:
                return f"{name} has shape {list(ours[name].shape)} instead of {list(tensor.shape)}"
            floor = max(self._scales.get(name, 0), _scale(b), 0.01)
            slack = self._tolerance * b.double().abs().nan_to_num(0, 0).clamp(min=floor) * b.is_floating_point()
            # An eager encoder gives NaN for a sample that is all padding, where its graph gives numbers.
            wrong = ~((a == b) | b.isnan() | ((a.double() - b.double()).abs() <= slack))
            if wrong.any():
                return f"{name} is off by {float((a.double() - b.double())[wrong].abs().max()):.3g}"
        return None


def _scale(tensor: Tensor) -> float:
    """Nearly the largest value. The very largest may be one that masks scores, and would excuse any error."""
    values = tensor.double().abs().unique()
    values = values[values < 1e8]
    return float(values[(len(values) - 1) * 9 // 10]) if len(values) else 0.0
