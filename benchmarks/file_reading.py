"""Training from a file against training from memory, on the one-hot workload.

    python benchmarks/file_reading.py [--rows 5000000] [--steps 8] [--rounds 96] [--device cuda]

Generates a file in Criteo's layout, times the one pass that encodes it, then trains TorchRec's DLRM on it.
One Trainer takes short turns on the same shuffled batches: from a list, and from the loader.
"""

import argparse
import resource
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import lightning as L
import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
from turns import quiet

from lightning_rec.data import TabularData

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.models.dlrm import DLRM

DENSE, TABLES, TABLE_ROWS, WIDTH, BATCH = 13, 26, 200_000, 16, 2048


def write_criteo(path, rows):
    """A label, 13 counts and 26 hexadecimal Zipf(1.05) ids, with tabs, no header and some empty cells."""
    random = np.random.default_rng(0)
    spellings = pa.array([f"{value:08x}" for value in random.integers(2**32, size=TABLE_ROWS)])
    shares = np.cumsum(np.arange(1, TABLE_ROWS + 1) ** -1.05)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for start in range(0, rows, 50_000):
            size = min(50_000, rows - start)
            columns = [random.binomial(1, 0.25, size)]
            for _ in range(DENSE):
                columns.append(pa.array(random.lognormal(2, 2, size).astype(int), mask=random.random(size) < 0.2))
            for _ in range(TABLES):
                columns.append(spellings.take(np.searchsorted(shares, random.random(size) * shares[-1])))
            pyarrow.csv.write_csv(pa.table(columns, [str(n) for n in range(len(columns))]), file, options)


class Turns:
    """Even epochs come from memory and odd ones from the file. Both serve the same batches."""

    def __init__(self, loader, steps, rounds):
        self.steps, self.epoch = steps, -1
        in_memory = list(islice(loader, steps * rounds))
        for held, read in zip(in_memory, loader, strict=False):
            assert torch.equal(held.dense, read.dense)
            assert torch.equal(held.sparse.values(), read.sparse.values())
        # From memory they come last to first, or the file's turn would find their rows in the cache.
        self.sources = iter(in_memory.pop, None), iter(loader)

    def __len__(self):
        return self.steps

    def __iter__(self):
        # A generator, since Lightning also makes iterators that it never reads, which must not count as turns.
        self.epoch += 1
        yield from islice(self.sources[self.epoch % 2], self.steps)


class Model(L.LightningModule):
    def __init__(self, keys):
        super().__init__()
        tables = [EmbeddingBagConfig(TABLE_ROWS, WIDTH, name=key, feature_names=[key]) for key in keys]
        self.dlrm = DLRM(EmbeddingBagCollection(tables, device=torch.device("meta")), DENSE, [64, WIDTH], [256, 64, 1])
        self.seconds = []

    def training_step(self, batch, batch_idx):
        logits = self.dlrm(batch.dense, batch.sparse).squeeze(1)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.01)

    def _now(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_train_epoch_start(self):
        self.started = self._now()

    def on_train_epoch_end(self):
        self.seconds.append(self._now() - self.started)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--steps", type=int, default=8, help="steps in a turn")
    parser.add_argument("--rounds", type=int, default=96)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--folder", type=Path, help="keeps the file, and its encoded form, for the next run")
    args = parser.parse_args()
    torch.set_num_threads(2)
    quiet()

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        path = folder / f"criteo-{args.rows}.tsv"
        if not path.exists():
            write_criteo(path, args.rows)
        numeric = [f"column{n}" for n in range(1, DENSE + 1)]
        data = TabularData(
            path,
            "column0",
            numeric,
            batch_size=BATCH,
            val_fraction=0,
            max_table_rows=TABLE_ROWS,
            cache_dir=folder / "cache",
        )
        peak_before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        loader = data.train_dataloader()
        encoding_seconds = time.perf_counter() - started
        peak_growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_before
        print(f"{args.rows:,} rows, ready in {encoding_seconds:.1f} s, with {peak_growth / 1024:.0f} MiB more")
        loader.pin_memory = args.device == "cuda"

        steps, rounds = args.steps, min(args.rounds + 1, len(loader) // args.steps)
        if rounds < 2:
            parser.error(f"--rows must be at least {2 * steps * BATCH:,}.")
        model, turns = Model(data.encoding.sparse_keys), Turns(loader, steps, rounds)
        L.Trainer(
            strategy="rec_sharded", accelerator=args.device, devices=1, max_epochs=2 * rounds, barebones=True
        ).fit(model, turns)
        assert turns.epoch + 1 == len(model.seconds)

    # The first round warms up. A median would leave out the turns that read the next shuffle window.
    memory, file = (statistics.mean(model.seconds[turn::2]) / steps for turn in (2, 3))
    first_epoch = memory * len(loader) / (file * len(loader) + encoding_seconds)
    print(f"a step from memory: {memory * 1e3:.1f} ms, and from the file: {file * 1e3:.1f} ms")
    print(f"speed from the file: {memory / file:.0%}, or {first_epoch:.0%} for one epoch with the encoding")


if __name__ == "__main__":
    main()
