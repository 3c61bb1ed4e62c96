"""The pipelined loop overlaps the next batch's work with this step, and otherwise behaves as Lightning's own."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from torch.utils.data import DataLoader, Dataset

from tests.support import ranks
from tests.support.toy import (
    MIXED,
    Batch,
    Loader,
    Reference,
    Toy,
    assert_same,
    fit,
    global_batches,
    make_batch,
    make_batches,
    make_trainer,
    this_rank,
    weights,
)


class Unsized:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def tag(batch):
    return round(batch.labels[0].item(), 5)


class Observed(Toy):
    """Writes down its hooks, with what they can see."""

    def __init__(self, stop_at=None, skip_at=None):
        super().__init__()
        self.seen, self.transferred, self.stop_at, self.skip_at = [], [], stop_at, skip_at

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            self.transferred.append(tag(batch))
        return Batch(batch.labels * 2, batch.features)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return Batch(batch.labels + 1, batch.features)

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(("start", batch_idx, tag(batch), self.global_step, self.trainer.is_last_batch))
        return -1 if batch_idx == self.skip_at else None

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True, batch_size=len(batch.labels))
        self.trainer.should_stop |= self.global_step == self.stop_at
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(("end", batch_idx, tag(batch), round(self.trainer.callback_metrics["loss"].item(), 4)))

    def validation_step(self, batch, batch_idx):
        self.seen.append(("validate", batch_idx, tag(batch)))
        self.log("val_loss", self.loss(batch), batch_size=len(batch.labels))

    def on_train_epoch_end(self):
        metrics = {name: round(value.item(), 4) for name, value in self.trainer.callback_metrics.items()}
        bar = self.trainer.progress_bar_callback.train_progress_bar
        self.seen.append(("epoch", self.current_epoch, metrics, bar.n, bar.total))


SETTINGS = {
    "plain": {},
    "max_steps": {"max_steps": 8},
    "max_steps while accumulating": {"max_steps": 4, "accumulate_grad_batches": 2},
    "limits": {"limit_train_batches": 4, "limit_val_batches": 1},
    "validation mid-epoch, cut short": {"val_check_interval": 2, "limit_val_batches": 2},
    "should_stop": {"model": {"stop_at": 3}},
    "rest of epoch skipped": {"model": {"skip_at": 3}},
    "unsized": {"unsized": True},
    "unsized with limits": {"unsized": True, "limit_train_batches": 4, "val_check_interval": 3},
}


def observe(world, strategy, model=None, unsized=False, **options):
    model, wrap = Observed(**model or {}), Unsized if unsized else Loader
    bar = {"enable_progress_bar": True, "callbacks": [TQDMProgressBar()]} if this_rank() == 0 else {}
    trainer = make_trainer(world, strategy=strategy, max_epochs=2, **bar, **options)
    if not bar:
        model.on_train_epoch_end = lambda: None
    trainer.fit(model, wrap(make_batches(this_rank(), steps=6)), wrap(make_batches(9, steps=3)))
    return model.seen, model.transferred, weights(model)


@pytest.mark.parametrize("setting", SETTINGS)
def test_hooks_logs_and_progress_are_those_of_lightnings_own_loop(setting):
    seen, transferred, expected = observe(1, "auto", **SETTINGS[setting])
    for pipeline in (True, False):
        our_seen, our_transferred, actual = observe(1, {"pipeline": pipeline}, **SETTINGS[setting])
        assert our_seen == seen
        assert_same(actual, expected)
        # A stop that nobody could foresee leaves one batch transferred in vain.
        if not (pipeline and "model" in SETTINGS[setting]):
            assert our_transferred == transferred


@pytest.mark.parametrize("setting", ["validation mid-epoch, cut short", "should_stop", "unsized with limits"])
def test_two_ranks_see_the_same_with_and_without_the_pipeline(setting):
    def job():
        return [observe(2, {"sharding": MIXED, "pipeline": on}, **SETTINGS[setting]) for on in (True, False)]

    for (seen, _, actual), (expected_seen, _, expected) in ranks.run(job):
        assert seen == expected_seen
        assert_same(actual, expected, tolerance=0)


def order_of_events(pipeline):
    """Each all-to-all of ids that torch.distributed is given, among the ends of steps."""
    events, real = [], torch.distributed.all_to_all_single
    # Rank 0 holds the table, and batch i asks it for id i, i + 3 times.
    batches = []
    for step in range(6):
        lengths = torch.zeros(7, 1, dtype=torch.int64)
        lengths[3] = step + 3
        ids = torch.full((step + 3,), step)
        batches.append(
            Batch(
                torch.ones(1),
                type(make_batch(0).features)(list("abcwstu"), ids, torch.ones(len(ids)), lengths.flatten()),
            )
        )

    def spy(output, input, *args, **kwargs):
        # The message is the bag's length, and then its ids.
        step = len(input) - 4
        if step >= 0 and input.tolist() == [step + 3, *[step] * (step + 3)]:
            events.append(f"ids {step}")
        return real(output, input, *args, **kwargs)

    class Ends(L.Callback):
        def on_after_backward(self, trainer, module):
            events.append(f"backward {trainer.global_step}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "all_to_all_single", spy)
        sharding = {"weighted": "table_wise", "*": "data_parallel"}
        make_trainer(2, strategy={"sharding": sharding, "pipeline": pipeline}, callbacks=[Ends()]).fit(
            Toy(), Loader(batches)
        )
    return events


def test_the_next_batchs_id_exchange_starts_before_this_steps_backward_ends():
    for pipelined, plain in ranks.run(lambda: (order_of_events(True), order_of_events(False))):
        # Step 0 is watched, to learn which part of the batch goes to which table.
        for step in range(1, 5):
            assert pipelined.index(f"ids {step + 1}") < pipelined.index(f"backward {step}")
            assert plain.index(f"ids {step + 1}") > plain.index(f"backward {step}")
        assert sorted(pipelined) == sorted(plain)


def test_calling_the_model_from_a_callback_gives_that_batchs_own_embeddings():
    probe = make_batch(77)

    class Probing(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            with torch.no_grad():
                self.outputs = [*getattr(self, "outputs", []), self(probe.features), self(batch.features)]

    def job():
        model = Probing()
        make_trainer(2, strategy={"sharding": MIXED}).fit(model, make_batches(this_rank(), steps=4))
        return model.outputs

    for rank, outputs in enumerate(ranks.run(job)):
        reference, expected = Reference(Toy()), []
        for own, joined in zip(make_batches(rank, steps=4), global_batches(2), strict=False):
            expected += [reference.model(batch.features).detach() for batch in (probe, own)]
            reference.train([joined])
        assert_same(dict(enumerate(outputs)), dict(enumerate(expected)))


@pytest.mark.parametrize("how", ["made in the step", "changed in place"])
def test_ids_that_are_not_the_batchs_own_are_looked_up_as_they_are_in_the_step(how):
    def halved(batch, in_place=False):
        f = batch.features
        if in_place:
            f.values().floor_divide_(2)
            return batch
        return Batch(batch.labels, type(f)(f.keys(), f.values() // 2, f.weights(), f.lengths()))

    class Changing(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(halved(batch, how == "changed in place") if batch_idx > 2 else batch)

    expected = Reference(Toy()).train(halved(b) if step > 2 else b for step, b in enumerate(global_batches(2)))
    for actual in ranks.run(lambda: fit(Changing, 2, strategy={"sharding": MIXED})):
        assert_same(actual, expected)


def test_a_loader_that_shares_the_steps_random_numbers_gives_the_unpipelined_result():
    class Drawing(Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return Batch(torch.randn(6), make_batch(index).features)

    def make_model():
        model = Toy()
        model.dense.insert(0, torch.nn.Dropout(0.3))
        return model

    def batches(rank):
        return DataLoader(Drawing(), batch_size=None, shuffle=True)

    assert_same(fit(make_model, batches=batches), fit(make_model, batches=batches, strategy="auto"))


def test_log_learns_the_batch_size_from_the_jagged_tensor():
    class Logging(Toy):
        def training_step(self, batch, batch_idx):
            self.log("size", float(len(batch.labels)), on_epoch=True, on_step=False)
            return self.loss(batch)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    trainer = make_trainer()
    trainer.fit(Logging(), Loader([make_batch(0, size=2), make_batch(1, size=6)]))
    assert trainer.callback_metrics["size"] == (2 * 2 + 6 * 6) / 8


def test_a_step_that_takes_the_iterator_trains_to_the_reference():
    class Fetching(Toy):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    batches = partial(make_batches, steps=4)
    for actual in ranks.run(lambda: fit(Fetching, 2, batches=batches, strategy={"sharding": MIXED})):
        assert_same(actual, Reference(Toy()).train(global_batches(2, batches)))
