"""The plan: what it chooses, prints and refuses, and the model that a run leaves."""

import copy
import logging
import pickle
import re
import sys
from functools import partial

import pytest
import torch

from lightning_rec._common.progress import format_bytes
from lightning_rec.strategies import RecShardedStrategy
from lightning_rec.strategies.planner import memory as memory_module
from lightning_rec.strategies.planner import planner as planning
from tests.strategies.tables.large import META, Large
from tests.support import ranks
from tests.support.toy import (
    MIXED,
    Loader,
    Toy,
    Wide,
    assert_same,
    fit,
    make_batch,
    make_batches,
    make_trainer,
    weights,
)

# isort: split
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection


def printed_plans(run):
    lines, handler, logger = [], logging.Handler(), logging.getLogger("lightning.pytorch")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        run()
    finally:
        logger.removeHandler(handler)
    return [line for line in lines if line.startswith("Embedding tables")]


def test_the_plan_is_printed_once_with_each_tables_place_kernel_and_optimizer():
    def train_then_predict():
        model = Toy(lambda model: torch.optim.Adam(model.parameters()))
        model.predict_step = lambda batch: model(batch.features)
        trainer = make_trainer(
            2, strategy={"sharding": MIXED, "exclude": ["tiny"], "lazy_updates": ["mean", "tiny"]}, max_epochs=2
        )
        trainer.fit(model, make_batches(0, steps=1))
        trainer.predict(model, make_batches(0, steps=1))

    (plan,), nothing = ranks.run(printed_plans, train_then_predict)
    assert nothing == []
    rows = {row[0]: row[1:] for row in (re.split(r"\s{2,}", line) for line in plan.splitlines())}
    assert rows["Table"] == ["Rows", "Width", "Type", "Kind", "Ranks", "Memory", "Kernel", "Optimizer", "Rule", "Note"]
    # 40 rows of 8 floats, and two moments for each.
    assert rows["shared"] == ["40", "8", "float32", "row_wise", "0,1", "3.8 KiB", "lightning_rec", "Adam", "exact"]
    assert rows["mean"][-1] == "lazy"
    assert rows["tiny"][3:] == ["data_parallel", "0,1", "2.2 KiB", "torch", "Adam", "exact", "excluded"]
    assert plan.count("rows change only in steps that look them up") == 1


