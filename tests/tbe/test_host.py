import pytest
import torch

from lightning_rec.tbe.spec import Rule
from tests.tbe import reference
from tests.tbe.cases import DTYPES, WIDTHS, Draw, check_forward, check_update, state_for


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
def test_random_steps_equal_the_reference(kernel, rule, dtype):
    for case in range(8):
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
