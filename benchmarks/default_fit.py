"""The default fit against scikit-learn's cross-validated logistic regression, on the last fifth of each file.

    python benchmarks/default_fit.py DATA [NAME...]

DATA is the folder with movietweetings/liked.csv and adult/adult.data. The command is given only the label, and for
MovieTweetings the column of genres. The regression gets one-hot ids and standardised numbers.
"""

import contextlib
import csv
import io
import random
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score
from threadpoolctl import threadpool_limits
from turns import quiet

from lightning_rec import cli

ADULT = "age workclass fnlwgt education years marital occupation relationship race sex gain loss hours country label"
NUMERIC = {"age", "fnlwgt", "years", "gain", "loss", "hours"}


def rare_ids():
    """10,000 rows of 25 Zipf(1.05) id columns. Most ids occur once, and each has a pull of its own."""
    rng, shares = np.random.default_rng(0), np.arange(1, 100_001) ** -1.05
    ids = rng.choice(len(shares), (10_000, 25), p=shares / shares.sum())
    pulls = rng.normal(0, 0.35, (len(shares), 25))[ids, range(25)].sum(axis=1)
    labels = rng.logistic(size=10_000) < pulls - pulls.mean() - 1.3
    return [
        {"label": str(int(label))} | {f"c{n}": f"v{each}" for n, each in enumerate(row)}
        for label, row in zip(labels, ids, strict=True)
    ]


def files(folder):
    _, *lines = (folder / "movietweetings/liked.csv").read_text().splitlines()
    movies = list(csv.DictReader(lines, ["user", "movie", "year", "genres", "label"]))
    adult = list(csv.DictReader((folder / "adult/adult.data").read_text().splitlines(), ADULT.split()))
    whole = {"movietweetings": movies, "adult": adult}
    samples = {
        f"{name}-10k": [rows[n] for n in sorted(random.Random(0).sample(range(len(rows)), 10_000))]
        for name, rows in whole.items()
    }
    return whole | samples | {"rare-ids": rare_ids()}


def regression(rows):
    cut, numbers = len(rows) - round(len(rows) / 5), sorted(NUMERIC & set(rows[0]))
    values = np.array([[float(row[name]) for name in numbers] for row in rows])
    values = (values - values[:cut].mean(axis=0)) / values[:cut].std(axis=0)
    inputs = DictVectorizer().fit_transform(
        {name: cell.split("|") for name, cell in row.items() if name != "label"} | dict(zip(numbers, x, strict=True))
        for row, x in zip(rows, values.tolist(), strict=True)
    )
    labels = np.array([row["label"].strip() in ("1", ">50K") for row in rows])
    model = LogisticRegressionCV(Cs=np.logspace(-2.5, 0.5, 7), cv=3, scoring="neg_log_loss", max_iter=300)
    scores = model.fit(inputs[:cut], labels[:cut]).predict_proba(inputs[cut:])[:, 1]
    return roc_auc_score(labels[cut:], scores), log_loss(labels[cut:], scores)


def default_fit(rows):
    argv = ["lightning-rec", "fit", "--data.path=rows.csv", "--data.label=label", "--data.cache_dir=cache"]
    argv += ["--trainer.enable_progress_bar=false", *["--data.multi_valued=genres"] * ("genres" in rows[0])]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with Path("rows.csv").open("w") as file:
            csv.writer(file).writerows([rows[0], *map(dict.values, rows)])
        with mock.patch("sys.argv", argv), contextlib.redirect_stdout(io.StringIO()) as output:
            cli.main()
    return [
        float(re.search(rf"{name}(\d+\.?\d*)", output.getvalue())[1]) for name in ("val_auc: ", "val_loss: ", "epoch=")
    ]


def main():
    quiet()
    torch.set_num_threads(1)
    for name, rows in files(Path(sys.argv[1])).items():
        if name in (sys.argv[2:] or [name]):
            with threadpool_limits(1):
                (auc, loss, epoch), (their_auc, their_loss) = default_fit(rows), regression(rows)
            print(
                f"{name}: AUC {auc:.4f} against {their_auc:.4f}, log loss {loss:.4f} against {their_loss:.4f}, "
                f"from epoch {epoch + 1:.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
