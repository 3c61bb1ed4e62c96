import copy
import logging
from functools import partial
from unittest import mock

import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim import Adam

from lightning_rec.callbacks import BaselineComparison, CompileModel, CompileOptimizerStep
from lightning_rec.strategies.lookup.dispatcher import Dispatcher
from tests.callbacks.models import MODELS, Counting, Plain, over_all, plain_batches, scheduled, toy_batches
from tests.support import ranks
from tests.support.toy import Batch, Toy, Wide, assert_same, fit

# isort: split
from torchrec.pt2.utils import kjt_for_pt2_tracing


class Looping(Plain):
    def embed(self, batch):
        tables = [self.user, self.item, self.item]
        return torch.cat([table(batch["ids"][:, index % 2]) for index, table in enumerate(tables)], dim=1)


def transform(batch):
    return Batch(batch.labels, kjt_for_pt2_tracing(batch.features)) if isinstance(batch, Batch) else dict(batch)


@pytest.mark.parametrize(
    ("model", "world", "strategy", "most_graphs"),
    [
        ("collections", 1, {"pipeline": False}, 4),
        ("collections", 2, {"sharding": "row_wise"}, 4),
        ("collections", 1, "auto", 4),
        ("plain", 1, {}, 3),
        ("plain", 2, {"sharding": "table_wise", "pipeline": False}, 3),
        ("plain", 2, "ddp", 3),
    ],
    ids=str,
)
def test_compiled_steps_agree_with_eager_ones_on_few_graphs_and_prefetched_lookups(model, world, strategy, most_graphs):
    model_type, batches = MODELS[model]
    make_model = partial(model_type, scheduled(over_all(Adam, eps=1e-4)))
    train = partial(fit, make_model, world, batches=partial(batches, steps=10), strategy=strategy)

    def both():
        torch.compiler.reset()
        backend, original = Counting(), Dispatcher._prepare
        callback = CompileModel(backend, fullgraph=True, input_transformer=transform if world == 2 else None)
        with mock.patch.object(Dispatcher, "_prepare", autospec=True, side_effect=original) as on_the_spot:
            eager, eager_count = train(), on_the_spot.call_count
            assert_same(train(callbacks=[callback]), eager)
        return len(backend.graphs), backend.runs, backend.calls("linear"), eager_count, on_the_spot.call_count

    for graphs, runs, has_dense_layers, eager_count, total_count in ranks.run(both, world=world):
        assert graphs <= most_graphs
        assert runs >= 7
        assert has_dense_layers
        # The lookups that the pipeline has not prepared. One rank prepares only those that it can join.
        assert total_count - eager_count == eager_count
        assert eager_count == 3 or world == 1 or strategy == "ddp"


def test_a_model_that_takes_its_embeddings_as_a_dict_compiles_without_a_break_there():
    backend = Counting()
    train = partial(fit, Wide, batches=partial(toy_batches, steps=12))
    assert_same(train(callbacks=[CompileModel(backend, fullgraph=True)]), train())
    # The model after its lookup, and the loss. Each is compiled again when the batch size first changes.
    assert len(backend.graphs) == 4
    assert backend.runs == 2 * 9


def test_inductor_gives_the_eager_weights_and_passes_the_baseline_with_dropout():
    model = partial(Looping, scheduled(over_all(Adam, eps=1e-4)), dropout=0.3)
    train = partial(fit, model, batches=partial(plain_batches, steps=13), max_steps=12)
    comparison = BaselineComparison(steps=2)
    assert_same(train(callbacks=[comparison, CompileOptimizerStep(), CompileModel(compile_on_step=5)]), train())
    compared = [(step["step"], step["compiled"]) for step in comparison.report["steps"]]
    assert compared == [(0, False), (1, False), (5, True), (6, True), (7, True)]


