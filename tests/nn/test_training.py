"""Tables of raw ids under a Trainer, against plain tables behind a Python dict."""

from functools import cache, partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.optim import SGD, Adagrad, AdamW, RMSprop

from lightning_rec.callbacks import BaselineComparison, CaptureStep, CompileModel, CompileOptimizerStep
from lightning_rec.inference import export, load
from lightning_rec.optim import RowWiseAdagrad
from lightning_rec.retrieval import top_k
from lightning_rec.strategies import consolidate
from tests.nn.dictionary import AWKWARD, Raw, batches, behind_dicts
from tests.support import ranks
from tests.support.simulated_gpu import SimulatedGpu
from tests.support.toy import KINDS, assert_same, make_trainer, this_rank

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")
FIXTURES = Path(__file__).parent
OPTIMIZERS = {
    "adagrad": partial(Adagrad, lr=0.1, eps=1e-3, initial_accumulator_value=0.01),
    "adamw": partial(AdamW, lr=0.05, eps=1e-3, weight_decay=0.1),
    "momentum": partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "row_wise": partial(RowWiseAdagrad, lr=0.1, eps=1e-3),
    "rmsprop": partial(RMSprop, eps=1e-2),
}
ROOMY = 100, 200


@cache
def expected(optimizer, rows=(30, 200), **options):
    model = behind_dicts(Raw(OPTIMIZERS[optimizer], rows))
    make_trainer(strategy="auto", **options).fit(model, batches())
    return model.outcome()


@pytest.mark.parametrize(
    ("world", "strategy", "optimizer"),
    [
        (1, "auto", "adamw"),
        (2, "ddp", "adagrad"),
        (2, {"exclude": ["tags"]}, "adagrad"),
        (1, {"use_experimental_tbe": False}, "adagrad"),
        *((1, {}, optimizer) for optimizer in OPTIMIZERS),
        *((2, {"sharding": kind}, optimizer) for kind, optimizer in zip(KINDS, OPTIMIZERS, strict=True)),
        (3, {"sharding": "row_wise"}, "row_wise"),
        (3, {"sharding": "table_wise"}, "adamw"),
    ],
)
def test_training_matches_a_dict(world, strategy, optimizer):
    def job():
        model = Raw(OPTIMIZERS[optimizer], device="meta" if isinstance(strategy, dict) else None)
        # Rank 0's counts, as it does for weights.
        model.users.seed += this_rank() * (world > 1)
        trainer = make_trainer(world, strategy=strategy, gradient_clip_val=0.5, val_check_interval=3)
        trainer.fit(model, batches(world), batches(world, [9]))
        return model.outcome()

    for outcome in ranks.run(job, world=world):
        assert_same(outcome, expected(optimizer, gradient_clip_val=0.5))


def test_a_batch_that_was_fetched_ahead_admits_nothing_and_a_rank_may_skip_a_table():
    class Stopping(Raw):
        def training_step(self, batch, batch_idx):
            self.trainer.should_stop = batch_idx == 2
            return self.head.bias.sum() + self.head.weight.sum() + (self.users(batch[0]).sum() if this_rank() else 0)

    def job():
        make_trainer(2, strategy={"sharding": "row_wise"}).fit(model := Stopping(OPTIMIZERS["adagrad"]), batches(2))
        return set(model.users.ids.tolist()), {raw for users, *_ in batches(2, range(3)) for raw in users.tolist()}

    (first, _), (second, seen) = ranks.run(job)
    assert first == second == seen


def resume(world, strategy, path, rows, optimizer="adamw"):
    model = Raw(OPTIMIZERS[optimizer], rows)
    make_trainer(world, strategy=strategy, max_epochs=2).fit(model, batches(world, range(4, 8)), ckpt_path=path)
    return model.outcome()


def save(world, path, optimizer="adamw", rows=ROOMY):
    trainer = make_trainer(world, strategy={"sharding": {"users": "row_wise", "tags": "table_wise"}})
    trainer.fit(Raw(OPTIMIZERS[optimizer], rows), batches(world, range(4)))
    trainer.save_checkpoint(path)


def test_saved_on_four_ranks_and_resumed_on_two_and_three_with_more_rows_equals_an_unbroken_run(tmp_path):
    ranks.run(save, 4, tmp_path / "four.ckpt", world=4)
    consolidate(tmp_path / "four.ckpt", tmp_path / "one.ckpt")
    for world, strategy, name, rows in [
        (2, {"sharding": "table_wise"}, "four", ROOMY),
        (3, {"sharding": "row_wise"}, "four", (777, 131)),
        (2, {"sharding": "column_wise"}, "one", (333, 999)),
        (1, "auto", "one", (333, 999)),
    ]:
        outcome = ranks.run(resume, world, strategy, tmp_path / f"{name}.ckpt", rows, world=world)[-1]
        assert_same(outcome, expected("adamw", ROOMY))


