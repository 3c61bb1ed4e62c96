"""What fit does with no options. benchmarks/default_fit.py makes the same comparison on real data."""

import csv
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder
from threadpoolctl import threadpool_limits

from tests.cli.running import command, results, write_clicks
from tests.support import ranks


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_default_fit_keeps_its_best_epoch_and_matches_logistic_regression_where_most_ids_occur_once():
    rng, shares = np.random.default_rng(0), np.arange(1, 20_001) ** -1.2
    ids = rng.choice(len(shares), (5000, 10), p=shares / shares.sum())
    labels = rng.logistic(size=5000) < rng.normal(0, 0.4, (len(shares), 10))[ids, range(10)].sum(axis=1) - 1
    assert np.median(np.unique(ids[:, 0], return_counts=True)[1]) == 1
    with Path("log.csv").open("w") as file:
        rows = ([label, *(f"v{each}" for each in row)] for label, row in zip(labels, ids, strict=True))
        csv.writer(file).writerows([["clicked", *"abcdefghij"], *rows])
    printed = results(command("fit", "--data.path=log.csv", "--data.label=clicked"))

    inputs = OneHotEncoder().fit_transform(ids)
    with threadpool_limits(1):
        model = LogisticRegressionCV(Cs=np.logspace(-2, 0, 5), cv=3, scoring="neg_log_loss")
        scores = model.fit(inputs[:4000], labels[:4000]).predict_proba(inputs[4000:])[:, 1]
    assert printed["val_auc"] > roc_auc_score(labels[4000:], scores) - 0.005
    assert printed["val_loss"] < log_loss(labels[4000:], scores) * 1.02

    with Path("lightning_logs/version_0/metrics.csv").open() as file:
        *losses, _ = (float(row["val_loss"]) for row in csv.DictReader(file) if row["val_loss"])
    assert printed["val_loss"] == pytest.approx(min(losses), abs=1e-4)
    assert np.argmin(losses) + 1 < len(losses) <= np.argmin(losses) + 6
    # No later epoch is better, so resuming names the same weights.
    resumed = results(command("fit", "--ckpt_path", printed["checkpoint"]))
    assert (resumed["checkpoint"], resumed["val_loss"]) == (printed["checkpoint"], printed["val_loss"])


def test_two_ranks_stop_at_the_same_epoch_with_the_same_metrics_and_score_a_lone_row():
    args = ["--data.path", write_clicks("clicks.csv", 301), "--data.label=clicked", "--data.group=item"]
    args += ["--data.batch_size=61", "--model.learning_rate=0.1"]
    alone = results(command("fit", *args))
    shared = results(ranks.run(command, "fit", *args, "--trainer.devices=2", folder=Path.cwd())[0])
    checkpoint = shared.pop("checkpoint")
    assert Path(checkpoint).name == Path(alone.pop("checkpoint")).name
    del alone["train_loss"], shared["train_loss"]  # rank 0's share of the last step
    assert "val_gauc" in alone
    assert shared == pytest.approx(alone, abs=2e-4)

    Path("one.csv").write_text("user,item\n2,i1\n")
    scoring = ["predict", "--ckpt_path", checkpoint, "--data.path=one.csv", "--trainer.devices=2"]
    assert "(1 rows)" in ranks.run(command, *scoring, folder=Path.cwd())[0]
