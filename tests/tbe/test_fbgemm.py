import pytest
import torch

from lightning_rec.tbe.backends.fbgemm import FbgemmKernel, lacks
from lightning_rec.tbe.rows import lookup_of_rows
from lightning_rec.tbe.spec import Coefficients, Feature, Gradient, Layout, Rule, Step, Table
from tests.tbe import reference
from tests.tbe.cases import Draw, check_forward, check_update

CPU = torch.device("cpu")
RULES = (Rule.SGD, Rule.ADAGRAD, Rule.ROW_WISE_ADAGRAD)


def build(layout, rule):
    kernel = FbgemmKernel(layout, CPU, rule, eps=0.01, experimental=False)
    return kernel, {table: kernel.state(table) for table in layout.tables}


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


def test_tables_keep_their_weights_and_meta_tables_get_memory():
    weight = torch.randn(5, 4)
    kept, meta = Table("kept", weight.clone()), Table("meta", torch.empty(7, 8, device="meta"))
    _, states = build(Layout([Feature("a", kept), Feature("b", meta)]), Rule.ROW_WISE_ADAGRAD)
    assert torch.equal(kept.weight, weight)
    assert (meta.weight.device, meta.weight.shape) == (CPU, (7, 8))
    assert states[meta][0].tolist() == [0] * 7


@pytest.mark.parametrize(
    ("dtype", "width", "rule", "coefficients", "reason"),
    [
        (torch.float32, 1280, Rule.ADAGRAD, Coefficients(0.1, sign=-1), None),
        (torch.float32, 8, None, None, None),
        (torch.float32, 10, None, None, "width not divisible by 4"),
        (torch.bfloat16, 8, None, None, "no bf16 tables"),
        (torch.float16, 8, Rule.SGD, None, "no seeded rounding of fp16 tables"),
        (torch.float32, 8, Rule.ADAM, None, "no Adam"),
        (torch.float32, 8, Rule.MOMENTUM, None, "no momentum"),
        (torch.float32, 8, Rule.SGD, Coefficients(0.1, l2=0.1), "no weight decay"),
    ],
)
def test_lacks_gives_the_reason(dtype, width, rule, coefficients, reason):
    assert lacks(dtype, width, CPU, rule, coefficients) == reason


def test_an_option_that_fbgemm_would_ignore_is_refused_before_any_update():
    layout = two_tables()
    kernel, _ = build(layout, Rule.SGD)
    lookup = Draw(3).lookup(layout, weighted=False, batch=33)
    before = layout.tables[0].weight.clone()
    steps = [Step(Rule.SGD, Coefficients(0.1, l2=l2)) for l2 in (0.0, 0.1)]
    with pytest.raises(ValueError, match="table 'b': no weight decay"):
        kernel.update([(Gradient(t, [lookup]), step) for t, step in zip(layout.tables, steps, strict=True)])
    assert torch.equal(layout.tables[0].weight, before)
