"""A generated click log with a planted signal, for trying the command without data."""

import csv
from pathlib import Path

import numpy as np

from lightning_rec._common.files import replacing
from lightning_rec.data.options import Roles

ROLES = Roles(("clicked",), numeric=("position", "price"), multi_valued=("tags",))

_ROWS, _USERS, _ITEMS, _TAGS, _DEVICES = 128_000, 3_000, 1_000, 40, 4


def click_log(cache: Path) -> Path:
    """The log, which is written on first use. It is the same on every machine."""
    path = cache / "synthetic-clicks-v1.csv"
    if not path.exists():
        with replacing(path) as partial:
            partial.touch(0o600)
            _write(partial)
    return path


def _write(path: Path) -> None:
    # Unlike Generator, RandomState promises the same numbers in every release of NumPy.
    random = np.random.RandomState(0)
    user, item = ((count * random.rand(_ROWS) ** 3).astype(int) for count in (_USERS, _ITEMS))
    device, position = random.randint(_DEVICES, size=_ROWS), random.randint(1, 21, _ROWS)
    tags, price = random.randint(_TAGS, size=(_ITEMS, 3)), random.lognormal(3, 1, _ITEMS).round(2)

    # Each user and item has a pull of its own, and each device a taste in tags, which only a cross can learn.
    taste = random.normal(size=(_DEVICES, _TAGS))[device[:, None], tags[item]].mean(axis=1)
    pull = random.normal(0, 0.8, _USERS)[user] + random.normal(0, 0.8, _ITEMS)[item]
    logit = 0.8 + pull + 1.5 * taste - 0.6 * np.log(position) - 0.3 * np.log(price[item])
    clicked = (random.logistic(size=_ROWS) < logit).astype(int)

    tag_cells = np.array(["|".join(f"tag{tag}" for tag in three) for three in tags])
    columns = (user, item, device, tag_cells[item], position, price[item], clicked)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["user", "item", "device", "tags", "position", "price", "clicked"])
        writer.writerows(zip(*(column.tolist() for column in columns), strict=True))
