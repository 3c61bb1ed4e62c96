import mmap
import platform

import pytest
import torch

from lightning_rec.tbe.rows import lookup_of_rows
from lightning_rec.tbe.spec import Coefficients, Feature, Gradient, Idle, Layout, Rule, Step, Table
from tests.tbe import reference
from tests.tbe.cases import (
    DTYPES,
    SUBTRACT,
    WIDTHS,
    Draw,
    check_forward,
    check_sweep,
    check_update,
    lookup_of,
    state_for,
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
def test_random_steps_equal_the_reference(kernel, rule, dtype):
    for case in range(8 if rule <= Rule.ADAM else 3):
        draw = Draw(1000 * rule + 100 * DTYPES.index(dtype) + case)
        same_width = draw.random() < 0.4
        tables = draw.tables(dtype, WIDTHS, same_width)
        states = {table: state_for(table, rule) for table in tables}
        optimizers = {table: draw.optimizer(rule) for table in tables}
        lookups = []
        for _ in range(draw.randint(1, 3)):
            layout = draw.layout(tables, pooled=not same_width or draw.random() < 0.4)
            lookups.append(draw.lookup(layout, weighted=layout.pooled and draw.random() < 0.3))
            check_forward(kernel, lookups[-1])
            draw.leave_out_some_ids(lookups[-1])
        stepped = draw.sample(tables, draw.randint(1, len(tables)))
        gradients = [draw.gradient(table, lookups[draw.random() < 0.2 :]) for table in stepped]
        norms = torch.stack([reference.dense_gradient(gradient)[0].square().sum() for gradient in gradients])
        torch.testing.assert_close(kernel.squared_norms(gradients), norms, rtol=1e-5, atol=0)
        check_update(kernel, gradients, optimizers, states, number=draw.randint(1, 5))


@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
def test_a_sweep_steps_the_other_rows_and_passes_by_those_at_rest(kernel, rule):
    for case, (dtype, widths) in enumerate(
        zip((torch.float32, *DTYPES), ((1, 16), (10, 100), (7, 33), (257, 16)), strict=True)
    ):
        check_sweep(kernel, 10 * rule + case, rule, dtype, widths)


@pytest.mark.parametrize("width", [3, 40])
def test_threads_share_a_sweep_of_many_tasks(kernel, width):
    check_sweep(OnThreads(kernel, 3), 1, Rule.ADAM, torch.float32, [width], rows=(9000, 15_000))


def test_a_sweep_leaves_no_subnormal_momentum_and_the_threads_mode_as_it_was(kernel):
    if platform.machine() != "x86_64":
        pytest.skip("other CPUs are not slowed by subnormals")
    table, momentum = Table("t", torch.ones(2, 4)), torch.full((2, 4), 1.2e-38)
    idle = Idle(torch.zeros(2, dtype=torch.int32), torch.ones(1, 2, dtype=torch.float64), now=1)
    kernel.sweep([(Gradient(table), Step(Rule.MOMENTUM, Coefficients(0.1, beta1=0.9), (momentum,), idle=idle))])
    assert not momentum.any()
    assert torch.tensor(1.2e-38) * 0.9 > 0


def large_lookup(widths, rows, batch, bag, dtype=torch.float32, **layout):
    """Half of the ids fall on row 0, a tenth on rows 1 and 2 together, and the rest anywhere."""
    torch.manual_seed(0)
    tables = [Table(str(i), torch.randn(rows, width).to(dtype), seed=i) for i, width in enumerate(widths)]
    lengths = torch.randint(0, 2 * bag + 1, (len(tables) * batch,))
    draws = torch.rand(int(lengths.sum()))
    ids = torch.where(draws < 0.6, ((draws - 0.45) * 20).clamp(min=0).long(), torch.randint(rows, draws.shape))
    weighted = layout.pop("weighted", False)
    return lookup_of(Layout([Feature(t.name, t) for t in tables], **layout), ids, lengths, weighted)


LARGE = {
    "one table": {"widths": [20], "rows": 5000, "batch": 2000, "bag": 10},
    "weighted": {"widths": [8, 40, 3], "rows": 70_000, "batch": 1500, "bag": 8, "weighted": True},
    "unpooled": {"widths": [12, 12], "rows": 3000, "batch": 900, "bag": 10, "pooled": False},
    "wide bf16": {"widths": [300], "rows": 500, "batch": 400, "bag": 8, "dtype": torch.bfloat16},
}


@pytest.mark.parametrize("case", LARGE)
def test_tables_and_hot_rows_that_threads_share_equal_the_reference(kernel, case):
    lookup = large_lookup(**LARGE[case])
    tables, rule = lookup.layout.tables, Rule.ROW_WISE_ADAGRAD
    optimizers = dict.fromkeys(tables, Draw(0).optimizer(rule))
    states = {table: state_for(table, rule) for table in tables}
    check_forward(kernel, lookup)
    check_update(OnThreads(kernel, 2), [Gradient(table, [lookup]) for table in tables], optimizers, states)


class OnThreads:
    """Keeps the reference on one thread, where it is faster on a busy machine."""

    def __init__(self, kernel, threads):
        self.kernel, self.threads = kernel, threads

    def __getattr__(self, name):
        def call(updates):
            torch.set_num_threads(self.threads)
            getattr(self.kernel, name)(updates)
            torch.set_num_threads(1)

        return call


@pytest.mark.parametrize("case", LARGE)
def test_results_have_the_same_bits_on_any_number_of_threads(kernel, case):
    results = []
    for threads in (1, 2, 3):
        torch.set_num_threads(1)
        lookup = large_lookup(**LARGE[case])
        lookup.grad = torch.randn_like(lookup.grad)
        gradients = [Gradient(table, [lookup]) for table in lookup.layout.tables]
        steps = [Step(Rule.ADAGRAD, Coefficients(0.1, 1e-8), state_for(g.table, Rule.ADAGRAD)) for g in gradients]
        torch.set_num_threads(threads)
        output, norms = kernel.forward(lookup), kernel.squared_norms(gradients)
        kernel.update(list(zip(gradients, steps, strict=True)))
        results.append([output, norms, [g.table.weight for g in gradients], [step.state for step in steps]])
    torch.set_num_threads(1)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("before", [0, 1, 1023, 1024])
def test_every_term_counts_once_where_a_row_meets_the_edge_of_a_piece(kernel, before):
    counts = torch.tensor([before, 1024, 1025, 1, 1023, 2048, 2049, 0, 3072, 1025])
    table = Table("t", torch.zeros(len(counts), 1))
    ids = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    kernel.update([(Gradient(table, [lookup_of_rows(table, ids, torch.ones(len(ids), 1))]), SUBTRACT)])
    assert torch.equal(table.weight.flatten(), -counts.float())


def test_a_table_of_more_than_two_billion_elements_is_addressed_correctly(kernel):
    rows = 2**32 + 5
    # Only the pages that are touched take memory.
    memory = mmap.mmap(-1, rows * 2, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    table = Table("t", torch.frombuffer(memory, dtype=torch.bfloat16).view(rows, 1))
    ids = torch.tensor([rows - 1, 4, 2**31, rows - 1])
    lookup = lookup_of_rows(table, ids, torch.tensor([[1.0], [2.0], [3.0], [4.0]]))
    kernel.update([(Gradient(table, [lookup]), SUBTRACT)])
    assert table.weight[ids].flatten().tolist() == [-5, -2, -3, -5]
    assert kernel.forward(lookup).flatten().tolist() == [-5, -2, -3, -5]


def test_a_nan_gradient_stays_nan_through_clipping_and_rounding(kernel):
    for dtype in DTYPES:
        table = Table("t", torch.ones(2, 2, dtype=dtype))
        lookup = lookup_of_rows(table, torch.tensor([1]), torch.tensor([[torch.nan, torch.inf]]))
        kernel.update([(Gradient(table, [lookup], clip=0.5), SUBTRACT)])
        torch.testing.assert_close(table.weight.float(), torch.tensor([[1, 1], [torch.nan, 0.5]]), equal_nan=True)


def test_an_output_is_reused_only_after_its_last_alias_is_gone(kernel):
    lookup = large_lookup([64], rows=100, batch=1000, bag=1)
    first = kernel.forward(lookup)
    address, view, expected = first.data_ptr(), first[5:].detach(), first[5:].clone()
    del first
    lookup.layout.tables[0].weight += 1
    held = [kernel.forward(lookup) for _ in range(12)]
    assert torch.equal(view, expected)
    assert len({address, *(output.data_ptr() for output in held)}) == 13
    address = held.pop().data_ptr()
    assert kernel.forward(lookup).data_ptr() == address
