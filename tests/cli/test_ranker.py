import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics.functional.classification import binary_auroc

from lightning_rec.data import DataError, TabularData
from lightning_rec.metrics import StreamingAUROC
from lightning_rec.ranker import Ranker
from tests.cli.running import write_clicks

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


def trainer(**options):
    return L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, **options)


class Seen(L.Callback):
    def __init__(self):
        self.ids = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.ids.append(batch.sparse.values().tolist())


@pytest.mark.parametrize("strategy", ["rec_sharded", "auto"])
def test_resuming_at_any_step_goes_on_with_the_batches_that_were_left(strategy, tmp_path):
    def fit(*callbacks, **resume):
        L.seed_everything(0)
        seen = Seen()
        trainer(strategy=strategy, max_epochs=3, callbacks=[seen, *callbacks]).fit(
            Ranker(), TabularData("clicks.csv", "clicked", batch_size=300), **resume
        )
        return seen.ids

    write_clicks("clicks.csv")
    each_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(each_step, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    assert len(whole) == 9
    for name, done in [("step=2", 2), ("step=3", 3), ("step=4", 4), ("epoch=1", 6)]:
        assert fit(ckpt_path=tmp_path / f"{name}.ckpt") == whole[done:], name


def test_a_checkpoint_scores_another_file_in_order_with_the_trained_encoding(tmp_path):
    path = write_clicks("clicks.csv")
    model, fitting = Ranker(), trainer(max_epochs=1)
    fitting.fit(model, TabularData(path, "clicked", max_table_rows=50))
    fitting.save_checkpoint("model.ckpt")
    expected = torch.cat(fitting.predict(model, TabularData(path)))

    header, *rows = (line.rsplit(",", 1)[0] for line in path.read_text().splitlines())
    (tmp_path / "new.csv").write_text("\n".join([header, *rows[::-3]]))
    loaded = Ranker.load_from_checkpoint("model.ckpt", weights_only=True)
    scores = torch.cat(trainer(strategy="rec_sharded").predict(loaded, TabularData("new.csv")))
    torch.testing.assert_close(scores, expected.flip(0)[::3])

    with pytest.raises(DataError, match="encodes its columns differently"):
        trainer().validate(Ranker(), TabularData(path, "clicked"), ckpt_path="model.ckpt")


@pytest.mark.parametrize(("center", "spread"), [(0, 3), (-7, 0.2), (0, 0)])
def test_streaming_auc_is_the_exact_one_even_where_clicks_are_rare(center, spread):
    torch.manual_seed(0)
    labels = (torch.rand(5000) < 0.1).long()
    logits = center + spread * (torch.randn(5000) + labels)
    metric = StreamingAUROC()
    for part in zip(logits.split(700), labels.split(700), strict=True):
        metric.update(*part)
    assert metric.compute().item() == pytest.approx(binary_auroc(logits.sigmoid(), labels).item(), abs=1e-4)


def test_a_logit_of_nan_leaves_no_auc():
    assert StreamingAUROC()(torch.tensor([-2.0, torch.nan, 1.0]), torch.tensor([0, 1, 1])).isnan()


def test_the_ranker_fits_after_it_was_validated():
    model, data = Ranker(), TabularData(write_clicks("clicks.csv"), "clicked")
    run = trainer(strategy="rec_sharded", max_epochs=2)
    [before] = run.validate(model, data, verbose=False)
    run.fit(model, data)
    assert run.callback_metrics["val_loss"] < before["val_loss"]
