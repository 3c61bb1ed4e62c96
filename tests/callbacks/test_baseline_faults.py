"""BaselineComparison catches planted faults, and refuses what it cannot follow."""

import json
import logging
import os
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.optim import LBFGS, SGD, Adagrad, Adam, AdamW

from lightning_rec.callbacks import BaselineComparison, CompileModel
from lightning_rec.strategies.fused_optim import stepping, updates
from lightning_rec.strategies.pipeline.pipeline import Pipeline
from tests.callbacks.models import Plain, over_all, plain_batches, toy_batches
from tests.support import ranks
from tests.support.toy import Toy, assert_same, fit


def train(model=Plain, *callbacks, **comparison):
    return fit(model, batches=plain_batches, callbacks=[BaselineComparison(**comparison), *callbacks])


def wrong_table_rate(factor, from_step):
    honest = stepping.fused_step

    def planted(optimizer, group, number=1, *rest):
        return honest(optimizer, {**group, "lr": group["lr"] * factor} if number > from_step else group, number, *rest)

    return mock.patch.object(stepping, "fused_step", planted)


def report():
    return json.loads(Path("baseline_comparison.json").read_text())


@pytest.mark.parametrize("optimizer", [SGD, Adagrad, Adam])
def test_a_wrong_table_rate_is_named_with_its_step_tensor_and_size(optimizer):
    expected = r"left the baseline at step 3: rows of '\w+.weight' is off by [45].\d\de-01"
    with wrong_table_rate(0.5, from_step=3), pytest.raises(RuntimeError, match=expected):
        train(partial(Plain, over_all(optimizer, lr=0.1)))
    assert (report()["passed"], report()["first_mismatch"]["step"], len(report()["steps"])) == (False, 3, 4)


def test_a_table_rate_that_is_one_percent_off_is_caught():
    with wrong_table_rate(1.01, 0), pytest.raises(RuntimeError, match=r"step 0: step size of rows of 'bags"):
        fit(Toy, batches=toy_batches, callbacks=[BaselineComparison()])


def test_a_fault_on_one_rank_stops_both():
    options = {"strategy": {"sharding": "row_wise"}, "default_root_dir": os.getcwd()}

    def faulty():
        with wrong_table_rate(2 if os.environ["LOCAL_RANK"] == "1" else 1, 2), pytest.raises(RuntimeError) as caught:
            fit(Toy, 2, batches=toy_batches, callbacks=[BaselineComparison()], **options)
        return str(caught.value)

    first, second = ranks.run(faulty)
    assert first == second
    assert "left the baseline at step 2: rows of" in first


def test_a_batch_that_the_pipeline_drops_is_caught():
    honest, calls = Pipeline.next, iter(range(100))

    def dropping(*args):
        if next(calls) == 4:
            honest(*args)
        return honest(*args)

    expected = "step 4: 1 of the loader's batches did not reach their step as they were; .* is off by"
    with mock.patch.object(Pipeline, "next", dropping), pytest.raises(RuntimeError, match=expected):
        train()


def test_an_update_that_is_dropped_is_caught():
    honest, calls = updates.FusedUpdates._update_tables, iter(range(100))

    def dropping(self, optimizer):
        for table in self._tables if next(calls) == 2 else ():
            table.parameter.grad = None
        honest(self, optimizer)

    expected = r"step 2: rows of .* is off by (1.00e\+00|9.9)"
    with (
        mock.patch.object(updates.FusedUpdates, "_update_tables", dropping),
        pytest.raises(RuntimeError, match=expected),
    ):
        train()


def test_a_change_to_rows_that_were_not_looked_up_is_caught():
    honest = updates.FusedUpdates._update_tables

    def decaying(self, optimizer):
        honest(self, optimizer)
        self._tables[0].local.weight[25:] *= 0.99

    with (
        mock.patch.object(updates.FusedUpdates, "_update_tables", decaying),
        pytest.raises(RuntimeError, match="rows of 'user"),
    ):
        train()


@pytest.mark.parametrize(
    ("optimizer", "lazy", "idle_steps", "step"),
    [
        (over_all(Adam), False, 1, 1),
        (over_all(SGD, lr=0.1, momentum=0.9), False, 2, 2),
        (over_all(AdamW, lr=0.01), False, 1, 0),
        (over_all(Adam), True, 1, 0),
    ],
    ids=["no momentum", "momentum that ends early", "no decay", "decay though lazy"],
)
def test_idle_rows_that_break_their_tables_rule_are_caught_in_a_large_table(optimizer, lazy, idle_steps, step):
    class Spoiled(Plain):
        def __init__(self):
            super().__init__(optimizer, rows=100_000)
            self.idle_for = torch.zeros(100_000, 1)

        def on_train_batch_start(self, batch, batch_idx):
            self.before = self.item.weight.detach().clone()
            self.idle_for.add_(1)[batch["ids"][:, 1]] = 0

        def configure_optimizers(self):
            def spoil(*_):
                weight = self.item.weight.data
                weight.copy_(weight.where(self.idle_for < idle_steps, self.before * (0.9999 if lazy else 1)))

            made = super().configure_optimizers()
            made.register_step_post_hook(spoil)
            return made

    comparison = BaselineComparison(max_table_copy_mb=0)
    with pytest.raises(RuntimeError, match=rf"step {step}: idle rows of 'item\.weight' is off"):
        fit(Spoiled, batches=plain_batches, strategy={"lazy_updates": lazy}, callbacks=[comparison])


