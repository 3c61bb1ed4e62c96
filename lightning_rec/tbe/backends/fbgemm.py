"""Runs lookups and updates on FBGEMM's table-batched kernel.

FBGEMM updates its tables in backward. So its output is detached, and its backward runs at the optimizer step:
on the forward call's own graph where that call is the whole step, or else on a new call with the step's ids.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch import Tensor

from lightning_rec._compat.fbgemm import missing_cuda_kernels
from lightning_rec.tbe.backends import joining
from lightning_rec.tbe.rows import sum_per_row
from lightning_rec.tbe.spec import Gradient, Layout, Lookup, Rule, Step, Table

_OPTIMIZERS = {
    Rule.SGD: fbgemm.OptimType.EXACT_SGD,
    Rule.ADAGRAD: fbgemm.OptimType.EXACT_ADAGRAD,
    Rule.ROW_WISE_ADAGRAD: fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
}
_LACKED = {Rule.MOMENTUM: "momentum", Rule.ADAM: "Adam", Rule.AMSGRAD: "Adam"}
# Past this, FBGEMM turns to its experimental forward whether or not that was asked for.
_WIDEST_ON_CUDA = 1024


def lacks_for_table(dtype: torch.dtype, width: int, device: torch.device) -> str | None:
    """Why FBGEMM's kernel cannot hold such a table, or None if it can."""
    if device.type == "cuda" and (reason := missing_cuda_kernels(device)):
        return reason
    if dtype == torch.float16:
        # On the CPU it rounds to nearest, which loses small updates. On CUDA it uses the user's generator.
        return "no seeded rounding of fp16 tables"
    if dtype != torch.float32:
        return f"no {'bf16' if dtype == torch.bfloat16 else dtype} tables"
    if width % 4:
        return "width not divisible by 4"
    if device.type == "cuda" and width > _WIDEST_ON_CUDA:
        return f"width above {_WIDEST_ON_CUDA} on CUDA"
    return None


def lacks_for_steps(steps: Sequence[Step]) -> str | None:
    """Why it cannot update a table whose optimizers take these steps, or None if it can."""
    if len(steps) > 1:
        return "no second optimizer"
    for step in steps:
        if step.rule not in _OPTIMIZERS:
            return f"no {_LACKED.get(step.rule, 'RMSprop')}"
        if step.coefficients.l2 != 0:
            return "no weight decay"
    return None


class _Graph(NamedTuple):
    output: Tensor
    inputs: list[tuple[Tensor, int]]
    eps: float


