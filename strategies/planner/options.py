"""What the user has told the strategy about the tables. `RecShardedStrategy` explains each option."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lightning_rec.strategies.tables.discovery import Selection
from lightning_rec.strategies.tables.placement import KINDS
from lightning_rec.strategies.tables.table import MOST_GATHER_MB

STORAGES = ("device", "host", "disk")


@dataclass(frozen=True)
class Options:
    sharding: str | Mapping[str, str]
    use_experimental_tbe: bool | None
    selection: Selection
    lazy_updates: bool | tuple[str, ...] = False
    max_gather_mb: float = MOST_GATHER_MB
    ids_per_bag: Mapping[str, float] = field(default_factory=dict)
    storage: Mapping[str, str] = field(default_factory=dict)
    storage_dir: str | Path | None = None

    def __post_init__(self) -> None:
        for kind in self.sharding.values() if isinstance(self.sharding, Mapping) else [self.sharding]:
            if kind not in ("auto", *KINDS):
                raise ValueError(f"`sharding` got {kind!r}. Use 'auto' or one of {', '.join(KINDS)}.")
        if not isinstance(self.storage, Mapping):
            raise TypeError(f"`storage` goes by table. For all of them, give {{'*': {self.storage!r}}}.")
        for name, place in self.storage.items():
            if place not in STORAGES:
                raise ValueError(f"`storage` got {place!r} for '{name}'. Use one of {', '.join(STORAGES)}.")
        for name, count in self.ids_per_bag.items():
            if not (isinstance(count, int | float) and 0 < count < math.inf):
                raise ValueError(f"`ids_per_bag` got {count!r} for '{name}'. Give its mean, a number above 0.")
