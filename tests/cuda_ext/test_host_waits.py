"""What a step on a GPU asks of the host, as far as a simulated one shows it."""

import cProfile
import pstats
from collections import Counter
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from lightning_rec.optim import RowWiseAdagrad, SplitOptimizer
from lightning_rec.tbe.faults import MOST_AHEAD
from tests.cuda_ext.models import ROWS, Plain, Pooled, Sequences, TwoTowers, batches, collection, train
from tests.support.toy import assert_same, weights

STEADY = range(5, 8)


def over_all(kind, **options):
    return lambda model: kind(model.parameters(), lr=0.02, **options)


ADAM = over_all(AdamW, eps=1e-3)


@pytest.mark.parametrize(
    ("make_model", "options"),
    [
        (Pooled, {"gradient_clip_val": 0.1}),
        (TwoTowers, {"accumulate_grad_batches": 2}),
        (Sequences, {}),
        (Plain, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
        (partial(Pooled, ADAM), {}),
        (partial(Pooled, over_all(SGD, momentum=0.9, weight_decay=0.1, nesterov=True)), {}),
        (partial(Pooled, lambda m: SplitOptimizer(m, partial(Adagrad, eps=1e-3), partial(RMSprop, eps=1e-2))), {}),
    ],
)
def test_a_steady_step_never_waits_and_equals_stock_lightning(gpu, make_model, options):
    actual = train(make_model(), batches(8), gpu, **options)
    assert gpu.waits_in(STEADY) == set()
    assert (7, "step_dense") in gpu.launches or (6, "step_dense") in gpu.launches
    assert_same(actual, train(make_model(), batches(8), strategy="auto", **options))


def test_the_simulation_notices_each_kind_of_wait(gpu):
    class Waiting(Pooled):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            loss.item(), batch.labels.tolist(), batch.labels[batch.labels > 0], torch.tensor(1, device=loss.device)
            return loss

    train(Waiting(), batches(1), gpu)
    assert {"_local_scalar_dense", "tolist", "index", "a blocking copy"} <= {w.split(" at ")[0] for _, w in gpu.waits}


def spoil(batch, fault):
    if fault == "lengths":
        batch.features.lengths()[0] += 1
    elif fault == "offsets":
        batch.offsets[2] = batch.offsets[3] + 1
    else:
        batch.features.values()[-1] = batch.columns[0, 1] = ROWS


@pytest.mark.parametrize(
    ("make_model", "fault", "error", "lag"),
    [
        (partial(Pooled, ADAM), "id", "Feature 'c' has id 30", 100),
        (TwoTowers, "lengths", "lengths of feature", 2),
        (Plain, "id", "'parts.1' has id 30", 2),
        (Plain, "offsets", "lengths of feature 'parts.3'", 2),
    ],
)
def test_a_bad_batch_is_named_later_and_changes_no_weight_and_no_count(gpu, make_model, fault, error, lag):
    data, model, expected, gpu.lag = batches(12), make_model(), make_model(), lag
    spoil(data[4], fault)
    with pytest.raises((IndexError, ValueError), match=error) as caught:
        train(model, data, gpu)
    assert_same(weights(model), train(expected, batches(4), strategy="auto"))
    assert {int(state["step"]) for state in model.trainer.optimizers[0].state.values()} == {4}
    assert "training batch 4 of epoch 0" in str(caught.value)
    assert 5 < gpu.batch <= 5 + MOST_AHEAD


@pytest.mark.parametrize("dense", [torch.optim.NAdam, partial(RowWiseAdagrad, lr=0.1)])
def test_the_host_waits_where_torch_updates_the_dense_layers(gpu, dense):
    make_model = partial(Pooled, lambda model: SplitOptimizer(model, partial(Adagrad, eps=1e-3), dense))
    data, model, gpu.lag = batches(5), make_model(), 100
    spoil(data[2], "id")
    with pytest.raises(IndexError, match="training batch 2"):
        train(model, data, gpu)
    assert_same(weights(model), train(make_model(), batches(2), strategy="auto"))


@pytest.mark.parametrize("ending", ["the epoch", "a checkpoint"])
def test_nothing_is_reported_as_done_while_a_fault_is_on_its_way(gpu, tmp_path, ending):
    data, gpu.lag = batches(2 if ending == "the epoch" else 3), 100
    spoil(data[1], "id")
    saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=2)
    with pytest.raises(IndexError, match="training batch 1"):
        train(Pooled(), data, gpu, *[saving] * (ending != "the epoch"), enable_checkpointing=ending != "the epoch")
    assert not list(tmp_path.iterdir())


