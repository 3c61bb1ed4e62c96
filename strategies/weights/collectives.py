"""What takes all shards of a tensor. A rank may ask for any of it alone, and the others serve it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from itertools import count
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rec._common.ranks import Ranks, digest
from lightning_rec._common.rendezvous import Rendezvous, Request
from lightning_rec.strategies.weights.values import Values, fingerprint

_MOST_SUMS = 4096


class NotOnAllRanks(RuntimeError):
    def __init__(self, table: str) -> None:
        super().__init__(
            f"The ranks are out of step: this one needs all shards of a tensor that comes from table '{table}', but "
            "another has not made the same tensor, or has changed it since. Do that work alike on every rank."
        )


class Collectives:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._rendezvous = ranks, Rendezvous.of(ranks)
        self._server = self._rendezvous.register(self)
        self.placements = count()
        """Tells apart the tables of one name in the models that a job has sharded."""
        self.lenders = WeakSet[Any]()
        """Each has ``lend(key)``, which may make values that this rank has had no use for yet."""
        self.sums: OrderedDict[int, Any] = OrderedDict()
        """Recent sums that all ranks took with a gradient, by number. A rank may owe backward its part of any."""
        self._sum_numbers = count()

    @staticmethod
    @lru_cache(maxsize=1)
    def of(ranks: Ranks) -> "Collectives":
        return Collectives(ranks)

    def rows(self, values: Values, first: int, end: int) -> Tensor:
        """A range of rows, at full width."""
        if values.whole is not None:
            return values.whole[first:end].clone()
        rows: Tensor = self._ask(values, ("rows", first, end))
        return rows

    def all_do(self, values: Values, deed: Hashable) -> bool:
        """Whether every rank is about to do the same with these values. The others wait meanwhile."""
        job = values.key, "nothing"
        request = Request(self._server, job, f"a copy of '{values.table}'", digest(job, deed))
        return self._rendezvous.ask(request, lambda: False, lambda: True)

    def before_write(self, values: Values) -> None:
        """No rank changes a table or its gradient while another may still ask for the old values."""
        if values.owner is not None:
            self._rendezvous.meet(f"a write to table '{values.table}'")

    def take(self, values: Values, ids: Tensor) -> Tensor:
        """The rows with these ids, which may differ from rank to rank."""
        rows: Tensor = self._ask(values, ("take",), ids)
        return rows

    def put(self, values: Values, ids: Tensor, rows: Tensor) -> None:
        """Overwrite rows. Every rank's are written, as if one process had made all the calls."""
        self._ask(values, ("put",), (ids.cpu(), rows.cpu()))

    def reduce(self, values: Values, kind: str, dim: int | None, power: float | None = None) -> Tensor:
        """The "sum", "amax" or "amin" over one dimension or both, of the values or of ``abs(values) ** power``."""
        result: Tensor = self._ask(values, ("reduce", kind, dim, power))
        return result

    def keep_sum(self, note: Any) -> int:
        """Put it in `sums`, on every rank alike."""
        number = next(self._sum_numbers)
        self.sums[number] = note
        # A note holds its operands, and is of no use once a table that it read has changed.
        while len(self.sums) > _MOST_SUMS or not next(iter(self.sums.values())).is_current():
            self.sums.popitem(last=False)
        return number

    def sum_with_gradient(
        self, values: Values, dim: int | None, power: float | None, note: Any
    ) -> tuple[Tensor, int | None]:
        """Also the number under which ``note`` is kept in `sums`, if every rank made this call."""
        job = values.key, "reduce", "sum", dim, power

        def together() -> tuple[Tensor, int]:
            return self._run(values, job[1:], None), self.keep_sum(note)

        request = Request(self._server, job, f"a sum over table '{values.table}'", digest(job, "with a gradient"))
        total, number = self._rendezvous.ask(request, lambda: (self.serve(job, values), None), together)
        if total is NotOnAllRanks:
            raise NotOnAllRanks(values.table)
        return total, number

    def require_same(self, values: Values, written: int) -> None:
        if len(set(self._rendezvous.gather(f"a write to table '{values.table}'", lambda: written))) > 1:
            raise RuntimeError(
                f"The ranks wrote different values to table '{values.table}', of which there is only one. Write the "
                "same on every rank, or assign rows by their ids, as in weight[ids] = rows."
            )

    def _ask(self, values: Values, work: tuple[Any, ...], own: Any = None) -> Any:
        job = values.key, *work
        request = Request(self._server, job, f"a use of the weight of '{values.table}'", digest(job))
        result = self._rendezvous.ask(
            request, partial(self.serve, job, values, own), partial(self._run, values, work, own)
        )
        if result is NotOnAllRanks:
            raise NotOnAllRanks(values.table)
        return result

    def serve(self, job: tuple[Any, ...], values: Values | None = None, own: Any = None) -> Any:
        if job[1] == "nothing":
            return None
        values = values or next((v for v in list(Values.alive) if v.key == job[0]), None)
        values = values or next(filter(None, (lender.lend(job[0]) for lender in list(self.lenders))), None)
        if not all(self._ranks.gather(values is not None)) or values is None:
            return NotOnAllRanks
        return self._run(values, job[1:], own)

    def state(self) -> None:
        """A job names the very values that it needs."""

    def _run(self, values: Values, work: tuple[Any, ...], own: Any) -> Any:
        run: Callable[..., Any] = getattr(self, f"_{work[0]}")
        # The result may be changed in place later, in any mode.
        with torch.inference_mode(False), torch.no_grad():
            return run(values, *work[1:], *(() if work[0] in ("rows", "reduce") else (own,)))

    def _rows(self, values: Values, first: int, end: int) -> Tensor:
        ranks, local = self._ranks, values.local
        whole = torch.empty(end - first, values.spread.shape[1], dtype=local.dtype, device=ranks.device)
        for shard in values.spread.shards:
            low, high = max(first, shard.first_row), min(end, shard.first_row + shard.rows)
            if low < high:
                place = whole[low - first : high - first, shard.slices[1]]
                if shard.rank == ranks.rank:
                    place.copy_(local[low - shard.first_row : high - shard.first_row])
                block = place.contiguous()
                dist.broadcast(block.view(torch.uint8), shard.rank, ranks.group)
                place.copy_(block)
        return whole.to(local.device)

    def _take(self, values: Values, ids: Tensor | None) -> Tensor | None:
        ranks, local, shard = self._ranks, values.local, values.spread.own
        everyones = ranks.gather(None if ids is None else ids.cpu())
        wanted = torch.cat([some for some in everyones if some is not None]).to(ranks.device).unique()
        rows = torch.zeros(len(wanted), values.spread.shape[1], dtype=local.dtype, device=ranks.device)
        held = (wanted >= shard.first_row) & (wanted < shard.first_row + shard.rows)
        rows[held, shard.slices[1]] = local[(wanted[held] - shard.first_row).to(local.device)].to(ranks.device)
        # Every byte is zero on all ranks but one.
        ranks.sum(rows.view(torch.uint8))
        return None if ids is None else rows[torch.searchsorted(wanted, ids.to(ranks.device))].to(local.device)

    def _put(self, values: Values, own: tuple[Tensor, Tensor] | None) -> None:
        local, shard = values.local, values.spread.own
        everyones = list(filter(None, self._ranks.gather(own)))
        for ids, rows in everyones:
            held = (ids >= shard.first_row) & (ids < shard.first_row + shard.rows)
            local[(ids[held] - shard.first_row).to(local.device)] = rows[held][:, shard.slices[1]].to(local)
        values.wrote(digest([fingerprint(tensor) for pair in everyones for tensor in pair]))

    def _reduce(self, values: Values, kind: str, dim: int | None, power: float | None) -> Tensor:
        local, spread = values.local, values.spread
        dtype = torch.promote_types(local.dtype, torch.float32 if local.is_floating_point() else torch.int64)
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        extreme = torch.inf if dtype.is_floating_point else limits.max
        neutral = {"sum": 0, "amax": -extreme, "amin": extreme}[kind]
        shape = () if dim is None else (spread.shape[1 - dim],)
        result = torch.full(shape, neutral, dtype=dtype, device=self._ranks.device)
        if spread.own.rows:
            own = result if dim is None else result[spread.own.slices[1 - dim]]
            own.copy_(reduce_shard(local, kind, dim, power, dtype))
        if kind == "sum":
            return self._ranks.sum(result).to(local.device)
        # An all-reduce would drop a NaN.
        everyones = [torch.empty_like(result) for _ in range(self._ranks.size)]
        dist.all_gather(everyones, result, self._ranks.group)
        extremes: Tensor = getattr(torch, kind)(torch.stack(everyones), 0)
        return extremes.to(local.device)


def reduce_shard(local: Tensor, kind: str, dim: int | None, power: float | None, dtype: torch.dtype) -> Tensor:
    dims = (0, 1) if dim is None else dim
    if kind != "sum":
        extremes: Tensor = getattr(torch, kind)(local, dims)
        return extremes
    return (local if power is None else local.to(dtype).abs().pow(power)).sum(dims, dtype=dtype)
