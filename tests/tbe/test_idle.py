"""Rows come to rest, and catch up, without a trace in the result."""

import random

import pytest
import torch

from lightning_rec.tbe import idle
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.idle import IdleRows, horizon_of
from lightning_rec.tbe.rows import lookup_of_rows
from lightning_rec.tbe.spec import NO_HORIZON, Coefficients, Gradient, Rule, Step, Table
from tests.tbe import reference


@pytest.mark.parametrize(
    ("rule", "options", "horizon"),
    [
        (Rule.ADAM, {"beta1": 0.9, "beta2": 0.999}, 159),
        (Rule.ADAM, {"beta1": 0.9, "beta2": 0.95, "shrink": 0.9}, 209),
        (Rule.ADAM, {"beta1": 0.9, "beta2": 0.8}, NO_HORIZON),
        (Rule.ADAM, {"beta1": 0.9, "beta2": 0.999, "l2": 0.1}, NO_HORIZON),
        (Rule.ADAM, {"beta1": 0.9, "beta2": 0.999, "eps": 0.0}, NO_HORIZON),
        (Rule.AMSGRAD, {"beta1": 0.9, "beta2": 0.8}, 158),
        (Rule.MOMENTUM, {"beta1": 0.99}, 1656),
        (Rule.MOMENTUM, {"beta1": 1.0}, NO_HORIZON),
        (Rule.RMSPROP, {"beta1": 0.99}, 32),
        (Rule.RMSPROP_MOMENTUM, {"beta1": 0.99, "beta2": 0.9}, 158),
    ],
)
def test_the_horizon_follows_from_the_betas(rule, options, horizon):
    assert horizon_of(rule, Coefficients(0.1, 1e-8)._replace(**options)) == horizon


def scheduled(rule, draw, step):
    """Options that drift, and at times jump to where rows come to rest later, or never."""
    beta1 = 0.4 + 0.15 * draw.random() + 0.25 * (150 <= step < 160)
    options = {"lr": 0.01 * draw.random(), "eps": 1e-3, "weight_decay": 0.1 * (step in (200, 201))}
    if rule in reference.ADAMS:
        options |= {"betas": (beta1, 0.99 - 0.01 * draw.random()), "amsgrad": rule is Rule.AMSGRAD}
        return reference.Optimizer(rule, {**options, "weight_decay": 0.1}, decoupled=step not in (200, 201))
    if rule is Rule.MOMENTUM:
        return reference.Optimizer(rule, {**options, "momentum": beta1, "nesterov": True})
    return reference.Optimizer(rule, {**options, "alpha": 0.99, "momentum": beta1 * (rule is Rule.RMSPROP_MOMENTUM)})


@pytest.mark.parametrize("rule", [Rule.MOMENTUM, *reference.ADAMS, *reference.RMSPROPS], ids=lambda rule: rule.name)
def test_weights_and_state_follow_a_dense_update_under_schedules_reads_and_writes(rule, monkeypatch):
    monkeypatch.setattr(idle, "MOST_MISSED", 50)
    monkeypatch.setattr(idle, "_ELEMENTS_AT_ONCE", 100)
    torch.manual_seed(rule)
    draw, kernel, table = random.Random(rule), NativeKernel(torch.device("cpu")), Table("t", torch.randn(80, 3))
    state, rows = tuple(torch.zeros(80, 3) for _ in reference.STATE_NAMES[rule]), IdleRows(torch.empty(80).int())
    expected, lags = [tensor.double() for tensor in (table.weight, *state)], []
    for number in range(1, 400):
        optimizer = scheduled(rule, draw, number)
        if rule is Rule.MOMENTUM:
            del optimizer.options["eps"]
        ids, values = torch.randint(79, (1,)), torch.randn(1, 3)
        step = Step(rule, optimizer.coefficients(number), state, number)
        idle.prepare([rows], [step])
        update = [(Gradient(table, [lookup_of_rows(table, ids, values)]), step)]
        kernel.update(update)
        kernel.sweep(update)
        idle.count([rows], [step])
        lags.append(update[0][1].idle.missed)
        optimizer._step_every_row(torch.zeros(80, 3).index_add(0, ids, values).double(), number, *expected)
        if number in (20, 120, 121, 310, 399):
            rows.settle()
            # Relative to each element, since the state of a row at rest is tiny.
            torch.testing.assert_close([tensor.double() for tensor in state], expected[1:], rtol=1e-3, atol=1e-30)
        if number == 310:
            state[0].fill_(0.01)
            expected[1].fill_(0.01)
    torch.testing.assert_close(table.weight.double(), expected[0], rtol=0, atol=1e-5)
    assert max(lags) == 49
    assert lags[-1] > 0
