"""The modules: a map from raw ids to rows, in front of an ordinary table."""

import math
import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from lightning_rec._common import devices, peers
from lightning_rec._common.sharded import SpreadTensor
from lightning_rec._compat.torch import backward_pass, eagerly, is_averaging_a_model
from lightning_rec.nn import growth, stripes
from lightning_rec.nn.id_map import IdMap
from lightning_rec.tbe.hash_index import write_first_vectors

MOST_ROWS = 2**31 - 2
_LEAST_COUNTED = 2**16
_OWN_KEYS = "ids", "counted_ids", "counts", "seed"


class Frozen(NamedTuple):
    """The map as plain tensors, for an export. The first two end in an entry for unknown ids."""

    sorted_ids: Tensor
    rows: Tensor
    ids_by_row: Tensor
    runs: list[int]
    """The first row and the length of each run of rows in use, in turn."""


class _Watch:
    """Learns that ids were refused, with no wait for a GPU."""

    def __init__(self) -> None:
        self.has_warned = self.has_begun = False
        self._asked: devices.Download | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watch, ()

    def refusals(self, refused: Tensor) -> int:
        if not devices.runs_ahead(refused.device):
            return int(refused)
        if devices.is_capturing() or (self._asked and not self._asked.has_arrived):
            return 0
        asked, self._asked = self._asked, devices.Download(refused)
        return asked.wait() if asked else 0


