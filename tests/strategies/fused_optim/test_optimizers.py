"""Each optimizer reaches the tables, with every option, or says that it cannot."""

import random
import warnings
from functools import partial
from itertools import product

import pytest
import torch
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop, SparseAdam
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, OneCycleLR, ReduceLROnPlateau

from lightning_rec.optim import RowWiseAdagrad, SplitOptimizer
from tests.support import ranks
from tests.support.toy import (
    KINDS,
    MIXED,
    Reference,
    Toy,
    assert_same,
    fit,
    global_batches,
    make_batches,
    make_trainer,
    this_rank,
    weights,
)

# isort: split
import torchrec
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

ADAGRAD = partial(Adagrad, lr=0.05, eps=1e-3)
ROW_WISE = partial(RowWiseAdagrad, lr=0.05, eps=1e-3)
NO_COLUMNS = {**MIXED, "mean": "table_wise"}
SIX = partial(make_batches, steps=6)


def on_everything(factory):
    return lambda model: factory(model.parameters())


def check(make_model, world, expected=None, batches=SIX, **options):
    expected = expected or Reference(make_model()).train(global_batches(world, batches))
    for actual in ranks.run(lambda: fit(make_model, world, batches=batches, **options), world=world):
        assert_same(actual, expected)


class SparseAdamByHand(torch.optim.Optimizer):
    """SparseAdam's formulas on dense gradients, with weight decay as Adam or AdamW has it."""

    def __init__(self, params, lr, betas=(0.9, 0.999), eps=1e-8, l2=0.0, decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "l2": l2, "decay": decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            (beta1, beta2), lr = group["betas"], group["lr"]
            for p in group["params"]:
                state, grad = self.state[p], p.grad + group["l2"] * p
                state["t"] = t = state.get("t", 0) + 1
                state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * grad
                state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * grad**2
                p *= 1 - lr * group["decay"]
                p -= lr * (1 - beta2**t) ** 0.5 / (1 - beta1**t) * state["m"] / (state["v"].sqrt() + group["eps"])


def by_hand(tables, dense):
    return lambda model: SplitOptimizer(model, tables, dense)


FUSED = {
    "sgd": partial(SGD, lr=0.1),
    "sgd with everything": partial(SGD, lr=0.05, momentum=0.8, dampening=0.3, weight_decay=0.1, maximize=True),
    "nesterov": partial(SGD, lr=0.05, momentum=0.8, nesterov=True),
    "adagrad with everything": partial(ADAGRAD, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.2),
    "row-wise adagrad": partial(ROW_WISE, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.2),
    "adam": partial(Adam, lr=0.02, eps=1e-4, weight_decay=0.1, maximize=True),
    "amsgrad": partial(AdamW, lr=0.02, eps=1e-4, betas=(0.8, 0.7), amsgrad=True),
    "rmsprop": partial(RMSprop, lr=0.003, eps=1e-3, alpha=0.9),
    "rmsprop with momentum": partial(RMSprop, lr=0.003, eps=1e-3, momentum=0.8, weight_decay=0.1),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("world", [1, 2])
def test_every_option_applies_to_every_row_or_to_the_lazy_tables_rows_looked_up(world, name):
    batches, make_model = partial(make_batches, steps=5), partial(Toy, on_everything(FUSED[name]))
    # Adam's lazy rule has another eps, and a test of its own.
    lazy = [] if name in ("adam", "amsgrad") else ["shared", "again", "history"]
    expected = Reference(make_model()).train(global_batches(world, batches), lazy=lazy)
    sharding = NO_COLUMNS if "row-wise" in name else MIXED
    check(make_model, world, expected, batches=batches, strategy={"sharding": sharding, "lazy_updates": lazy})


@pytest.mark.parametrize(
    ("factory", "options"),
    [(Adam, {}), (partial(Adam, weight_decay=0.1), {"l2": 0.1}), (AdamW, {"decay": 0.01})],
    ids=["adam", "adam with decay", "adamw"],
)
@pytest.mark.parametrize("world", [1, 2])
def test_lazy_adam_follows_the_rule_of_sparse_adam_on_every_kind(world, factory, options):
    settings = {"lr": 0.02, "eps": 1e-4}
    twin = Toy(by_hand(partial(SparseAdamByHand, **settings, **options), partial(factory, **settings)))
    expected = Reference(twin).train(global_batches(world, SIX), lazy=True)
    strategy = {"sharding": MIXED, "lazy_updates": True}
    check(partial(Toy, on_everything(partial(factory, **settings))), world, expected, strategy=strategy)


def sparse(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            module.sparse = True
    return model


@pytest.mark.parametrize("why", ["SparseAdam", "lazy_updates", "sparse modules", "in backward"])
def test_lazy_adam_gives_the_result_of_torchs_sparse_adam(why):
    settings = {"lr": 0.02, "eps": 1e-4}
    model = Toy(by_hand(partial(SparseAdam if why == "SparseAdam" else Adam, **settings), ADAGRAD))
    if why == "in backward":
        model.optimizer = lambda model: ADAGRAD(model.dense.parameters())
        apply_optimizer_in_backward(torchrec.optim.Adam, tables_of(model), settings)
    expected = fit(lambda: sparse(Toy(by_hand(partial(SparseAdam, **settings), ADAGRAD))), strategy="auto", batches=SIX)
    make_model = lambda: sparse(model) if why == "sparse modules" else model  # noqa: E731
    check(make_model, 1, expected, strategy={"lazy_updates": why == "lazy_updates"})


def tables_of(model):
    return [parameter for name, parameter in model.named_parameters() if not name.startswith("dense")]


def test_momentum_reaches_every_row_of_a_sparse_module_as_in_torch():
    def make_model():
        return sparse(Toy(by_hand(FUSED["nesterov"], ADAGRAD)))

    check(make_model, 1, fit(make_model, strategy="auto", batches=SIX))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (torchrec.optim.RowWiseAdagrad, {"max_gradient": 1e-5}, "RowWiseAdagrad with max_gradient, which only"),
        (torchrec.optim.Adam, {"gradient_clipping": True}, "Adam with gradient_clipping.* its options are lr, betas"),
        (torchrec.optim.LAMB, {}, r"LAMB, which only .* Use an optimizer of torch\.optim"),
    ],
)
def test_what_only_torchrecs_kernel_would_follow_is_refused_by_name(kind, options, message):
    model = Toy()
    apply_optimizer_in_backward(kind, model.bags.parameters(), {"lr": 0.1, **options})
    with pytest.raises(TypeError, match=message):
        fit(lambda: model)


@pytest.mark.parametrize("world", [1, 2])
def test_row_wise_sums_may_be_given_as_a_vector_and_another_shape_is_named(world):
    def configure(model, shape):
        optimizer = ROW_WISE(model.parameters())
        state = optimizer.state[model.weighted.embedding_bags["weighted"].weight]
        state.update(sum=torch.arange(1.0, 1 + shape[0]).view(shape), step=torch.tensor(20.0))
        return optimizer

    def make_model(*shape):
        return partial(Toy, partial(configure, shape=shape))

    def refused():
        with pytest.raises(ValueError, match=r"'sum' of table 'weighted' has the shape \(22, 1\).*needs \(23, 1\)"):
            fit(make_model(22, 1), world)

    check(
        make_model(23),
        world,
        Reference(make_model(23, 1)()).train(global_batches(world, SIX)),
        strategy={"sharding": "row_wise"},
    )
    ranks.run(refused, world=world)


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "fbgemm"])
@pytest.mark.parametrize("world", [1, 2])
def test_two_groups_that_start_equal_each_follow_their_own_schedule(world, ours):
    def configure(model):
        first = [model.bags.embedding_bags["shared"].weight]
        rest = [p for p in model.parameters() if p is not first[0]]
        optimizer = ADAGRAD([{"params": first}, {"params": rest}])
        scheduler = LambdaLR(optimizer, [lambda step: 0.5**step, lambda step: 1 + step / 4])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    check(partial(Toy, configure), world, strategy={"sharding": "table_wise", "use_experimental_tbe": ours})


