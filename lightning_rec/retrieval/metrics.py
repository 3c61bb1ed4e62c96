"""What a list of recommendations is judged by."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from typing_extensions import override

from lightning_rec.retrieval.loss import IGNORED


class RankingMetrics(Metric):
    """Hit rate, NDCG and MRR at each k, for one target a query. It is exact on ranks with any numbers of queries.

    Its result is a dict, with keys such as ``"ndcg@10"``, for ``self.log_dict``.

    Args:
        k: The lengths of list to judge.
        ignore_index: A target that stands for none.
        metric_kwargs: For ``torchmetrics.Metric``.
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False
    places: Tensor  # how often the target came first, second and so on, and last how often it was missed

    def __init__(
        self, k: Sequence[int] | int = (10,), ignore_index: int | None = IGNORED, **metric_kwargs: Any
    ) -> None:
        super().__init__(**metric_kwargs)
        self.k, self.ignore_index = (k,) if isinstance(k, int) else tuple(k), ignore_index
        if not self.k or any(type(each) is not int or each < 1 for each in self.k):
            raise ValueError(f"`k` got {k!r}. Give whole numbers of 1 or more.")
        self.add_state("places", torch.zeros(max(self.k) + 1, dtype=torch.int64), dist_reduce_fx="sum")

    @override
    def update(self, ids: Tensor, targets: Tensor) -> None:
        """``ids`` is ``[B, K]``, best first, and ``targets`` is ``[B]``."""
        longest = max(self.k)
        if ids.dim() != 2 or targets.shape != ids.shape[:1] or ids.is_floating_point() or targets.is_floating_point():
            raise ValueError(
                f"RankingMetrics got {ids.dtype} {list(ids.shape)} and {targets.dtype} {list(targets.shape)}. Give the "
                "ids that top_k returns second, of shape [B, K], and target ids of shape [B]."
            )
        if ids.shape[1] < longest:
            raise ValueError(
                f"RankingMetrics has k={longest}, but got lists of {ids.shape[1]} ids. Ask top_k for more."
            )
        places = ((ids[:, :longest] == targets[:, None]).cumsum(1) == 0).sum(1)
        counted = torch.ones_like(places) if self.ignore_index is None else (targets != self.ignore_index).long()
        # Not in place, since the state may have been made in inference mode.
        self.places = self.places.index_add(0, places, counted)

    @override
    def compute(self) -> dict[str, Tensor]:
        shares = self.places[:-1].double() / self.places.sum()
        ranks = torch.arange(1, len(shares) + 1, dtype=torch.float64, device=shares.device)
        gains = {"hit_rate": shares, "ndcg": shares / (ranks + 1).log2(), "mrr": shares / ranks}
        return {f"{name}@{k}": gain[:k].sum().float() for k in self.k for name, gain in gains.items()}
