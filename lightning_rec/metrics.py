"""What teams judge a ranker by. Each metric takes logits, and is exact on any number of ranks."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.prints import rank_zero_warn
from typing_extensions import override

_BINS = 2**16
_LOGIT_LIMIT = 16.0


class StreamingAUROC(Metric):
    """AUC from a histogram of logits, in steps of 0.0005. It is NaN if any logit was.

    torchmetrics' own either keeps every score, or compares every score with thresholds that are spaced evenly
    in probability, which is too coarse where clicks are rare.
    """

    higher_is_better = True
    full_state_update = False
    counts: Tensor  # the bins of the negatives, those of the positives, and one for NaN

    def __init__(self) -> None:
        super().__init__()
        # Whole numbers, which no cast of the model to a lower precision touches, hold weights in fixed point.
        self.add_state("counts", torch.zeros(2 * _BINS + 1, dtype=torch.int64), dist_reduce_fx="sum")

    @override
    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        scaled = (logits.float().nan_to_num() + _LOGIT_LIMIT) * (_BINS / (2 * _LOGIT_LIMIT))
        bins = (scaled.clamp(0, _BINS - 1).long() + _BINS * labels.long()).masked_fill(logits.isnan(), 2 * _BINS)
        counts = torch.full_like(bins, 2**20) if weights is None else (weights.float() * 2**20).round().long()
        # A state that was reset in inference mode cannot be changed in place outside of it.
        if self.counts.is_inference() and not torch.is_inference_mode_enabled():
            self.counts = self.counts.clone()
        self.counts.index_add_(0, bins, counts)

    @override
    def compute(self) -> Tensor:
        negatives, positives = self.counts[:-1].view(2, _BINS).double()
        if self.counts[-1]:
            return torch.tensor(torch.nan, device=self.counts.device)
        pairs = positives.sum() * negatives.sum()
        if pairs == 0:
            rank_zero_warn("The rows evaluated all have one label, so they have no AUC. Is the file sorted by label?")
        # Within a bin, half of the pairs count as ordered.
        ordered: Tensor = (positives * (negatives.cumsum(0) - negatives / 2)).sum()
        return ordered.div(pairs).float()


class LogLoss(Metric):
    """The log loss, with two figures that come from the same sums.

    ``ne``, the normalized entropy, divides it by the log loss of always predicting the rows' own positive rate.
    ``calibration`` divides the predicted positives by the real ones.
    """

    full_state_update = False
    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(4, dtype=torch.float64), dist_reduce_fx="sum")

    @override
    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        logits, labels = logits.double(), labels.double()
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        terms = torch.stack([torch.ones_like(labels), labels, logits.sigmoid(), losses])
        self.sums = self.sums + (terms if weights is None else terms * weights).sum(dim=1)

    @override
    def compute(self) -> dict[str, Tensor]:
        rate, predicted, loss = self.sums[1:] / self.sums[0]
        entropy = torch.special.entr(rate) + torch.special.entr(1 - rate)
        return {"loss": loss.float(), "ne": (loss / entropy).float(), "calibration": (predicted / rate).float()}


class GroupedAUROC(Metric):
    """The mean of each group's AUC, weighted by its rows. A group with one label has none, and is left out.

    A group's rows may lie anywhere, so every row is kept until the end.
    """

    higher_is_better = True
    full_state_update = False
    logits: list[Tensor]
    labels: list[Tensor]
    groups: list[Tensor]
    weights: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        for name in ("logits", "labels", "groups", "weights"):
            self.add_state(name, [], dist_reduce_fx="cat")

    @override
    def update(self, logits: Tensor, labels: Tensor, groups: Tensor, weights: Tensor | None = None) -> None:
        # Equal rows must tie, though their place in a batch can change a logit's last bits.
        self.logits.append((logits.float() * 2**14).round())
        self.labels.append(labels.to(torch.uint8, copy=True))
        self.groups.append(groups.clone())
        self.weights.append(torch.ones_like(self.logits[-1]) if weights is None else weights.float().clone())

    @override
    def compute(self) -> Tensor:
        logits, labels, groups, weights = map(dim_zero_cat, (self.logits, self.labels, self.groups, self.weights))
        if logits.isnan().any():
            return logits.new_tensor(torch.nan)
        groups, (values, levels) = groups.unique(return_inverse=True)[1], logits.unique(return_inverse=True)
        # A tie is the rows of one group with one logit. The ties come out by group, and in it by logit.
        ties, tie = (groups * len(values) + levels).unique(return_inverse=True)
        group = ties // len(values)
        positives, negatives = (torch.bincount(tie, weights.double() * (labels == label)) for label in (1, 0))
        group_positives, group_negatives = torch.bincount(group, positives), torch.bincount(group, negatives)
        below = negatives.cumsum(0) - negatives / 2 - (group_negatives.cumsum(0) - group_negatives)[group]
        pairs = group_positives * group_negatives
        sizes = (group_positives + group_negatives)[pairs > 0]
        if not len(sizes):
            rank_zero_warn("No group has rows of both labels, so there is no grouped AUC. Is --data.group a row's id?")
        aucs = (torch.bincount(group, positives * below) / pairs)[pairs > 0]
        return ((aucs * sizes).sum() / sizes.sum()).float()


class RankerMetrics(nn.Module):
    """``loss``, ``auc``, ``ne``, ``calibration`` and, given groups, ``gauc``.

    With several labels each is the mean of theirs, which are also given, as in ``auc/clicked``.
    """

    def __init__(self, labels: list[str]) -> None:
        super().__init__()
        self.labels = labels
        self._metrics = [(LogLoss(), StreamingAUROC(), GroupedAUROC()) for _ in labels]
        self.all = nn.ModuleList(metric for three in self._metrics for metric in three)

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None, groups: Tensor | None) -> None:
        columns = (tensor.reshape(len(tensor), -1).unbind(1) for tensor in (logits, labels))
        for (loss, auc, grouped), *pair in zip(self._metrics, *columns, strict=True):
            loss.update(*pair, weights)
            auc.update(*pair, weights)
            if groups is not None:
                grouped.update(*pair, groups, weights)

    def compute(self) -> dict[str, Tensor]:
        each = [
            {"auc": auc.compute()} | loss.compute() | ({"gauc": grouped.compute()} if grouped.update_called else {})
            for loss, auc, grouped in self._metrics
        ]
        results = {name: torch.stack([found[name] for found in each]).mean() for name in each[0]}
        if len(each) > 1:
            for label, found in zip(self.labels, each, strict=True):
                results |= {f"{name}/{label}": value for name, value in found.items()}
        return results

    def reset(self) -> None:
        for three in self._metrics:
            for metric in three:
                metric.reset()
