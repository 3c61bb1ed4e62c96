"""Private names of torch, each for a question that it has no public way to ask."""

import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

P = ParamSpec("P")
T = TypeVar("T")


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors, views included, use this memory."""
    # The storage's own Python object counts too.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def offset_in_archive(tensor: Tensor) -> int:
    """Where the storage of a tensor that ``torch.load`` has put on the meta device starts in its file."""
    offset = tensor.untyped_storage()._checkpoint_offset
    assert offset is not None
    return offset


def backward_pass() -> int:
    """A number for the backward pass that is running, or -1."""
    return int(torch._C._current_graph_task_id())


def after_backward(callback: Callable[[], None]) -> None:
    """Have the backward pass that is running end with this call."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class Use(Enum):
    NONE, ACCUMULATE, VALUE = range(3)


def uses_of_gradients(nodes: Sequence[Any], leaves: Sequence[Tensor]) -> list[Use]:
    """What this backward pass does with each leaf's gradient: nothing, add it to ``grad``, or show it to someone."""
    try:
        reached = list(map(torch._C._will_engine_execute_node, nodes))
    except RuntimeError:  # It says so for a leaf whose gradient `autograd.grad` is to return.
        if len(nodes) == 1:
            return [Use.VALUE]
        return [uses_of_gradients([node], [leaf])[0] for node, leaf in zip(nodes, leaves, strict=True)]
    builds_graph, unused, accumulated, shown = torch.is_grad_enabled(), Use.NONE, Use.ACCUMULATE, Use.VALUE
    with torch._C.DisableTorchFunctionSubclass():
        seen = [builds_graph or leaf._backward_hooks or leaf._post_accumulate_grad_hooks for leaf in leaves]
    return [
        (shown if is_seen else accumulated) if runs else unused for runs, is_seen in zip(reached, seen, strict=True)
    ]


def allow_in_foreach(subclass: type[Tensor]) -> None:
    """Otherwise one such tensor in a list makes torch's clipping take all of them one at a time."""
    torch.utils._foreach_utils._foreach_supported_types.append(subclass)


def is_clipping_by_value() -> bool:
    """Whether the caller is within ``clip_grad_value_``, which clamps a list from below and then alike from above."""
    return _is_called_by(inspect.unwrap(torch.nn.utils.clip_grad_value_), 12)


def is_averaging_a_model() -> bool:
    """Whether the caller is within the copy that an ``AveragedModel`` makes of its model."""
    return _is_called_by(torch.optim.swa_utils.AveragedModel.__init__, None)


def _is_called_by(function: Callable[..., Any], depth: int | None) -> bool:
    return any(frame.f_code is function.__code__ for frame, _ in islice(traceback.walk_stack(sys._getframe()), depth))


def running_ddp_group() -> Any:
    """The process group of the DistributedDataParallel whose forward is running, if one is."""
    ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return None if ddp is None else ddp.process_group


INTENDED_BREAK = "lightning_rec runs this call eagerly"


def eagerly(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps it out of compiled graphs, by a break that not even ``CompileModel(fullgraph=True)`` minds."""
    outside = torch.compiler.disable(function, reason=INTENDED_BREAK)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not torch.compiler.is_dynamo_compiling():
            return cast(T, outside(*args, **kwargs))
        with torch._dynamo.error_on_graph_break(False):
            return cast(T, outside(*args, **kwargs))

    # Callers still trace into it. As a frame of its own, it would be compiled again for every function.
    torch._dynamo.eval_frame.skip_code(cast(Any, call).__code__)
    return call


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
