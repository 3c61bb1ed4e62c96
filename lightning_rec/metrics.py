"""The area under the ROC curve, in fixed memory."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.prints import rank_zero_warn
from typing_extensions import override

_BINS = 2**16
_LOGIT_LIMIT = 16.0


class StreamingAUROC(Metric):
    """AUC from a histogram of logits, in steps of 0.0005.

    torchmetrics' own either keeps every score, or compares every score with thresholds that are spaced evenly
    in probability, which is too coarse where clicks are rare.
    """

    higher_is_better = True
    full_state_update = False
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(2 * _BINS, dtype=torch.int64), dist_reduce_fx="sum")

    @override
    def update(self, logits: Tensor, labels: Tensor) -> None:
        scaled = (logits.float().nan_to_num() + _LOGIT_LIMIT) * (_BINS / (2 * _LOGIT_LIMIT))
        bins = scaled.clamp(0, _BINS - 1).long() + _BINS * labels.long()
        self.counts.index_add_(0, bins, torch.ones_like(bins))

    @override
    def compute(self) -> Tensor:
        negatives, positives = self.counts.view(2, _BINS).double()
        pairs = positives.sum() * negatives.sum()
        if pairs == 0:
            rank_zero_warn("The rows evaluated all have one label, so they have no AUC. Is the file sorted by label?")
        # Within a bin, half of the pairs count as ordered.
        ordered: Tensor = (positives * (negatives.cumsum(0) - negatives / 2)).sum()
        return ordered.div(pairs).float()
