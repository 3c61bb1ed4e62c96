import os
from dataclasses import replace

import pytest
import torch

from lightning_rec.cuda_ext import jagged
from lightning_rec.tbe.backends.choice import choose_kernel
from lightning_rec.tbe.backends.fbgemm import FbgemmKernel
from lightning_rec.tbe.rows import lookup_of_rows
from lightning_rec.tbe.spec import Coefficients, Feature, Gradient, Layout, Rule, Step, Table
from tests.tbe import reference
from tests.tbe.cases import SUBTRACT, Draw, check_forward, check_update

CPU = torch.device("cpu")
RULES = (Rule.SGD, Rule.ADAGRAD, Rule.ROW_WISE_ADAGRAD)


def build(layout, rule):
    kernel = FbgemmKernel(layout, CPU, rule, eps=0.01)
    for table in layout.tables:
        table.weight = kernel.allocate(table).copy_(table.weight)
    per_row = rule is Rule.ROW_WISE_ADAGRAD
    return kernel, {t: tuple(s[:, 0] if per_row else s for s in kernel.state(t, rule)) for t in layout.tables}


def two_tables():
    return Layout([Feature(name, Table(name, torch.randn(40, 8))) for name in "ab"])


@pytest.mark.parametrize("pooling", ["sum", "mean", "weighted", "unpooled"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_random_steps_equal_the_reference(rule, pooling):
    for case in range(8):
        draw = Draw(100 * rule + 10 * len(pooling) + case)
        tables = draw.tables(torch.float32, (4, 8, 12, 48, 100), same_width=pooling == "unpooled")
        layout = draw.layout(tables, pooled=pooling != "unpooled", means=[pooling == "mean"])
        kernel, states = build(layout, rule)
        for (state,) in filter(None, states.values()):
            state.uniform_(0.1, 1.1)
        optimizers = {table: draw.optimizer(rule, plain=True) for table in tables}
        lookups = []
        for _ in range(draw.randint(1, 3)):
            lookups.append(draw.lookup(layout, weighted=pooling == "weighted" and draw.random() < 0.7))
            check_forward(kernel, lookups[-1], training=draw.random() < 0.8)
            draw.leave_out_some_ids(lookups[-1])
        stepped = draw.sample(tables, draw.randint(1, len(tables)))
        gradients = [draw.gradient(table, lookups[draw.random() < 0.2 :]) for table in stepped]
        if draw.random() < 0.3:
            rows, width = stepped[0].weight.shape
            gradients[0].lookups.append(lookup_of_rows(stepped[0], torch.arange(rows), torch.randn(rows, width)))
        check_update(kernel, gradients, optimizers, states)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_one_lookup_needs_no_second_forward_when_the_rate_changes(rule):
    draw, layout = Draw(3), two_tables()
    kernel, states = build(layout, rule)
    forwards = []
    kernel._module.register_forward_hook(lambda *_: forwards.append(1))
    for lr, scale in (0.5, None), (0.02, torch.tensor(0.25)):
        lookup = draw.lookup(layout, weighted=False, batch=33)
        check_forward(kernel, lookup)
        optimizer = reference.Optimizer(rule, {"lr": lr} | ({"eps": 0.01} if rule != Rule.SGD else {}))
        gradients = [Gradient(table, [lookup], scale) for table in layout.tables]
        check_update(kernel, gradients, dict.fromkeys(layout.tables, optimizer), states)
    assert len(forwards) == 2


@pytest.mark.parametrize("change", ["step twice", "ids edited in place", "ids replaced", "another eps"])
def test_a_graph_that_no_longer_fits_is_not_used(change):
    draw, layout = Draw(3), two_tables()
    kernel, states = build(layout, Rule.ADAGRAD)
    lookup = draw.lookup(layout, weighted=False, batch=33)
    assert len(lookup.ids) > 10
    kernel.forward(lookup, training=True)
    if change == "ids edited in place":
        lookup.ids[::2] = -1
    elif change == "ids replaced":
        lookup.ids = lookup.ids.flip(0)
    optimizer = reference.Optimizer(Rule.ADAGRAD, {"lr": 0.1, "eps": 0.5 if change == "another eps" else 0.01})
    for _ in range(1 + (change == "step twice")):
        gradients = [Gradient(table, [lookup]) for table in layout.tables]
        check_update(kernel, gradients, dict.fromkeys(layout.tables, optimizer), states)


def test_tables_and_their_state_get_memory_of_their_own_shape():
    small, large = (Table("t", torch.empty(shape, device="meta")) for shape in ((5, 4), (7, 8)))
    kernel = FbgemmKernel(Layout([Feature("a", small), Feature("b", large)]), CPU, Rule.ROW_WISE_ADAGRAD, 0.01)
    assert [(kernel.allocate(t).device, kernel.allocate(t).shape) for t in (small, large)] == [
        (CPU, (5, 4)),
        (CPU, (7, 8)),
    ]
    assert kernel.state(large, Rule.ROW_WISE_ADAGRAD)[0].tolist() == [[0]] * 7
    assert not kernel.state(large, Rule.ADAM)


@pytest.mark.parametrize(
    ("dtype", "width", "steps", "reason"),
    [
        (torch.float32, 1280, [Step(Rule.ADAGRAD, Coefficients(0.1, sign=-1))], None),
        (torch.float32, 8, [], None),
        (torch.float32, 10, [], "width not divisible by 4"),
        (torch.bfloat16, 8, [], "no bf16 tables"),
        (torch.float16, 8, [SUBTRACT], "no seeded rounding of fp16 tables"),
        (torch.float32, 8, [Step(Rule.ADAM, Coefficients(0.1))], "no Adam"),
        (torch.float32, 8, [Step(Rule.MOMENTUM, Coefficients(0.1))], "no momentum"),
        (torch.float32, 8, [Step(Rule.SGD, Coefficients(0.1, l2=0.1))], "no weight decay"),
        (torch.float32, 8, [SUBTRACT, SUBTRACT], "no second optimizer"),
    ],
)
def test_ours_runs_what_fbgemm_lacks_and_says_why(dtype, width, steps, reason):
    choice = choose_kernel(False, CPU, dtype, width, steps)
    assert (choice.name, choice.reason) == (("lightning_rec", f"FBGEMM: {reason}") if reason else ("fbgemm", None))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("argument", "variable", "ours"),
    [
        (True, "0", True),
        (None, "1", True),
        (None, "", True),
        (None, "0", False),
        (False, "1", False),
        (False, "", False),
    ],
)
def test_the_choice_is_the_same_on_the_cpu_and_on_cuda(monkeypatch, device, argument, variable, ours):
    monkeypatch.setenv("FBGEMM_EXPERIMENTAL_TBE", variable)
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert choose_kernel(argument, torch.device(device), torch.float32, 8, []).ours == ours


@pytest.mark.parametrize(
    ("variant", "capability", "reason"),
    [
        ("cuda", (8, 6), None),
        ("cuda", (7, 5), "FBGEMM: no kernels for sm_75"),
        ("cuda", (12, 0), "FBGEMM: no kernels for sm_120"),
        ("cpu", (9, 0), "FBGEMM: this build has no CUDA kernels"),
    ],
)
def test_a_gpu_that_fbgemm_was_not_built_for_gets_our_kernel_and_jagged_ops(monkeypatch, variant, capability, reason):
    registered = []
    monkeypatch.setattr("fbgemm_gpu.__variant__", variant)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(jagged, "_library", lambda: registered.append(True))
    assert choose_kernel(False, torch.device("cuda"), torch.float32, 8, []).reason == reason
    jagged.register()
    assert bool(registered) == bool(reason)


@pytest.mark.parametrize("variable", ["", "1"])
def test_fbgemm_does_not_see_the_variable_and_runs_in_inference_mode(monkeypatch, variable):
    monkeypatch.setenv("FBGEMM_EXPERIMENTAL_TBE", variable)
    layout = two_tables()
    kernel, _ = build(layout, Rule.SGD)
    assert not kernel._module.is_experimental
    assert os.environ["FBGEMM_EXPERIMENTAL_TBE"] == variable
    with torch.inference_mode():
        lookup = Draw(3).lookup(layout, weighted=True, batch=33)
        check_forward(kernel, lookup, training=False)


def test_a_step_that_fbgemm_would_get_wrong_is_not_supported():
    layout = two_tables()
    kernel, states = build(layout, Rule.ADAGRAD)
    table = layout.tables[0]
    step = Step(Rule.ADAGRAD, Coefficients(0.1), states[table])
    others = {"coefficients": Coefficients(0.1, l2=0.1), "rule": Rule.MOMENTUM, "state": (torch.zeros(40, 8),)}
    assert kernel.supports(table, step)
    assert not any(kernel.supports(table, replace(step, **{name: value})) for name, value in others.items())
