"""TorchRec's optimizer classes and metrics, against stock Lightning."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.connectors import accelerator_connector
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.optim import Adagrad, Adam, AdamW

from lightning_rec.callbacks import BaselineComparison, CompileOptimizerStep
from lightning_rec.optim import RowWiseAdagrad, SplitOptimizer
from tests.support import ranks
from tests.support.toy import Loader, Toy, assert_same, global_batches, make_batches, make_trainer, this_rank, weights

# isort: split
from torchrec import optim
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.metrics.metrics_config import MetricsConfig, RecMetricDef, RecMetricEnum, RecTaskInfo
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

ADAM, ADAGRAD = partial(Adam, lr=0.02, eps=1e-3), partial(Adagrad, lr=0.05, eps=1e-3)


def keyed(model, factory=ADAM, dense=None):
    chosen = {n: p for n, p in model.named_parameters() if dense in (None, n.startswith("dense"))}
    return optim.KeyedOptimizerWrapper(chosen, factory)


def combined(model):
    return optim.CombinedOptimizer([("sparse", keyed(model, ADAGRAD, dense=False)), keyed(model, dense=True)])


def warm(inner):
    return optim.WarmupOptimizer(inner, [optim.WarmupStage(optim.WarmupPolicy.LINEAR, 5, value=0.1)], lr=0.03)


def scheduled(model):
    optimizer = keyed(model)
    return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), "interval": "step"}]


WRAPPERS = {
    "keyed": keyed,
    "combined": combined,
    "warmup": lambda model: warm(keyed(model)),
    "warmup around combined": lambda model: warm(combined(model)),
    "keyed around split": lambda model: keyed(model, lambda _: SplitOptimizer(model, ADAGRAD, ADAM)),
    "scheduled": scheduled,
}


def straight_and_resumed(make_model, world, folder):
    results, six = [], make_batches(this_rank() * (world > 1), steps=3)
    for path in (None, folder / "epoch=0.ckpt"):
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        options = {"callbacks": [saver], "enable_checkpointing": True} if path is None else {}
        trainer = make_trainer(world, strategy={"sharding": "row_wise"}, max_epochs=2, **options)
        trainer.fit(model := make_model(), six, ckpt_path=path)
        assert not trainer.strategy._sharded.unfused
        results.append(weights(model))
    return results


def stock(make_model, world):
    batches = Loader(global_batches(world, partial(make_batches, steps=3)))
    make_trainer(strategy="auto", max_epochs=2).fit(model := make_model(), batches)
    return weights(model)


@pytest.mark.parametrize(("world", "name"), [*((1, name) for name in WRAPPERS), (2, "warmup around combined")])
def test_wrappers_are_fused_and_resume(world, name, tmp_path):
    make_model = partial(Toy, WRAPPERS[name])
    for result in ranks.run(straight_and_resumed, make_model, world, tmp_path, world=world)[0]:
        assert_same(result, stock(make_model, world))


@pytest.mark.parametrize("dense", ["warmup", "split"])
def test_they_join_optimizers_that_were_declared_in_backward(dense, tmp_path):
    def configure(model):
        if dense == "split":
            return SplitOptimizer(model, ADAGRAD, ADAM)
        return warm(optim.CombinedOptimizer([keyed(model, dense=True)]))

    def declared():
        model = Toy(configure)
        tables = [p for name, p in model.named_parameters() if not name.startswith("dense")]
        apply_optimizer_in_backward(optim.Adagrad, tables, {"learning_rate": 0.05, "eps": 1e-3})
        return model

    class Manual(Toy):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            for optimizer in self.trainer.optimizers:
                optimizer.step()

    both = lambda model: [configure(model), *[keyed(model, ADAGRAD, dense=False)] * (dense == "warmup")]  # noqa: E731
    for result in straight_and_resumed(declared, 1, tmp_path):
        assert_same(result, stock(partial(Manual, both), 1))


def test_a_checkpoint_of_stock_lightning_resumes_with_its_warmup(tmp_path):
    make_model = partial(Toy, WRAPPERS["warmup"])
    trainer = make_trainer(strategy="auto")
    trainer.fit(make_model(), make_batches(0, steps=3))
    trainer.save_checkpoint(tmp_path / "stock.ckpt")
    make_trainer(max_epochs=2).fit(model := make_model(), make_batches(0, steps=3), ckpt_path=tmp_path / "stock.ckpt")
    assert_same(weights(model), stock(make_model, 1))


def test_a_wrappers_state_dict_keeps_every_ranks_shard(tmp_path):
    def job():
        trainer = make_trainer(2, strategy={"sharding": "row_wise"})
        trainer.fit(model := Toy(partial(keyed, factory=ADAGRAD)), make_batches(this_rank(), steps=2))
        (optimizer,) = trainer.optimizers
        sums = optimizer.state[model.bags.embedding_bags["mean"].weight]["sum"]
        dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
        before = sums.clone()
        sums.zero_()
        dcp.load(state := optimizer.state_dict(), checkpoint_id=tmp_path)
        optimizer.load_state_dict(state)
        return torch.equal(sums, before) and bool(before.any())

    assert ranks.run(job) == [True, True]


def test_a_baseline_refuses_wrappers_and_their_step_compiles():
    with pytest.raises(ValueError, match="KeyedOptimizerWrapper, which wraps another optimizer"):
        make_trainer(callbacks=[BaselineComparison()]).fit(Toy(keyed), make_batches(0))
    trainer = make_trainer(callbacks=[CompileOptimizerStep(backend="eager")], max_epochs=2)
    trainer.fit(model := Toy(WRAPPERS["warmup"]), make_batches(0, steps=3))
    assert_same(weights(model), stock(partial(Toy, WRAPPERS["warmup"]), 1))


@pytest.mark.parametrize(
    ("kind", "options", "same"),
    [
        (optim.Adagrad, {"stochastic_rounding": True}, partial(Adagrad, lr=0.01, eps=1e-8)),
        (
            optim.Adam,
            {"beta1": 0.5, "weight_decay": 0.1},
            partial(AdamW, lr=0.01, betas=(0.5, 0.999), weight_decay=0.1),
        ),
        (
            optim.RowWiseAdagrad,
            {"lr": 0.1, "weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.L2, "gradient_clipping": False},
            partial(RowWiseAdagrad, lr=0.1, weight_decay=0.1),
        ),
    ],
)
def test_fbgemms_options_and_defaults_are_followed_lazily(kind, options, same):
    models = Toy(lambda model: ADAGRAD(model.dense.parameters())), Toy(lambda m: SplitOptimizer(m, same, ADAGRAD))
    apply_optimizer_in_backward(kind, [p for n, p in models[0].named_parameters() if "dense" not in n], options)
    for model, lazy in zip(models, (False, True), strict=True):
        make_trainer(strategy={"lazy_updates": lazy}).fit(model, make_batches(0, steps=3))
    assert_same(*map(weights, models), tolerance=0)


@pytest.mark.parametrize("world", [1, 2])
def test_torchrecs_metrics_work_in_hooks(world, tmp_path):
    class Measured(Toy):
        def setup(self, stage):
            task, self.seen = RecTaskInfo("click", "label", "score", "weight"), []
            config = MetricsConfig([task], {RecMetricEnum.NE: RecMetricDef([task], window_size=1000)})
            trainer = self.trainer
            self.metrics = generate_metric_module(
                RecMetricModule, config, 6, world, trainer.global_rank, {}, self.device
            )

        def training_step(self, batch, batch_idx):
            scores, labels = self(batch.features).sigmoid(), (batch.labels > 0).float()
            self.seen.append(torch.stack([scores.detach(), labels]))
            self.metrics.update({"label": labels, "score": scores.detach(), "weight": torch.ones_like(labels)})
            return torch.nn.functional.binary_cross_entropy(scores, labels)

        def on_train_epoch_end(self):
            self.log_dict({name: float(value) for name, value in self.metrics.compute().items()})

    def job():
        trainer = make_trainer(world, strategy={"sharding": "row_wise"})
        trainer.fit(model := Measured(), make_batches(this_rank(), steps=4), ckpt_path=tmp_path / "torchrec")
        trainer.save_checkpoint(tmp_path / "ours.ckpt")
        # TorchRec gives its results to rank 0 alone.
        return trainer.callback_metrics.get("ne-click|lifetime_ne"), torch.cat(model.seen, dim=1)

    dcp.save({"model": Toy().state_dict()}, checkpoint_id=tmp_path / "torchrec", no_dist=True)
    results = ranks.run(job, world=world)
    scores, labels = torch.cat([seen for _, seen in results], dim=1)
    entropy = partial(torch.nn.functional.binary_cross_entropy, target=labels)
    torch.testing.assert_close(results[0][0], entropy(scores) / entropy(labels.mean().expand_as(labels)))


def test_several_ranks_in_a_notebook_are_refused_without_advising_a_strategy_that_shards_nothing(monkeypatch):
    monkeypatch.setattr(accelerator_connector, "_IS_INTERACTIVE", True)
    with pytest.raises(MisconfigurationException, match="Use devices=1 there, or run a script") as refusal:
        L.Trainer(strategy="rec_sharded", accelerator="cpu", devices=2)
    assert "ddp_notebook" not in str(refusal.value)
    make_trainer().fit(Toy(), make_batches(0, steps=1))
