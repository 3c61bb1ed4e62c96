"""Sets Dynamo up, for the length of a step, so that the compiled step does what the eager one does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext
from torch._dynamo.variables.misc import RandomVariable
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

_safe_grad = meta_utils.safe_grad


@contextmanager
def configured(config: Mapping[str, Any], fullgraph: bool) -> Iterator[None]:
    with (
        torch._dynamo.config.patch({**_CONFIG, **config}),
        torch._dynamo.error_on_graph_break(fullgraph),
        patch.object(RandomVariable, "call_method", _break_at_a_draw),
        patch.object(meta_utils, "safe_grad", _stored_grad),
    ):
        yield


def _break_at_a_draw(generator: RandomVariable, translator: Any, name: str, *args: Any, **kwargs: Any) -> None:
    """Dynamo would draw once, from a ``random.Random`` or in ``random.sample``, and repeat that at every step."""
    ComptimeContext(translator).graph_break(f"Python's random.{name} has to draw anew at each step")


def _stored_grad(tensor: Tensor) -> Tensor | None:
    """Dynamo inspects the gradient of each weight that a step names, and that of a fused table has no storage."""
    grad = _safe_grad(tensor)
    return None if isinstance(grad, RecordedGrad) else grad