def test_it_starts_on_time_logs_once_and_leaves_everything_as_it_found_it(caplog):
    backend, events, settings = Counting(), [], torch._dynamo.config.get_config_copy()

    class Watched(Looping):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            events.append(backend.runs)
            assert not {"training_step", "forward"} & {name for m in self.modules() for name in vars(m)}
            assert list(copy.deepcopy(self).state_dict()) == list(Looping().state_dict())
            assert torch._dynamo.config.get_config_copy() == settings
            assert self.trainer.callback_metrics["loss_step"] == outputs["loss"]

    callback = CompileModel(
        backend,
        compile_on_step=2,
        pre_compile_fn=lambda model: events.append(("before", len(backend.graphs))),
        post_compile_fn=lambda model: events.append(("after", len(backend.graphs))),
    )
    with caplog.at_level(logging.INFO):
        fit(Watched, batches=partial(plain_batches, steps=20), callbacks=[callback], max_steps=19)
    assert events == [0, 0, ("before", 0), ("after", 1), *range(1, 18)]
    (summary,) = [message for message in caplog.messages if message.startswith("CompileModel")]
    assert summary.startswith("CompileModel: graphs 1, breaks 0, compile time")


class Branching(Plain):
    def embed(self, batch):
        rows = super().embed(batch)
        return rows if rows.sum() > 0 else -rows


class Hashing(Plain):
    def embed(self, batch):
        parts = []
        for table in (self.user, self.item, self.item):
            parts.append(table(batch["ids"].sum(1) % 50))
        return torch.cat(parts, dim=1)


@pytest.mark.parametrize(
    ("model", "error", "remark"),
    [
        (Branching, r"(?s)Data-dependent branching.*rows\.sum\(\) > 0", "test_compile_model.py:"),
        (Hashing, "embed .* runs eagerly.*in a loop", "runs eagerly"),
    ],
)
def test_a_break_is_named_in_the_log_or_with_fullgraph_in_an_error(model, error, remark, caplog):
    train = partial(fit, model, batches=plain_batches, max_steps=5)
    backend = Counting()
    with caplog.at_level(logging.INFO):
        assert_same(train(callbacks=[CompileModel(backend)]), train())
    assert backend.calls("linear")
    assert any("breaks 1" in message and remark in message for message in caplog.messages)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=error):
        train(callbacks=[CompileModel(backend, fullgraph=True)])
    assert not torch._dynamo.config.capture_scalar_outputs


def test_manual_optimization_metrics_and_counters_compile_without_a_graph_for_each_step():
    class Manual(Plain):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.mean, self.count = False, torchmetrics.MeanMetric(), 0

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.count += 1
            loss = self.mlp(self.item(batch["ids"]).repeat(1, 1, 3)).square().mean() / (self.count + batch_idx)
            self.mean.update(loss.detach())
            self.manual_backward(loss)
            optimizer.step()

    backend = Counting()
    train = partial(fit, Manual, batches=partial(plain_batches, steps=20), max_steps=19)
    callbacks = [CompileModel(backend, fullgraph=True), CompileOptimizerStep("eager")]
    assert_same(train(callbacks=callbacks), train())
    assert backend.calls("linear")
    assert len(backend.graphs) <= 4


def test_jagged_sizes_stay_dynamic_when_the_rest_is_static():
    class Sequences(Toy):
        def forward(self, features):
            return nn.functional.linear(self.sequences(features)["s"].values(), self.dense[2].weight).sum()

        def training_step(self, batch, batch_idx):
            return self(batch.features).square()

    backend = Counting()
    fit(Sequences, batches=partial(toy_batches, steps=15), callbacks=[CompileModel(backend, dynamic=False)])
    assert 1 <= len(backend.graphs) <= 2


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch has one limit for all fits")
def test_each_fit_of_a_sweep_has_its_own_limit_on_recompiles():
    backend = Counting()
    for _ in range(3):
        callback = CompileModel(backend, compile_on_step=1, dynamo_config={"recompile_limit": 1})
        fit(Looping, batches=plain_batches, callbacks=[callback], max_steps=3)
    assert backend.runs == 6