@pytest.mark.parametrize(
    ("argument", "variable", "ours"),
    [(True, "0", True), (None, "1", True), (None, "", True), (None, "0", False), (False, "1", False)],
)
def test_the_argument_and_then_the_variable_choose_the_kernel(monkeypatch, argument, variable, ours):
    monkeypatch.setenv("FBGEMM_EXPERIMENTAL_TBE", variable)
    (plan,) = printed_plans(
        lambda: fit(Toy, batches=partial(make_batches, steps=1), strategy={"use_experimental_tbe": argument})
    )
    assert ("lightning_rec" in plan, "fbgemm" in plan) == (ours, not ours)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding": "grid"}, "got 'grid'. Use 'auto' or one of table_wise"),
        ({"sharding": {"movies": "row_wise"}}, "names 'movies', but the model has no such table. Its tables: 'shared'"),
        ({"exclude": ["movies"]}, "`exclude` names 'movies'"),
        ({"sharding": {"tiny": "row_wise"}, "min_rows": 10}, r"'tiny' cannot be sharded row_wise.*under min_rows"),
        ({"start_method": "spawn"}, "cannot use start_method='spawn'"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        fit(Toy, strategy=options)


def test_a_module_that_updates_itself_is_refused():
    model = Toy()
    config = EmbeddingBagConfig(10, 4, "own", feature_names=["a"])
    model.own = FusedEmbeddingBagCollection([config], torch.optim.SGD, {"lr": 0.1}, torch.device("cpu"))
    with pytest.raises(TypeError, match=r"'own' is a FusedEmbeddingBagCollection, which rec_sharded cannot"):
        fit(lambda: model)


@pytest.mark.parametrize("world", [1, 2])
def test_a_table_twice_the_hosts_memory_is_refused_on_every_rank_before_allocation(world):
    memory = memory_module.memory_of(torch.device("cpu"))

    def job():
        model = Large(2 * memory // 32, lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
        needed, present = format_bytes(2 * memory), format_bytes(memory)
        sizes = f"need {needed} on the host of rank 0, which has {present}"
        with pytest.raises(MemoryError, match=f"{sizes}.*largest there is 'weighted'"):
            make_trainer(world).fit(model, make_batches(0))
        assert all(p.is_meta for name, p in model.named_parameters() if "dense" not in name)

    ranks.run(job, world=world)


def test_a_table_with_no_fused_form_that_does_not_fit_is_refused_with_that_cause():
    model = Large(
        memory_module.memory_of(torch.device("cpu")) // 64, lambda model: torch.optim.Adadelta(model.parameters())
    )
    with pytest.raises(MemoryError, match=r"not fused \(Adadelta has no fused form\)"):
        make_trainer().fit(model, make_batches(0))


def test_a_table_that_fits_no_single_node_is_split():
    def job():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(memory_module, "memory_of", lambda device: 50 << 20)
            model = Large(1_000_000)  # 61 MiB with Adagrad's state
            make_trainer(2, nodes=2).fit(model, make_batches(0, steps=1))
        return model.weighted.embedding_bags["weighted"].weight.local.numel()

    assert ranks.run(job, nodes=2) == [4_000_000, 4_000_000]


def test_on_the_cpu_tables_that_fit_stay_whole_and_equal_neighbours_share_a_rank():
    def plan():
        model = Toy()
        tables = [EmbeddingBagConfig(200_000, 16, f"t{index}") for index in range(26)]
        model.more = EmbeddingBagCollection(tables, device=META)
        model.predict_step = lambda batch: None
        (printed, *_) = [*printed_plans(lambda: make_trainer(2).predict(model, Loader([make_batch(0)]))), ""]
        return [line.split()[4:6] for line in printed.splitlines() if re.match(r"t\d", line)]

    kinds, holders = zip(*ranks.run(plan)[0], strict=True)
    assert set(kinds) == {"table_wise"}
    assert list(holders) == sorted(holders)
    assert 12 <= holders.count("0") <= 14


@pytest.mark.parametrize(("world", "sharding"), [(1, "auto"), (2, "row_wise"), (2, "data_parallel")])
def test_with_nothing_to_choose_the_plan_needs_no_torchrec(world, sharding):
    def job():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(planning, "require_matched_set", lambda: pytest.fail("TorchRec was asked for"))
            patch.setitem(sys.modules, "lightning_rec.strategies.planner.search", None)
            trainer = make_trainer(world, strategy={"sharding": sharding})
            trainer.fit(Toy(), make_batches(0, steps=1))
        return trainer.global_step

    assert ranks.run(job, world=world) == [1] * world


def test_on_one_device_the_model_is_plain_after_the_run_and_copies_plainly_during_it():
    class Copying(Toy):
        def on_train_batch_end(self, *_):
            copies[:] = copy.deepcopy(self.bags), pickle.loads(pickle.dumps(self.bags))

    copies, model, features = [], Copying(), make_batch(3).features
    make_trainer().fit(model, make_batches(0, steps=2))
    for collection in (model.bags, *copies):
        assert [type(module) for module in collection.modules()] == [type(m) for m in Toy().bags.modules()]
        assert torch.equal(collection(features).values(), model.bags(features).values())
    model(features).sum().backward()
    assert all(type(parameter.grad) is torch.Tensor for parameter in model.parameters())
    assert not torch.distributed.is_initialized()


def test_a_sharded_model_loads_a_whole_state_dict_and_its_own_and_can_be_copied():
    def job():
        model = Toy()
        make_trainer(2, strategy={"sharding": MIXED}).fit(model, make_batches(0, steps=1))
        trained, own = weights(model), {name: tensor.clone() for name, tensor in model.state_dict().items()}
        model.load_state_dict(Toy(seed=5).state_dict())
        assert_same(weights(model), weights(Toy(seed=5)), tolerance=0)
        model.load_state_dict(own)
        assert_same(weights(model), trained, tolerance=0)
        assert_same(weights(copy.deepcopy(model.bags)), weights(model.bags), tolerance=0)

    ranks.run(job)


def test_the_registered_name_builds_the_strategy():
    assert isinstance(make_trainer(strategy="rec_sharded").strategy, RecShardedStrategy)


def test_ids_per_bag_puts_the_two_busy_tables_on_different_ranks():
    def holders(ids_per_bag):
        model = Wide(keys="abst")
        options = {"sharding": "table_wise", "ids_per_bag": ids_per_bag}
        (trainer := make_trainer(2, strategy=options, max_steps=0)).fit(model, make_batches(0))
        return {table.name: table.placement.shards[0].rank for table in trainer.strategy._sharded.tables}

    for busy in ("ab", "as", "at"):
        for placed in ranks.run(holders, {f"[{busy}]": 500}):
            assert placed[busy[0]] != placed[busy[1]]
    with pytest.raises(ValueError, match="`ids_per_bag` names 'z'"):
        make_trainer(strategy={"ids_per_bag": {"z": 2}}).fit(Wide(), make_batches(0))
    with pytest.raises(ValueError, match="`ids_per_bag` got 0 for 'a'"):
        make_trainer(strategy={"ids_per_bag": {"a": 0}})