def test_a_scheduler_reaches_momentum_through_a_split_optimizer():
    def configure(model):
        optimizer = SplitOptimizer(model, partial(SGD, lr=0.1, momentum=0.9), partial(SGD, lr=0.1, momentum=0.9))
        return [optimizer], [{"scheduler": OneCycleLR(optimizer, [0.2, 0.05], total_steps=7), "interval": "step"}]

    check(partial(Toy, configure), 2, strategy={"sharding": MIXED})


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "fbgemm"])
def test_reduce_on_plateau_reaches_the_tables(ours):
    class Plateau(Toy):
        def training_step(self, batch, batch_idx):
            self.log("flat", 1.0)
            return self.loss(batch)

        def configure_optimizers(self):
            optimizer = ADAGRAD(self.parameters())
            scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "flat"}}

    reference, batches = Reference(Toy()), partial(make_batches, steps=3)
    for lr in (0.05, 0.05, 0.025, 0.0125):
        reference.optimizer.param_groups[0]["lr"] = lr
        reference.train(global_batches(2, batches))
    strategy = {"sharding": "row_wise", "use_experimental_tbe": ours}
    check(Plateau, 2, reference.weights(), batches=batches, max_epochs=4, strategy=strategy)


@pytest.mark.parametrize(("fused_lr", "non_fused_lr", "dense_lr"), list(product([0, 0.1], repeat=3)))
def test_a_group_changes_exactly_when_its_rate_is_not_zero(fused_lr, non_fused_lr, dense_lr):
    replicated = ("again", "tiny")
    fused, non_fused, dense = (
        partial(ROW_WISE, lr=fused_lr),
        partial(ROW_WISE, lr=non_fused_lr),
        partial(ADAGRAD, lr=dense_lr),
    )

    def kind_of(name):
        return dense if name.startswith("dense") else non_fused if name.split(".")[-2] in replicated else fused

    def separately(model):
        parts = [kind_of(name)([parameter]) for name, parameter in model.named_parameters()]
        return parts, []

    before, batches = weights(Toy()), partial(make_batches, steps=3)
    expected = Reference(Toy(separately)).train(global_batches(2, batches))
    make_model = partial(Toy, lambda model: SplitOptimizer(model, fused, dense, non_fused))
    strategy = {"sharding": dict.fromkeys(replicated, "data_parallel")}
    for actual in ranks.run(lambda: fit(make_model, 2, batches=batches, strategy=strategy)):
        assert_same(actual, expected)
        for name, weight in actual.items():
            assert torch.equal(weight, before[name]) == (kind_of(name).keywords["lr"] == 0), name


