"""Streams batches from a store: shuffled in bounded memory, split among the ranks, and resumable."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_rec.data.batches import Batch, dense_features, sparse_features
from lightning_rec.data.encoded.records import EncodedRows, Rows
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.errors import DataError

# A shuffled epoch visits the blocks in random order, and shuffles the rows within each window of blocks.
BLOCK_ROWS = 1024
WINDOW_BLOCKS = 128
_STATE_VERSION = 1


class BatchBuilder:
    """Applies an encoding to the rows of one store."""

    def __init__(self, store: EncodedRows, encoding: Encoding, labelled: bool) -> None:
        contents = store.contents
        values = contents.labels if labelled else {}
        if unknown := set(values) - set(encoding.classes):
            raise DataError(
                f"Label column {contents.label!r} holds {min(unknown)!r}, but the model's classes are "
                f"{encoding.classes}. Spell the labels as in the file that it was trained on."
            )
        self.encoding = encoding
        self.labels = np.array([encoding.classes.index(value) for value in values], np.float32)
        self.numbers = [contents.numeric.index(name) for name in encoding.numeric]
        self.singles = [contents.categorical.index(name) for name in encoding.categorical]
        self.bags = [contents.multi_valued.index(name) for name in encoding.multi_valued]

    def __call__(self, parts: list[Rows]) -> Batch:
        records = np.concatenate([part.records for part in parts]) if len(parts) > 1 else parts[0].records
        dense = dense_features(self.encoding, records["numbers"].take(self.numbers, axis=1))
        sparse = sparse_features(
            self.encoding,
            records["hashes"].T.take(self.singles, axis=0),
            records["bag_lengths"].T.take(self.bags, axis=0),
            [np.concatenate([_bag_hashes(part, position) for part in parts]) for position in self.bags],
        )
        labels = torch.from_numpy(self.labels[records["label"]]) if len(self.labels) else None
        return Batch(dense, sparse, labels)


def _bag_hashes(rows: Rows, position: int) -> NDArray[np.uint32]:
    starts, lengths = rows.records["bag_starts"][:, position], rows.records["bag_lengths"][:, position]
    shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    hashes: NDArray[np.uint32] = rows.bags[position].take(shifts + np.arange(len(shifts)))
    return hashes


@dataclass(eq=False)
class Loader:
    """One rank's share of each global batch.

    The global batches depend on the seed and the epoch alone, and each is cut into consecutive shares. So
    every rank has as many batches, every row is served once, and joining the ranks' shares in order gives
    the batch that one rank alone would have had.
    """

    store: EncodedRows
    encoding: Encoding
    rows: range
    batch_size: int
    seed: int | None = None  # None keeps the order of the file
    rank: int = 0
    world_size: int = 1
    labelled: bool = True
    pin_memory: bool = False
    training: bool = False
    _epoch: int = field(default=0, init=False)
    _served: int = field(default=0, init=False)  # global batches of this epoch
    _resumed: dict[str, int | None] | None = field(default=None, init=False)

    batch_sampler = None  # Lightning expects it beside a sampler

    def __post_init__(self) -> None:
        if self.batch_size < self.world_size:
            raise DataError(
                f"--data.batch_size is {self.batch_size}, but it counts the rows of all ranks "
                f"together. Raise it to {self.world_size} or more."
            )
        if len(self.rows) < self.world_size:
            raise DataError(f"{len(self.rows)} rows cannot be split among {self.world_size} ranks. Use fewer devices.")
        self._build = BatchBuilder(self.store, self.encoding, self.labelled)

    def __len__(self) -> int:
        full, remainder = divmod(len(self.rows), self.batch_size)
        # A remainder too small to give each rank a row joins the batch before it, except in training: see _share.
        return full + (remainder >= (1 if self.training else self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that this runs at the first batch: Lightning calls iter() before set_epoch().
        self._served = self._first_batch()
        blocks = self.rows.start + BLOCK_ROWS * self._order(-(-len(self.rows) // BLOCK_ROWS), 0)
        windows = np.split(blocks, range(WINDOW_BLOCKS, len(blocks), WINDOW_BLOCKS))
        ends = np.cumsum([np.minimum(self.rows.stop - starts, BLOCK_ROWS).sum() for starts in windows])
        held, window, order = -1, Rows(np.empty(0, np.void), []), np.empty(0, np.int64)
        for index in range(self._served, len(self)):
            start, stop = self._share(index)
            parts = []
            while start < stop:
                number = int(np.searchsorted(ends, start, side="right"))
                if number != held:
                    del window
                    held, window = number, self._read(windows[number])
                    order = self._order(len(window.records), number + 1)
                offset = start - (int(ends[number]) - len(order))
                parts.append(window.take(order[offset : offset + stop - start]))
                start += len(parts[-1].records)
            batch = self._build(parts)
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
            "rows": len(self.rows),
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
        return self.batch_size if index + 1 < len(self) else len(self.rows) - index * self.batch_size

    def _share(self, index: int) -> tuple[int, int]:
        """Where this rank's rows of a batch start and stop, in the epoch's order."""
        start, size = index * self.batch_size, self._size(index)
        if size < self.world_size:
            # These rows are a step of their own on one rank. The mean of equal gradients is that same step.
            return start, start + size
        return start + size * self.rank // self.world_size, start + size * (self.rank + 1) // self.world_size

    def _order(self, count: int, stream: int) -> NDArray[np.int64]:
        if self.seed is None:
            return np.arange(count)
        return np.random.default_rng([self.seed, self._epoch, stream]).permutation(count)

    def _read(self, blocks: NDArray[np.int64]) -> Rows:
        return self.store.read([range(row, min(row + BLOCK_ROWS, self.rows.stop)) for row in blocks.tolist()])


def _pinned(batch: Batch) -> Batch:
    dense, sparse, labels = batch
    return Batch(dense.pin_memory(), sparse.pin_memory(), None if labels is None else labels.pin_memory())