def test_a_batch_that_is_overwritten_while_it_waits_is_caught():
    honest = Pipeline.next

    def overwriting(*args):
        fetched, *rest = honest(*args)
        fetched.batch["labels"][-1] += fetched.batch["ids"].equal(plain_batches(0).batches[2]["ids"])
        return fetched, *rest

    expected = "step 2: 1 of the loader's batches did not reach their step as they were; loss is off"
    with mock.patch.object(Pipeline, "next", overwriting), pytest.raises(RuntimeError, match=expected):
        train()


def spoiled(make_optimizer, fault):
    """``fault`` gets the model and the optimizer's state at the end of each update, as a part of it."""

    def configure(model):
        optimizer = make_optimizer(model)
        optimizer.register_step_post_hook(lambda *_: fault(model, optimizer.state))
        return optimizer

    return partial(Plain, configure)


@pytest.mark.parametrize(
    ("optimizer", "fault", "named"),
    [
        (partial(SGD, momentum=0.9), dict.clear, r"'momentum_buffer' of 'mlp.0.weight' \(missing\)"),
        (Adam, lambda state: state.update(exp_avg=None), r"'exp_avg' of 'mlp.0.weight' \(missing\)"),
        (SGD, lambda state: state.update(sum=torch.ones(8, 12)), r"'sum' of 'mlp.0.weight' \(unexpected\)"),
        (Adam, lambda state: state["step"].add_(1), "'step' of 'mlp.0.weight' is off"),
        (
            Adagrad,
            lambda state: state["sum"].mul_(1.03),
            r"'sum' of 'mlp.0.weight' is off by 2.\d\de-02 \(tolerance 2e-02",
        ),
        (Adagrad, lambda state: state["sum"][0, 0].fill_(torch.inf), "'sum' of 'mlp.0.weight' is off by inf"),
    ],
)
def test_state_that_is_lost_added_or_wrong_is_caught(optimizer, fault, named):
    with pytest.raises(RuntimeError, match=f"step 0: {named}"):
        train(spoiled(over_all(optimizer), lambda model, state: fault(state[model.mlp[0].weight])))


def test_a_wrong_step_count_of_a_fused_table_is_caught():
    with pytest.raises(RuntimeError, match=r"step 0: 'step' of 'item\.weight' is off"):
        train(spoiled(over_all(Adam), lambda model, state: state[model.item.weight]["step"].zero_()))


def test_a_backend_that_is_one_percent_off_is_caught_long_after_the_first_steps():
    def backend(graph, example_inputs):
        return lambda *args: [out * 1.01 if out.requires_grad else out for out in graph(*args)]

    with pytest.raises(RuntimeError, match=r"step 5, which was compiled: loss is off by 1.00e-02"):
        train(Plain, CompileModel(backend, compile_on_step=5), steps=2)


def test_a_warning_comes_once_and_the_run_goes_on(caplog):
    with wrong_table_rate(2, 3), caplog.at_level(logging.INFO):
        with pytest.warns(UserWarning, match="left the baseline") as warnings:
            actual = train(on_mismatch="warn", steps=6)
        assert_same(actual, fit(Plain, batches=plain_batches), tolerance=0)
    assert sum("left the baseline" in str(warning.message) for warning in warnings) == 1
    (table,) = [message for message in caplog.messages if message.startswith("BaselineComparison")]
    assert [line.split()[-1] for line in table.splitlines()[3:]] == ["ok"] * 3 + ["MISMATCH"] * 3
    assert all(step["run_step_ms"] > 0 and step["baseline_step_ms"] > 0 for step in report()["steps"])


def test_bad_ids_get_the_runs_own_error():
    with pytest.raises(IndexError, match="has 30 rows"):
        train(partial(Plain, rows=30))


def test_bad_offsets_get_an_error_and_not_a_crash():
    batches = plain_batches(0)
    batches.batches[0]["offsets"][2] = 10**6
    with pytest.raises(ValueError, match="history"):
        fit(Plain, batches=lambda rank: batches, callbacks=[BaselineComparison()])


def changed(**attributes):
    def make():
        model = Plain()
        for name, value in attributes.items():
            setattr(model, name, value)
        return model

    return make


class Fetching(Plain):
    def training_step(self, dataloader_iter):
        pass


class Consuming(Plain):
    def on_fit_start(self):
        self.trainer.negatives = (index for index in range(50))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * next(self.trainer.negatives)


class Closing(Plain):
    def __init__(self):
        super().__init__()
        self.embed = lambda batch: Plain.embed(self, batch)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (changed(automatic_optimization=False), {}, "manual optimization"),
        (Fetching, {}, "dataloader_iter"),
        (partial(Plain, lambda model: LBFGS(model.mlp.parameters())), {}, "LBFGS, which evaluates"),
        (changed(lock=threading.Lock()), {}, "cannot copy the model.*lock.*`share`"),
        (Closing, {}, "the run's own ShardedEmbedding, through a lambda"),
        (Consuming, {}, "reads from a generator.*would use up"),
        (Plain, {"share": ["mlp"]}, "holds trainable weights"),
        (Plain, {"share": ["nothing"]}, "no such attribute"),
    ],
)
def test_what_the_reference_model_cannot_do_is_refused_with_the_cause(model, options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        train(model, **options)


def test_shared_attributes_are_not_copied():
    teacher = torch.nn.Linear(2, 2).requires_grad_(False)
    train(changed(lock=threading.Lock(), teacher=teacher), share=["lock", "teacher"], steps=2)
    assert report()["passed"]