def test_tables_that_the_planner_replicates_keep_the_optimizer_for_tables():
    def job():
        model, trainer = Toy(by_hand(ROW_WISE, partial(SGD, lr=0.1))), make_trainer(2)
        trainer.fit(model, SIX(this_rank()))
        return weights(model), [table.placement.kind for table in trainer.strategy._sharded.tables]

    expected = Reference(Toy(by_hand(ROW_WISE, partial(SGD, lr=0.1)))).train(global_batches(2, SIX))
    for actual, kinds in ranks.run(job):
        assert "data_parallel" in kinds
        assert_same(actual, expected)


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "fbgemm"])
@pytest.mark.parametrize("factory", [ROW_WISE, partial(torchrec.optim.RowWiseAdagrad, lr=0.05, eps=1e-3)])
def test_both_row_wise_adagrads_are_fused_on_both_kernels(factory, ours):
    expected = Reference(Toy(by_hand(ROW_WISE, ADAGRAD))).train(global_batches(2, SIX))
    strategy = {"sharding": NO_COLUMNS, "use_experimental_tbe": ours}
    check(partial(Toy, by_hand(factory, ADAGRAD)), 2, expected, strategy=strategy)


@pytest.mark.parametrize("device", [None, torch.device("meta")], ids=["cpu", "meta"])
@pytest.mark.parametrize("world", [1, 2])
def test_apply_optimizer_in_backward_updates_at_the_step(world, device):
    def make_model():
        model = Toy(on_everything(partial(SGD, lr=0.1)), device=device, init_fn=torch.nn.init.ones_)
        for collection in (model.bags, model.weighted, model.sequences):
            apply_optimizer_in_backward(Adagrad, collection.parameters(), {"lr": 0.05, "eps": 1e-3})
        return model

    twin = Toy(by_hand(ADAGRAD, partial(SGD, lr=0.1)), init_fn=torch.nn.init.ones_)
    expected = Reference(twin).train(global_batches(world, SIX), accumulate=2)
    check(make_model, world, expected, accumulate_grad_batches=2, strategy={"sharding": MIXED})


