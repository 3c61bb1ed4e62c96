"""What Lightning offers beside the training step stays on offer."""

import time
from datetime import timedelta

import pytest
import torch
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook

from tests.support import ranks
from tests.support.towers import Towers, batches, fit_alike, share, stock
from tests.support.toy import Loader, Toy, assert_same, fit, make_batches, make_trainer, this_rank, weights


class Validated(Towers):
    def validation_step(self, batch, index):
        self.log("loss", self.loss(*batch), batch_size=len(batch[0]), sync_dist=True)


def test_all_ranks_validate_when_the_clock_of_any_says_so():
    class Model(Validated):
        def on_train_batch_end(self, outputs, batch, index):
            if (self.global_rank, index) == (1, 2):
                self.trainer._last_val_time = time.monotonic() - 3600

        def on_validation_start(self):
            self.seen.append(self.global_step)

    def train():
        model, options = Model(), {"val_check_interval": timedelta(minutes=30), "num_sanity_val_steps": 0}
        make_trainer(2, strategy={"sharding": "row_wise"}, **options).fit(model, share(2), share(2))
        return model.seen

    assert ranks.run(train) == [[3], [3]]


def test_a_logged_mean_is_right_when_the_ranks_counts_of_samples_have_no_whole_mean():
    data = [[part[:3] for part in batch] for batch in batches(3)]

    def validate():
        trainer = make_trainer(2, strategy={"sharding": "row_wise"})
        return trainer.validate(Validated(), Loader(data[this_rank() :: 2]), verbose=False)[0]["loss"]

    expected = stock().validate(Validated(), Loader(data), verbose=False)[0]["loss"]
    assert ranks.run(validate) == pytest.approx([expected] * 2)


@pytest.mark.parametrize("world", [1, 2])
def test_a_users_own_loop_keeps_its_overrides(world):
    class Counting(_TrainingEpochLoop):
        def advance(self, data_fetcher):
            super().advance(data_fetcher)
            self.trainer.lightning_module.seen.append(self.global_step)

    def train():
        model, trainer = Towers(), make_trainer(world, strategy={"sharding": "row_wise"})
        trainer.fit_loop.epoch_loop = Counting(trainer)
        trainer.fit(model, share(world))
        return model.seen, weights(model)

    expected = Towers()
    stock().fit(expected, Loader(batches()))
    for steps, actual in ranks.run(train, world=world):
        assert steps == [1, 2, 3, 4, 5, 6]
        assert_same(actual, weights(expected))


def test_the_profiler_leaves_a_collection_sharded_and_fused(tmp_path):
    def train():
        model = Toy()
        trainer = make_trainer(2, strategy={"sharding": "row_wise"}, profiler="pytorch", default_root_dir=tmp_path)
        trainer.fit(model, make_batches(this_rank(), steps=6))
        return weights(model), {t.placement.kind for t in trainer.strategy._sharded.tables}

    expected = ranks.run(
        lambda: fit(Toy, 2, batches=lambda rank: make_batches(rank, 6), strategy={"sharding": "row_wise"})
    )
    actual, kinds = ranks.run(train)[0]
    assert kinds == {"row_wise"}
    assert_same(actual, expected[0], tolerance=0)


@pytest.mark.parametrize("profiler", ["simple", "advanced", "pytorch"])
def test_each_part_of_a_step_has_a_range_and_the_plan_gives_each_ranks_memory(profiler, tmp_path):
    def train():
        sharding = {"*": "table_wise"} if profiler == "simple" else {"*": "row_wise"}
        trainer = make_trainer(2, strategy={"sharding": sharding}, profiler=profiler, default_root_dir=tmp_path)
        summaries, summary = [], trainer.profiler.summary
        trainer.profiler.summary = lambda: (summaries.append(summary()), summaries[-1])[1]
        trainer.fit(Toy(), make_batches(this_rank(), steps=6))
        events = getattr(trainer.profiler, "function_events", None) or []
        return " ".join([*summaries, *(event.name for event in events)]), trainer.strategy._shown_plan

    report, plan = ranks.run(train)[0]
    for part in ("input dist", "lookup", "output dist", "update"):
        assert f"rec_sharded: {part}" in report
    # The first rank has the odd rows. With Adagrad's sums, a number takes 8 bytes.
    assert profiler == "simple" or "Memory of tables, by rank: 0: 7.4 KiB, 1: 7.1 KiB" in plan


def test_post_local_sgd_averages_the_dense_layers_and_no_shard():
    def train():
        state = PostLocalSGDState(None, None, start_localSGD_iter=2, post_local_gradient_allreduce=False)
        options = {"ddp_comm_state": state, "ddp_comm_hook": post_localSGD_hook, "model_averaging_period": 1}
        model = Towers()
        # Lightning registers the hook only on a GPU.
        model.on_fit_start = lambda: model.trainer.model.register_comm_hook(state, post_localSGD_hook)
        make_trainer(2, strategy={"sharding": "row_wise", **options}).fit(model, share(2))
        return weights(model)

    # Under SGD, to average the weights after every step is to average the gradients.
    expected = Towers()
    stock().fit(expected, Loader(batches()))
    for actual in ranks.run(train):
        assert_same(actual, weights(expected))


def test_the_model_summary_counts_whole_tables():
    class Model(Towers):
        def on_train_start(self):
            self.seen.append(torch.tensor(ModelSummary(self).total_parameters))

    fit_alike(Model, 2, "row_wise")