class FbgemmKernel:
    """One FBGEMM module, which holds the tables of one layout. It is a `Backend`."""

    checks_its_input = reads_strips = False

    def __init__(self, layout: Layout, device: torch.device, rule: Rule, eps: float) -> None:
        self._layout, self._device, self._rule, self._eps = layout, device, rule, eps
        if len(set(layout.means)) > 1:
            raise ValueError("FBGEMM's kernel pools all features alike. Give sums and means a layout each.")
        # FBGEMM takes a table's features to be neighbours, and otherwise updates the table once for each run.
        self._order = sorted(range(len(layout.features)), key=layout.feature_tables.__getitem__)
        self._in_order = self._order == sorted(self._order)
        self._own = Layout([layout.features[index] for index in self._order], layout.pooled)
        with torch.inference_mode(False), _without_its_switch():
            self._module = _module(self._own, device, rule, eps)
            weights = self._module.split_embedding_weights()
            states = self._module.split_optimizer_states() or [()] * len(layout.tables)
            self._weights: dict[Table, Tensor] = {}
            self._states: dict[Table, list[Tensor]] = {}
            for table, weight, state in zip(layout.tables, weights, states, strict=True):
                rows, width = table.weight.shape
                self._weights[table] = weight[:rows]
                self._states[table] = [tensor[:rows].view(rows, rule.state_width(width)) for tensor in state]

    def allocate(self, table: Table, present: Tensor | None = None) -> Tensor:
        return self._weights[table]

    def state(self, table: Table, rule: Rule) -> Sequence[Tensor]:
        return self._states[table] if rule is self._rule else ()

    def supports(self, table: Table, step: Step) -> bool:
        own_state = [t.data_ptr() for t in step.state] == [t.data_ptr() for t in self._states[table]]
        return step.rule is self._rule and own_state and not lacks_for_steps([step])

    def forward(self, lookup: Lookup, training: bool = False) -> Tensor:
        layout = self._layout
        if lookup.weights is not None and (layout.means[0] or not layout.pooled):
            raise ValueError("FBGEMM's kernel takes per-id weights only with sum pooling.")
        if not len(lookup.ids):
            shape = (joining.batch_of(lookup), sum(layout.widths)) if layout.pooled else (0, layout.widths[0])
            return torch.zeros(shape, dtype=torch.float32, device=self._device)
        own, places = (lookup, None) if self._in_order else joining.reorder(lookup, self._own, self._order)
        keep_graph = training and self._in_order
        output = self._run(own, keep_graph)
        if keep_graph:
            lookup.prepared = _Graph(output, _inputs(lookup), self._eps)
        if places is None:
            return output.detach()
        return torch.empty_like(output).index_copy_(int(layout.pooled), places, output.detach())

    def update(self, updates: Sequence[tuple[Gradient, Step]]) -> None:
        calls: dict[tuple[float, float], list[tuple[Gradient, float]]] = defaultdict(list)
        for gradient, step in updates:
            lr, eps, sign = step.coefficients[:3]
            calls[lr, self._eps if self._rule == Rule.SGD else eps].append((gradient, sign))
        for (lr, eps), call in calls.items():
            self._module.set_learning_rate(lr)
            if eps != self._eps:
                self._eps = eps
                self._module.update_hyper_parameters({"eps": eps})
            if self._reuse_graph(call):
                continue
            # Clipping applies to a row's sum, which FBGEMM never shows. Such tables go in as explicit rows.
            rows: dict[Table, tuple[Tensor, Tensor]] = {}
            factors: dict[Lookup, dict[Table, Tensor | float]] = defaultdict(dict)
            for gradient, sign in call:
                if gradient.clip < math.inf or any(k.layout is not self._layout for k in gradient.lookups):
                    ids, values = sum_per_row(gradient)
                    rows[gradient.table] = ids, values * sign
                else:
                    for lookup in gradient.lookups:
                        factors[lookup][gradient.table] = _factor(gradient, sign)
            if rows:
                self._step(joining.of_rows(self._own, rows))
            if factors:
                self._step(joining.join(factors, self._own, self._order))

    def _reuse_graph(self, call: Sequence[tuple[Gradient, float]]) -> bool:
        first, first_sign = call[0]
        if len(first.lookups) != 1 or len(call) != len(self._states):
            return False
        lookup = first.lookups[0]
        graph, inputs = lookup.prepared, _inputs(lookup) if lookup.prepared else []
        if not (
            isinstance(graph, _Graph)
            and lookup.layout is self._layout
            and graph.eps == self._eps
            and [(id(t), version) for t, version in graph.inputs] == [(id(t), version) for t, version in inputs]
            and all(
                g.lookups == first.lookups and g.scale is first.scale and g.clip == math.inf and sign == first_sign
                for g, sign in call
            )
        ):
            return False
        assert lookup.grad is not None
        lookup.prepared = None
        plain = first.scale is None and first_sign == 1
        torch.autograd.backward(graph.output, lookup.grad if plain else lookup.grad * _factor(first, first_sign))
        return True

    def _step(self, lookup: Lookup) -> None:
        if len(lookup.ids):
            torch.autograd.backward(self._run(lookup, training=True), lookup.grad)

    def _run(self, lookup: Lookup, training: bool) -> Tensor:
        weights = None if lookup.weights is None else lookup.weights.detach()
        # FBGEMM saves a copy of the learning rate, its only scalar. With the original, the rate can change.
        rate = self._module.learning_rate_tensor
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved if saved.dim() else rate, lambda t: t)
        # Its op for the CPU is registered with autograd alone, which inference mode would pass by.
        with torch.inference_mode(False), torch.set_grad_enabled(training), hooks:
            output: Tensor = self._module(lookup.ids, lookup.offsets, weights)
        return output


@contextmanager
def _without_its_switch() -> Iterator[None]:
    """FBGEMM reads our variable too: it fails on an empty one, and takes 1 for a kernel that we have not checked."""
    value = os.environ.pop("FBGEMM_EXPERIMENTAL_TBE", None)
    try:
        yield
    finally:
        if value is not None:
            os.environ["FBGEMM_EXPERIMENTAL_TBE"] = value


def _module(
    layout: Layout, device: torch.device, rule: Rule, eps: float
) -> fbgemm.SplitTableBatchedEmbeddingBagsCodegen:
    place = (
        (fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
        if device.type == "cuda"
        else (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    )
    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        # FBGEMM would mistake a table without rows for a second feature of the next table.
        [(max(len(table.weight), 1), table.weight.shape[1], *place) for table in layout.tables],
        feature_table_map=layout.feature_tables,
        optimizer=_OPTIMIZERS[rule],
        eps=eps,
        pooling_mode=fbgemm.PoolingMode["NONE" if not layout.pooled else "MEAN" if layout.means[0] else "SUM"],
        device=device,
        # The other modes overwrite the caller's ids, or stop the process on CUDA.
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
    )


def _inputs(lookup: Lookup) -> list[tuple[Tensor, int]]:
    return [(t, t._version) for t in (lookup.ids, lookup.offsets, lookup.weights) if t is not None]


def _factor(gradient: Gradient, sign: float) -> Tensor | float:
    return sign if gradient.scale is None else gradient.scale * sign
