"""Seeded random tables, lookups and optimizers, and the check of a kernel against the reference."""

import math
import random

import torch

from lightning_rec.tbe.spec import Coefficients, Feature, Gradient, Idle, Layout, Lookup, Rule, Step, Table
from tests.tbe import reference

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
WIDTHS = (1, 2, 3, 4, 7, 8, 10, 16, 17, 31, 32, 48, 64, 96, 100, 128, 200, 256, 257, 520, 1280)
SUBTRACT = Step(Rule.SGD, Coefficients(lr=1.0))


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)

    def tables(self, dtype, widths, same_width=False):
        shared = self.choice(widths)
        shapes = [
            (self.choice((0, 1, 3, 40, 64, 300)), shared if same_width else self.choice(widths))
            for _ in range(self.randint(1, 4))
        ]
        return [Table(f"t{i}", torch.randn(shape).to(dtype), seed=i) for i, shape in enumerate(shapes)]

    def layout(self, tables, pooled, means=(False, True)):
        readers = tables + self.choices(tables, k=self.randint(0, 2))
        self.shuffle(readers)
        features = [Feature(f"f{i}", table, pooled and self.choice(means)) for i, table in enumerate(readers)]
        return Layout(features, pooled)

    def lookup(self, layout, weighted, batch=None):
        batch = self.choice((0, 1, 2, 9, 33)) if batch is None else batch
        lengths, ids = [], []
        for feature in layout.features:
            rows = len(feature.table.weight)
            shortest, longest = self.choice(((0, 0), (1, 1), (0, 1), (0, 5), (0, 5), (10, 50))) if rows else (0, 0)
            lengths.append(torch.randint(shortest, longest + 1, (batch,)))
            ids.append((torch.rand(int(lengths[-1].sum())) ** self.choice((1, 6)) * rows).long())
        return lookup_of(layout, torch.cat(ids), torch.cat(lengths), weighted)

    def optimizer(self, rule, plain=False):
        # An eps this large keeps a step well conditioned where a gradient is near zero.
        options = {"lr": self.choice((0.01, 0.1, 0.5))} | ({"eps": 0.01} if rule >= Rule.ADAGRAD else {})
        options["maximize"] = self.random() < 0.2
        if not plain:
            options["weight_decay"] = self.choice((0.0, 0.1))
        if rule == Rule.MOMENTUM:
            options |= {"momentum": 0.9} | self.choice(({}, {"nesterov": True}, {"dampening": 0.3}))
        if rule in reference.ADAMS:
            options |= {"betas": (0.8, 0.95), "amsgrad": rule == Rule.AMSGRAD}
        if rule in reference.RMSPROPS:
            options |= {"alpha": 0.9, "momentum": 0.7 * (rule == Rule.RMSPROP_MOMENTUM)}
        return reference.Optimizer(rule, options, decoupled=self.random() < 0.5)

    def gradient(self, table, lookups):
        scale = self.choice((None, None, torch.tensor(0.25)))
        return Gradient(table, lookups, scale, clip=self.choice((math.inf, math.inf, 0.5)))

    def idle(self, table, rule):
        """Rows that are swept, at rest and lagging by every amount, in runs that are all alike or mixed."""
        rows, now = len(table.weight), 1000
        ages = torch.randint(1, 12, (rows,)).where(torch.arange(rows) // 64 % 2 == 1, self.choice((2, 9)))
        ages = torch.randint(1, 12, (rows,)) if rows < 64 else ages
        stamps, decays = (now - ages).int(), torch.rand(4, 2, dtype=torch.float64)
        decays[0] = 1
        if rule in (Rule.SGD, Rule.ADAGRAD, Rule.ROW_WISE_ADAGRAD) or self.random() < 0.2:
            return Idle(stamps, decays, now)
        return Idle(stamps, decays, now, horizon=4, missed=3)

    def leave_out_some_ids(self, lookup):
        if self.random() < 0.3:
            lookup.ids = lookup.ids.masked_fill(torch.rand(len(lookup.ids)) < 0.3, -1)


def lookup_of(layout, ids, lengths, weighted=False):
    """A lookup with a random gradient. Each id's share is a binary fraction, so long sums stay exact."""
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    weights = torch.randint(-8, 9, ids.shape) / 4 if weighted else None
    if not layout.pooled:
        return Lookup(layout, ids, offsets, weights, torch.randint(-32, 33, (len(ids), layout.widths[0])) / 16)
    strips = [
        torch.randint(-32, 33, (len(bags), width)) / 16 * (bags.clamp(min=1)[:, None] if mean else 1)
        for bags, width, mean in zip(lengths.tensor_split(len(layout.widths)), layout.widths, layout.means, strict=True)
    ]
    return Lookup(layout, ids, offsets, weights, torch.cat(strips, dim=1))


def state_for(table, rule):
    shape = table.weight.shape[:1] if rule == Rule.ROW_WISE_ADAGRAD else table.weight.shape
    return tuple(torch.rand(shape) + 0.1 for _ in reference.STATE_NAMES[rule])


def assert_near(actual, expected):
    """fp32 is held to a share of the largest value. Narrow types may be one of their steps further off."""
    assert actual.shape == expected.shape
    largest = max(1.0, float(expected.abs().max())) if expected.numel() else 1.0
    rtol = 0 if actual.dtype == torch.float32 else torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=4e-6 * largest)


