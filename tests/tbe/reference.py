"""The table-batched op in float64, from torch's own embedding, autograd and optimizers."""

from dataclasses import dataclass, field

import torch
from torch.nn import functional

from lightning_rec.tbe.spec import Coefficients, Rule

ADAMS, RMSPROPS = (Rule.ADAM, Rule.AMSGRAD), (Rule.RMSPROP, Rule.RMSPROP_MOMENTUM)
STATE_NAMES = {
    Rule.SGD: (),
    Rule.MOMENTUM: ("momentum_buffer",),
    Rule.ADAGRAD: ("sum",),
    Rule.ROW_WISE_ADAGRAD: ("sum",),
    Rule.ADAM: ("exp_avg", "exp_avg_sq"),
    Rule.AMSGRAD: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    Rule.RMSPROP: ("square_avg",),
    Rule.RMSPROP_MOMENTUM: ("square_avg", "momentum_buffer"),
}


def forward(lookup, weights):
    """``weights`` maps each table to its float64 values. Ids outside a table count as rows of zeros."""
    layout = lookup.layout
    batch = (len(lookup.offsets) - 1) // len(layout.features)
    outputs = []
    for index, (_, table, mean) in enumerate(layout.features):
        offsets = lookup.offsets[index * batch : (index + 1) * batch + 1]
        span = slice(offsets[0], offsets[-1])
        ids, rows = lookup.ids[span], len(weights[table])
        padded = functional.pad(weights[table], (0, 0, 0, 1))
        values = functional.embedding(ids.where((ids >= 0) & (ids < rows), rows), padded)
        if lookup.weights is not None:
            values = values * lookup.weights[span, None]
        if layout.pooled:
            lengths = offsets.diff()
            bags = torch.arange(batch).repeat_interleave(lengths)
            values = values.new_zeros(batch, values.shape[1]).index_add(0, bags, values)
            values = values / lengths.clamp(min=1)[:, None] if mean else values
        outputs.append(values)
    return torch.cat(outputs, dim=1 if layout.pooled else 0)


def dense_gradient(gradient):
    """The whole table's gradient before its scale and clip, and a mask of the rows that were looked up."""
    table = gradient.table
    leaf = torch.zeros(table.weight.shape, dtype=torch.float64, requires_grad=True)
    total, looked_up = torch.zeros_like(leaf), torch.zeros(len(leaf), dtype=torch.bool)
    for lookup in gradient.lookups:
        layout = lookup.layout
        weights = {other: other.weight.double() for other in layout.tables} | {table: leaf}
        total += torch.autograd.grad(forward(lookup, weights), leaf, lookup.grad.double())[0]
        batch = (len(lookup.offsets) - 1) // len(layout.features)
        for index, feature in enumerate(layout.features):
            if feature.table is table:
                ids = lookup.ids[lookup.offsets[index * batch] : lookup.offsets[(index + 1) * batch]]
                looked_up |= torch.isin(torch.arange(len(leaf)), ids)
    return total, looked_up


@dataclass
class Optimizer:
    """One of torch's optimizers, in both its own terms and the kernels'."""

    rule: Rule
    options: dict = field(default_factory=dict)
    decoupled: bool = False

    def coefficients(self, number):
        get = self.options.get
        lr, decay = get("lr"), get("weight_decay", 0.0)
        common = Coefficients(lr, get("eps", 0.0), -1.0 if get("maximize") else 1.0, l2=decay)
        if self.rule == Rule.MOMENTUM:
            gain = 1 - get("dampening", 0.0)
            return common._replace(beta1=get("momentum"), gain1=gain, lookahead=float(get("nesterov", False)))
        if self.rule in RMSPROPS:
            return common._replace(beta1=get("alpha"), gain1=1 - get("alpha"), beta2=get("momentum", 0.0))
        if self.rule not in ADAMS:
            return common
        beta1, beta2 = get("betas")
        root = (1 - beta2**number) ** 0.5
        adam = common._replace(beta1=beta1, gain1=1 - beta1, beta2=beta2, gain2=1 - beta2)
        adam = adam._replace(lr=lr * root / (1 - beta1**number), eps=get("eps") * root)
        return adam._replace(l2=0.0, shrink=1 - lr * decay) if self.decoupled else adam

    def step(self, gradient, state, number, idle=None):
        """The weight and state that a step should leave, and the rows that must keep their bits. Changes nothing."""
        grad, looked_up = dense_gradient(gradient)
        grad = (grad * (1 if gradient.scale is None else gradient.scale)).clamp(-gradient.clip, gradient.clip)
        before = [tensor.double() for tensor in (gradient.table.weight, *state)]
        after = [tensor.clone() for tensor in before]
        still = ~looked_up
        if idle is not None:
            lags = (idle.now - 1 - idle.stamps.long() - idle.horizon).clamp(0, idle.missed)
            for tensor, factors in zip(after[1:], idle.decays[lags].T, strict=False):
                tensor.mul_(factors.view(-1, *[1] * (tensor.dim() - 1)))
            still &= idle.now - idle.stamps.long() > idle.horizon
        self._step_every_row(grad, number, *after)
        for new, old in zip(after, before, strict=True):
            new[still] = old[still]
        shrink = 1 if idle is None else self.coefficients(number).shrink
        after[0][still] *= shrink
        return after, [still & (shrink == 1), *[still] * len(state)]

    def _step_every_row(self, grad, number, weight, *state):
        options = self.options
        if self.rule == Rule.ROW_WISE_ADAGRAD:
            grad = (-grad if options.get("maximize") else grad) + options.get("weight_decay", 0.0) * weight
            state[0].add_(grad.square().mean(dim=1))
            weight -= options["lr"] * grad / (state[0].sqrt() + options["eps"])[:, None]
            return
        kind = {
            **dict.fromkeys((Rule.SGD, Rule.MOMENTUM), torch.optim.SGD),
            Rule.ADAGRAD: torch.optim.Adagrad,
            **dict.fromkeys(ADAMS, torch.optim.AdamW if self.decoupled else torch.optim.Adam),
            **dict.fromkeys(RMSPROPS, torch.optim.RMSprop),
        }[self.rule]
        weight.grad = grad
        optimizer = kind([weight], **{"weight_decay": 0.0, **options})
        optimizer.state[weight] = dict(zip(STATE_NAMES[self.rule], state, strict=True), step=torch.tensor(number - 1.0))
        optimizer.step()
