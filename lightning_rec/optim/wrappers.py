"""TorchRec's optimizers that only pass a step on to others. TorchRec need not be imported to tell them."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

# By exact class, because a subclass may do anything in its step.
_WRAPPERS = ("KeyedOptimizerWrapper", "OptimizerWrapper", "WarmupOptimizer", "GradientClippingOptimizer")


def is_wrapper(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    return kind.__name__ in (*_WRAPPERS, "CombinedOptimizer") and kind.__module__.startswith("torchrec.")


def inside(optimizer: Any) -> list[Optimizer]:
    """What a wrapper passes its step on to."""
    if type(optimizer).__name__ in _WRAPPERS:
        return [optimizer._optimizer]
    return [inner for _, inner in optimizer.optimizers]


def unwrapped(optimizer: Optimizer) -> Iterator[Optimizer]:
    """The optimizer itself, or else those of torch's kind that hold its state."""
    if not is_wrapper(optimizer):
        yield optimizer
        return
    for inner in inside(optimizer):
        yield from unwrapped(inner)


def is_warmup(optimizer: Optimizer) -> bool:
    return is_wrapper(optimizer) and type(optimizer).__name__ == "WarmupOptimizer"


def warmup_state(optimizer: Any) -> dict[str, Any]:
    """Empty before its first step."""
    return dict(optimizer.state.get(optimizer._warmup_param, {}))


def set_warmup_state(optimizer: Any, state: dict[str, Any]) -> None:
    if state:
        optimizer.state[optimizer._warmup_param] = {name: value.clone() for name, value in state.items()}
    optimizer.post_load_state_dict()


class _States(ChainMap[Any, Any]):
    """A wrapper's own state, in front of that of the optimizers inside."""

    def __getitem__(self, key: Any) -> Any:
        return next((state for state in self.maps if key in state), self.maps[-1])[key]


def reconnect(wrapper: Any) -> None:
    """A wrapper keeps the groups and the state that it first saw, and loading or joining replaces both."""
    if type(wrapper).__name__ not in _WRAPPERS:
        return
    holders = list(unwrapped(wrapper))
    wrapper.param_groups = inside(wrapper)[0].param_groups
    if is_warmup(wrapper):
        # Among the others' state, its count would trip up their `state_dict()`.
        own = [state.pop(wrapper._warmup_param, None) for state in getattr(wrapper.state, "maps", [wrapper.state])]
        kept = {wrapper._warmup_param: count} if (count := next(filter(None, own), None)) else {}
        wrapper.state = _States(kept, *(holder.state for holder in holders))
    else:
        wrapper.state = holders[0].state if len(holders) == 1 else _States({}, *(o.state for o in holders))