def check_forward(kernel, lookup, training=True):
    output = kernel.forward(lookup, training)
    assert output.dtype == torch.float32
    assert not output.requires_grad
    assert_near(output, reference.forward(lookup, {t: t.weight.double() for t in lookup.layout.tables}))


def check_update(kernel, gradients, optimizers, states, number=1, idle=None):
    """Steps the tables of ``gradients``, and sweeps those in ``idle``. All else in ``states`` must keep its bits."""
    before = {table: [t.clone() for t in (table.weight, *state)] for table, state in states.items()}
    kept = {table: [slice(None)] * len(tensors) for table, tensors in before.items()}
    expected, stamps, updates = {}, {}, []
    for gradient in gradients:
        table, optimizer, own = gradient.table, optimizers[gradient.table], (idle or {}).get(gradient.table)
        expected[table], kept[table] = optimizer.step(gradient, states[table], number, own)
        if own:
            stamps[table] = own.stamps.masked_fill(reference.dense_gradient(gradient)[1], own.now)
        updates.append((gradient, Step(optimizer.rule, optimizer.coefficients(number), states[table], number, own)))
    kernel.update(updates)
    if stamps:
        kernel.sweep([update for update in updates if update[1].idle])
    for table, state in states.items():
        assert table not in stamps or torch.equal(idle[table].stamps, stamps[table])
        for index, (actual, rows) in enumerate(zip((table.weight, *state), kept[table], strict=True)):
            assert torch.equal(actual[rows], before[table][index][rows])
            if table in expected:
                assert_near(actual, expected[table][index])


def check_sweep(kernel, seed, rule, dtype, widths, rows=(0, 3, 200, 330)):
    """Tables of which one is lazy and one gets no id, under an optimizer that moves idle rows."""
    draw = Draw(seed)
    shapes = [(count, widths[index % len(widths)]) for index, count in enumerate((40, 70, *rows))]
    tables = [Table(f"t{i}", torch.randn(shape).to(dtype), seed=i) for i, shape in enumerate(shapes)]
    lookup = draw.lookup(draw.layout(tables, pooled=True), weighted=False, batch=9)
    draw.leave_out_some_ids(lookup)
    gradients = [draw.gradient(table, [] if table is tables[1] else [lookup]) for table in tables]
    optimizers = {table: draw.optimizer(rule) for table in tables}
    for table in tables[1::2]:
        optimizers[table].options["weight_decay"], optimizers[table].decoupled = 0.1, True
    idle = {table: draw.idle(table, rule) for table in tables[1:]}
    check_update(kernel, gradients, optimizers, {table: state_for(table, rule) for table in tables}, 3, idle)
