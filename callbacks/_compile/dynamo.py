"""Sets Dynamo up, for the length of a step, so that the compiled step does what the eager one does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext
from torch._dynamo.variables.misc import RandomVariable
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch._dynamo.variables.tensor import TensorVariable
from torch._subclasses import meta_utils

from lightning_rec.strategies.fused_optim.recorded_grad import RecordedGrad

_CONFIG = {
    # Code on jagged tensors reads sizes from lengths all the time.
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    # Otherwise a counter on the module is a constant, and each of its values a graph.
    "allow_unspec_int_on_nn_module": True,
    # Otherwise `np.random` draws from torch's generator.
    "use_numpy_random_stream": True,
}

_safe_grad, _trace_method = meta_utils.safe_grad, TensorVariable.call_method


@contextmanager
def configured(config: Mapping[str, Any], fullgraph: bool) -> Iterator[None]:
    with (
        torch._dynamo.config.patch({**_CONFIG, **config}),
        torch._dynamo.error_on_graph_break(fullgraph),
        patch.object(RandomVariable, "call_method", _break_at_a_draw),
        patch.object(TensorVariable, "call_method", _break_at_a_computed_flag),
        # A step that reads or sets a learning rate would otherwise leave its optimizer with `capturable=True`.
        patch.object(OptimizerVariable, "_set_capturable", lambda *_: None),
        patch.object(meta_utils, "safe_grad", _stored_grad),
    ):
        yield


def _break_at_a_draw(generator: RandomVariable, translator: Any, name: str, *args: Any, **kwargs: Any) -> None:
    """Dynamo would draw once, from a ``random.Random`` or in ``random.sample``, and repeat that at every step."""
    ComptimeContext(translator).graph_break(f"Python's random.{name} has to draw anew at each step")


def _break_at_a_computed_flag(tensor: TensorVariable, translator: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Dynamo would fail on a step that freezes a weight with ``requires_grad_(batch_idx < 100)``."""
    if name == "requires_grad_" and not all(flag.is_python_constant() for flag in (*args, *kwargs.values())):
        ComptimeContext(translator).graph_break("requires_grad_ got a flag that changes from step to step")
    return _trace_method(tensor, translator, name, args, kwargs)


def _stored_grad(tensor: Tensor) -> Tensor | None:
    """Dynamo inspects the gradient of each weight that a step names, and that of a fused table has no storage."""
    grad = _safe_grad(tensor)
    return None if isinstance(grad, RecordedGrad) else grad
