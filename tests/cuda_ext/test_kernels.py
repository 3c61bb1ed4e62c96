"""The kernels against a float64 reference: under host emulation, and on a GPU where there is one."""

import itertools
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from lightning_rec import cuda_ext
from lightning_rec._common.descriptors import Inputs, TableRecord, Tables, fingerprint, sources_of, tables_of
from lightning_rec.cuda_ext.geometry import sweep_tile
from lightning_rec.cuda_ext.runtime import compiler
from lightning_rec.cuda_ext.sorting import sort_pairs
from lightning_rec.tbe import scalars
from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.spec import Coefficients, Feature, Gradient, Layout, Lookup, Rule, Step, Table
from tests.cuda_ext.backends import Emulator, OnGpu
from tests.tbe import reference
from tests.tbe.cases import DTYPES, WIDTHS, Draw, check_forward, check_sweep, check_update, lookup_of, state_for

SGD = Step(Rule.SGD, Coefficients(lr=0.1))


def check_norms(kernel, gradients):
    expected = torch.stack([reference.dense_gradient(gradient)[0].square().sum() for gradient in gradients])
    torch.testing.assert_close(kernel.squared_norms(gradients), expected, rtol=1e-5, atol=1e-9)


def check_step(kernel, lookups, rule=Rule.SGD, stepped=None):
    tables = list(dict.fromkeys(table for lookup in lookups for table in lookup.layout.tables))
    optimizers = dict.fromkeys(tables, Draw(0).optimizer(rule))
    gradients = [Gradient(table, lookups) for table in stepped or tables]
    check_update(kernel, gradients, optimizers, {table: state_for(table, rule) for table in tables})


def random_step(kernel, seed, rule, dtype, widths):
    draw = Draw(seed)
    pooled = draw.random() < 0.7
    tables = draw.tables(dtype, widths, same_width=not pooled)
    weighted = draw.random() < 0.5
    lookups = [draw.lookup(draw.layout(tables, pooled), weighted) for _ in range(draw.choice((1, 1, 3)))]
    for lookup in lookups:
        check_forward(kernel, lookup)
        draw.leave_out_some_ids(lookup)
    stepped = draw.sample(tables, draw.randint(1, len(tables)))
    gradients = [draw.gradient(table, draw.sample(lookups, draw.randint(1, len(lookups)))) for table in stepped]
    check_norms(kernel, gradients)
    optimizers = {table: draw.optimizer(rule) for table in tables}
    check_update(kernel, gradients, optimizers, {table: state_for(table, rule) for table in tables}, number=3)


