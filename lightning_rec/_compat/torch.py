"""Private names of torch, each for a question that it has no public way to ask."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack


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


class Use(Enum):
    NONE, ACCUMULATE, VALUE = range(3)


def use_of_gradient(node: Any, leaf: Tensor) -> Use:
    """What this backward pass does with a leaf's gradient: nothing, add it to ``grad``, or show it to someone."""
    try:
        if not torch._C._will_engine_execute_node(node):
            return Use.NONE
    except RuntimeError:  # It says so for a leaf whose gradient `autograd.grad` is to return.
        return Use.VALUE
    with torch._C.DisableTorchFunctionSubclass():
        is_seen = leaf._backward_hooks or leaf._post_accumulate_grad_hooks or torch.is_grad_enabled()
    return Use.VALUE if is_seen else Use.ACCUMULATE


def collectives_started(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Exchange two tensors' data and place in autograd. ``swap_tensors`` would refuse one that has a weak reference."""
    with torch._C.DisableTorchFunctionSubclass():
        hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        torch._C._swap_tensor_impl(tensor, other)
        for name, kept in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
            if kept is not None:
                setattr(tensor, name, kept)


def in_transform() -> bool:
    """Whether ``torch.func.grad``, ``vmap`` or their like is running, which our autograd functions do not support."""
    return bool(torch._C._are_functorch_transforms_active())


def outside_transforms() -> AbstractContextManager[Any]:
    return temporarily_clear_interpreter_stack() if in_transform() else nullcontext()
