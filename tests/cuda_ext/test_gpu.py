"""What only a real GPU shows: streams, host syncs, late faults and large addresses."""

import threading

import pytest
import torch

from lightning_rec.tbe.backends.native import NativeKernel
from lightning_rec.tbe.spec import Coefficients, Feature, Gradient, Layout, Lookup, Rule, Step, Table

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("sort_aside")]
DEVICE = torch.device("cuda", 0)
SGD = Step(Rule.SGD, Coefficients(lr=0.5))


def whole_numbers(*shape):
    """Sums of these are exact in any order."""
    return torch.randint(-4, 5, shape, device=DEVICE).float()


def lookup_of(table, ids, bag=1, name="f"):
    offsets = torch.arange(0, len(ids) + 1, bag, device=DEVICE)
    grad = whole_numbers(len(ids) // bag, table.weight.shape[1])
    return Lookup(Layout([Feature(name, table)]), ids.to(DEVICE), offsets, grad=grad)


def stepped(weight, lookup):
    return weight.index_add(0, lookup.ids, lookup.grad.repeat_interleave(lookup.offsets.diff(), dim=0), alpha=-0.5)


def keep_busy():
    """For about half a second."""
    torch.cuda._sleep(10**9)


def train(kernel, lookup, step=SGD):
    output = kernel.forward(lookup, training=True)
    kernel.update([(Gradient(lookup.layout.tables[0], [lookup]), step)])
    return output


@pytest.mark.parametrize("width", [1, 16, 64, 320])
@pytest.mark.parametrize("skew", [1, 30])
def test_a_batch_that_fills_the_gpu_is_exact(width, skew):
    table = Table("t", whole_numbers(300_000, width))
    lookup = lookup_of(table, (torch.rand(1_000_000, dtype=torch.float64) ** skew * 300_000).long(), bag=10)
    pooled, expected = table.weight[lookup.ids].view(-1, 10, width).sum(1), stepped(table.weight, lookup)
    assert torch.equal(train(NativeKernel(DEVICE), lookup), pooled)
    assert torch.equal(table.weight, expected)


@pytest.mark.parametrize(("rows", "width"), [(2**31 + 9, 1), (2**25 + 9, 128)])
def test_rows_beyond_32_bit_addresses_and_keys_are_reached(rows, width):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    table = Table("t", torch.zeros(rows, width, dtype=torch.float16, device=DEVICE))
    lookup, kernel = lookup_of(table, torch.tensor([rows - 1, 0, rows - 2])), NativeKernel(DEVICE)
    train(kernel, lookup)
    assert torch.equal(table.weight[-2:].float(), -0.5 * lookup.grad[[2, 0]])
    assert torch.equal(kernel.forward(lookup), -0.5 * lookup.grad)
    del table, lookup, kernel
    torch.cuda.empty_cache()


def test_steps_with_a_changing_rate_and_clipping_never_wait_for_the_gpu():
    table, kernel = Table("t", whole_numbers(1000, 64)), NativeKernel(DEVICE)
    lookups = [lookup_of(table, torch.randint(1000, (20_000,)), bag=4) for _ in range(4)]
    state = (torch.zeros(1000, device=DEVICE),)

    def steps():
        for number, lookup in enumerate(lookups, 1):
            kernel.forward(lookup, training=True)
            gradient = Gradient(table, [lookup])
            gradient.scale = kernel.squared_norms([gradient]).sum().rsqrt().float()
            kernel.update([(gradient, Step(Rule.ROW_WISE_ADAGRAD, Coefficients(1 / number, 1e-8), state, number))])

    # The first rounds load the kernels and fill torch's pools.
    for _ in range(2):
        keep_busy()
        steps()
        torch.cuda.synchronize()
    keep_busy()
    busy = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()


def test_the_sort_runs_while_the_main_stream_is_busy():
    lookup, kernel = lookup_of(Table("t", whole_numbers(1000, 64)), torch.arange(1000)), NativeKernel(DEVICE)
    kernel.forward(lookup, training=True)
    keep_busy()
    busy = torch.cuda.current_stream().record_event()
    kernel.early_sort._stream.synchronize()
    assert not busy.query()


@pytest.mark.parametrize("late", ["ids", "sort"])
def test_work_on_another_stream_waits_for_what_it_reads(late):
    table, kernel = Table("t", whole_numbers(1000, 64)), NativeKernel(DEVICE)
    train(kernel, lookup_of(table, torch.randint(1000, (20_000,)), bag=4))
    lookup = lookup_of(table, torch.randint(1000, (20_000,)), bag=4)
    ids, expected = lookup.ids.clone(), stepped(table.weight, lookup)
    lookup.ids.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        with torch.cuda.stream(kernel.early_sort._stream if late == "sort" else None):
            keep_busy()
        lookup.ids.copy_(ids)
        train(kernel, lookup)
    torch.cuda.synchronize()
    assert torch.equal(table.weight, expected)


def test_a_late_fault_names_the_layout_that_caused_it_and_no_update_runs():
    tables = [Table(f"t{i}", whole_numbers(10 + i, 64)) for i in range(3)]
    lookups = [lookup_of(table, torch.tensor([1, 2]), name=f"f{i}") for i, table in enumerate(tables)]
    kernel = NativeKernel(DEVICE)
    for lookup in lookups:
        train(kernel, lookup)
    before = [table.weight.clone() for table in tables]
    lookups[1].ids[1] = 11
    keep_busy()
    for lookup in lookups:
        kernel.forward(lookup, training=True)
    kernel.update([(Gradient(table, [lookup]), SGD) for table, lookup in zip(tables, lookups, strict=True)])
    with pytest.raises(IndexError, match="Feature 'f1' has id 11, but table 't1' has 11 rows"):
        kernel.faults.wait()
    assert all(torch.equal(table.weight, weight) for table, weight in zip(tables, before, strict=True))
    train(kernel, lookups[0])
    kernel.faults.wait()
    assert torch.equal(tables[0].weight, stepped(before[0], lookups[0]))


def test_a_later_poll_raises_a_fault_that_nobody_waited_for():
    table, kernel = Table("t", whole_numbers(10, 64)), NativeKernel(DEVICE)
    with torch.inference_mode():
        kernel.forward(lookup_of(table, torch.tensor([-5])))
        keep_busy()
        kernel.faults.poll()
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="has id -5"):
        kernel.faults.poll()
    assert torch.equal(kernel.forward(lookup_of(table, torch.tensor([5]))), table.weight[5:6])
    kernel.faults.wait()


def test_a_new_thread_can_launch():
    lookup, outputs = lookup_of(Table("t", whole_numbers(10, 64)), torch.arange(10)), []
    kernel = NativeKernel(DEVICE)
    thread = threading.Thread(target=lambda: outputs.append(kernel.forward(lookup)))
    thread.start()
    thread.join()
    assert torch.equal(outputs[0], lookup.layout.tables[0].weight)
