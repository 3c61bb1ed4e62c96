"""Streams batches of encoded rows: shuffled in bounded memory, split among the ranks, and resumable."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_rec.data.batches import Batch, WeightedBatch, dense_features, sparse_features
from lightning_rec.data.encoded.records import EncodedRows
from lightning_rec.data.encoded.split import Selection
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.errors import DataError
from lightning_rec.data.hashing import Hashes
from lightning_rec.data.options import Roles

# A shuffled epoch visits the blocks in random order, and shuffles the rows within each window of blocks.
WINDOW_BLOCKS = 128
# A window's bags are held in memory up to this size. Longer ones are read for each batch, a row at a time.
WINDOW_BAG_BYTES = 32 * 2**20
_STATE_VERSION = 1


class _Window:
    """The rows of some blocks."""

    def __init__(self, rows: Selection, blocks: NDArray[np.int64], bags: list[int]) -> None:
        self.records, self._encoded = rows.read(blocks.tolist()), rows.encoded
        self._held: dict[int, tuple[Hashes, NDArray[np.int64]]] = {}
        lengths = self.records["bag_lengths"]
        if self.records["hashes"].itemsize * lengths.sum(dtype=np.int64) <= WINDOW_BAG_BYTES:
            for bag in bags:
                self._held[bag] = self._read(self.records, bag), np.cumsum(lengths[:, bag]) - lengths[:, bag]

    def hashes(self, rows: NDArray[np.int64], bag: int) -> Hashes:
        if bag not in self._held:
            return self._read(self.records.take(rows), bag)
        (hashes, starts), lengths = self._held[bag], self.records["bag_lengths"][rows, bag]
        shifts = np.repeat(starts[rows] - (np.cumsum(lengths) - lengths), lengths)
        return hashes.take(shifts + np.arange(len(shifts)))  # type: ignore[no-any-return]

    def _read(self, records: NDArray[np.void], bag: int) -> Hashes:
        starts, lengths = records["bag_starts"][:, bag], records["bag_lengths"][:, bag]
        # Rows that follow one another in the file are one read.
        firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + lengths)[:-1]))
        return self._encoded.read_bags(bag, starts[firsts].tolist(), np.add.reduceat(lengths, firsts).tolist())


class _BatchBuilder:
    """Applies an encoding to the records of one set of files."""

    def __init__(self, encoded: EncodedRows, encoding: Encoding, roles: Roles) -> None:
        contents, self.encoding, self.roles = encoded.contents, encoding, roles
        self.labels = np.zeros((len(roles.labels), 2), np.float32)
        for row, name, classes in zip(self.labels, roles.labels, encoding.labels.values(), strict=False):
            values = contents.labels[name]
            if unknown := set(values) - set(classes):
                raise DataError(
                    f"Label column {name!r} holds {min(unknown)!r}, but the model's classes are {classes}. "
                    "Spell the labels as in the file that it was trained on."
                )
            row[: len(values)] = [classes.index(value) for value in values]
        self.numbers = np.array([contents.numeric.index(name) for name in encoding.numeric], np.intp)
        self.singles = np.array([contents.categorical.index(name) for name in encoding.categorical], np.intp)
        self.bags = [contents.multi_valued.index(name) for name in encoding.multi_valued]

    def __call__(self, records: NDArray[np.void], bags: list[Hashes]) -> Batch | WeightedBatch:
        dense = dense_features(self.encoding, records["numbers"].take(self.numbers, axis=1))
        hashes, lengths = records["hashes"].T.take(self.singles, axis=0), records["bag_lengths"].T.take(self.bags, 0)
        sparse = sparse_features(self.encoding, hashes, lengths, bags)
        if not self.roles.labels:
            return Batch(dense, sparse, None)
        classes = self.labels[np.arange(len(self.labels)), records["labels"]]
        labels = torch.from_numpy(classes if len(self.labels) > 1 else classes[:, 0])
        if not (self.roles.weight or self.roles.group):
            return Batch(dense, sparse, labels)
        weights = torch.from_numpy(records["weight"][:, 0].copy()) if self.roles.weight else None
        groups = torch.from_numpy(records["group"][:, 0].copy()) if self.roles.group else None
        return WeightedBatch(dense, sparse, labels, weights, groups)


@dataclass(eq=False)
class Loader:
    """One rank's share of each global batch.

    The global batches depend on the seed and the epoch alone, and each is cut into consecutive shares. So
    every rank has as many batches, and joining the ranks' shares in order gives the batch that one rank alone would
    have had.
    """

    rows: Selection
    encoding: Encoding
    roles: Roles
    batch_size: int
    seed: int | None = None  # None keeps the order of the file
    rank: int = 0
    world_size: int = 1
    pin_memory: bool = False
    training: bool = False
    _epoch: int = field(default=0, init=False)
    _served: int = field(default=0, init=False)  # global batches of this epoch
    _resumed: dict[str, int | None] | None = field(default=None, init=False)

    batch_sampler = None  # Lightning expects it beside a sampler

    def __post_init__(self) -> None:
        self._count = len(self.rows)
        if self.batch_size < self.world_size:
            raise DataError(
                f"--data.batch_size is {self.batch_size}, but it counts the rows of all ranks "
                f"together. Raise it to {self.world_size} or more."
            )
        self._build = _BatchBuilder(self.rows.encoded, self.encoding, self.roles)

    def __len__(self) -> int:
        full, remainder = divmod(self._count, self.batch_size)
        # A remainder too small to give each rank a row joins the batch before it, unless that would merge two steps.
        return full + (remainder >= (1 if self.training or not full else self.world_size))

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that this runs at the first batch: Lightning calls iter() before set_epoch().
        self._served = self._first_batch()
        blocks = np.flatnonzero(self.rows.counts)
        windows = np.split(blocks[self._order(len(blocks), 0)], range(WINDOW_BLOCKS, len(blocks), WINDOW_BLOCKS))
        ends = np.cumsum([self.rows.counts[blocks].sum() for blocks in windows])
        held, window, order = -1, None, np.empty(0, np.int64)
        for index in range(self._served, len(self)):
            start, stop = self._share(index)
            records, bags = [], []
            while start < stop:
                number = int(np.searchsorted(ends, start, side="right"))
                if window is None or number != held:
                    del window
                    held, window = number, _Window(self.rows, windows[number], self._build.bags)
                    order = self._order(len(window.records), number + 1)
                offset = start - (int(ends[number]) - len(order))
                taken = order[offset : offset + stop - start]
                records.append(window.records.take(taken))
                bags.append([window.hashes(taken, bag) for bag in self._build.bags])
                start += len(taken)
            joined = records[0] if len(records) == 1 else np.concatenate(records)
            batch = self._build(joined, [np.concatenate(parts) for parts in zip(*bags, strict=True)])
            self._served = index + 1
            yield _pinned(batch) if self.pin_memory else batch

    @property
    def sampler(self) -> "Loader":
        """Where Lightning looks for ``set_epoch``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._served, self._resumed = epoch, 0, None

    def state_dict(self) -> dict[str, int | None]:
        """The same on every rank, so it resumes on any number of them."""
        return self._resumed or {
            "version": _STATE_VERSION,
            "epoch": self._epoch,
            "batches": self._served,
            "seed": self.seed,
            "batch_size": self.batch_size,
            "rows": self._count,
        }

    def load_state_dict(self, state: dict[str, int | None]) -> None:
        if state["version"] != _STATE_VERSION:
            raise DataError(f"The saved position has version {state['version']}. Upgrade lightning-rec.")
        self._epoch, self._resumed = state["epoch"] or 0, dict(state)
        if self.seed is not None and state["seed"] is not None:
            self.seed = state["seed"]

    def _first_batch(self) -> int:
        saved, self._resumed = self._resumed, None
        if not saved or not saved["batches"]:
            return 0
        now = self.state_dict()
        if changed := [name for name in ("rows", "batch_size", "seed") if saved[name] != now[name]]:
            raise DataError(
                f"The checkpoint stopped within an epoch with {changed[0]}={saved[changed[0]]}, and this "
                f"run has {now[changed[0]]}. Keep the file, --data.batch_size and --data.shuffle as they "
                "were, or resume from the end of an epoch."
            )
        return saved["batches"]

    def loss_weight(self, index: int) -> float:
        """What this rank's mean loss on a batch must be multiplied by, for the ranks' mean to be that of all rows."""
        (start, stop), size = self._share(index), self._size(index)
        return 1.0 if size < self.world_size else (stop - start) * self.world_size / size

    def _size(self, index: int) -> int:
        return self.batch_size if index + 1 < len(self) else self._count - index * self.batch_size

    def _share(self, index: int) -> tuple[int, int]:
        """Where this rank's rows of a batch start and stop, in the epoch's order."""
        start, size = index * self.batch_size, self._size(index)
        if size < self.world_size:
            # Every rank takes all of these few rows, and the mean of their equal results is that of one rank.
            return start, start + size
        return start + size * self.rank // self.world_size, start + size * (self.rank + 1) // self.world_size

    def _order(self, count: int, stream: int) -> NDArray[np.int64]:
        if self.seed is None:
            return np.arange(count)
        return np.random.default_rng([self.seed, self._epoch, stream]).permutation(count)


def _pinned(batch: Batch | WeightedBatch) -> Batch | WeightedBatch:
    parts: list[Any] = [None if part is None else part.pin_memory() for part in batch]
    return type(batch)(*parts)
