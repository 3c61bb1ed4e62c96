"""One optimizer made of several."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rec.optim import wrappers
from lightning_rec.optim.row_wise_adagrad import widen_sums

OptimizerFactory = Callable[[Iterable[nn.Parameter]], Optimizer]

_non_fused: ContextVar[frozenset[Tensor]] = ContextVar("non_fused", default=frozenset())


@contextmanager
def declare_non_fused(tables: Iterable[Tensor]) -> Iterator[None]:
    """Tell each `SplitOptimizer` built inside this block which tables are non-fused."""
    token = _non_fused.set(frozenset(tables))
    try:
        yield
    finally:
        _non_fused.reset(token)


class JoinedOptimizer(Optimizer):
    """Presents several optimizers as one. It shares their parameter groups and state, so schedulers reach them."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.parts: list[Optimizer] = []
        super().__init__([{"params": []}], {})
        self.parts, parts = list(parts), list(parts_of(parts))
        self.param_groups = [group for part in parts for group in part.param_groups]
        # Schedulers read `defaults` to learn what they may set, such as momentum, in every group.
        self.defaults = {
            name: value for name, value in parts[0].defaults.items() if all(name in p.defaults for p in parts)
        }
        for part in parts:
            self.state.update(part.state)
        self._share()

    def _share(self) -> None:
        remaining = iter(self.param_groups)
        for part in parts_of(self.parts):
            groups = [next(remaining) for _ in part.param_groups]
            # An optimizer looks its state over when it is given it, and would trip on that of another class.
            own = {p: self.state[p] for group in groups for p in group["params"] if p in self.state}
            part.__setstate__({"state": own, "param_groups": groups})
            part.state = self.state
        for layer in layers_of(self.parts):
            if isinstance(layer, JoinedOptimizer):
                layer.state, layer.param_groups = self.state, [g for part in layer.parts for g in part.param_groups]
            elif wrappers.is_wrapper(layer):
                wrappers.reconnect(layer)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "parts": self.parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` ends here, with new groups and new state.
        super().__setstate__(state)
        self._share()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        widen_sums(self, state_dict, parts_of(self.parts))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Give more parameters to the last part, which in a `SplitOptimizer` is that of the dense layers."""
        if self.parts:
            self.parts[-1].add_param_group(param_group)
            self.param_groups.append(self.parts[-1].param_groups[-1])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for part in self.parts:
            part.step()
        return loss


class SplitOptimizer(JoinedOptimizer):
    """Gives fused tables, non-fused tables and dense layers each their own optimizer, and is one to Lightning.

    Each of the three is a function from parameters to an optimizer, such as ``partial(Adagrad, lr=0.1)``.

    Args:
        module: The model. Its tables are the weights of its ``nn.Embedding`` and ``nn.EmbeddingBag`` modules,
            which is also what TorchRec's collections hold.
        tables: For the tables.
        dense: For every other parameter.
        non_fused_tables: For the tables that ``rec_sharded`` is told to replicate (``data_parallel``) or to exclude,
            or cannot take over. By default, and under other strategies, these use ``tables`` too. Where it is
            given, the planner replicates no table of its own accord, so the plan cannot change an optimizer.
    """

    def __init__(
        self,
        module: nn.Module,
        tables: OptimizerFactory,
        dense: OptimizerFactory,
        non_fused_tables: OptimizerFactory | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"SplitOptimizer needs the module, to tell tables from dense layers, but got {type(module).__name__}. "
                "Pass `self`, not `self.parameters()`."
            )
        weights = {m.weight for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        non_fused = weights & _non_fused.get() if non_fused_tables else set()
        parameters = list(module.parameters())
        kinds = [
            ("tables", tables, [p for p in parameters if p in weights and p not in non_fused]),
            ("non_fused_tables", non_fused_tables, [p for p in parameters if p in non_fused]),
            ("dense", dense, [p for p in parameters if p not in weights]),
        ]
        parts = [_build(name, factory, members) for name, factory, members in kinds if members]
        if not parts:
            raise ValueError(f"SplitOptimizer got a {type(module).__name__} with no parameters.")
        self.separates_non_fused = non_fused_tables is not None
        super().__init__(parts)


def _build(name: str, factory: OptimizerFactory | None, parameters: list[nn.Parameter]) -> Optimizer:
    if not callable(factory):
        raise TypeError(
            f"SplitOptimizer's `{name}` must be a function from parameters to an optimizer, but got "
            f"{type(factory).__name__}. Pass, for example, `functools.partial(torch.optim.Adagrad, lr=0.1)`."
        )
    optimizer = factory(parameters)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError(
            f"SplitOptimizer evaluates the loss once a step, but `{name}` is LBFGS, which needs it many times. "
            "Use LBFGS alone, or choose another optimizer."
        )
    return optimizer


def layers_of(optimizers: Iterable[Optimizer]) -> Iterator[Optimizer]:
    """These optimizers and all that they join or wrap, each after those inside it."""
    for optimizer in optimizers:
        if isinstance(optimizer, JoinedOptimizer):
            yield from layers_of(optimizer.parts)
        elif wrappers.is_wrapper(optimizer):
            yield from layers_of(wrappers.inside(optimizer))
        yield optimizer


def parts_of(optimizers: Iterable[Optimizer]) -> Iterator[Optimizer]:
    """The optimizers that do the updating, with every joined one and every wrapper of TorchRec's opened up."""
    return (o for o in layers_of(optimizers) if not (isinstance(o, JoinedOptimizer) or wrappers.is_wrapper(o)))


def reconnect_wrappers(optimizers: Iterable[Optimizer]) -> None:
    for wrapper in filter(wrappers.is_wrapper, layers_of(optimizers)):
        wrappers.reconnect(wrapper)