class Mending(Plain):
    """Changes ids between two lookups that were read ahead together."""

    def __init__(self, change, from_batch):
        self.change, self.from_batch, self.index = change, from_batch, -1
        super().__init__()

    def training_step(self, batch, batch_idx):
        self.index = batch_idx
        return self.loss(batch)

    def embed(self, batch):
        first = self.parts[0](batch.columns[:, 0])
        if self.index >= self.from_batch:
            self.change(batch.columns[:, 1])
        return torch.cat([first.detach() if self.index < 0 else first, self.parts[1](batch.columns[:, 1])], dim=1)


def test_ids_that_the_step_mends_are_no_fault(gpu):
    def data():
        return [spoil(batch, "id") or batch if index == 5 else batch for index, batch in enumerate(batches(7))]

    class Clamping(Mending):
        def embed(self, batch):
            first = self.parts[0](batch.columns[:, 0].clone() if self.strategy_is_stock else batch.columns[:, 0])
            batch.columns[:, 1].clamp_(max=ROWS - 1)
            return torch.cat([first, self.parts[1](batch.columns[:, 1])], dim=1)

        strategy_is_stock = False

    stock = Clamping(None, 0)
    stock.strategy_is_stock = True
    assert_same(train(Clamping(None, 0), data(), gpu), train(stock, data(), strategy="auto"))


def test_a_write_that_torch_does_not_see_is_followed_from_the_start_and_stops_the_update_later(gpu):
    def make_model(from_batch):
        return Mending(lambda ids: ids.data.floor_divide_(2), from_batch)

    assert_same(train(make_model(0), batches(6), gpu), train(make_model(0), batches(6), strategy="auto"))
    with pytest.raises(RuntimeError, match=r"through `\.data`.*training batch 5"):
        train(model := make_model(5), batches(8), gpu)
    assert_same(weights(model), train(make_model(5), batches(5), strategy="auto"))


class Many(Pooled):
    def __init__(self, count, optimizer):
        self.keys = [f"t{index}" for index in range(count)]
        super().__init__(optimizer)

    def tables(self):
        return [collection(self.keys)]

    def embed(self, batch):
        features = batch.features if self._trainer else batches(1, keys=self.keys)[0].features
        return self.parts[0](features).values()


@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_and_loss_scaling_launch_no_more_for_more_tables(gpu, scaled):
    def launches(count):
        gpu.batch, gpu.launches, model = 0, [], Many(count, over_all(Adagrad))
        plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))] * scaled
        train(model, batches(3, keys=model.keys), gpu, gradient_clip_val=0.01, plugins=plugins)
        return Counter(name for batch, name in gpu.launches if batch == 3)

    few = launches(2)
    assert few["total_squares"] == 1
    assert launches(7) == few


@pytest.mark.parametrize("optimizer", [over_all(Adagrad), over_all(Adam)])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_further_table_adds_at_most_eight_calls_to_a_step(request, optimizer, on_gpu):
    if on_gpu:
        # Its paths and its kernels, but not its watch over every op.
        request.getfixturevalue("gpu")

    def calls(count):
        model, profile = Many(count, optimizer), cProfile.Profile()
        model.on_train_batch_end = lambda _, batch, index: {3: profile.enable, 4: profile.disable}.get(index, int)()
        train(model, batches(5, keys=model.keys, size=2, lengths=(1, 2)))
        return pstats.Stats(profile).total_calls

    assert 0 < (calls(60) - calls(10)) / 50 <= 8