@pytest.mark.parametrize(
    "factory",
    [Adadelta, partial(RMSprop, lr=0.003, eps=1e-3, centered=True)],
    ids=["class", "option"],
)
@pytest.mark.parametrize("world", [1, 2])
def test_an_optimizer_with_no_fused_form_trains_as_plain_torch_with_one_warning(world, factory):
    def configure(model):
        return SplitOptimizer(model, factory, ADAGRAD)

    def job():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = fit(partial(Toy, configure), world, batches=SIX)
        return actual, [w for w in caught if "no fused form" in str(w.message)]

    expected = Reference(Toy(configure)).train(global_batches(world, SIX))
    results = ranks.run(job, world=world)
    for actual, _ in results:
        assert_same(actual, expected)
    assert sum(len(caught) for _, caught in results) == 1


@pytest.mark.parametrize("factory", [ADAGRAD, ROW_WISE, Adadelta], ids=["adagrad", "row-wise", "unfused"])
@pytest.mark.parametrize("world", [1, 2])
def test_fit_after_validate_uses_the_users_optimizer(world, factory):
    class Validated(Toy):
        def validation_step(self, batch, batch_idx):
            return self.loss(batch)

    def job():
        model = Validated(on_everything(factory))
        make_trainer(world, strategy={"sharding": "column_wise"}).validate(model, make_batches(7, steps=2))
        make_trainer(world).fit(model, SIX(this_rank()))
        return weights(model)

    expected = Reference(Toy(on_everything(factory))).train(global_batches(world, SIX))
    for actual in ranks.run(job, world=world):
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("factory", "strategy", "message"),
    [
        (Adam, {"lazy_updates": ["movies"]}, "`lazy_updates` names 'movies', but the model has no such table"),
        (ROW_WISE, {"sharding": "column_wise"}, "cannot be column_wise under RowWiseAdagrad"),
        (Adadelta, {"sharding": "row_wise"}, r"cannot be sharded row_wise.*Adadelta has no fused form"),
    ],
)
def test_a_forced_choice_that_cannot_follow_the_optimizer_is_refused_on_every_rank(factory, strategy, message):
    def job():
        with pytest.raises(ValueError, match=message):
            fit(partial(Toy, on_everything(factory)), 2, strategy=strategy)

    ranks.run(job)


@pytest.mark.parametrize("seed", range(12))
def test_random_widths_bags_kinds_and_optimizers_give_the_reference(seed):
    draw = random.Random(seed)
    world, width = draw.choice([1, 2, 2]), [1, 10][seed] if seed < 2 else draw.randint(1, 70)
    name = draw.choice([name for name in FUSED if "everything" not in name or "sgd" not in name])
    kinds = [kind for kind in KINDS if (kind, name) != ("column_wise", "row-wise adagrad")]
    sharding = {table: draw.choice(kinds) for table in ("shared", "mean", "again", "weighted", "history", "tiny")}
    batches = partial(make_batches, steps=4, size=draw.randint(1, 9), longest=draw.choice([1, 4, 60]))

    def configure(model):
        optimizer = SplitOptimizer(model, FUSED[name], partial(SGD, lr=0.01))
        return [optimizer], [{"scheduler": ExponentialLR(optimizer, 0.8), "interval": "step"}]

    make_model = partial(Toy, configure, width, seed=seed)
    expected = Reference(make_model()).train(global_batches(world, batches))
    check(make_model, world, expected, batches=batches, strategy={"sharding": sharding})


@pytest.mark.parametrize("data_type", [torchrec.DataType.FP16, torchrec.DataType.BF16])
def test_half_tables_round_the_same_way_on_every_plan_and_stay_near_the_reference(data_type):
    dtype = {"FP16": torch.float16, "BF16": torch.bfloat16}[data_type.name]

    def make_model(**config):
        model = Toy(on_everything(partial(SGD, lr=0.1)), **config)
        model.dense.requires_grad_(False)
        model.load_state_dict({name: weight.bfloat16().half().float() for name, weight in weights(Toy()).items()})
        return model

    expected, before = Reference(make_model()).train(global_batches(2)), weights(make_model())
    first, second = (
        ranks.run(lambda kind=kind: fit(partial(make_model, data_type=data_type), 2, strategy={"sharding": kind}))[0]
        for kind in ("table_wise", "column_wise")
    )
    for name in (name for name in first if not name.startswith("dense")):
        assert first[name].dtype == dtype
        assert torch.equal(first[name], second[name])
        # Ten roundings, each of at most one unit in the last place of a weight below 0.5.
        assert (first[name] - expected[name]).abs().max() < 10 * torch.finfo(dtype).eps / 4
        assert not torch.equal(first[name].float(), before[name])