class DynamicTable(nn.Module):
    """What the two modules share. Their ``weight`` has one row more than ``max_rows``: zeros, for ids with no row."""

    weight: Tensor
    frozen: Frozen | None = None
    mirrors: Sequence[Tensor] | None = None
    """The tensors that get the first vectors, if not ``weight``."""

    def _make_map(self, max_rows: int, min_count: int, init_std: float, max_counted: int | None) -> None:
        self.max_rows, self.min_count, self.init_std = max_rows, min_count, init_std
        self.id_map = IdMap(max_rows, min_count, max_counted or max(max_rows, _LEAST_COUNTED))
        self.seed = int(torch.randint(2**62, (), device="cpu"))
        self._watch = _Watch()

    def reset_parameters(self) -> None:
        """Forget every id."""
        nn.init.zeros_(self.weight)
        if "id_map" in vars(self):
            self.id_map.load({key: values[:0] for key, values in self.id_map.state().items()})

    @property
    def rows_used(self) -> int:
        return int(self.id_map.used)

    @property
    def ids(self) -> Tensor:
        """Those that have a row, in the order in which they got it."""
        return self.id_map.ids[: self.rows_used].clone()

    def runs(self) -> Iterator[tuple[int, Tensor]]:
        """The first row and the ids of each run of rows in use."""
        self.id_map.move(self.weight.device)
        ids = self.id_map.ids[: self.rows_used]
        for stripe in range(min(stripes.STRIPES, len(ids))):
            yield stripes.start_of(stripe, self.max_rows), ids[stripe :: stripes.STRIPES]

    def known_rows(self, ids: Tensor) -> Tensor:
        """Each id's row. This admits and counts nothing."""
        if ids.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"{type(self).__name__} got ids of type {ids.dtype}. Give torch.int64 or torch.int32.")
        ids = ids.long().contiguous()
        if self.frozen is not None:
            places = torch.bucketize(ids, self.frozen.sorted_ids[:-1])
            return self.frozen.rows[places].masked_fill(self.frozen.sorted_ids[places] != ids, self.max_rows)
        if not self._watch.has_begun:
            self._begin()
        self.id_map.move(self.weight.device)
        return self.id_map.find(ids)

    @eagerly
    def rows_for(self, ids: Tensor) -> Tensor:
        """Each id's row, once a call in training has counted and admitted them."""
        rows = self.known_rows(ids)
        # Activation checkpointing makes a call again, in backward.
        if not (self.training and torch.is_grad_enabled() and self.weight.requires_grad) or backward_pass() >= 0:
            return rows
        ids, flat = ids.long().reshape(-1).contiguous(), rows.view(-1)
        has_peers = peers.has_peers(self)
        if devices.runs_ahead(ids.device) and not has_peers:
            self._admit(ids, flat == self.max_rows)
            return self.id_map.find(ids).view(rows.shape)
        places = (flat == self.max_rows).nonzero()[:, 0]
        unknown = ids[places]
        if has_peers:
            peers.gather(self, (self.seed, unknown.cpu()), then="admit_everyones")
        else:
            self._admit(unknown)
        flat[places] = self.id_map.find(unknown)
        return rows

    def admit_everyones(self, values: Sequence[tuple[int, Tensor] | None]) -> None:
        seeds, parts = zip(*filter(None, values), strict=True)
        if not self._watch.has_begun:
            self._begin()
        # As DDP does with dense layers, since the ranks may have been seeded differently.
        self.seed = seeds[0]
        self.id_map.move(self.weight.device)
        self._admit(torch.cat(parts).to(self.weight.device))

    def _admit(self, ids: Tensor, unknown: Tensor | None = None) -> None:
        if not len(ids):
            return
        ids, rows = self.id_map.admit(ids, unknown)
        for weight in self.mirrors or [self.weight]:
            write_first_vectors(*_shard_of(weight), self.seed, self.init_std, ids, rows)
        if not self._watch.has_warned:
            self.warn_if_full(self._watch.refusals(self.id_map.refused))

    def warn_if_full(self, refused: int) -> None:
        """Once."""
        if refused and not self._watch.has_warned:
            self._watch.has_warned = True
            warnings.warn(
                f"A {type(self).__name__.removeprefix('Sharded')} of width {self.weight.shape[1]} is full: all "
                f"{self.max_rows:,} rows are taken, and {refused:,} new ids have found none so far. Their vectors stay "
                "zero. Resume from a checkpoint with a larger max_rows, or raise min_count.",
                stacklevel=2,
            )

    def _begin(self) -> None:
        """Rows must be zero until they are taken, so that their optimizer state stays fresh."""
        self._watch.has_begun, (shard, _) = True, _shard_of((self.mirrors or [self.weight])[0])
        if not self.rows_used and shard[:1].any():
            shard.zero_()
            warnings.warn(
                f"Something has initialized the weight of a {type(self).__name__.removeprefix('Sharded')}, which has "
                "no effect: an id gets its first vector along with its row. Set the size of those with init_std.",
                stacklevel=2,
            )

    def frozen_map(self) -> Frozen:
        runs, ids = list(self.runs()), self.ids
        sorted_ids, order = ids.sort()
        rows = nn.functional.pad(self.id_map.row_of(order), (0, 1), value=self.max_rows)
        by_row = torch.cat([ids[:0], *(own for _, own in runs)])
        return Frozen(
            nn.functional.pad(sorted_ids, (0, 1)), rows, by_row, [n for s, own in runs for n in (s, len(own))]
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "DynamicTable":
        if is_averaging_a_model():
            # It follows parameters and buffers alone. Rows never move, so the average can go by this very map.
            memo[id(self.id_map)] = self.id_map
        make, arguments, state = cast(tuple[Any, ...], self.__reduce_ex__(4))[:3]
        copy = memo[id(self)] = cast(DynamicTable, make(*arguments))
        copy.__setstate__(deepcopy(state, memo))  # type: ignore[no-untyped-call]
        return copy

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The map is in no buffers, which DDP would broadcast at every step."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        state = {**self.id_map.state(), "seed": torch.tensor(self.seed, device="cpu")}
        destination.update({prefix + key: state[key] for key in _OWN_KEYS})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *lists: list[str]
    ) -> None:
        own, saved = {key: state.pop(prefix + key, None) for key in _OWN_KEYS}, state.get(f"{prefix}weight")
        absent = [prefix + key for key, value in own.items() if value is None]
        missing += absent
        if saved is not None and absent:
            raise ValueError(
                f"The checkpoint has '{prefix}weight' but no '{absent[0]}', so its rows belong to no raw ids. Load it "
                "into the kind of module that saved it."
            )
        if saved is not None and len(own["ids"]) > self.max_rows:
            raise ValueError(
                f"The checkpoint has {len(own['ids']):,} ids in '{prefix}weight', but max_rows is {self.max_rows:,}. "
                "Raise it to at least that."
            )
        if saved is not None and saved.shape[1:] == self.weight.shape[1:]:
            with torch.inference_mode(False), torch.no_grad():
                self.id_map.load(own)
                self.seed = int(own["seed"])
                if len(saved) != len(self.weight):
                    stripes.move_rows(saved, *_shard_of(self.weight), self.max_rows)
                    growth.follow_in_optimizers(self.weight, len(saved))
                    state[f"{prefix}weight"] = self.weight
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *lists)

    def extra_repr(self) -> str:
        return f"{self.max_rows}, {self.weight.shape[1]}, min_count={self.min_count}"


