"""Stand-ins for the two usual sequence encoders: recurrent layers and ``nn.TransformerEncoder``."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from lightning_rec._common.tables import find_tables
from lightning_rec.inference.exporter.stand_ins import ops
from lightning_rec.inference.exporter.views import disguised, substituted

aten = torch.ops.aten
_RECURRENT = "gru", "lstm", "rnn_tanh", "rnn_relu"
_ORIGINALS: dict[Any, Any] = {}


def _opaque(original: Any, shapes: Callable[..., Any]) -> Any:
    """An operator with the same arguments, and the batch size, of which a trace sees only the shapes."""
    name, schema = str(original).replace(".", "_"), original._schema
    arguments = [f"{'SymInt' if a.name == 'total_length' else a.type} {a.name}" for a in schema.arguments]
    declared = ", ".join(arguments).replace("List[Tensor]", "Tensor[]").replace("number", "Scalar")
    results = ", ".join(["Tensor"] * len(schema.returns))
    torch.library.define(f"lightning_rec_trace::{name}", f"(SymInt samples, {declared}) -> ({results})")
    torch.library.register_fake(f"lightning_rec_trace::{name}", shapes)
    _ORIGINALS[getattr(ops, name).default] = original
    return getattr(ops, name).default


def _recurrence(packed: bool, samples: Any, steps: Tensor, *args: Any) -> tuple[Tensor, ...]:
    state, _, _, _, _, _, bidirectional, *_ = args[packed:]
    states = state if isinstance(state, list | tuple) else [state]
    width = states[0].shape[2] * (1 + bidirectional)
    return steps.new_empty(*steps.shape[:-1], width), *(state.new_empty(state.shape) for state in states)


def _packed(samples: Any, padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    steps, longest = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
    torch._check(longest <= padded.shape[batch_first])
    return padded.new_empty(steps, *padded.shape[2:]), torch.empty(longest, dtype=torch.int64)


def _padded(samples: Any, steps: Tensor, sizes: Any, batch_first: bool, value: Any, length: Any) -> tuple[Tensor, ...]:
    shape = (samples, length) if batch_first else (length, samples)
    return steps.new_empty(*shape, *steps.shape[1:]), torch.empty(samples, dtype=torch.int64)


_RECURRENCES = {
    (getattr(torch, name), packed): _opaque(getattr(getattr(aten, name), form), partial(_recurrence, packed))
    for name in _RECURRENT
    for packed, form in ((False, "input"), (True, "data"))
}
_PACK = _opaque(aten._pack_padded_sequence.default, _packed)
_PAD = _opaque(aten._pad_packed_sequence.default, _padded)


class WholeRecurrences(TorchFunctionMode):
    """Keeps a recurrent layer as one node. A trace would unroll it, and so fix the length of its sequences."""

    def __init__(self) -> None:
        super().__init__()
        self._batches: list[tuple[Tensor, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._pack_padded_sequence:
            steps, batch_sizes = _PACK(0, *args)
            self._batches.append((batch_sizes, args[0].shape[0 if args[2] else 1]))
            return steps, batch_sizes
        samples = next((count for sizes, count in self._batches for arg in args[:2] if arg is sizes), None)
        if (func, True) in _RECURRENCES:
            return _RECURRENCES[func, samples is not None](0, *args)
        if samples is not None and func is torch._pad_packed_sequence:
            return _PAD(samples, *args)
        # A layer takes its batch size from the first step of a packed sequence.
        if samples is not None and func is Tensor.__getitem__ and isinstance(args[1], int) and args[1] == 0:
            return samples
        return func(*args, **(kwargs or {}))


def restore_recurrences(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in _ORIGINALS:
            node.target, node.args = _ORIGINALS[node.target], node.args[1:]


torch.library.define("lightning_rec_trace::all_in_request", "(Tensor flags) -> Tensor")
torch.library.register_fake("lightning_rec_trace::all_in_request", lambda flags: torch.empty_like(flags))


class _TracedEncoder(nn.TransformerEncoder):
    """What PyTorch computes in eval mode without gradients, where a trace would get what it computes in training.

    It then leaves out the padded places, and gives zeros there, if every sample's padding is at its end.
    """

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        may_nest = torch.backends.mha.get_fastpath_enabled() and self.use_nested_tensor and src.dim() == 3
        if src_key_padding_mask is None or mask is not None or not may_nest:
            # Left to guess, PyTorch reads the mask's values to see if it is causal. That is only a hint.
            return super().forward(src, mask, src_key_padding_mask, bool(is_causal))
        padding = src_key_padding_mask.bool()
        left_out = padding.cumsum(1) > 0
        if self.mask_check:
            left_out = left_out & ops.all_in_request((left_out == padding).all(1)).unsqueeze(1)
        ignored = src_key_padding_mask.masked_fill(
            left_out, -torch.inf if src_key_padding_mask.is_floating_point() else 1
        )
        for layer in self.layers:
            src = layer(src, src_key_padding_mask=ignored)
        src = src.masked_fill(left_out.unsqueeze(2), 0)
        return src if self.norm is None else self.norm(src)


@contextmanager
def encoder_stand_ins(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack, warnings.catch_warnings():
        # Recurrent layers refresh a list of their own weights, which torch.export takes for a change of state.
        warnings.filterwarnings("ignore", r"The tensor attributes? \S+\._flat_weights")
        stack.enter_context(substituted(model, {nn.TransformerEncoder: _TracedEncoder}))
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                check = partial(_check_unless_packed, module.check_forward_args)
                stack.enter_context(disguised(module, type(module), check_forward_args=check))
        yield


def _check_unless_packed(check: Callable[..., None], steps: Tensor, state: Any, batch_sizes: Tensor | None) -> None:
    """The check of a packed sequence would fix the batch size."""
    if batch_sizes is None:
        check(steps, state, batch_sizes)


class _EagerEncoder(nn.TransformerEncoder):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with ExitStack() as stack:
            if not any(find_tables(layer) for layer in self.layers):
                stack.enter_context(torch._C.DisableTorchFunction())
            return super().forward(*args, **kwargs)


def eager_encoders(model: nn.Module) -> AbstractContextManager[None]:
    """Under any torch function mode, an encoder would compute what it does in training. This hides the modes."""
    return substituted(model, {nn.TransformerEncoder: _EagerEncoder})
