import json
import math
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim import Adagrad, Adam

from lightning_rec.callbacks import BaselineComparison
from lightning_rec.callbacks._baseline.record import sketch
from tests.callbacks.models import Plain, over_all, plain_batches
from tests.support import ranks
from tests.support.toy import Loader, Toy, fit, global_batches

FORMAT_1 = Path(__file__).with_name("record_format_1.json")
FORMAT_1_ADAM = FORMAT_1.with_name("record_format_1_adam.json")
"""From release 0.1.0 under rec_sharded, and so of the lazy rule."""


def by_formula(lr=0.05, optimizer=Adagrad):
    """A model that owes nothing to torch's generator, so that an old record of it stays true."""
    model = Plain(over_all(optimizer, lr=lr, eps=1e-3))
    for index, weight in enumerate(model.parameters()):
        weight.detach().copy_(torch.arange(weight.numel()).view_as(weight).add(index).sin())
    return model


def fixed_batches(rank):
    numbers = torch.arange(48).view(4, 12)
    return Loader(
        {"ids": row.view(6, 2), "history": row * 7 % 50, "offsets": torch.arange(6) * 2, "labels": row[:6].cos()}
        for row in numbers
    )


def train(model=by_formula, batches=fixed_batches, strategy=None, **options):
    callback = BaselineComparison(2, **options)
    fit(model, batches=batches, strategy=strategy, callbacks=[callback], max_steps=2)
    return {check["tensor"] for check in callback.report["steps"][-1]["checks"]}


@pytest.mark.parametrize("strategy", ["rec_sharded", "auto"])
def test_a_record_of_format_1_still_opens_and_matches(strategy):
    checked = train(strategy=strategy, compare_with=FORMAT_1)
    assert {"loss against the record", "'item.weight' against the record"} <= checked


def test_a_record_of_the_lazy_rule_matches_only_a_lazy_run_and_says_so():
    model = partial(by_formula, optimizer=Adam)
    assert "'item.weight' against the record" in train(
        model, strategy={"lazy_updates": True}, compare_with=FORMAT_1_ADAM
    )
    with pytest.raises(RuntimeError, match=r"against the record.*lazy_updates=True"):
        train(model, compare_with=FORMAT_1_ADAM)


@pytest.mark.parametrize("megabytes", [0, 64])
def test_a_record_of_rows_that_move_while_idle_holds_across_strategies(megabytes):
    model = partial(Plain, over_all(Adam, lr=0.05, weight_decay=0.1), rows=2000)
    train(model, strategy="auto", save_record="record.json", max_table_copy_mb=megabytes)
    assert "'item.weight' against the record" in train(model, compare_with="record.json", max_table_copy_mb=megabytes)


def test_a_record_from_one_plain_device_holds_for_two_sharded_ranks():
    record, directory = os.path.abspath("deep/down/record.json"), os.getcwd()
    train(Toy, lambda rank: Loader(global_batches(2)), "auto", save_record=record)

    def sharded():
        callback = BaselineComparison(3, compare_with=record)
        fit(Toy, 2, strategy={"sharding": "row_wise"}, callbacks=[callback], default_root_dir=directory, max_steps=3)
        return [sum("record" in check["tensor"] for check in step["checks"]) for step in callback.report["steps"]]

    assert ranks.run(sharded) == [[11, 11, 0]] * 2


def test_another_rate_or_a_missing_batch_leaves_the_record():
    with pytest.raises(RuntimeError, match=r"step 0: '[\w.]+' against the record.*change of data"):
        train(partial(by_formula, lr=0.06), compare_with=FORMAT_1, save_record="new.json")
    assert not os.path.exists("new.json")
    with pytest.raises(RuntimeError, match="step 1: loss against the record"):
        train(batches=lambda rank: Loader(fixed_batches(rank).batches[::2]), compare_with=FORMAT_1)


def test_sketches_keep_distances_and_do_not_depend_on_which_idle_rows_are_held():
    change, rows = torch.zeros(1000, 8), torch.arange(3, 1000, 7)
    change[rows] = torch.randn(len(rows), 8, generator=torch.Generator().manual_seed(0))
    assert sketch(change[rows], rows) == pytest.approx(sketch(change))
    assert math.hypot(*sketch(change)) == pytest.approx(change.norm().item(), rel=0.4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:100], "not a baseline record, or is damaged"),
        (lambda text: "[1]", "not a baseline record, or is damaged"),
        (lambda text: text.replace('"sketch": [', '"sketch": [0, '), "damaged.*32 numbers"),
        (lambda text: text.replace("baseline record", "baseline report"), "is a lightning_rec baseline report"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2.*Upgrade"),
        (lambda text: json.dumps({**json.loads(text), "steps": []}), "nothing was checked against it"),
    ],
)
def test_a_file_that_is_no_usable_record_is_refused(edit, message):
    Path("record.json").write_text(edit(FORMAT_1.read_text()))
    with pytest.raises(ValueError, match=message):
        train(Plain, plain_batches, compare_with="record.json")


def test_a_missing_record_is_refused():
    with pytest.raises(FileNotFoundError, match=r"no record at absent\.json"):
        train(compare_with="absent.json")
