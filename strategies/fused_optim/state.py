"""A fused table's optimizer state: in ``optimizer.state`` under torch's names, in fp32 and in the shard's shape."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rec.strategies.fused_optim.rules import STATE_NAMES, Group
from lightning_rec.strategies.tables.table import ShardedTable
from lightning_rec.tbe.backends.protocol import Backend
from lightning_rec.tbe.idle import IdleRows
from lightning_rec.tbe.spec import Rule
from lightning_rec.tbe.storage import DEVICE, Disk


def steps_taken(state: Mapping[str, Any]) -> int:
    """torch's SGD keeps no count, and has a momentum buffer only once it has stepped."""
    return int(state["step"] if "step" in state else state.get("momentum_buffer") is not None)


class TableState:
    """What one optimizer keeps for one table.

    Args:
        backend: The one whose memory the state goes in, if it has any for it.
    """

    def __init__(self, optimizer: Optimizer, table: ShardedTable, backend: Backend) -> None:
        self._optimizer, self._table, self._backend = optimizer, table, backend
        self._adopted: dict[str, Tensor] = {}
        self.idle_rows: IdleRows | None = None
        self.no_momentum_yet = False

    def tensors(self, group: Group, rule: Rule) -> tuple[Tensor, ...]:
        """Makes those that are missing, and takes in those that someone else put there. Rows at rest may lag."""
        state = self._optimizer.state[self._table.parameter]
        counter = dict.get(state, "step")
        # It is read at every step, so it stays on the host under ``fused`` and ``capturable`` too.
        if not (isinstance(counter, Tensor) and counter.is_cpu):
            taken, is_sparse_adam = steps_taken(state), isinstance(self._optimizer, torch.optim.SparseAdam)
            state["step"] = taken if is_sparse_adam else torch.tensor(float(taken), device="cpu")
        tensors: tuple[Tensor, ...] = ()
        for index, name in enumerate(STATE_NAMES[rule]):
            given: Any = dict.get(state, name)
            if given is None or given is not self._adopted.get(name):
                self.settle()
                given = state[name] = self._adopted[name] = self._adopt(group, rule, index, given)
            tensors += (given,)
        return tensors

    def _adopt(self, group: Group, rule: Rule, index: int, given: Tensor | None) -> Tensor:
        table, weight = self._table, self._table.local.weight
        shape, whole = (len(weight), rule.state_width(weight.shape[1])), (table.rows, rule.state_width(table.width))
        if given is not None and given.dim() == 1 and shape[1] == 1 and type(given) is Tensor:
            # As TorchRec's fused row-wise Adagrad has its sums.
            given = given[:, None]
        if given is not None and given.shape not in (shape, whole):
            raise ValueError(
                f"The optimizer state '{STATE_NAMES[rule][index]}' of table '{table.name}' has the shape "
                f"{tuple(given.shape)}, but {type(self._optimizer).__name__} needs {whole}. Give it the state that "
                "this optimizer kept for this table."
            )
        storage, fixed = table.local.storage, self._backend.state(table.local, rule)
        if given is None:
            value = group.get("initial_accumulator_value", 0.0)
            return fixed[index].fill_(value) if fixed else storage.full(shape, value, torch.float32, weight.device)
        fits = type(given) is Tensor and (given.shape, given.dtype, given.layout) == (
            shape,
            torch.float32,
            torch.strided,
        )
        if fits and not fixed and (kept := storage.adopt(given.contiguous(), weight.device)) is not None:
            return kept
        tensor = fixed[index] if fixed else storage.allocate(shape, torch.float32, weight.device)
        if type(given) is Tensor:
            given = given.to_dense()
        return tensor.copy_(given if given.shape == shape and type(given) is Tensor else table.local_part(given))

    def start_sweeping(self) -> None:
        table, states = self._table, self._optimizer.state
        if self.idle_rows is None:
            # Replicas must keep the same bits, even if only one rank reads their state.
            has_replicas = table.placement.replicated and len(table.placement.shards) > 1
            # A GPU reads all of them at every step.
            storage = table.local.storage if isinstance(table.local.storage, Disk) else DEVICE
            stamps = storage.allocate([len(table.local.weight)], torch.int32, table.local.weight.device)
            self.idle_rows = IdleRows(stamps, may_rest=not has_replicas)
        if type(states[table.parameter]) is not SettledOnUse:
            states[table.parameter] = SettledOnUse(states[table.parameter], self.settle)

    def settle(self) -> None:
        """Give every row the state that torch would have."""
        if self.idle_rows is not None:
            self.idle_rows.settle()

    def stop_sweeping(self) -> None:
        self.settle()
        self.idle_rows, states = None, self._optimizer.state
        if type(states.get(self._table.parameter)) is SettledOnUse:
            states[self._table.parameter] = dict(states[self._table.parameter])


def _settling(name: str) -> Callable[..., Any]:
    def method(self: "SettledOnUse", *args: Any) -> Any:
        if not args or args[0] != "step":
            self.settle()
        return getattr(dict, name)(self, *args)

    return method


class SettledOnUse(dict[str, Any]):
    """A table's entry in ``optimizer.state``, which brings its tensors up to date before it hands one out."""

    def __init__(self, state: Mapping[str, Any], settle: Callable[[], None]) -> None:
        super().__init__(state)
        self.settle = settle

    __getitem__, __repr__, get, items, values, copy, pop, setdefault = map(
        _settling, ("__getitem__", "__repr__", "get", "items", "values", "copy", "pop", "setdefault")
    )
    # With an `__iter__` of its own, `dict(state)` and `{**state}` go through `__getitem__`.
    __iter__ = _settling("__iter__")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copies and pickles are of a type that ``torch.load`` accepts."""
        return OrderedDict, (), None, None, iter(self.items())


def with_plain_entries(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A hook for ``state_dict()``, which would hand out the optimizer's own entries."""
    for key, entry in saved["state"].items():
        if type(entry) is SettledOnUse:
            saved["state"][key] = dict(entry)
