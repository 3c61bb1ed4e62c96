"""The reference ranker's terms for numeric columns."""

import torch
from torch import Tensor, nn

# Under one optimizer, these make a column's overall slope learn faster than its bends, which overfit sooner.
_SLOPE_SCALE, _PIECE_SCALE, _MISSING_SCALE = 1.5, 0.7, 3.0


class PiecewiseLinear(nn.Module):
    """For each label, the sum of a function of each number, which is linear between that column's knots.

    A missing number arrives as exactly 0, and has a term of its own.
    """

    lows: Tensor
    highs: Tensor
    scales: Tensor

    def __init__(self, knots: list[list[float]], labels: int) -> None:
        super().__init__()
        most = max(map(len, knots))
        padded = torch.tensor([column + column[-1:] * (most - len(column)) for column in knots])
        widths = padded.diff(dim=1)
        self.register_buffer("lows", padded[:, :-1].clone())
        self.register_buffer("highs", padded[:, 1:].clone())
        self.register_buffer("scales", torch.where(widths > 0, _PIECE_SCALE / widths, 0))
        self.weights = nn.Linear(len(knots) * (most + 1), labels, bias=False)
        nn.init.zeros_(self.weights.weight)

    def forward(self, dense: Tensor) -> Tensor:
        # Measured from the column's mean, which is 0.
        pieces = dense.unsqueeze(2).clamp(self.lows, self.highs) - self.lows.clamp(min=0).minimum(self.highs)
        missing = (dense == 0).to(dense.dtype) * _MISSING_SCALE
        terms: Tensor = self.weights(torch.cat([dense * _SLOPE_SCALE, missing, (pieces * self.scales).flatten(1)], 1))
        return terms
