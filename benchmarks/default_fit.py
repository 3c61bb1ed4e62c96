"""The default fit against scikit-learn's cross-validated logistic regression, on the last fifth of each file.

    python benchmarks/default_fit.py DATA [NAME...] [--seed 0]

DATA is the folder with movietweetings/liked.csv and adult/adult.data. The command is given only the label, and for
MovieTweetings the column of genres. The regression gets one-hot ids and standardised numbers, of counts their
logarithms. The seed draws the samples and the generated logs, which have 10,000 rows.
"""

import argparse
import contextlib
import csv
import io
import random
import re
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
COUNTS = [f"i{n}" for n in range(13)]
ROWS = 10_000


def zipf_ids(rng, values, pull):
    """A column of Zipf(1.05) ids among this many, and what each adds to its row's logit."""
    shares = np.arange(1, values + 1) ** -1.05
    ids = rng.choice(values, ROWS, p=shares / shares.sum())
    return ids, rng.normal(0, pull, values)[ids]


def labelled(rng, columns, pulls):
    labels = rng.logistic(size=ROWS) < pulls - pulls.mean() - 1.3
    cells = zip(labels.astype(int), *columns.values(), strict=True)
    return [dict(zip(["label", *columns], map(str, row), strict=True)) for row in cells]


def rare_ids(rng, prefix="v"):
    """25 id columns. Most ids occur once, and each has a pull of its own. They are numbered by frequency."""
    shares = np.arange(1, 100_001) ** -1.05
    ids = rng.choice(len(shares), (ROWS, 25), p=shares / shares.sum())
    pulls = rng.normal(0, 0.35, (len(shares), 25))[ids, range(25)].sum(axis=1)
    return labelled(rng, {f"c{n}": [f"{prefix}{each}" for each in column] for n, column in enumerate(ids.T)}, pulls)


def like_criteo(rng):
    """13 counts with long tails, blanks and a few negatives, whose effect is monotone, and 26 hexadecimal ids."""
    columns, pulls = {}, np.zeros(ROWS)
    for name in COUNTS:
        counts = rng.lognormal(rng.uniform(0, 5), rng.uniform(1, 2), ROWS).astype(int) - rng.choice([0, 0, 2])
        blank = rng.random(ROWS) < rng.choice([0, 0.2, 0.45])
        sizes = np.where(blank, 0, np.log1p(counts.clip(0)))
        columns[name], pulls = np.where(blank, "", counts.astype(str)), pulls + rng.normal(0, 0.2) * sizes / sizes.std()
    for n in range(26):
        ids, pull = zipf_ids(rng, int(10 ** rng.uniform(0.5, 5.5)), 0.2)
        columns[f"c{n}"], pulls = [f"{(each + n) * 2654435761 % 2**32:08x}" for each in ids], pulls + pull
    return labelled(rng, columns, pulls)


def like_avazu(rng):
    """A number for each row, the hour as YYMMDDHH, and 21 id columns, of which 12 are written as integers."""
    hours = np.arange(ROWS) * 240 // ROWS
    columns = {"id": rng.integers(2**64, size=ROWS, dtype=np.uint64), "hour": 14102100 + hours // 24 * 100 + hours % 24}
    pulls = 0.15 * np.sin(hours * np.pi / 12)
    for n in range(21):
        values = int(10 ** rng.uniform(0.5, 3.3 if n < 12 else 5.5))
        ids, pull = zipf_ids(rng, values, 0.3)
        names = rng.choice(max(25_000, values), values, replace=False)[ids]
        columns[f"c{n}"], pulls = (
            names if n < 12 else [f"{each * 2654435761 % 2**32:08x}" for each in names],
            pulls + pull,
        )
    return labelled(rng, columns, pulls)


def files(folder, seed):
    _, *lines = (folder / "movietweetings/liked.csv").read_text().splitlines()
    movies = list(csv.DictReader(lines, ["user", "movie", "year", "genres", "label"]))
    adult = list(csv.DictReader((folder / "adult/adult.data").read_text().splitlines(), ADULT.split()))
    whole = {"movietweetings": movies, "adult": adult}
    samples = {
        f"{name}-10k": [rows[n] for n in sorted(random.Random(seed).sample(range(len(rows)), ROWS))]
        for name, rows in whole.items()
    }
    logs = {
        "rare-ids": rare_ids,
        "ranked-ids": lambda rng: rare_ids(rng, prefix=""),
        "like-criteo": like_criteo,
        "like-avazu": like_avazu,
    }
    return whole | samples | {name: draw(np.random.default_rng(seed)) for name, draw in logs.items()}


def regression(rows):
    cut, numbers = len(rows) - round(len(rows) / 5), sorted({*NUMERIC, *COUNTS} & set(rows[0]))
    values = np.array([[float(row[name] or 0) for name in numbers] for row in rows])
    values = np.where([name in COUNTS for name in numbers], np.log1p(values.clip(0)), values)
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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    quiet()
    torch.set_num_threads(1)
    for name, rows in files(args.data, args.seed).items():
        if name in (args.names or [name]):
            with threadpool_limits(1):
                (auc, loss, epoch), (their_auc, their_loss) = default_fit(rows), regression(rows)
            print(
                f"{name}: AUC {auc:.4f} against {their_auc:.4f}, log loss {loss:.4f} against {their_loss:.4f}, "
                f"from epoch {epoch + 1:.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