def _shard_of(weight: Tensor) -> tuple[Tensor, tuple[int, int]]:
    if isinstance(weight, SpreadTensor):
        return weight.local, (weight.shard.first_row, weight.shard.first_column)
    return weight.data, (0, 0)


def _require_options(max_rows: int, min_count: int, init_std: float, max_counted: int | None) -> None:
    for name, value in (("max_rows", max_rows), ("min_count", min_count), ("max_counted", max_counted)):
        if value is not None and not (isinstance(value, int) and 1 <= value <= MOST_ROWS):
            raise ValueError(f"`{name}` got {value!r}. Give a whole number from 1 to {MOST_ROWS:,}.")
    if not 0 <= init_std < math.inf:
        raise ValueError(f"`init_std` got {init_std!r}. Give a number of 0 or more.")


class DynamicEmbedding(DynamicTable, nn.Embedding):
    """An ``nn.Embedding`` that takes any int64 as an id. No two ids share a vector.

    An id gets a row once training has seen it ``min_count`` times, over all ranks. Until then its vector is zero. Only
    a call in training mode, with gradients on, counts.

    Args:
        max_rows: The most ids that can have a row. None is ever evicted.
        embedding_dim: The width of a vector.
        min_count: How often an id must be seen.
        init_std: The standard deviation of first vectors. They follow from the id and from torch's seed at this call.
        max_counted: The most ids without a row whose counts are kept. By default ``max_rows``, and at least 65,536.
        sparse: As for ``nn.Embedding``.
        device: Likewise.
        dtype: Likewise.
    """

    def __init__(
        self,
        max_rows: int,
        embedding_dim: int,
        min_count: int = 1,
        *,
        init_std: float = 1.0,
        max_counted: int | None = None,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _require_options(max_rows, min_count, init_std, max_counted)
        super().__init__(max_rows + 1, embedding_dim, max_rows, sparse=sparse, device=device, dtype=dtype)
        self._make_map(max_rows, min_count, init_std, max_counted)

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up_rows(self.rows_for(input))

    def look_up_rows(self, rows: Tensor) -> Tensor:
        return super().forward(rows)


class DynamicEmbeddingBag(DynamicTable, nn.EmbeddingBag):
    """An ``nn.EmbeddingBag`` that takes any int64 as an id. An id with no row adds zeros, and counts in a mean.

    Args:
        mode: ``"sum"`` or ``"mean"``.
        include_last_offset: As for ``nn.EmbeddingBag``. The others are as for `DynamicEmbedding`.
    """

    def __init__(
        self,
        max_rows: int,
        embedding_dim: int,
        min_count: int = 1,
        mode: str = "mean",
        *,
        init_std: float = 1.0,
        max_counted: int | None = None,
        include_last_offset: bool = False,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _require_options(max_rows, min_count, init_std, max_counted)
        if mode not in ("sum", "mean"):
            raise ValueError(f"`mode` got {mode!r}. Give 'sum' or 'mean'. For a maximum, pool a DynamicEmbedding.")
        options: dict[str, Any] = {"sparse": sparse, "device": device, "dtype": dtype, "padding_idx": max_rows}
        super().__init__(max_rows + 1, embedding_dim, mode="sum", include_last_offset=include_last_offset, **options)
        self.divides = mode == "mean"
        """torch's own mean would leave out the ids with no row, which are its padding."""
        self._make_map(max_rows, min_count, init_std, max_counted)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if self.divides and per_sample_weights is not None:
            raise ValueError("DynamicEmbeddingBag pools by mean and is given weights. Build it with mode='sum'.")
        sums = self.look_up_rows(self.rows_for(input), None if offsets is None else offsets.long(), per_sample_weights)
        if not self.divides or offsets is None:
            return sums / max(input.shape[1], 1) if self.divides else sums
        offsets = offsets if self.include_last_offset else nn.functional.pad(offsets, (0, 1), value=len(input))
        return sums / offsets.diff().clamp(min=1)[:, None]

    def look_up_rows(self, rows: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        return super().forward(rows, offsets, weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={'mean' if self.divides else 'sum'!r}"