def one_table(rows, width, ids, length=1, dtype=torch.float32):
    torch.manual_seed(0)
    layout = Layout([Feature("f", Table("t", torch.randn(rows, width).to(dtype)))])
    return lookup_of(layout, ids, torch.full((len(ids) // length,), length))


def random_cases():
    """A width costs compilations, so a case takes two. Emulation leaves the other rules to the sweep's test."""
    for case, (rule, dtype) in enumerate(itertools.product(Rule, DTYPES)):
        values, name = (
            (case, rule, dtype, (WIDTHS[case % len(WIDTHS)], WIDTHS[-1 - case % len(WIDTHS)])),
            f"{rule.name}-{dtype}",
        )
        yield pytest.param("gpu", *values, marks=pytest.mark.gpu, id=f"gpu-{name}")
        if case in (0, 4, 8, 10, 12):
            yield pytest.param("emulated", *values, id=f"emulated-{name}")


@pytest.mark.parametrize(("kernel", "case", "rule", "dtype", "widths"), list(random_cases()), indirect=["kernel"])
def test_random_steps_equal_the_reference(kernel, case, rule, dtype, widths):
    for seed in range(12 if isinstance(kernel, OnGpu) else 4):
        random_step(kernel, 100 * case + seed, rule, dtype, widths)


@pytest.mark.parametrize(
    ("rule", "dtype", "width"),
    [
        (Rule.SGD, torch.float32, 16),
        (Rule.MOMENTUM, torch.float16, 2),
        (Rule.ADAGRAD, torch.float32, 1),
        (Rule.ROW_WISE_ADAGRAD, torch.float32, 64),
        (Rule.ROW_WISE_ADAGRAD, torch.float32, 264),
        (Rule.ADAM, torch.float32, 257),
        (Rule.AMSGRAD, torch.bfloat16, 16),
        (Rule.RMSPROP, torch.float32, 16),
        (Rule.RMSPROP_MOMENTUM, torch.float32, 7),
    ],
    ids=str,
)
def test_a_sweep_steps_the_other_rows_and_passes_by_those_at_rest(kernel, rule, dtype, width):
    for seed in range(6 if isinstance(kernel, OnGpu) else 2):
        check_sweep(kernel, seed, rule, dtype, [width], rows=(0, 3, sweep_tile(width) + 70))


def test_a_sweep_draws_the_bits_of_the_host_kernel(kernel):
    table = Table("t", torch.randn(150, 16).bfloat16(), seed=7, first_row=2**33, first_column=5)
    before, on_host, idle = table.weight.clone(), table.weight.clone(), Draw(1).idle(table, Rule.AMSGRAD)
    # With a rate of zero, there is no rounding but that of the shrunk weight.
    step = Step(Rule.AMSGRAD, Coefficients(0.0, 1.0, shrink=0.99), state_for(table, Rule.AMSGRAD), 4, idle)
    twin = Gradient(replace(table, weight=on_host)), replace(step, state=state_for(table, step.rule))
    NativeKernel(torch.device("cpu")).sweep([twin])
    kernel.sweep([(Gradient(table), step)])
    assert torch.equal(table.weight, on_host)
    assert (table.weight != before).any(dim=1).all()


@pytest.mark.parametrize(
    ("width", "rule"),
    [(1, Rule.ADAGRAD), (16, Rule.SGD), (64, Rule.ROW_WISE_ADAGRAD), (257, Rule.ADAM), (1280, Rule.ROW_WISE_ADAGRAD)],
)
def test_runs_of_every_length_cross_chunks_and_blocks(kernel, width, rule):
    torch.manual_seed(0)
    runs = torch.tensor([1, 31, 32, 33, 2, 64, 1100, 1, 0, 65, 255, 256, 257, 3, 520, 1300])
    ids = torch.arange(len(runs)).repeat_interleave(runs)
    lookup = one_table(len(runs), width, ids[torch.randperm(len(ids))], length=20)
    check_forward(kernel, lookup)
    check_norms(kernel, [Gradient(lookup.layout.tables[0], [lookup])])
    check_step(kernel, [lookup], rule)


@pytest.mark.parametrize(
    ("bits", "count"), [(1, 4097), (8, 1), (9, 4096), (17, 9000), (27, 4095), (31, 700), (35, 2049)]
)
def test_the_radix_sort_equals_a_stable_sort(kernel, bits, count):
    torch.manual_seed(bits)
    device = "cuda" if isinstance(kernel, OnGpu) else "cpu"
    for size in (count, 300 * count) if device == "cuda" else (count,):
        choices = torch.cat([torch.randint(2**bits, (size // 3,)), torch.tensor([0, 2**bits - 1])])
        keys = choices[torch.randint(len(choices), (size,))].to(torch.int32 if bits < 32 else torch.int64)
        expected = keys.sort(stable=True)
        keys, order = sort_pairs(keys.to(device), torch.arange(size, dtype=torch.int32).to(device), bits)
        assert torch.equal(keys.cpu(), expected.values)
        assert torch.equal(order.cpu().long(), expected.indices)


def test_two_runs_give_the_same_bits(kernel):
    ids = (torch.rand(400_000 if isinstance(kernel, OnGpu) else 2000) ** 8 * 500).long()
    results = []
    for training in (True, False):
        lookup = one_table(500, 64, ids, length=20)
        kernel.forward(lookup, training)
        kernel.update([(Gradient(lookup.layout.tables[0], [lookup]), SGD)])
        results.append(lookup.layout.tables[0].weight)
    assert torch.equal(*results)
    assert not torch.equal(results[0], one_table(500, 64, ids).layout.tables[0].weight)


@pytest.mark.parametrize("skip", [1, 2])
def test_tables_state_and_gradients_need_no_alignment(kernel, skip):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(skip), tensor.flatten()])[skip:].view(tensor.shape)

    draw = Draw(0)
    for shift_table in (True, False):
        table = Table("t", shifted(torch.randn(9, 16)) if shift_table else torch.randn(9, 16))
        lookup = draw.lookup(Layout([Feature("f", table)] * 3), weighted=False, batch=9)
        lookup.grad = shifted(lookup.grad)
        check_forward(kernel, lookup)
        states = {table: tuple(map(shifted, state_for(table, Rule.ADAGRAD)))}
        check_update(kernel, [Gradient(table, [lookup])], {table: draw.optimizer(Rule.ADAGRAD)}, states)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_stochastic_rounding_draws_the_bits_of_the_host_kernel(kernel, dtype):
    lookup = one_table(50, 64, torch.arange(50), dtype=dtype)
    table = lookup.layout.tables[0]
    table.seed, table.first_row, table.first_column = 7, 2**33, 5
    on_host = table.weight.clone()
    # A rate that is a power of two leaves no rounding to differ by.
    step = Step(Rule.SGD, Coefficients(lr=2**-6), number=4)
    twin = replace(table, weight=on_host)
    on_twin = Lookup(Layout([Feature("f", twin)]), lookup.ids, lookup.offsets, grad=lookup.grad)
    NativeKernel(torch.device("cpu")).update([(Gradient(twin, [on_twin]), step)])
    kernel.update([(Gradient(table, [lookup]), step)])
    assert torch.equal(table.weight, on_host)


def test_an_early_sort_serves_any_subset_of_its_tables_and_every_later_update(kernel, monkeypatch):
    draw = Draw(1)
    tables = [Table(f"t{i}", torch.randn(rows, 16)) for i, rows in enumerate((5, 0, 30, 7))]
    lookup = draw.lookup(draw.layout(tables, pooled=True), weighted=True, batch=33)
    kernel.forward(lookup, training=True)
    monkeypatch.setattr("lightning_rec.cuda_ext.gradients.sort", None)
    check_norms(kernel, [Gradient(table, [lookup]) for table in tables[::-1]])
    for stepped in (tables, tables[::-1], tables[2:3], [tables[3], tables[0]]):
        check_step(kernel, [lookup], stepped=stepped)


def test_an_early_sort_is_dropped_when_the_ids_change(kernel):
    lookup = one_table(30, 16, torch.arange(30))
    kernel.forward(lookup, training=True)
    lookup.ids[::2] = -1
    check_step(kernel, [lookup])


def test_steps_that_accumulate_stop_sorting_early_until_one_does_not(kernel, monkeypatch):
    sorts, sort = [], cuda_ext.sort
    monkeypatch.setattr(cuda_ext, "sort", lambda *arguments: sorts.append(1) or sort(*arguments))
    layout, counts = Layout([Feature("f", Table("t", torch.randn(9, 16)))]), []
    for accumulated in (2, 2, 1, 1):
        lookups = [lookup_of(layout, torch.arange(9), torch.ones(9).long()) for _ in range(accumulated)]
        for lookup in lookups:
            kernel.forward(lookup, training=True)
        check_step(kernel, lookups)
        counts.append(len(sorts))
    assert counts == [2, 2, 2, 3]


def test_keys_widen_when_the_tables_have_more_rows_than_32_bits_count(kernel):
    if isinstance(kernel, OnGpu):
        pytest.skip("test_gpu.py does this with a real table")
    lookup = one_table(9, 16, torch.arange(18) % 9)
    table = lookup.layout.tables[0]
    expected = table.weight - 0.1 * reference.dense_gradient(Gradient(table, [lookup]))[0].float()
    inputs, tables = [Inputs(lookup.ids, lookup.offsets, grad=lookup.grad)], tables_of(fingerprint([table.weight]))
    behind_many_rows = Tables(torch.float32, (TableRecord(0, 2**32, 16), *tables.records))
    ahead = cuda_ext.sort(behind_many_rows, sources_of(((1,), (0,), (0,))), inputs)
    assert int(ahead[0][-1]) == 2**32 + 8
    step = scalars.on_device([(Gradient(table), SGD)], kernel.device), kernel.faults.status
    cuda_ext.update(tables, Rule.SGD, *step, lookup.layout.sources, inputs, (ahead, (2**32,)))
    torch.testing.assert_close(table.weight, expected)


def two_features(pooled, ids, offsets):
    tables = Table("users", torch.randn(50, 16)), Table("movies", torch.randn(40, 16))
    layout = Layout([Feature("user", tables[0]), Feature("movie", tables[1])], pooled)
    lookup = lookup_of(layout, torch.tensor(ids), torch.tensor(offsets).diff())
    lookup.offsets = torch.tensor(offsets)
    return lookup


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("bad", [40, -5, 2**32 + 1, -(2**63)])
def test_an_id_outside_its_table_is_named(kernel, pooled, bad):
    with pytest.raises(IndexError, match=f"Feature 'movie' has id {bad}, but table 'movies' has 40 rows"):
        kernel.forward(two_features(pooled, [49, 0, 39, bad], [0, 1, 2, 2, 4]), training=True)
    check_forward(kernel, two_features(pooled, [49, 0, 39, 1], [0, 1, 2, 2, 4]))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize(
    "offsets", [[0, 1, 2, 3, 3], [0, 1, 2, 3, 2**40], [1, 1, 2, 3, 4], [0, 3, 1, 3, 4], [0, -(2**40), 2, 3, 4], [0]]
)
def test_offsets_that_do_not_fit_the_ids_are_named_before_the_ids_that_they_misplace(kernel, pooled, offsets):
    lookup = two_features(pooled, [45, 45, 45, 1], offsets)
    with pytest.raises(ValueError, match="do not fit the ids"):
        kernel.forward(lookup, training=True)
    # A norm has no status to stop it, so it must be safe on its own.
    assert kernel.squared_norms([Gradient(table, [lookup]) for table in lookup.layout.tables]).shape == (2,)


def test_an_update_and_a_sweep_do_nothing_while_a_fault_stands(kernel):
    lookup = one_table(3, 16, torch.arange(300) % 3)
    table = lookup.layout.tables[0]
    before = table.weight.clone()
    kernel.faults.status[0] = 1
    step = Step(Rule.SGD, Coefficients(0.1, l2=0.1), idle=Draw(0).idle(table, Rule.SGD))
    kernel.update([(Gradient(table, [lookup]), step)])
    kernel.sweep([(Gradient(table), step)])
    assert torch.equal(table.weight, before)


@pytest.mark.parametrize("weighted", [False, True])
def test_ids_may_be_a_buffer_with_room_to_spare(kernel, weighted):
    draw = Draw(3)
    exact = draw.lookup(draw.layout([Table("t", torch.randn(30, 16))], pooled=True), weighted, batch=33)
    ids, weights = (t if t is None else torch.cat([t, t.new_full([1500], 7)]) for t in (exact.ids, exact.weights))
    padded = Lookup(exact.layout, ids, exact.offsets, weights, exact.grad, count=exact.offsets[-1:].clone())
    assert torch.equal(kernel.forward(padded), kernel.forward(exact))
    norms = [kernel.squared_norms([Gradient(exact.layout.tables[0], [lookup])]) for lookup in (padded, exact)]
    assert norms[0] == norms[1] > 0
    with pytest.raises(ValueError, match="do not fit the ids"):
        kernel.forward(replace(padded, count=padded.count + 1))


def test_tensors_that_a_kernel_would_misread_are_refused(kernel):
    lookup = one_table(9, 16, torch.arange(9))
    gradient = Gradient(lookup.layout.tables[0], [lookup])
    with pytest.raises(ValueError, match="Expected 144 elements in the optimizer state, but got 9"):
        kernel.update([(gradient, Step(Rule.ADAGRAD, SGD.coefficients, (torch.zeros(9),)))])
    lookup.grad = torch.zeros(8, 16)
    with pytest.raises(ValueError, match=r"gradient of 9 rows and 16 columns, but got \[8, 16\]"):
        kernel.update([(gradient, SGD)])
    lookup.ids = lookup.ids.int()
    with pytest.raises(ValueError, match=r"Expected contiguous torch\.int64 ids"):
        kernel.forward(lookup)


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("forward.cu", "__ldg(a.ids + begin[b] + i)", "__ldg(a.ids + begin[b] + i / 2)"),
        ("update.cu", "chunk + 1, chunk + 1 + heads, 1)", "chunk + 1, chunk + heads, 1)"),
        ("sweep.cu", "first += kRows * kGroups", "first += 2 * kRows * kGroups"),
    ],
)
def test_a_planted_indexing_fault_is_caught(emulator, tmp_path, monkeypatch, file, right, wrong):
    sources = shutil.copytree(compiler.SOURCES, tmp_path / "sources")
    text = (sources / file).read_text()
    assert right in text
    (sources / file).write_text(text.replace(right, wrong))
    faulty = Emulator(tmp_path, sources)
    faulty.libraries = {program: built for program, built in emulator.libraries.items() if program.source != file}
    check = partial(check_sweep, seed=0, dtype=torch.float32, widths=[16])
    check = check if file == "sweep.cu" else partial(test_runs_of_every_length_cross_chunks_and_blocks, width=16)
    with pytest.raises(AssertionError, match="not close"):
        check(faulty.kernel(monkeypatch), rule=Rule.SGD)
