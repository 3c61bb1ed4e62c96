"""The plain descriptions that every table-batched kernel works from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate, count
from typing import NamedTuple

from torch import Tensor

from lightning_rec._common.descriptors import MEAN, SUM, UNPOOLED, sources_of
from lightning_rec.tbe.storage import DEVICE, Pinned, Storage

_layout_numbers = count()


@dataclass(eq=False)
class Table:
    """The rows and columns of one table that this process holds."""

    name: str
    weight: Tensor
    """Contiguous, ``[rows, width]``, in fp32, fp16 or bf16. It may have no rows."""
    seed: int = 0
    """Seeds stochastic rounding, with the step and the element's place in the whole table."""
    first_row: int = 0
    first_column: int = 0
    storage: Storage = DEVICE
    """Where its weights and its optimizer state are allocated."""


class Feature(NamedTuple):
    """One list of bags in a lookup. Several features may read one table."""

    name: str
    table: Table
    mean: bool = False


class Layout:
    """What one forward call reads: its features in the order of their ids. The tables share a dtype and a device.

    A pooled output is ``[batch, sum of the features' widths]``. An unpooled one is ``[ids, width]``, so its tables
    share a width too.
    """

    def __init__(self, features: Sequence[Feature], pooled: bool = True) -> None:
        self.features = tuple(features)
        self.pooled = pooled
        self.tables = list(dict.fromkeys(feature.table for feature in features))
        positions = {table: position for position, table in enumerate(self.tables)}
        self.feature_tables = [positions[feature.table] for feature in features]
        self.pinned = frozenset(at for table, at in positions.items() if isinstance(table.storage, Pinned))
        self.means = [feature.mean for feature in features]
        self.widths = [feature.table.weight.shape[1] for feature in features]
        self.number = next(_layout_numbers)
        """By which a kernel says where it found a fault."""
        self.readers = [feature.table for feature in features]
        self.poolings = tuple((MEAN if mean else SUM) if pooled else UNPOOLED for mean in self.means)
        self.columns = tuple(accumulate((width * pooled for width in self.widths[:-1]), initial=0))[: len(features)]
        self.sources = sources_of((tuple(self.feature_tables), self.poolings, self.columns))


@dataclass(eq=False)
class Lookup:
    """The inputs of one forward call and, after backward, the gradient of its output."""

    layout: Layout
    ids: Tensor
    """int64, ordered by feature, then by sample."""
    offsets: Tensor
    """int64, ``[features * batch + 1]``, from 0 to the number of ids."""
    weights: Tensor | None = None
    """fp32, one per id."""
    grad: Tensor | None = None
    """fp32, in the shape of the output. Contiguous, except that on the CPU there may be gaps between its rows."""
    prepared: object = None
    """Work that a kernel did ahead of the update, such as sorting the ids."""
    count: Tensor | None = None
    """For a pooled lookup on CUDA whose ``ids`` are a buffer with room to spare: how many are in use, in int64."""


@dataclass(eq=False)
class Gradient:
    """One table's gradient, never materialised: ``clamp(scale * sum over lookups, -clip, clip)`` for each row.

    Ids outside the table add nothing, so a caller can leave an id out by setting it to -1.
    """

    table: Table
    lookups: list[Lookup] = field(default_factory=list)
    scale: Tensor | None = None
    """An fp32 scalar on the table's device, so that clipping by norm needs no host sync."""
    clip: float = math.inf


class Rule(IntEnum):
    """The update rules of cuda_ext/csrc/row_update.h."""

    SGD = 0
    MOMENTUM = 1
    ADAGRAD = 2
    ROW_WISE_ADAGRAD = 3
    ADAM = 4
    AMSGRAD = 5
    RMSPROP = 6
    RMSPROP_MOMENTUM = 7

    def state_width(self, width: int) -> int:
        """How many columns each state tensor of a table has."""
        return 1 if self is Rule.ROW_WISE_ADAGRAD else width


class Coefficients(NamedTuple):
    """An optimizer's options for one step, reduced to what a row's update needs."""

    lr: float
    """With any decay and bias correction folded in."""
    eps: float = 0.0
    sign: float = 1.0
    """-1 to maximize."""
    l2: float = 0.0
    """Weight decay that is added to the gradient."""
    shrink: float = 1.0
    """Decoupled weight decay, as a factor on the weight."""
    beta1: float = 0.0
    gain1: float = 0.0
    """The first moment becomes ``beta1 * moment + gain1 * gradient``."""
    beta2: float = 0.0
    gain2: float = 0.0
    """The second moment becomes ``beta2 * moment + gain2 * gradient ** 2``.

    Under every rule ``beta1`` decays the first state tensor and ``beta2`` the second. So RMSprop's are its alpha and
    its momentum.
    """
    lookahead: float = 0.0
    """1 for Nesterov momentum."""


NO_HORIZON = 2**32 - 1


@dataclass(eq=False, slots=True)
class Idle:
    """Which rows of a table a step sweeps. `IdleRows` keeps it from step to step.

    The update stamps its rows with ``now``. The sweep then gives a gradient of zero to those that were stamped in the
    ``horizon`` steps before. The others are *at rest*: only decoupled decay reaches them, and their state lags.
    """

    stamps: Tensor
    """int32, ``[rows]``."""
    decays: Tensor
    """float64 on the host, ``[more than missed, 2]``. Row n has the products of each beta over the last n steps."""
    now: int
    horizon: int = NO_HORIZON
    missed: int = 0
    """The most steps by which any row's state lags."""


@dataclass(eq=False, slots=True)
class Step:
    """How one table is updated in one optimizer step."""

    rule: Rule
    coefficients: Coefficients
    state: tuple[Tensor, ...] = ()
    """Contiguous fp32: the tensors that the rule keeps, each with ``rule.state_width`` numbers for a row."""
    number: int = 1
    """Counts the table's steps from 1."""
    idle: Idle | None = None
    """None leaves the rows without a gradient as they are."""
