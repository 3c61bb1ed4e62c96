"""Seeded random tables, lookups and optimizers, and the check of a kernel against the reference."""

import math
import random

import torch

from lightning_rec.tbe.spec import Coefficients, Feature, Gradient, Layout, Lookup, Rule, Step, Table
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
        if rule == Rule.ADAM:
            options["betas"] = (0.8, 0.95)
        return reference.Optimizer(rule, options, decoupled=self.random() < 0.5)

    def gradient(self, table, lookups):
        scale = self.choice((None, None, torch.tensor(0.25)))
        return Gradient(table, lookups, scale, clip=self.choice((math.inf, math.inf, 0.5)))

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
    return tuple(torch.rand(shape) + 0.1 for _ in range({Rule.SGD: 0, Rule.ADAM: 2}.get(rule, 1)))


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


def check_update(kernel, gradients, optimizers, states, number=1):
    """Steps the tables of ``gradients``. Every other table and row in ``states`` must keep its bits."""
    before = {table: [t.clone() for t in (table.weight, *state)] for table, state in states.items()}
    kept = {table: torch.ones(len(table.weight), dtype=torch.bool) for table in states}
    expected, updates = {}, []
    for gradient in gradients:
        table, optimizer = gradient.table, optimizers[gradient.table]
        expected[table] = optimizer.step(gradient, states[table], number)
        kept[table] = ~reference.dense_gradient(gradient)[1]
        updates.append((gradient, Step(optimizer.rule, optimizer.coefficients(number), states[table], number)))
    kernel.update(updates)
    for table, state in states.items():
        for index, actual in enumerate((table.weight, *state)):
            assert torch.equal(actual[kept[table]], before[table][index][kept[table]])
            if table in expected:
                assert_near(actual, expected[table][index])