@pytest.mark.parametrize("optimizer", ["adagrad", "row_wise"])
@pytest.mark.parametrize("strategy", ["auto", {}])
def test_rows_that_a_larger_table_adds_start_with_fresh_state(tmp_path, strategy, optimizer):
    save(1, tmp_path / "small.ckpt", optimizer, rows=(31, 45))
    assert_same(resume(1, strategy, tmp_path / "small.ckpt", ROOMY, optimizer), expected(optimizer, ROOMY))


def test_a_checkpoint_of_format_2_resumes():
    assert_same(resume(1, {}, FIXTURES / "format_2.ckpt", ROOMY), expected("adamw", ROOMY))


class Searching(Raw):
    def forward(self, users, tags, offsets=None):
        if offsets is None:
            return super().forward(users, tags)
        return top_k(self.users(users) + self.tags(tags, offsets), self.users, 4, exclude=users[:, None])


@pytest.mark.parametrize("table_dtype", ["fp32", "int8"])
def test_an_export_from_shards_serves_raw_ids_and_zeros_for_unseen_ones(tmp_path, table_dtype):
    requests = [(AWKWARD[:3], AWKWARD[2:9], torch.tensor([0, 0, 4])), (AWKWARD[-1:], AWKWARD[-2:], torch.tensor([0]))]

    def job():
        make_trainer(2, strategy={"sharding": "row_wise"}).fit(model := Searching(OPTIMIZERS["adamw"]), batches(2))
        export(model, requests[0], tmp_path / "model.lrec", table_dtype)
        return [model.eval()(*request) for request in requests]

    (eager, _), predictor = ranks.run(job), load(tmp_path / "model.lrec")
    torch.testing.assert_close(
        predictor.predict_many(requests), eager, rtol=0, atol=1e-5 if table_dtype == "fp32" else 0.1
    )
    assert "Requests are merged" in predictor.describe()


@pytest.mark.parametrize(("world", "copy_mb"), [(1, 0), (2, 64)])
def test_the_callbacks_compile_and_check_it(tmp_path, world, copy_mb):
    def job():
        baseline = BaselineComparison(report_path=tmp_path / "report.json", max_table_copy_mb=copy_mb)
        callbacks = [CompileModel("aot_eager", True, compile_on_step=1), CompileOptimizerStep("aot_eager"), baseline]
        trainer = make_trainer(world, strategy={"sharding": "row_wise"}, callbacks=callbacks)
        trainer.fit(model := Raw(OPTIMIZERS["adamw"]), batches(world))
        return model.outcome(), baseline.report["passed"]

    outcome, passed = ranks.run(job, world=world)[0]
    assert passed
    assert_same(outcome, expected("adamw"))


@pytest.mark.parametrize("captured", [False, True])
def test_on_a_simulated_gpu_it_never_waits_and_can_be_captured(monkeypatch, emulator, captured):
    reference, model, capture = expected("adagrad"), Raw(OPTIMIZERS["adagrad"]), CaptureStep(1)
    gpu = SimulatedGpu(monkeypatch, emulator)
    for part in (model.users.id_map, model.tags.id_map, model.tags.id_map.counted):
        gpu.take([value for value in (*vars(part).values(), part.index.buckets) if torch.is_tensor(value)])
    with pytest.warns(UserWarning, match="is full"):
        make_trainer(callbacks=[capture] * captured + [gpu]).fit(model, batches())
    assert (gpu.waits_in(range(5, 8)), capture.cause, capture.replays) == (set(), None, 4 * captured)
    assert_same(model.outcome(), reference)


def test_each_epoch_logs_how_full_the_tables_are(tmp_path, monkeypatch):
    logger, said = CSVLogger(tmp_path), []
    monkeypatch.setattr("lightning_rec.strategies.planner.report.rank_zero_info", said.append)
    make_trainer(logger=logger).fit(Raw(OPTIMIZERS["adagrad"]), batches())
    assert said[0].startswith("Rows in use: 'users' 30 of 30 (100%), and ")
    assert "rows_used/tags" in Path(logger.log_dir, "metrics.csv").read_text()
