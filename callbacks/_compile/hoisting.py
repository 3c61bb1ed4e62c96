"""Takes the lookups of fused plain tables out of the step, so that it compiles as one graph.

Left in place each is a graph break, and a break in a loop over tables makes Dynamo give up the whole
function. So the eager steps are watched for lookups whose ids come straight from the batch. Those are made
before the compiled step, whose calls just pick up the results. Afterwards, and before any update, the ids
that they passed are checked.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code

from lightning_rec.callbacks._patching import replaced
from lightning_rec.strategies.lookup.modules import attachment_of
from lightning_rec.strategies.pipeline.batch_parts import Leaf, Part, Path, fingerprint
from lightning_rec.strategies.tables.table import TableModule

Batch = Mapping[Path, Leaf]


class _Call(NamedTuple):
    module: nn.Module
    parts: tuple[Part | None, ...]


class Hoisting:
    def __init__(self, model: nn.Module) -> None:
        modules = ((m, path) for path, m in model.named_modules() if isinstance(m, TableModule) and attachment_of(m))
        self._names: dict[nn.Module, str] = dict(modules)
        self._calls: list[_Call | None] | None = None
        """A step's lookups in order, with None for those that cannot be made ahead."""
        self._results: dict[nn.Module, list[Tensor | None]] = {module: [] for module in self._names}
        self._passed: dict[nn.Module, list[tuple[Any, ...]]] = {module: [] for module in self._names}
        self._order: list[nn.Module] = []

    @contextmanager
    def learning(self, batch: Batch) -> Iterator[None]:
        """Watch an eager step. A lookup counts only if every watched step made it in the same way."""
        before = {path: fingerprint(leaf) for path, leaf in batch.items()}
        seen: list[tuple[nn.Module, tuple[Any, ...]]] = []

        def watch(module: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            seen.append((module, _arguments(module, *args, **kwargs)))
            return forward(*args, **kwargs)

        with replaced((module, "forward", partial(watch, module, module.forward)) for module in self._names):
            yield
        unchanged = {path: leaf for path, leaf in batch.items() if fingerprint(leaf) == before[path]}
        calls, order = ([_describe(module, args, unchanged) for module, args in seen], [module for module, _ in seen])
        if self._calls is None:
            self._calls, self._order = calls, order
        elif order != self._order:
            self._calls, self._order = [], []
        else:
            self._calls = [old if old == new else None for old, new in zip(self._calls, calls, strict=True)]

    def forward_of(self, module: nn.Module, eager: Callable[..., Any]) -> Callable[..., Any]:
        """What the compiled step calls in place of the module's ``forward``."""
        if not any(call and call.module is module for call in self._calls or ()):
            return eager
        results, passed = self._results[module], self._passed[module]

        def forward(*args: Any, **kwargs: Any) -> Any:
            result = results[len(passed)] if len(passed) < len(results) else None
            passed.append(() if result is None else _arguments(module, *args, **kwargs))
            if result is None:
                return eager(*args, **kwargs)
            return result if torch.is_grad_enabled() else result.detach()

        skip_code(forward.__code__)
        return forward

    @contextmanager
    def hoisted(self, batch: Batch) -> Iterator[None]:
        """Make the lookups, and check at the end of the block that the step asked for those."""
        expected: dict[nn.Module, list[tuple[Any, ...]]] = defaultdict(list)
        for module, call in zip(self._order, self._calls or (), strict=True):
            args = None if call is None else _find(call, batch)
            self._results[module].append(None if args is None else module.forward(*args))
            expected[module].append(tuple((arg, fingerprint(arg)) for arg in args or ()))
        try:
            yield
            for module, wanted in expected.items():
                for used, args in zip(wanted, self._passed[module], strict=False):
                    if not all(_same(known, arg) for known, arg in zip(used, args, strict=True)):
                        raise RuntimeError(
                            f"The compiled step looked up other ids in table '{self._names[module]}' than "
                            "the eager steps did, but CompileModel had made that lookup in advance. Nothing "
                            "was updated. Use CompileModel(hoist_lookups=False)."
                        )
        finally:
            for module in self._names:
                self._results[module].clear()
                self._passed[module].clear()


def _same(known: tuple[Tensor | None, Hashable], passed: Tensor | None) -> bool:
    used, mark = known
    if fingerprint(passed) == mark:
        return True
    # A compiler may hand back a copy, or other strides. Only then is it worth waiting for the values.
    return used is not None and passed is not None and fingerprint(used) == mark and used.equal(passed)


def _arguments(
    module: nn.Module, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
) -> tuple[Any, ...]:
    return (input,) if isinstance(module, nn.Embedding) else (input, offsets, per_sample_weights)


def _describe(module: nn.Module, args: tuple[Any, ...], batch: Batch) -> _Call | None:
    parts = tuple(None if arg is None else Part.find(arg, batch) for arg in args)
    return _Call(module, parts) if _all_found(args, parts) else None


def _find(call: _Call, batch: Batch) -> tuple[Any, ...] | None:
    args = tuple(part and part.of(batch) for part in call.parts)
    return args if _all_found(call.parts, args) else None


def _all_found(wanted: tuple[Any, ...], found: tuple[Any, ...]) -> bool:
    return all(one is None or other is not None for one, other in zip(wanted, found, strict=True))
