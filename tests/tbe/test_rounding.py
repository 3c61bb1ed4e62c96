from dataclasses import replace

import pytest
import torch

from lightning_rec.tbe.rows import lookup_of_rows
from lightning_rec.tbe.spec import Gradient, Table
from tests.tbe.cases import SUBTRACT

narrow_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def add(kernel, table, amount, number=1):
    grad = -torch.full(table.weight.shape, amount)
    lookup = lookup_of_rows(table, torch.arange(len(grad)), grad)
    kernel.update([(Gradient(table, [lookup]), replace(SUBTRACT, number=number))])
    return table.weight


@narrow_types
def test_every_value_of_the_type_is_read_and_kept_exactly(kernel, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 32)
    table = Table("t", values.clone())
    output = kernel.forward(lookup_of_rows(table, torch.arange(len(values)), values))
    torch.testing.assert_close(output, values.float(), rtol=0, atol=0, equal_nan=True)
    finite = values.isfinite()
    assert torch.equal(add(kernel, table, 0.0)[finite], values[finite])


@narrow_types
@pytest.mark.parametrize("start", [1.0, -3.0, 2.0**-20])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.9])
def test_rounding_picks_a_neighbour_without_bias(kernel, dtype, start, share):
    low = torch.tensor(start, dtype=dtype)
    high = torch.nextafter(low, low + 1)
    result = add(kernel, Table("t", low.repeat(2000, 50)), share * float(high - low))
    assert ((result == low) | (result == high)).all()
    deviation = (share * (1 - share) / result.numel()) ** 0.5
    assert float((result == high).double().mean()) == pytest.approx(share, abs=4 * deviation)


@narrow_types
def test_rounding_depends_on_the_seed_and_the_step_but_not_on_the_shard(kernel, dtype):
    def rounded(rows=40, columns=40, number=1, **place):
        table = Table("t", torch.ones(rows, columns, dtype=dtype), **place)
        return add(kernel, table, torch.finfo(dtype).eps / 2, number)

    whole = rounded()
    assert torch.equal(rounded(30, 19, first_row=10, first_column=21), whole[10:, 21:])
    for other in (rounded(seed=1), rounded(number=2), whole.roll(1, 0), whole.roll(1, 1)):
        assert 0.45 < (other == whole).double().mean() < 0.55


def test_fp16_overflows_to_infinity(kernel):
    assert add(kernel, Table("t", torch.full((1, 3), 60_000, dtype=torch.float16)), 1e4).isposinf().all()
