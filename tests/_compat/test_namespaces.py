"""The strategy and the callbacks serve ``pytorch_lightning`` too."""

import logging

import pytest
import pytorch_lightning as pl
from lightning_utilities.core import rank_zero

from lightning_rec.callbacks import BaselineComparison, CompileModel, CompileOptimizerStep
from lightning_rec.strategies import RecShardedStrategy
from tests.support import ranks
from tests.support.towers import Network, Towers, batches, share, stock
from tests.support.toy import Loader, assert_same, make_trainer, this_rank, weights

# Both namespaces log through the logger of the one that was imported last, and other tests listen to lightning's.
rank_zero.log = logging.getLogger("lightning.pytorch.utilities.rank_zero")

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(Network, pl.LightningModule):
    def validation_step(self, batch, index):
        self.log("loss", self.loss(*batch), batch_size=len(batch[0]), sync_dist=True)


def expected(epochs):
    model = Towers()
    stock(max_epochs=epochs).fit(model, Loader(batches()))
    return weights(model)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """BaselineComparison writes its report into the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("world", [1, 2])
def test_the_name_and_the_object_train_validate_save_and_resume(world, tmp_path):
    def train():
        options = {"devices": world, "default_root_dir": tmp_path, **QUIET}
        first = pl.Trainer(strategy="rec_sharded", max_epochs=1, **options)
        first.fit(Model(), share(world), Loader(batches(2)[: 2 - 2 * this_rank()]))
        model, second = Model(), pl.Trainer(strategy=RecShardedStrategy("row_wise"), max_epochs=2, **options)
        second.fit(model, share(world), ckpt_path=first.checkpoint_callback.best_model_path)
        assert isinstance(second.strategy, RecShardedStrategy)
        return weights(model)

    for actual in ranks.run(train, world=world):
        assert_same(actual, expected(2))


def test_the_callbacks_run():
    model, baseline = Model(), BaselineComparison()
    compilers = [CompileModel("eager"), CompileOptimizerStep("eager")]
    for callbacks in (baseline, compilers):
        trainer = pl.Trainer(
            strategy="rec_sharded", callbacks=callbacks, max_epochs=1, enable_checkpointing=False, **QUIET
        )
        trainer.fit(model, Loader(batches()))
    assert baseline.report["passed"]
    assert_same(weights(model), expected(2))


def test_a_model_of_the_other_namespace_is_refused_as_such():
    with pytest.raises(TypeError, match=r"Towers is built on `lightning.pytorch`.*cannot be mixed"):
        pl.Trainer(strategy=RecShardedStrategy(), **QUIET).fit(Towers(), Loader(batches()))
    with pytest.raises(TypeError, match=r"Model is built on `pytorch_lightning`.*cannot be mixed"):
        make_trainer().fit(Model(), Loader(batches()))
