"""Private names of torch, each for a question that it has no public way to ask."""

from collections.abc import Callable
from typing import Any

import torch


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors, views included, use this memory."""
    # The storage's own Python object counts too.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def backward_pass() -> int:
    """A number for the backward pass that is running, or -1."""
    return int(torch._C._current_graph_task_id())


def after_backward(callback: Callable[[], None]) -> None:
    """Have the backward pass that is running end with this call."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(node: Any) -> bool:
    """Whether this backward pass adds to the ``grad`` of that node's parameter, which ``inputs=`` may prevent."""
    return bool(torch._C._will_engine_execute_node(node))


def collectives_started(group: Any) -> int:
    return int(group._get_sequence_number_for_group())
