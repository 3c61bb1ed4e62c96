"""Keeps the step's calls of ``self.log`` and of metrics out of the graph, and makes them after each replay."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torchmetrics import Metric, MetricCollection


class _Call(NamedTuple):
    owner: object
    method: str
    hook: str | None
    arguments: tuple[tuple[Any, ...], dict[str, Any]]


def methods_of(model: LightningModule) -> list[tuple[object, str]]:
    metrics = list(_metrics_in(model))
    return [
        (model, "log"),
        (model, "log_dict"),
        *((m, name) for m in metrics for name in ("forward", "update", "compute", "reset")),
    ]


def _metrics_in(module: nn.Module) -> Iterator[nn.Module]:
    return (each for each in module.modules() if isinstance(each, Metric | MetricCollection))


def copied(values: Any) -> Any:
    """The graph's own tensors change at the next replay."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)


class Postponed:
    """The calls of one graph."""

    def __init__(self, model: LightningModule) -> None:
        self._model, self._calls = model, list[_Call]()

    def add(self, owner: object, method: str, *args: Any, **kwargs: Any) -> "_Result":
        self._calls.append(_Call(owner, method, self._model._current_fx_name, copied((args, kwargs))))
        return _Result(len(self._calls) - 1)

    def tensors(self) -> list[Tensor]:
        return [value for call in self._calls for value in tree_leaves(call.arguments) if isinstance(value, Tensor)]

    def run(self) -> None:
        results: list[Any] = []
        before = self._model._current_fx_name
        try:
            for owner, method, hook, arguments in self._calls:
                self._model._current_fx_name = hook
                # Lightning makes its own copy.
                arguments = arguments if owner is self._model else copied(arguments)
                args, kwargs = tree_map_only(_Result, lambda later: results[later.call], arguments)
                results.append(getattr(owner, method)(*args, **kwargs))
        finally:
            self._model._current_fx_name = before


class _Result:
    """In place of what a metric will return. It can be logged, and nothing else."""

    def __init__(self, call: int) -> None:
        self.call = call

    def __bool__(self) -> bool:
        raise TypeError("the value of a metric is used in the step")


def has_results(values: Any) -> bool:
    return any(isinstance(value, _Result) for value in tree_leaves(values))
